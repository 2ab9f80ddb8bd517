"""The kernels of latent attention beside torch's operators: interpreted, and as a build compiles them."""

import pkgutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from aotc.checker.latent import compare
from aotc.compiler.backend.jobs import Rejected
from aotc.compiler.backend.pool import Pool
from aotc.compiler.check.trials import Wrong
from aotc.events import BuildSettings
from aotc.layers.latent import torch_backend, triton_backend
from aotc.layers.latent.spec import LatentSpec
from aotc.platform import host
from aotc.runtime.execute.artifacts import open_artifact
from cache_store import Store, open_writer
from tests.support.interpreted_kernels import stand_ins

pytest.importorskip("triton")

CPU = torch.device("cpu")
ODD = LatentSpec(3, 3, 17, 11, "float32", 0.2, rank=21, shared_dim=6)
SITES = {
    "glm": LatentSpec(20, 20, 256, 256, "bfloat16", 1 / 16, rank=512, shared_dim=64),
    "minicpm3": LatentSpec(40, 40, 96, 64, "float16", 96**-0.5, rank=256, shared_dim=32),
}


def compare_step(site, kernels, device, decodes, prompts):
    """One step as the runtime runs it, given the stored tokens of each decode, and of each prompt its new."""
    backend = triton_backend.TritonLatent([site], kernels.__getitem__)

    def bind(layout):
        return backend(replace(layout, decode_slots=layout.store.device.upload(np.arange(len(decodes)) + 1)))

    compare(site, bind, [*[(cached, 1) for cached in decodes], *prompts], device)


def interpreted(site):
    return stand_ins(triton_backend.kernels([site]))


@pytest.mark.parametrize("site", [ODD, replace(ODD, dtype="bfloat16", shared_dim=0)], ids=["odd", "no ends"])
def test_interpreted_kernels_serve_decodes_beside_short_and_long_prompts(site, monkeypatch):
    monkeypatch.setattr(triton_backend, "_BLOCKS_TO_FILL", 3)
    monkeypatch.setattr(torch_backend, "_EXPANDED_BYTES", 1)
    short, long = [(130, 3), (0, 1)], [(0, 2), (5, 70)]
    kernels, used = interpreted(site), set()
    noting = {name: lambda tensors, name=name: used.add(name) or kernels[name](tensors) for name in kernels}
    compare_step(site, noting, CPU, [0, 64], short)
    compare_step(site, noting, CPU, [100], long)
    assert used == set(kernels)


def test_the_check_passes_a_right_kernel_and_fails_one_that_stores_nothing():
    kernel = triton_backend.kernel("decode", ODD)
    check, code = pkgutil.resolve_name(kernel.check), interpreted(ODD)[kernel.name]
    check(ODD, code, CPU)
    with pytest.raises(Wrong, match="the store is wrong"):
        check(ODD, lambda tensors: code([*tensors[:3], tensors[3].clone(), *tensors[4:]]), CPU)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    jobs = triton_backend.kernels(list(SITES.values()))
    options = BuildSettings(jobs=min(host.cores(), 6))
    with open_writer(Store(folder)) as writer, Pool(host.gpu(), 2, writer, options) as pool:
        built = pool.compile(jobs)
    assert not [item for item in built if isinstance(item, Rejected)]
    device = torch.device("cuda", 0)
    return {job.name: open_artifact(folder / it.file, device) for job, it in zip(jobs, built, strict=True)}


@pytest.mark.gpu
@pytest.mark.compiled
@pytest.mark.parametrize("name", SITES)
def test_compiled_kernels_equal_the_reference_at_real_widths(compiled, name):
    device = torch.device("cuda", 0)
    compare_step(SITES[name], compiled, device, [16000], [(9000, 5), (0, 40)])
    compare_step(SITES[name], compiled, device, [1 + 7 * n for n in range(300)], [(0, 1500), (14000, 2100)])
