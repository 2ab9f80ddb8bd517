"""Compiled hybrid and vision-language decoders on a GPU, against transformers on the CPU."""

import numpy as np
import pytest
import torch

import aotc
from aotc.runtime.device import open_device
from aotc.runtime.tasks.vision_language.segments import Segments
from tests.support import decoders, towers, vision_language
from tests.support.gpu import build_for_gpu, need_gpu
from tests.support.hybrids import save_hybrid

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.compiled,
    pytest.mark.filterwarnings("error::aotc.FallbackWarning"),
]
NEW = 8


def serve(folder, cache):
    key = build_for_gpu(folder, cache, dtype="float32", batch_sizes=[1])
    need_gpu()
    return aotc.load(folder, cache_dir=cache, key=key, kv_cache_bytes=1 << 18)


def test_a_hybrid_equals_transformers_from_cuda_graphs(tmp_path, gpu_cache, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    eager = save_hybrid(tmp_path / "model", "bamba", num_hidden_layers=2, attn_layer_indices=[1])
    model = serve(tmp_path / "model", gpu_cache)
    prompts = [*decoders.PROMPTS, [(7 * i) % 101 for i in range(100)]]
    expected = [decoders.greedy(eager, prompt, NEW) for prompt in prompts]
    for count in (5, 1, 3):
        assert model.generate(prompts[-count:], NEW, ignore_eos=True) == expected[-count:]
    assert aotc.stats(model)["graph_replays"] >= 3 * (NEW - 1)


def test_images_equal_transformers_from_cuda_graphs(tmp_path, gpu_cache):
    eager = vision_language.save_tiny(tmp_path / "model", "qwen2_5_vl", num_hidden_layers=1)
    model = serve(tmp_path / "model", gpu_cache)
    for rows in ([[(3, 5), (1, 1)], [], [(4, 2)]], [[]], [[(1, 1)]]):
        tensors = vision_language.batch("qwen2_5_vl", rows)
        vision_language.assert_logits_match(model, eager, tensors, 1e-3)
        tokens = model.generate(
            **{k: v.cuda() for k, v in tensors.items()}, max_new_tokens=NEW, ignore_eos=True
        )
        assert tokens == vision_language.greedy(eager, tensors, NEW)
    assert aotc.stats(model)["graph_replays"] >= 3 * (NEW - 1)


@pytest.mark.parametrize("kind", towers.SETTINGS)
def test_each_tower_equals_transformers(kind, tmp_path, gpu_cache, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    folder = tmp_path / "model"
    eager, processor = towers.save_tiny(folder, kind), towers.save_processor(folder, kind)
    key = build_for_gpu(folder, gpu_cache, dtype="float32", batch_sizes=[1])
    need_gpu()
    model = aotc.load(folder, cache_dir=gpu_cache, key=key, kv_cache_bytes=1 << 24)
    images = [[towers.noise(50, 30), towers.noise(16, 40)], [], [towers.noise(8, 9)]]
    tensors = towers.tensors_of(processor, ["w7 w8", "w9 w10 w11", "w12"], images)
    vision_language.assert_logits_match(model, eager, tensors, 1e-3)
    tokens = model.generate(**tensors, max_new_tokens=NEW, ignore_eos=True)
    assert tokens == vision_language.greedy(eager, tensors, NEW)


@pytest.mark.parametrize("padded", [False, True])
def test_variable_length_attention_equals_attention_on_each_run(padded):
    lengths = np.array([64, 4, 200, 16])
    seen = np.arange(284) % 4 != 3 if padded else None
    q, k, v = torch.randn(3, 284, 4, 80, generator=torch.Generator().manual_seed(0)).bfloat16()
    runs = torch.arange(4).repeat_interleave(torch.from_numpy(lengths))
    mask = (runs[:, None] == runs) & (torch.from_numpy(seen) if padded else True)
    by_head = [x.float().transpose(0, 1) for x in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, scale=0.2).transpose(0, 1)
    out = Segments(lengths, seen, open_device(torch.device("cuda"))).attend(q.cuda(), k.cuda(), v.cuda(), 0.2)
    torch.testing.assert_close(out.float().cpu(), expected, atol=0.03, rtol=0.03)
