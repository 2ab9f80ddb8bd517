import pytest
import torch

from aotc.ops import linears
from tests.support.passes import rounded


@pytest.mark.parametrize(("kind", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
def test_blocks_of_rows_give_the_result_of_the_whole(kind, dtype, monkeypatch):
    monkeypatch.setattr(linears, "_BLOCK", 40)
    torch.manual_seed(0)
    weight, x, bias = (
        torch.randn(11, 13) * torch.logspace(-3, 1, 11)[:, None],
        torch.randn(3, 13),
        torch.randn(11),
    )
    out = linears.quantized_linear(x, *linears.quantize(weight, dtype), bias)
    torch.testing.assert_close(out, x @ rounded(weight, kind).T + bias)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_row_of_zeros_stays_zero_and_the_source_is_unchanged(dtype):
    weight = torch.tensor([[0.0, 0.0], [3.0, -3.0]])
    values, scale = linears.quantize(weight, dtype)
    torch.testing.assert_close(values.float() * scale[:, None], weight)
    assert weight.tolist() == [[0, 0], [3, -3]]
