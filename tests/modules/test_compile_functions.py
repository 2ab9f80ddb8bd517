"""`aotc.compile` on functions, methods and classes."""

import copy
import functools
import gc
import inspect
import io
import types
import weakref

import pytest
import torch
from torch import nn

import aotc
from tests.support.compiled_things import Decorated, Net, assert_same, rand, served
from tests.support.processes import run_without_compiler

pytestmark = pytest.mark.filterwarnings("ignore::aotc.FallbackWarning")
MODEL = Net().eval()
SCRIPT = """
    from tests.support.compiled_things import *
    model, decorated = Net().eval(), Decorated().eval()
    with torch.no_grad():
        for function, args in ((swish, ()), (predict, (model,)), (report, (model,))):
            assert_same(function, function.__wrapped__, *args, rand(given, 4))
        assert_same(Decorated.score, Decorated.score.__wrapped__, decorated, rand(given, 4))
        assert_same(decorated, lambda x: Net.forward(decorated, x), rand(given, 4))
    result = [served(each) for each in (swish, predict, report, decorated.score, decorated)]
"""


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def compiled(function):
    return aotc.compile(function, level=0)


def test_decorators_build_in_one_process_and_need_no_compiler_in_the_next():
    dynamo = ("torch._dynamo", "torch._inductor", "triton", "transformers")
    assert run_without_compiler(SCRIPT, 2, allowed=dynamo) == [[0, 1, 1]] * 5
    served_calls = [1, 1, 2, 1, 1]
    assert run_without_compiler(SCRIPT, 5) == [[count, 0, 0] for count in served_calls]


class Scaler:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, x):
        return x * self.gain


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu() + 1,
        torch.sigmoid,
        functools.partial(lambda model, x: model(x) * 2, MODEL),
        torch.no_grad()(lambda x: MODEL(x).relu()),
        Scaler(3.0),
        Scaler(3.0).__call__,
        MODEL.embed,
    ],
    ids=["lambda", "builtin", "partial", "global", "object", "method", "method of a module"],
)
def test_any_callable_is_compiled_whole(function):
    fast = compiled(function)
    for rows in (2, 3):
        assert_same(fast, function, rand(rows, 4))
    assert served(fast) == (1, 1, 1)
    assert_same(aotc.detach(fast), function, rand(2, 4))
    assert served(fast) == (1, 1, 1)


def test_a_function_keeps_its_signature_and_serves_several_dtypes():
    def scale(x, *, gain=2.0):
        return x * gain

    fast = aotc.compile(level=0)(scale)
    assert (fast.__name__, inspect.signature(fast)) == ("scale", inspect.signature(scale))
    for x in [rand(2, 4), rand(2, 4).double()] * 2:
        assert_same(fast, scale, x)
    assert_same(fast, scale, x=rand(3, 4), gain=2.0)
    assert served(fast) == (3, 2, 2)


def test_lambdas_do_not_share_code():
    functions = [lambda x: x + 1, lambda x: x + 2]
    for function in functions:
        fast = compiled(function)
        for rows in (2, 3):
            assert_same(fast, function, rand(rows, 4))


def test_a_function_follows_the_modules_that_it_closes_over():
    first, box = Net().eval(), types.SimpleNamespace(second=nn.Linear(3, 3).eval())

    def function(x):
        return box.second(first(x))

    fast = compiled(function)
    assert_same(fast, function, rand(2, 4))
    first.head.bias += 1
    assert_same(fast, function, rand(2, 4))
    first = Net().eval()
    assert_same(fast, function, rand(2, 4))
    box.second = nn.Linear(3, 3).eval()
    assert_same(fast, function, rand(2, 4))
    assert served(fast) == (3, 1, 1)


def test_each_module_that_is_passed_has_its_own_weights_and_can_be_freed():
    def function(x, model):
        return model(x).softmax(-1)

    fast, models = compiled(function), [Net().eval(), Net().eval(), nn.Linear(4, 2).eval()]
    for place in (0, 1, 2) * 2:
        assert_same(fast, function, rand(2, 4), model=models[place])
    assert served(fast) == (4, 2, 2)
    torch.save(models[0], saved := io.BytesIO())
    assert b"aotc." not in saved.getvalue()
    reference = weakref.ref(models.pop(1).head.weight)
    gc.collect()
    assert reference() is None


def test_a_function_that_stays_in_python_has_its_modules_compiled_only_for_itself():
    model, seen = Net().eval(), []

    def one(x):
        seen.append(len(x))
        return model(x)

    def other(x):
        seen.append(len(x))
        return model.embed(x)

    for function in (one, other):
        fast = compiled(function)
        for rows in (2, 3):
            assert_same(fast, function, rand(rows, 4))
        assert served(fast) == (1, 1, 1)
    assert seen == [2, 2, 3, 3] * 2


def test_a_function_trains_the_module_that_it_calls():
    def loss(model, x):
        return model(x).square().sum()

    fast, model = compiled(loss), Net()
    twin = copy.deepcopy(model)
    with torch.enable_grad(), pytest.warns(aotc.FallbackWarning, match="model is in training mode"):
        for _ in range(2):
            fast(model, rand(2, 4)).backward()
            loss(twin, rand(2, 4)).backward()
    torch.testing.assert_close(model.head.weight.grad, twin.head.weight.grad)
    assert served(fast) == (0, 2, 0)


def test_compiled_things_may_call_each_other():
    inner, eager = compiled(lambda x: x.tanh()), Net().eval()
    model = compiled(copy.deepcopy(eager))
    outer = compiled(lambda x: inner(model(x)) + 1)
    for rows in (2, 3):
        torch.testing.assert_close(outer(rand(rows, 4)), eager(rand(rows, 4)).tanh() + 1)
    assert served(outer) == (1, 1, 1)


def test_a_copy_runs_a_compiled_method_on_its_own_weights():
    model = Net().eval()
    model.embed = compiled(model.embed)
    model.embed(rand(2, 4))
    twin = copy.deepcopy(model)
    twin.body[0].bias += 1
    torch.testing.assert_close(twin.embed(rand(3, 4)), Net.embed(twin, rand(3, 4)))
    assert served(twin.embed) == (1, 1, 1)


def test_a_decorated_class_takes_the_bundle_that_record_made():
    class Doubled(Decorated):
        def forward(self, x):
            return super().forward(x) * 2

    with aotc.record(model := Decorated().eval(), level=0):
        model(rand(2, 4))
    for model, gain in ((Decorated().eval(), 1), (Doubled().eval(), 2)):
        for rows in (3, 4):
            torch.testing.assert_close(model(rand(rows, 4)), Net.forward(model, rand(rows, 4)) * gain)
        if gain == 1:
            assert served(model) == (2, 0, 0)
