"""Long use leaks nothing. These count live objects, so they do not depend on the allocator or the clock."""

import gc
import os
import threading
import weakref

import pytest
import torch

import aotc
from tests.support.decoders import PROMPTS, greedy, save_tiny
from tests.support.gpu import build_for_gpu, need_gpu
from tests.support.zoo import CASES, Scaled

pytestmark = pytest.mark.compiled
CALLS, THREADS = 10_000, 4


@pytest.fixture(autouse=True)
def only_new_objects():
    """Earlier tests leave millions of objects, which each count would have to walk."""
    gc.freeze()
    yield
    gc.unfreeze()


def resources():
    gc.collect()
    tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
    on_gpu = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    return {"tensors": tensors, "descriptors": len(os.listdir("/proc/self/fd")), "GPU bytes": on_gpu}


def soak_module(module, device):
    inputs = [torch.randn(rows, 6, device=device) for rows in (1, 2, 4, 7, 33, 200)]
    with torch.no_grad():
        expected = [Scaled.forward(module, x) for x in inputs]
    soak(len(inputs), lambda index: torch.allclose(module(inputs[index]), expected[index], atol=1e-3))


def soak(kinds, is_right):
    right, turn, seen = [0] * THREADS, threading.Barrier(THREADS, lambda: seen.append(resources())), []

    @torch.no_grad()
    def work(thread):
        for call in range(CALLS // THREADS):
            right[thread] += is_right((call + thread) % kinds)
            if call % 500 == 499:
                turn.wait(300)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sum(right) == CALLS and seen[-1] == seen[0]


def test_ten_thousand_calls_from_four_threads(tmp_path):
    case = CASES["factor"]
    aotc.build(case.module(), case.examples(), cache_dir=tmp_path, level=1)
    soak_module(aotc.attach(case.module(), cache_dir=tmp_path), "cpu")


def test_ten_thousand_generations_from_four_threads_in_a_small_kv_store(tmp_path):
    eager = save_tiny(tmp_path / "model", "llama", num_hidden_layers=1)
    aotc.build(tmp_path / "model", target="cpu", level=0)
    soak_decoder(aotc.load(tmp_path / "model", kv_cache_bytes=10_000), eager)  # three pages


def soak_decoder(model, eager):
    expected = [greedy(eager, prompt, 2) for prompt in PROMPTS]

    def is_right(index):
        made = (model.stream if index % 2 else model.generate)(PROMPTS[index], 2, ignore_eos=True)
        return list(made) == expected[index]

    soak(len(PROMPTS), is_right)


@pytest.mark.gpu
def test_ten_thousand_calls_from_four_threads_on_a_gpu(gpu_cache):
    case = CASES["factor"]
    key = build_for_gpu(case.module(), gpu_cache, case.examples(), batch_sizes=[1, 4])
    need_gpu()
    soak_module(aotc.attach(case.module().cuda(), cache_dir=gpu_cache, key=key), "cuda")


@pytest.mark.gpu
def test_ten_thousand_generations_and_a_hundred_loads_on_a_gpu(tmp_path, gpu_cache):
    eager = save_tiny(tmp_path / "model", "llama")
    key = build_for_gpu(tmp_path / "model", gpu_cache, batch_sizes=[1], dtype="float32")
    need_gpu()
    options = {"cache_dir": gpu_cache, "key": key, "kv_cache_bytes": 1 << 18}
    load_and_drop(tmp_path / "model", **options)
    model = aotc.load(tmp_path / "model", **options)
    model.warmup()
    soak_decoder(model, eager)


def test_loading_and_dropping_a_model_a_hundred_times(tmp_path):
    save_tiny(tmp_path / "model", "llama", num_hidden_layers=1, num_key_value_heads=1)
    aotc.build(tmp_path / "model", cache_dir=tmp_path / "cache", target="cpu", level=1)
    load_and_drop(tmp_path / "model", tmp_path / "cache")


def load_and_drop(folder, cache_dir, **options):
    def once():
        model = aotc.load(folder, cache_dir=cache_dir, **options)
        for _ in range(2):
            model.generate([3, 4], 2)
        # With one KV head, strides tie at size 1, which must not become a guard of the dynamic code.
        assert not aotc.stats(model)["fallbacks"]
        return weakref.ref(model)

    def mappings():
        with open("/proc/self/maps") as lines:
            return sum(str(folder) in line or "memfd:aotc" in line for line in lines)

    once()
    before = resources(), mappings()
    assert [once()() for _ in range(100)] == [None] * 100
    assert (resources(), mappings()) == before
