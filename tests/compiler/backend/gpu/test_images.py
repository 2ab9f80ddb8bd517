"""The GPU's forms of convolutions and norms, beside torch's own."""

import pytest
import torch
from torch.nn import functional

from tests.support.interpreted_kernels import interpreting

pytest.importorskip("triton")

from aotc.compiler.backend.gpu import convolutions, norms

# Images, channels, height and width, then the filter's side, the stride and the padding.
FILTERS = [((2, 40, 5, 9), 7, 1, 3), ((1, 72, 9, 20), 3, 2, 1), ((3, 32, 6, 5), 5, 1, 0)]


def filtered(shape, side, stride, padding, dtype, device):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(each, device=device) for each in (shape, (shape[1], 1, side, side), shape[1])
    )
    tensors, options = (
        [t.to(dtype) for t in (x, weight / side, bias)],
        ([stride] * 2, [padding] * 2, [1, 1], shape[1]),
    )
    expected = functional.conv2d(*[tensor.double() for tensor in tensors], *options)
    return convolutions.conv2d(*tensors, *options), expected.to(dtype)


@pytest.mark.parametrize("case", FILTERS, ids=str)
def test_each_channel_is_filtered(monkeypatch, case):
    launched = []
    monkeypatch.setattr(convolutions, "wrap_triton", lambda kernel: launched.append(kernel) or kernel)
    with interpreting():
        torch.testing.assert_close(*filtered(*case, torch.float32, "cpu"))
    assert launched


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [*FILTERS, ((8, 512, 14, 14), 7, 1, 3), ((4, 100, 57, 56), 5, 2, 2)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_channel_is_filtered_on_a_gpu(case, dtype):
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(*filtered(*case, dtype, "cuda"), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("affine", [True, False])
def test_norms_are_torchs(affine):
    torch.manual_seed(0)
    # Far from zero, where a variance from sums of squares would be lost.
    x, mean, variance = 100 + torch.randn(2, 12, 5, 3), 100 + torch.randn(12), torch.rand(12) + 0.5
    scales = torch.randn(2, 12) if affine else (None, None)
    given = (x, *scales, mean, variance, False, 0.1, 1e-3, False)
    torch.testing.assert_close(norms.batch_norm(*given), torch.batch_norm(*given), atol=1e-4, rtol=1e-4)
    given = (x, 4, *scales, 1e-3)
    torch.testing.assert_close(norms.group_norm(*given), torch.group_norm(*given), atol=1e-4, rtol=1e-4)
    given = (x, [5, 3], torch.randn(5, 3) if affine else None, 1e-3)
    torch.testing.assert_close(norms.rms_norm(*given), torch.rms_norm(*given))
