"""A decoder's trace in its normal form computes what the traced function does."""

import pytest
import torch

from aotc.compiler.analysis.rows import mixing_op
from aotc.compiler.interpret import run_steps
from aotc.compiler.operators import base_name, mutated
from aotc.compiler.passes.normalize.normal_form import normalise
from aotc.compiler.trace.convert import convert
from aotc.errors import BuildError
from aotc.ir.plan import Piece, tensors_read
from aotc.ops.dispatch import find_op

CPU = torch.device("cpu")


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def normal_form(function):
    shapes = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(Calls(function), (torch.ones(7, 6),), dynamic_shapes=shapes, strict=False)
    graph = convert(program, ("x",), CPU, prefix="")
    normalise(graph)
    return graph


def fills_a_blank(x):
    out = x.new_empty(x.shape[0], 2, 8)
    out[..., :6].copy_(x[:, None])
    out[..., 6:] = x[:, :4].view(-1, 2, 2).double()
    return out


def reads_old_views_after_a_write(x):
    y = x.sin()
    left, right = y.chunk(2, 1)
    turned, before = y.view(-1, 3, 2).permute(1, 2, 0), right * 1
    right.pow_(2)
    turned[-1].mul_(3)
    y[:, 1::2] += left
    y.t()[2:4].zero_()
    y.unbind(1)[0].fill_(5)
    return torch.cat([left, right, before, turned[1].t()], 1)


def keeps_the_dtype_and_the_copied_value(x):
    narrow, source = x.half(), x.cos()
    narrow += source
    copy = torch.empty_like(x).copy_(source)
    source.add_(1)
    mask = x > 0
    mask &= source > 1.5
    return copy + source * mask + narrow.gt_(1) + narrow


def fills_by_a_mask(x):
    y = x.clone()
    y[x > 0] = torch.full((), 2.0)
    return y


def turns_pairs(x):
    turn = torch.polar(torch.ones_like(x[:, :3]), x[:, 3:]) * 1.5
    return torch.view_as_real(torch.view_as_complex(x.view(-1, 1, 3, 2)) * turn[:, None]).flatten(1)


@pytest.mark.parametrize(
    "function",
    [
        fills_a_blank,
        reads_old_views_after_a_write,
        keeps_the_dtype_and_the_copied_value,
        fills_by_a_mask,
        turns_pairs,
    ],
)
def test_writes_in_place_and_complex_numbers_are_removed_and_the_result_stays(function):
    graph, x = normal_form(function), torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
    ops = tuple(graph.ops())
    assert not [op for op in ops if mutated(op) or "empty" in base_name(op) or "complex" in base_name(op)]
    assert mixing_op(graph, ["s0"], "") is None
    piece = Piece(graph.inputs, ops, tuple(tensors_read(graph.steps[-1])))
    (result,) = run_steps(piece, {}, [x], CPU, lambda op: find_op(op.op))
    torch.testing.assert_close(result, function(x))


def writes_to_the_first_token(x):
    y = x.sin()
    y[0] = 0
    return y


@pytest.mark.parametrize("function", [writes_to_the_first_token, lambda x: x.add_(1)])
def test_a_write_to_some_tokens_or_to_an_input_is_refused(function):
    with pytest.raises(BuildError, match="writes in place"):
        normal_form(function)
