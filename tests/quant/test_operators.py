import pytest
import torch

from aotc.quant import operators
from tests.support.passes import rounded


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_blocks_of_rows_give_the_result_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr(operators, "_BLOCK", 40)
    torch.manual_seed(0)
    weight, x, bias = (
        torch.randn(11, 13) * torch.logspace(-3, 1, 11)[:, None],
        torch.randn(3, 13),
        torch.randn(11),
    )
    out = operators.quantized_linear(x, operators.quantize(weight, kind), kind, bias)
    torch.testing.assert_close(out, x @ rounded(weight, kind).T + bias)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_row_of_zeros_stays_zero_and_the_source_is_unchanged(kind):
    weight = torch.tensor([[0.0, 0.0], [3.0, -3.0]])
    values, scale = operators.quantize(weight, kind)
    torch.testing.assert_close(values.float() * scale[:, None], weight)
    assert weight.tolist() == [[0, 0], [3, -3]]
