"""Which tensors are one object or share memory, and what a forward may ask of their layout."""

import contextlib
import copy
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aotc
from aotc.runtime.execute import replay
from aotc.runtime.execute.executor import Executor, Setting
from aotc.runtime.rank import Rank
from tests.support import plans
from tests.support.capture import Capturing
from tests.support.forwards import attach_whole, module_of
from tests.support.zoo import layouts, rand

FIXED = {"dynamic": {"x": []}}


@pytest.fixture(autouse=True)
def no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def outcome(module, forward, x):
    """All that a caller can see of a call: which tensors are one, and their values as each is written to."""
    held = [*forward(x), x, module.weight]
    seen = [[one is other for one, other in itertools.combinations(held, 2)], [t.clone() for t in held]]
    with torch.no_grad():
        for number, tensor in enumerate(held):
            tensor[(-1,) * tensor.dim()] = 100 + number
            seen.append([t.clone() for t in held])
    return seen


def assert_as_eager(module, make_x):
    eager = copy.deepcopy(module)
    torch.manual_seed(1)
    expected = outcome(eager, eager, make_x())
    torch.manual_seed(1)
    torch.testing.assert_close(outcome(module, module, make_x()), expected, atol=1e-4, rtol=1e-4)


def views_of_what_was_given(self, x):
    first, second = x.chunk(2, 1)
    views = x, x.float(), x.detach(), first, second.t()[1], F.dropout(x, training=False), x.view_as(x)
    either = x.contiguous(), x.t().contiguous(), x.reshape(-1), x.t().flatten()
    return *views, *either, self.weight, self.weight.T, x.clone(), first.sin()


def views_of_results(self, x):
    y = F.linear(x, self.weight).relu_()
    head = y[:, :3]
    y[0].mul_(head.max().item())
    other = F.linear(x, self.weight).t().sin()
    return y, y, head, y.flatten(), y.t().flatten(), y.clone(), head.cos(), other.t().view(-1), other[1]


def views_beside_writes(self, x):
    row, turned = x[0], self.weight.t()
    x.contiguous().add_(1)
    x.t().reshape(-1).mul_(2)
    return row, self.weight.add_(x[0]), turned, x.t().contiguous(), row * 2


def views_on_each_side(self, x):
    y = F.linear(x, self.weight)
    if y.sum() > 0:
        return y, y[1], x[1]
    return y[:, 1], y[1], x.sin()


def windows(self, x):
    y = F.linear(x, self.weight).t() * 2
    peak = y.max().item()
    return x.as_strided((2, 2), (2, 1)), (y * peak).as_strided((3, 2), (2, 1), 1) + 1


FORWARDS = [views_of_what_was_given, views_of_results, views_beside_writes, views_on_each_side, windows]
LAYOUTS = [0, 1, 2, 4]  # An expanded tensor cannot be written to.


class Device(Capturing):
    def on_default_stream(self):
        return True


def bind_with_graphs(rank, name, weights, ops, **options):
    setting = Setting(rank.device, rank.artifact, rank.stats, range(100))
    return Executor(
        rank.program(name), weights, ops, setting, replay.Replayer(Device(rank.device), rank.stats)
    )


def with_weight(forward):
    return module_of(forward, weight=nn.Parameter(rand(6, 6)), history=[1])


def assert_as_eager_in_each_layout(module):
    for layout in LAYOUTS:
        module.weight.normal_()
        assert_as_eager(module, lambda layout=layout: layouts(4)[layout])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("forward", FORWARDS)
def test_results_share_memory_as_eagers_do(forward, tmp_path, monkeypatch):
    module = attach_whole(with_weight(forward), (rand(4, 6),), tmp_path, **FIXED)
    assert_as_eager_in_each_layout(module)
    monkeypatch.setattr(Rank, "bind", bind_with_graphs)
    assert_as_eager_in_each_layout(aotc.attach(module, cache_dir=tmp_path))
    assert aotc.stats(module)["graph_replays"] > 0


@pytest.mark.compiled
def test_compiled_results_share_memory_as_eagers_do(tmp_path):
    module = attach_whole(with_weight(views_of_results), (rand(4, 6),), tmp_path, level=1, **FIXED)
    assert_as_eager_in_each_layout(module)


def test_a_result_is_the_same_object_with_gradients_on(tmp_path):
    def forward(self, x):
        y = x @ self.weight
        return y, y, y[0], x, self.weight

    module, x = attach_whole(with_weight(forward), (rand(4, 6),), tmp_path), rand(3, 6)
    with torch.enable_grad():
        y, again, row, given, weight = module(x)
        row.zero_()
    assert y is again and given is x and weight is module.weight and not y[0].any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_container_that_is_returned_as_it_came_is_the_same_object(mode, tmp_path):
    def forward(self, x, state):
        return x @ self.weight, state, state["seen"], list(state["seen"])

    x, state = rand(4, 6), {"gain": float("nan"), "seen": [rand(2)]}
    module = attach_whole(with_weight(forward), (x, state), tmp_path, dynamic={"x": [], "state": []})
    with mode():
        _, whole, inner, copied = module(x, state)
    assert whole is state and inner is state["seen"] and copied is not inner and copied[0] is inner[0]


def test_an_argument_may_be_a_view_of_a_buffer_that_is_written_to(tmp_path):
    def forward(self, x):
        early = x.t()
        before = x.sin()
        self.weight.add_(before.sum())
        return early * 2, x.cos()

    module = attach_whole(with_weight(forward), (rand(4, 6),), tmp_path, **FIXED)
    eager = copy.deepcopy(module)
    torch.testing.assert_close(module(module.weight[:4]), eager(eager.weight[:4]))


def writes_through_a_reshape(self, x):
    y = x * 2
    y.reshape(-1).add_(1)
    return (y,)


ASKS_LAYOUT = {
    "is_contiguous": lambda self, x: (x * (2 if x.is_contiguous() else 3),),
    "generator": lambda self, x: (x * sum(2 if t.is_contiguous() else 3 for t in [x]),),
    "stride": lambda self, x: (x * x.sin().stride(0),),
    "reshape": writes_through_a_reshape,
}


@pytest.mark.parametrize("name", ASKS_LAYOUT)
def test_what_depends_on_layout_is_compiled_for_the_examples_and_runs_in_python_for_others(name, tmp_path):
    module = attach_whole(with_weight(ASKS_LAYOUT[name]), (rand(6, 4).t(),), tmp_path, **FIXED)
    with pytest.warns(aotc.FallbackWarning, match="strides of x"):
        assert_as_eager_in_each_layout(module)
    assert aotc.stats(module)["calls"] == {"dynamic": 3}


def test_a_question_about_a_result_follows_the_layout_of_the_weights(tmp_path):
    module = with_weight(lambda self, x: (x * (self.weight * 2).stride(0),))
    attach_whole(module, (rand(4, 6),), tmp_path, **FIXED)
    assert_as_eager(module, lambda: rand(4, 6))
    module.weight.data = module.weight.data.t()
    with pytest.warns(aotc.FallbackWarning, match="strides of weight"):
        assert_as_eager(module, lambda: rand(4, 6))


def tagged():
    x = rand(4, 6)
    x.gain = 3
    return x


ASKS_MORE = {
    "requires_grad": (lambda self, x: x * (2 if x.requires_grad else 3), lambda: rand(4, 6).requires_grad_()),
    "gain": (lambda self, x: x * getattr(x, "gain", 2), tagged),
    "Parameter": (lambda self, x: x * isinstance(x, nn.Parameter), lambda: nn.Parameter(rand(4, 6), False)),
    "gradients are on": (lambda self, x: x * (x @ self.weight).requires_grad, lambda: rand(4, 6)),
}


@pytest.mark.parametrize("named", ASKS_MORE)
def test_another_answer_to_a_question_about_a_tensor_runs_in_python(named, tmp_path):
    forward, make_x = ASKS_MORE[named]
    module, plain, x = (
        attach_whole(with_weight(forward), (rand(4, 6),), tmp_path, **FIXED),
        rand(4, 6),
        make_x(),
    )
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(module(plain), forward(module, plain))
    mode = torch.enable_grad() if named == "gradients are on" else contextlib.nullcontext()
    with mode, pytest.warns(aotc.FallbackWarning, match=named):
        torch.testing.assert_close(module(x), forward(module, x))


def test_a_module_loaded_with_no_source_refuses_a_layout_that_it_would_get_wrong(tmp_path):
    key = plans.build(module_of(ASKS_LAYOUT["is_contiguous"]), (rand(4, 6),), tmp_path, **FIXED).manifest.key
    with pytest.raises(aotc.InputMismatch, match="depends on the strides of x"):
        aotc.load(key=key, cache_dir=tmp_path, weights={})(rand(6, 4).t())


ASKS_IDENTITY = {
    "is": lambda self, q, k, v: q + (k is v) + 2 * (q.to(q.dtype) is k) + k * v,
    "id": lambda self, q, k, v: q + (id(k) == id(v)) + k * v,
    "hash": lambda self, q, k, v: q + len({q, k}) + k * v,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ASKS_IDENTITY)
def test_one_tensor_passed_twice_is_one_tensor(name, tmp_path):
    forward, tensors = ASKS_IDENTITY[name], [rand(4, 6) for _ in range(3)]
    fixed = {"q": [], "k": [], "v": []}
    module = attach_whole(module_of(forward), (tensors[0],) * 3, tmp_path, dynamic=fixed)
    for call in itertools.product(tensors, repeat=3):
        torch.testing.assert_close(module(*call), forward(module, *call))


def test_a_forward_that_never_compares_its_arguments_is_traced_once(tmp_path):
    x = rand(4, 6)
    outcome = plans.build(module_of(lambda self, x, y: x + y), (x, x), tmp_path, dynamic={"x": [], "y": []})
    assert [variant.assumptions for variant in plans.program(tmp_path, outcome).variants] == [()]


def appends(self, x, seen):
    seen.append(x)
    return x * 2


UNKNOWABLE = {
    "storage_offset": lambda self, x, seen: x + x.storage_offset(),
    "_base": lambda self, x, seen: x * (x._base is None),
    "one of the module's tensors": lambda self, x, seen: x * (x is self.weight),
    "a list or dict of the module's": lambda self, x, seen: (x * 2, self.history),
    "made a copy": lambda self, x, seen: x * (x.contiguous() is x),
    "changes a list, dict or dataclass that it is given": appends,
}


@pytest.mark.parametrize("reason", UNKNOWABLE)
def test_what_no_check_can_settle_is_not_compiled(reason, tmp_path):
    with pytest.raises(aotc.BuildError, match=reason):
        plans.build(with_weight(UNKNOWABLE[reason]), (rand(4, 6), []), tmp_path)
