"""Preemption, freed windows and shared prefixes under CUDA graphs, against transformers."""

import random

import pytest
import torch

import aotc
from tests.support.decoders import save_tiny
from tests.support.gpu import build_for_gpu, need_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.compiled]
NEW = 90


@torch.no_grad()
def shortfall(eager, prompt, answer):
    """How far the worst of the answer's tokens is below the best that eager gives in its place."""
    logits = eager(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return float((logits.amax(-1) - logits[range(len(answer)), answer]).max())


def test_a_small_store_gives_the_answers_of_transformers_and_never_makes_the_host_wait(tmp_path, gpu_cache):
    eager = save_tiny(tmp_path / "model", "gemma3_text", sliding_window=70, max_position_embeddings=512)
    key = build_for_gpu(tmp_path / "model", gpu_cache, batch_sizes=[1], dtype="float32")
    need_gpu()
    bundle, numbers = {"model": tmp_path / "model", "cache_dir": gpu_cache, "key": key}, random.Random(0)
    start = numbers.choices(range(3, 100), k=300)
    prompts = [start[: numbers.randrange(300)] + numbers.choices(range(3, 100), k=20) for _ in range(12)]
    with aotc.load(**bundle, kv_cache_bytes=10 * 64 * 2 * 3 * 32 * 4) as model:
        model.warmup()
        torch.cuda.set_sync_debug_mode("error")
        try:
            calls = [model.generate(prompts, NEW, ignore_eos=True) for _ in range(2)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        usage = model.usage()
        assert usage.preemptions and usage.cached_tokens and aotc.stats(model)["graph_replays"] > NEW
    with aotc.load(**bundle, kv_cache_fraction=0.01) as model:
        calls.append(model.generate(prompts, NEW, ignore_eos=True))
    for answers in calls:
        assert all(len(answer) == NEW for answer in answers)
        assert max(shortfall(eager, *pair) for pair in zip(prompts, answers, strict=True)) < 1e-3
