"""The prefill kernel for sm_90. The interpreter cannot run Gluon, so without a card it is only compiled."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from aotc.compiler.backend import crew, pool
from aotc.events import BuildSettings
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.triton_backend import kernel
from aotc.platform import host
from aotc.platform.target import Target
from aotc.runtime.execute.artifacts import open_artifact
from cache_store import Store, open_writer
from tests.support.kernel_steps import check_steps

triton = pytest.importorskip("triton")
from aotc.compiler.backend.compat.gluon import GluonFailed, substituted  # noqa: E402
from aotc.compiler.backend.gpu.kernels import prefill, warp_groups  # noqa: E402

LLAMA = AttentionSpec(8, 2, 128, 128, "bfloat16", 128**-0.5)
SITES = {
    "llama": LLAMA,
    "odd group with sinks": AttentionSpec(6, 2, 80, 96, "float16", 0.11, sinks=True),
    "wide": AttentionSpec(2, 2, 256, 256, "bfloat16", 1 / 16),
}
needs_cuda_torch = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")


def build(folder, jobs, target):
    settings = BuildSettings(jobs=min(host.cores(), len(jobs)), dump=folder / "dump")
    with open_writer(Store(folder)) as writer, pool.Pool(Target(target), 2, writer, settings) as workers:
        return workers.compile(jobs)


@pytest.mark.parametrize(
    "change",
    [
        {"window": 64}, {"chunk": 64}, {"softcap": 5.0}, {"scale": -1.0}, {"dtype": "float32"},
        {"kv_heads": 8}, {"head_dim": 192}, {"head_dim": 100}, {"head_dim": 64, "value_dim": 64},
    ],
    ids=str,
)  # fmt: skip
def test_sites_that_it_cannot_serve_keep_the_portable_kernel(change):
    assert prefill.by_warp_groups(LLAMA) and not prefill.by_warp_groups(replace(LLAMA, **change))


def test_this_triton_compiles_it_to_three_groups_with_two_products_in_flight(tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.experimental.gluon._runtime import GluonASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    real, constants = warp_groups.grouped_attention, prefill.GroupedPrefill(LLAMA).grouped
    assert real.arg_names == prefill.grouped_attention.arg_names
    types = [*["*bf16"] * 4, "*i32", "*i32", "*bf16", "i64", *["constexpr"] * len(constants)]
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(7)}
    source = GluonASTSource(real, dict(zip(real.arg_names, types, strict=True)), constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 4})
    assert compiled.metadata.num_warps == 12 and compiled.metadata.shared <= 227 << 10
    assert re.search(r"wgmma\.wait_group\.sync\.aligned 1;", compiled.asm["ptx"])


@pytest.mark.parametrize(("rows", "blocks"), [(1, [40, 0]), (256, [40, 0]), (257, [0, 20]), (4096, [0, 20])])
def test_one_of_the_two_kernels_takes_a_step(rows, blocks, monkeypatch):
    kernels = [mock.MagicMock(), mock.MagicMock()]
    monkeypatch.setattr(prefill, "prefill_attention", kernels[0])
    monkeypatch.setattr(prefill, "grouped_attention", kernels[1])
    prefill.GroupedPrefill(LLAMA).attend(5, torch.empty(rows, 0))
    assert [each.__getitem__.call_args.args[0][0] for each in kernels] == blocks


def test_a_stand_in_that_was_not_replaced_is_a_failure():
    with pytest.raises(GluonFailed, match="did not ask"), substituted(prefill.by_warp_groups(LLAMA).kernel):
        pass


@needs_cuda_torch
@pytest.mark.compiled
def test_a_kernel_that_does_not_compile_gives_way_to_the_portable_one(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "verdict_of", crew.verdict_of)
    sound = replace(kernel("prefill", LLAMA), label="sound")
    broken = replace(sound, label="broken", launcher="tests.support.gluon_faults:prefill")
    first, second = build(tmp_path, [sound, broken], "sm_90")
    assert not first.check.safer and "renamed_since" in second.check.safer
    codes = [(tmp_path / "dump" / f"{label}.cpp").read_text() for label in ("sound", "broken")]
    assert ['"grouped_attention"' in code for code in codes] == [True, False]
    # Both of its kernels write to one result, and no guard ties the artifact to either.
    body = codes[0].partition("::run_impl(")[2]
    assert body.count("aoti_torch_empty_strided(") == 1 and "call_triton_" not in body
    assert first.guards == second.guards


@pytest.mark.gpu
@pytest.mark.compiled
def test_it_equals_plain_attention_as_its_buffers_go_round(tmp_path):
    if host.gpu().capability != (9, 0):
        pytest.skip("needs sm_90")
    jobs = [kernel("prefill", site) for site in SITES.values()]
    # The last two steps are short, and go to the portable kernel.
    lengths = [[1500, 1], [300, 127], [257, 1], [1, 256], [200, 129], [1, 255], [2, 3]]
    steps = [(0, list(enumerate(each))) for each in lengths]
    pages = np.split(np.random.default_rng(0).permutation(49) + 1, [36])
    for job, built in zip(jobs, build(tmp_path, jobs, "sm_90"), strict=True):
        assert built.check.how == "run" and not built.check.safer
        kernels = {job.name: open_artifact(tmp_path / built.file, torch.device("cuda", 0))}
        check_steps(job.spec, kernels, "cuda", steps, pages)
