"""The kernels for quantized and routed linear layers, in Triton's interpreter, against plain torch."""

import pytest
import torch

from aotc.compiler.backend.linears import gpu_lowerings
from aotc.ops.library import EXPERT_LINEAR, QUANTIZED_LINEAR
from aotc.quant.operators import quantize
from tests.support.interpreted_kernels import interpreting

pytest.importorskip("triton")

from aotc.compiler.backend.gpu import experts, linears

LOWERED = gpu_lowerings(overlap=False, tuned=False)


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    torch.manual_seed(0)
    for module in (experts, linears):
        monkeypatch.setattr(module, "wrap_triton", lambda kernel: kernel)
    with interpreting():
        yield


def weights(shape, dtype, stored):
    """A weight's tensors for the kernel, and the float32 values that they stand for."""
    weight = (torch.randn(shape) * shape[-1] ** -0.5).to(dtype)
    if stored is None:
        return [weight], weight.float()
    values, scale = quantize(weight, stored)
    return [values, scale], values.float() * scale[..., None]


def assert_close(out, expected, dtype):
    tolerance = 1e-5 if dtype == torch.float32 else 5e-3
    assert out.dtype == dtype
    torch.testing.assert_close(out.float(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("stored", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("tokens", "inputs", "dtype"),
    [
        (1, 2100, torch.float16),
        (1, 7, torch.float32),
        (3, 300, torch.float16),
        (35, 45, torch.float32),
        (70, 130, torch.float16),
    ],
)
def test_quantized_linear_equals_plain_torch(tokens, inputs, dtype, stored):
    weight, exact = weights((67, inputs), dtype, stored)
    x, bias = torch.randn(1, tokens, inputs).to(dtype), torch.randn(67).to(dtype)
    out = LOWERED[QUANTIZED_LINEAR](x, weight, stored, bias)
    assert_close(out, x.float() @ exact.T + bias, dtype)


@pytest.mark.parametrize(
    ("tokens", "dtype", "stored"),
    [
        (1, torch.float32, None),
        (1, torch.float16, "int8"),
        (25, torch.float32, None),
        (25, torch.float16, "fp8"),
        (530, torch.float16, "int8"),
    ],
)
def test_expert_linear_equals_plain_torch_and_reads_only_the_chosen_experts(tokens, dtype, stored):
    weight, exact = weights((5, 35, 40), dtype, stored)
    ids = torch.tensor([0, 1, 3, 4])[torch.rand(tokens, 4).topk(2).indices]
    weight[-1][2] = float("nan")

    x = torch.randn(tokens, 40).to(dtype)
    out = LOWERED[EXPERT_LINEAR](x, weight, stored, ids, None, False)
    assert_close(out, torch.einsum("ti,tkoi->tko", x.float(), exact[ids]), dtype)

    x, shares = torch.randn(tokens, 2, 40).to(dtype), torch.rand(tokens, 2)
    # Only a weight that is not packed is ever transposed.
    weight = weight if stored else [weight[0].mT.contiguous()]
    out = LOWERED[EXPERT_LINEAR](x, weight, stored, ids, shares, not stored)
    assert_close(out, torch.einsum("tki,tkoi,tk->to", x.float(), exact[ids], shares), dtype)
