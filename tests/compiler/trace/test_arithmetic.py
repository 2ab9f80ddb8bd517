"""Python's arithmetic on sizes and on values read from tensors, which must be Python's own."""

import math

import pytest
import torch

import aotc
from tests.support import plans
from tests.support.forwards import attach_whole, module_of
from tests.support.zoo import rand

FLOATS = [0.0, -0.0, 0.1, 1.0, -7.5, 1e300, math.inf, -math.inf, math.nan]


def assert_same(module, *args):
    """The same numbers of the same types, to the last bit and the sign of a zero, or the same error."""
    try:
        expected = type(module).forward(module, *args)
    except (ArithmeticError, ValueError) as error:
        with pytest.raises(type(error)):
            module(*args)
    else:
        assert repr(module(*args)) == repr(expected)


def number(value):
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)


def on_floats(self, x, y):
    p, q = x.item(), y.item()
    algebra = (p + 1e20) - 1e20, p - p, p * 0, p * 0.1 * 3, (p + q) * 3, p + q - p, -p, abs(p), p * -math.inf
    division = p // 3, p // 0.1, p % -2, p / 3 * 3
    order = p == p, p != p, p < q, p >= q, max(p, q), max(q, p), min(p, 1), p < math.inf, bool(p)
    return algebra, division, order, math.isnan(p), math.isfinite(q), torch.ones(2) * p


def may_raise(self, x, y):
    p, q = x.item(), y.item()
    return p / q * q, int(p), round(p), round(p, 1), math.floor(p), math.ceil(p), p**2, math.sqrt(abs(p))


def on_integers(self, x, y):
    n, k = x.item(), y.item()
    return n // k, n % k, n // -2, n % -3, n // 2 // 3, n / k * k, round(n, -1), n**2, 2**k, (n + 0.1) - n


@pytest.mark.parametrize(
    ("forward", "values"), [(on_floats, FLOATS), (may_raise, FLOATS), (on_integers, [0, 1, -1, 7, -26, 49])]
)
def test_arithmetic_on_data_is_pythons(forward, values, tmp_path):
    module = attach_whole(module_of(forward), (number(values[1]), number(values[3])), tmp_path)
    for x in values:
        for y in values:
            assert_same(module, number(x), number(y))


def test_float_arithmetic_on_sizes_is_pythons(tmp_path):
    def forward(self, x):
        n = x.shape[0]
        return (n + 1e20) - 1e20, n * 0.1 * 3, (n * 0.1 + 1) * 7, n // 0.1, x[: int(n * 0.5 + 0.5)].shape[0]

    module = attach_whole(module_of(forward), (rand(4),), tmp_path)
    for rows in range(1, 30):
        assert_same(module, rand(rows))


def test_a_branch_on_nan_goes_pythons_way_and_a_repeated_condition_is_one_branch(tmp_path):
    def forward(self, x):
        peak = x.max().item()
        if peak != peak:
            return x.new_zeros(int(x[1].item() * 2))
        x = x * 2 if peak * 2 > 1 else x
        return x + 1 if peak * 2 > 1 else x - peak

    outcome = plans.build(module_of(forward), (rand(2),), tmp_path, dynamic={"x": []})
    module = aotc.attach(module_of(forward), cache_dir=tmp_path)
    for first in (math.nan, 0.1, 3.0, math.inf):
        assert_same(module, torch.tensor([first, 0.5]))
    assert repr(plans.program(tmp_path, outcome)).count("Return(") == 3


def test_a_number_whose_type_depends_on_data_does_not_decide_a_dtype(tmp_path):
    module = module_of(lambda self, x: x.long() * max(x.sum().item(), 1))
    with pytest.raises(aotc.BuildError, match="an int for some data"):
        plans.build(module, (rand(4),), tmp_path)
