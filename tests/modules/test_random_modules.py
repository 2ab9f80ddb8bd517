"""Random small modules with cuts and branches, against eager over random sizes and layouts."""

import tempfile

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aotc
from tests.support import plans
from tests.support.zoo import layouts, rand

pytestmark = pytest.mark.filterwarnings("ignore:.*empty tensor")


def in_place(module, x, early):
    x = x + 1
    x[:, ::2].mul_(early.max().item())
    return x


def on_data(module, x, early):
    return x.cos() if x.sum() > 0 else x * 0.5 + early


STEPS = {
    "linear": lambda module, x, early: module.linear(x).tanh(),
    "residual": lambda module, x, early: x + early,
    "centre": lambda module, x, early: x - x.mean(0),
    "view": lambda module, x, early: x.t().contiguous().view(2, 3, -1).flip(0).flatten(0, 1).t(),
    "size": lambda module, x, early: x / x.shape[0],
    "factor": lambda module, x, early: x / (x.abs().max().item() + 1),
    "bound": lambda module, x, early: x + x[: int((early[:, 0] > 0).sum())].sum(0),
    "mask": lambda module, x, early: x + x[early[:, 1] > 0].sum(0),
    "attention": lambda module, x, early: F.scaled_dot_product_attention(x[None], early[None], x[None])[0],
    "in place": in_place,
    "branch on data": on_data,
    "branch on size": lambda module, x, early: x.sin() if x.shape[0] > 5 else -x,
}


class Random(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.linear, self.steps = nn.Linear(6, 6), [STEPS[name] for name in names]

    def forward(self, x):
        early = x.sin()
        for step in self.steps:
            x = step(self, x, early)
        return x, early


def modules(most):
    names = st.lists(st.sampled_from(sorted(STEPS)), min_size=2, max_size=most)
    return names.filter(lambda chosen: chosen.count("branch on data") < 3)


CALLS = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 4)), min_size=4, max_size=6)


@torch.no_grad()
def check(names, calls, level):
    torch.manual_seed(0)
    module = Random(names).eval()
    with tempfile.TemporaryDirectory() as cache:
        assert plans.places(plans.build(module, (rand(4, 6),), cache, level)) == [[""]]
        aotc.attach(module, cache_dir=cache)
    for rows, layout in calls:
        x = layouts(rows)[layout]
        torch.testing.assert_close(module(x), Random.forward(module, x), atol=1e-4, rtol=1e-4)
    assert sum(aotc.stats(module)["calls"].values()) == len(calls)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(modules(5), CALLS)
def test_random_modules_equal_eager(names, calls):
    check(names, calls, level=0)


@pytest.mark.compiled
@settings(max_examples=3, derandomize=True, deadline=None, database=None)
@given(modules(3), CALLS)
def test_random_modules_equal_eager_when_compiled(names, calls):
    check(names, calls, level=1)
