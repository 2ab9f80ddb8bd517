"""Each request's own options on a GPU, where tokens are read a step after they are launched."""

import asyncio

import numpy as np
import pytest
import torch

import aotc
from aotc.runtime.device import open_device
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.sampler import Mode, Sampler, noise_key
from tests.support.decoders import PROMPTS, greedy
from tests.support.gpu import build_for_gpu, need_gpu
from tests.support.options import SCHEMA, WIDTH, assert_all_scored, assert_fits_schema, save_talker

pytestmark = [pytest.mark.gpu, pytest.mark.compiled]
LONG = [(7 * i) % WIDTH for i in range(1200)]


def test_requests_with_every_option_share_graphs(tmp_path, gpu_cache):
    eager, tokenizer = save_talker(tmp_path / "model", max_position_embeddings=2048)
    key = build_for_gpu(tmp_path / "model", gpu_cache, batch_sizes=[1], dtype="float32")
    need_gpu()
    model = aotc.load(tmp_path / "model", cache_dir=gpu_cache, key=key, kv_cache_bytes=1 << 26)
    words = {"logit_bias": dict.fromkeys(range(260, 280), 30.0), "frequency_penalty": 1.0}
    free = model.generate("the river", 12, **words)
    scored = {"logprobs": 3, "prompt_logprobs": 3, "temperature": 1.0}
    calls = [
        (LONG, 9, scored),
        (PROMPTS[0], 9, scored),
        (PROMPTS[1], 40, {"ignore_eos": True}),
        ("the river", 12, {"stop": free[9:14], **words}),
        *[("the river", 300, {"json_schema": SCHEMA, "temperature": 1.0, "top_p": 0.9})] * 6,
    ]

    async def read(prompt, most, options):
        prepared = await asyncio.to_thread(model.prepare_request, prompt, most, **options)
        return await model._driver().submit(prepared).whole()

    async def read_all():
        return await asyncio.gather(*(read(*call) for call in calls))

    long, short, plain, stopped, *objects = asyncio.run(read_all())
    assert_all_scored(long, eager, LONG, 3, tolerance=2e-3)
    assert_all_scored(short, eager, PROMPTS[0], 3, tolerance=2e-3)
    assert plain.token_ids == greedy(eager, PROMPTS[1], 40)
    assert stopped.text == free[: free.index(free[9:14])]
    for answer in [*objects, model.generate("the", 300, json_schema=SCHEMA, details=True)]:
        assert_fits_schema(answer.text)
        assert answer.text == tokenizer.decode(answer.token_ids)
    assert aotc.stats(model)["graph_replays"] >= 30


def test_a_graph_that_counts_values_draws_the_tokens_that_sorting_does():
    need_gpu()
    device = open_device(torch.device("cuda"))
    filters = [(k, p) for k in (0, 1, 50) for p in (0.2, 0.9, 1.0)]
    torch.manual_seed(0)
    logits = (torch.randn(len(filters), 32_000) * 3).bfloat16().cuda()
    sampler, slots = Sampler(device, len(filters), 32_000), torch.arange(len(filters)).cuda()
    for slot, (k, p) in enumerate(filters):
        sampler.assign(slot, SamplingParams(0.8, top_k=k, top_p=p), noise_key(slot, np.arange(3)))
    positions, drawn = torch.zeros_like(slots), torch.zeros_like(slots)
    replay = device.capture(lambda: drawn.copy_(sampler.choose(logits, slots, positions, Mode.FILTERED)))
    for position in range(50):
        positions.fill_(position)
        replay()
        assert torch.equal(drawn, sampler.choose(logits.float(), slots, positions, Mode.FILTERED))
