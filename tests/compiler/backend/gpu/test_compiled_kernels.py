"""The kernels as a build compiles them, and the CUDA graphs around them, on a real GPU."""

import numpy as np
import pytest
import torch

from aotc.compiler.backend.pool import Pool
from aotc.events import BuildSettings
from aotc.layers.attention import triton_backend
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.triton_backend import PAGE_SIZE
from aotc.platform import host
from aotc.runtime.execute.artifacts import open_artifact
from aotc.runtime.tasks.decoder.model import Decoder
from cache_store import Store, open_writer
from tests.support.kernel_steps import check_steps
from tests.support.toy_decoder import ODD, Toy, ToyRank, prompt

pytestmark = [pytest.mark.gpu, pytest.mark.compiled]

SITES = {
    "llama": AttentionSpec(8, 2, 128, 128, "bfloat16", 128**-0.5),
    "gemma": AttentionSpec(2, 1, 256, 256, "bfloat16", 1 / 16, window=100, softcap=5.0),
    "gemma4": AttentionSpec(16, 2, 512, 512, "bfloat16", 512**-0.5),
    "deepseek": AttentionSpec(3, 3, 192, 128, "bfloat16", 192**-0.5),
    "odd sizes": AttentionSpec(18, 1, 80, 96, "float16", 0.11, chunk=48, sinks=True),
    "float32": ODD,
}


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    jobs = triton_backend.kernels(list(SITES.values()))
    # Under pytest-xdist, several processes do this at once.
    options = BuildSettings(jobs=min(host.cores(), 6))
    with open_writer(Store(folder)) as writer, Pool(host.gpu(), 2, writer, options) as pool:
        built = pool.compile(jobs)
    device = torch.device("cuda", 0)
    return {
        job.name: open_artifact(folder / item.file, device) for job, item in zip(jobs, built, strict=True)
    }


@pytest.mark.parametrize("blocks", [1, 384], ids=["whole", "split"])
@pytest.mark.parametrize("name", SITES)
def test_compiled_kernels_equal_plain_attention(kernels, name, blocks, monkeypatch):
    monkeypatch.setattr(triton_backend, "_BLOCKS_TO_FILL", blocks)
    check_steps(SITES[name], kernels, "cuda")
    long = [(0, [(0, 1500)]), (0, [(0, 1100)]), (1, [(0, 1)]), (1, [(0, 1)])]
    check_steps(SITES[name], kernels, "cuda", long, [np.random.default_rng(0).permutation(41) + 1])


def test_slots_past_32_bit_offsets_are_reached(kernels):
    site = SITES["llama"]
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB of GPU memory")
    far = 2**31 // (site.kv_heads * site.head_dim * PAGE_SIZE) + 1
    check_steps(site, kernels, "cuda", [(0, [(0, 70)]), (1, [(0, 1)])], [np.array([far + 1, far])])


def test_graphs_give_the_tokens_of_a_model_with_no_cache(kernels):
    toy = Toy([ODD, ODD], "cuda:0")
    prompts = [prompt(length) for length in (3, 60, 1, 9, 130)]
    ends = toy.greedy(prompts[0], 5)[-1:]
    rank = ToyRank(toy, kernels=kernels, end_tokens=ends)
    model = Decoder(rank)
    expected = [toy.greedy(ids, 12, ends) for ids in prompts]
    assert model.generate(prompts, 12) == [list(model.stream(ids, 12)) for ids in prompts] == expected
    assert rank.counts["graph_replays"] > 0

    model.warmup()
    plain = Decoder(ToyRank(toy, end_tokens=ends), attention="sdpa")
    for options in ({}, {"temperature": 2.0}, {"temperature": 2.0, "top_k": 30, "top_p": 0.9}):
        assert model.generate(prompts, 12, seed=1, **options) == plain.generate(
            prompts, 12, seed=1, **options
        )


@pytest.mark.parametrize("warm", [False, True])
def test_prompts_join_running_sequences_in_graphs(kernels, warm):
    toy = Toy([ODD, ODD], "cuda:0")
    rank = ToyRank(toy, kernels=kernels)
    model = Decoder(rank)
    if warm:
        model.warmup()
    # Each stream joins those before it, so there come to be more decodes than the smallest graph takes.
    prompts = [prompt(length, seed) for seed in range(5) for length in (3, 60, 1, 130)]
    streams = [model.stream(ids, 24) for ids in prompts]
    starts = [next(stream) for stream in streams]
    for ids, start, stream in zip(prompts, starts, streams, strict=True):
        assert [start, *stream] == toy.greedy(ids, 24)
    assert rank.counts["prompt_graph_replays"] >= (20 if warm else 10)
