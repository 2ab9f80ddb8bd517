"""The recurrent layers' kernels as a build compiles them, on a real GPU."""

import math

import pytest
import torch

import aotc
from aotc.checker.recurrent import random_inputs
from aotc.compiler.backend.jobs import Rejected
from aotc.compiler.backend.pool import Pool
from aotc.events import BuildSettings
from aotc.layers.layout import Tile
from aotc.layers.recurrent_kernels import ROLES
from aotc.ops.dispatch import find_dtype
from aotc.platform import host
from aotc.runtime.execute.artifacts import open_artifact
from cache_store import Store, open_writer
from tests.support import decoders
from tests.support.gpu import build_for_gpu, need_gpu
from tests.support.hybrids import save_hybrid
from tests.support.recurrent_sites import channel_scan, check_steps, convolution, delta, scan

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.compiled,
    pytest.mark.filterwarnings("error::aotc.FallbackWarning"),
]

SITES = {
    "qwen3.5 convolution": lambda: convolution("bfloat16", 10240, 4, False),
    "qwen3.5": lambda: delta("bfloat16", 16, 48, 128, 128),
    "kimi": lambda: delta("bfloat16", 32, 32, 128, 128, by_channel=True),
    "bamba": lambda: scan("bfloat16", 128, 64, 1, 128),
    "jamba": lambda: channel_scan("bfloat16", 8192, 16),
    "odd delta": lambda: delta("bfloat16", 3, 3, 96, 200),
    "tiny delta": lambda: delta("bfloat16", 1, 2, 20, 3),
    "tiny scan": lambda: scan("bfloat16", 4, 6, 2, 8),
    "odd scan": lambda: scan("float16", 6, 80, 2, 24),
}
LONG_STEP = (3, [(9, 1), (1, 1), (4000, 1), (0, 1500), (700, 1100), (0, 2)])


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    need_gpu()
    folder = tmp_path_factory.mktemp("kernels")
    jobs = [make().kernel(role) for make in SITES.values() for role in ROLES]
    # Under pytest-xdist, several processes do this at once.
    options = BuildSettings(jobs=min(host.cores(), 6))
    with open_writer(Store(folder)) as writer, Pool(host.gpu(), 2, writer, options) as pool:
        built = pool.compile(jobs)
    assert not [item for item in built if isinstance(item, Rejected)]
    device = torch.device("cuda", 0)
    return {
        job.name: open_artifact(folder / item.file, device) for job, item in zip(jobs, built, strict=True)
    }


@pytest.mark.parametrize("name", SITES)
def test_compiled_kernels_equal_the_reference(kernels, name):
    site = SITES[name]()
    check_steps(site, kernels, "cuda")
    check_steps(site, kernels, "cuda", [LONG_STEP])


@pytest.mark.parametrize("name", SITES)
def test_slots_past_32_bit_offsets_are_reached(kernels, name):
    site = SITES[name]()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB of GPU memory")
    far = 2**31 // math.prod(site.shape) + 1
    states = torch.zeros(far + 1, *site.shape, dtype=find_dtype(site.dtype), device="cuda")
    generator = torch.Generator("cuda").manual_seed(0)
    prompt, token = ([t for t in random_inputs(site, rows, generator) if t is not None] for rows in (9, 1))
    prefill, decode = (kernels[site.kernel(role).name] for role in ROLES)
    results = []
    for slot in (1, far):
        spans = torch.tensor([Tile(0, 9, 0, slot)], dtype=torch.int32, device="cuda")
        prefill([*prompt, states, spans, spans.clone()])
        results += decode([*token, states, torch.tensor([slot], device="cuda")])
    assert states[far].any() and torch.equal(states[far], states[1]) and torch.equal(*results)


def test_a_hybrids_prompts_and_tokens_equal_transformers_from_cuda_graphs(tmp_path, gpu_cache):
    eager = save_hybrid(tmp_path, "qwen3_next")
    key = build_for_gpu(tmp_path, gpu_cache, dtype="float32", batch_sizes=[1])
    need_gpu()
    model = aotc.load(tmp_path, cache_dir=gpu_cache, key=key, kv_cache_bytes=1 << 22)
    prompts = [*decoders.PROMPTS, [(7 * i) % 101 for i in range(100)]]
    expected = [decoders.greedy(eager, prompt, 8) for prompt in prompts]
    for count in (5, 1, 5):
        assert model.generate(prompts[-count:], 8, ignore_eos=True) == expected[-count:]
    # Prompts are captured only if every layer has its kernels.
    assert aotc.stats(model)["prompt_graph_replays"] > 0 and aotc.stats(model)["graph_replays"] > 0
