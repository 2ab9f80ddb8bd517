"""The comparison of code with its steps, with Python functions standing in for right and wrong code."""

import pytest
import torch

from aotc.compiler.check.repeated import BLOCK, repeated
from aotc.compiler.check.sizes import trial_sizes
from aotc.compiler.check.trials import Candidate, NoValidInputs, Wrong, check_piece
from aotc.ir.plan import Const, Piece, Sym, TensorType
from tests.support.pieces import op

CPU = torch.device("cpu")


def piece_of(*steps, **inputs):
    types = {name: TensorType(tuple(shape), dtype) for name, (dtype, *shape) in inputs.items()}
    return Piece(types, steps, steps[-1].out)


def check(piece, code, guards=(), **sizes):
    """Checks `code`, and gives the inputs that it was called with."""
    calls = []

    def run(tensors):
        calls.append(tensors)
        return [code(*tensors)]

    check_piece(Candidate(piece, sizes, guards, (), run), CPU)
    return calls


def linear(dtype, *more):
    steps = (op("linear.default", "y", "%x", "%weight"), *more)
    return piece_of(*steps, x=(dtype, "n", 256), weight=(dtype, 300, 256))


def with_last(tensor, value):
    tensor.view(-1)[-1] = value
    return tensor


FAULTS = {
    "dtype": (lambda y: y.double(), "is float64"),
    "shape": (lambda y: y[:, 1:], r"should be \w+\[1, 300\]"),
    "one element": (lambda y: with_last(y, 9.0), "wrong in 1 of 300 elements, such as 9 for"),
    "NaN": (lambda y: with_last(y, torch.nan), "such as nan"),
    "only size 1": (lambda y: -y if len(y) == 1 else y, "at n=1, "),
    "only a long odd size": (lambda y: y.flip(0) if len(y) > 16 and len(y) % 2 else y, "at n=19, "),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_and_described(fault, dtype):
    change, words = FAULTS[fault]
    with pytest.raises(Wrong, match=words):
        check(linear(dtype), lambda x, weight: change(x @ weight.T))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_sums_in_another_order_pass(dtype):
    calls = check(linear(dtype), lambda x, w: (x.double().flip(1) @ w.double().flip(1).T).to(x.dtype))
    assert [len(x) for x, _ in calls] == [1, 3, 19, 131]


def test_float32_worked_out_in_16_bits_fails():
    with pytest.raises(Wrong):
        check(linear("float32"), lambda x, weight: x.half().float() @ weight.T)


def test_integers_and_booleans_are_compared_exactly():
    scaled = piece_of(op("mul.Tensor", "y", "%x", 10**9), x=("int64", "n"))
    check(scaled, lambda x: x * 10**9)
    with pytest.raises(Wrong):
        check(scaled, lambda x: x * 10**9 + 1)
    steps = op("mul.Tensor", "y", "%x", 10.1), op("to.dtype", "z", "%y", Const("dtype", "int64"))
    with pytest.raises(Wrong):
        check(piece_of(*steps, x=("bfloat16", "n", 64)), lambda x: (x.float() * 10.1).long())
    with pytest.raises(Wrong):
        check(linear("float32", op("gt.Scalar", "z", "%y", 0)), lambda x, weight: x @ weight.T > 0.01)


def test_a_tie_that_rounding_decides_may_fall_either_way_but_no_other_choice_may():
    piece = linear("bfloat16", op("argmax.default", "best", "%y", 1))
    calls = check(piece, lambda x, weight: (x.float() @ weight.float().T).argmax(1))
    assert any(((x.float() @ w.float().T).argmax(1) != (x @ w.T).argmax(1)).any() for x, w in calls)
    with pytest.raises(Wrong):
        check(piece, lambda x, weight: (x @ weight.T)[:, :280].argmax(1))


def test_fixed_sizes_are_tried_with_several_seeds_and_the_same_ones_each_time():
    first, second = (check(linear("float32"), lambda x, weight: x @ weight.T, n=4) for _ in range(2))
    assert [len(x) for x, _ in first] == [4, 4, 4] and not torch.equal(first[0][0], first[1][0])
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_indices_are_varied_and_in_range_also_after_arithmetic():
    steps = op("add.Tensor", "moved", "%ids", 2), op("embedding.default", "rows", "%table", "%moved")
    piece = piece_of(*steps, ids=("int64", "n"), table=("float32", 20, 4))
    ids, _ = check(piece, lambda ids, table: table[ids + 2])[-1]
    assert ids.min() >= 0 and ids.max() < 18 and len(ids.unique()) > 8


def test_a_divisor_is_never_zero():
    piece = piece_of(op("remainder.Tensor", "z", "%x", "%y"), x=("int64", "n", 99), y=("int64", "n", 99))
    assert all(y.all() for _, y in check(piece, torch.remainder))


def test_variances_are_made_positive_so_that_nan_hides_no_fault():
    steps = (
        op("sqrt.default", "sd", "%variance"),
        op("div.Tensor", "z", "%x", "%sd"),
        op("sum.default", "s", "%z"),
    )
    piece = piece_of(*steps, x=("float32", "n", 16), variance=("float32", 16))
    with pytest.raises(Wrong):
        check(piece, lambda x, variance: 2 * (x / variance.sqrt()).sum())


def test_a_piece_that_needs_large_sizes_gets_them():
    piece = piece_of(op("max_pool2d.default", "y", "%x", (20, 20)), x=("float32", 1, "h", "w"))
    assert len(check(piece, lambda x: torch.max_pool2d(x, 20))) == 2


def test_a_piece_that_takes_no_input_is_not_called_checked():
    piece = piece_of(op("view.default", "y", "%x", (Sym("n"), 7)), x=("float32", "n", 4))
    with pytest.raises(NoValidInputs, match=r"aten\.view\.default raised"):
        check(piece, lambda x: x)


def test_sizes_are_the_nearest_that_meet_the_guards():
    guards = [("eq", ("mod", "h", 32), 0), ("le", "n", 40)]
    found = trial_sizes(["n", "h"], guards, {})
    assert found[:3] == [{"n": 1, "h": 32}, {"n": 3, "h": 32}, {"n": 19, "h": 32}]
    assert all(sizes["n"] <= 40 and sizes["h"] % 32 == 0 for sizes in found)


def test_a_weight_larger_than_memory_repeats_one_block():
    block = torch.randn(BLOCK)
    weight = repeated(block, (1 << 17, 1 << 16), CPU)  # 32 GiB
    last = weight.numel() - 1
    assert weight.is_contiguous() and weight[-1, -1] == block[last % BLOCK] and weight[0, 5] == block[5]
