"""Quantized checkpoints on a GPU, against the logits that were saved beside them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import aotc
from tests.support.decoders import PROMPTS
from tests.support.gpu import build_for_gpu, need_gpu

pytestmark = pytest.mark.gpu
CHECKPOINTS = Path(__file__).parents[1] / "quantized" / "checkpoints"


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "modelopt-mixed"])
def test_weights_are_repacked_on_the_device(name, gpu_cache):
    key = build_for_gpu(CHECKPOINTS / name, gpu_cache, dtype="float32", level=0, batch_sizes=[1])
    need_gpu()
    model = aotc.load(CHECKPOINTS / name, cache_dir=gpu_cache, key=key, kv_cache_bytes=1 << 26)
    expected = load_file(CHECKPOINTS / f"{name}.safetensors")["logits"]
    for count in (1, len(expected)):
        logits = model(input_ids=torch.tensor([PROMPTS[0][:count]])).logits[0].cpu()
        torch.testing.assert_close(logits, expected[:count], atol=2e-3, rtol=2e-3)
