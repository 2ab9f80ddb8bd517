"""Things that people write in a forward, each of which a trace would lose or misread."""

import collections
import enum
import os
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import aotc
from aotc.compiler.cut_kinds import NO_CODE
from aotc.ir.plan import Op
from tests.support import habits, plans
from tests.support.forwards import module_of
from tests.support.zoo import rand


class Mode(enum.IntEnum):
    FAST = 1


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def attached(cache, forward, example=None, **attributes):
    module = module_of(forward, **attributes)
    plans.build(module, example or (rand(4, 6),), cache)
    return aotc.attach(module, cache_dir=cache)


def assert_eager(module, *args):
    torch.testing.assert_close(module(*args), type(module).forward(module, *args))


def warns(self, x):
    warnings.warn("old", DeprecationWarning, stacklevel=1)
    return x * 2


SERVED = {
    "comparison in place": lambda self, x: (x * 2).gt_(0),
    "scan in place": lambda self, x: (x * 3).int().cumsum_(0),
    "data and T": lambda self, x: x.data @ self.weight.T + self.weight.data[:, 0],
    "numpy scalar": lambda self, x: x / self.scale / np.sqrt(6),
    "branch in a generator": lambda self, x: sum(t * 2 if t.sum() > 0 else -t for t in (x.abs(), -x.abs())),
    "enum": lambda self, x: x.sum(Mode.FAST),
}


@pytest.mark.parametrize("name", SERVED)
def test_the_result_is_eagers(name, tmp_path):
    module = attached(tmp_path, SERVED[name], weight=nn.Parameter(rand(3, 6)), scale=np.sqrt(2.0))
    module.weight.add_(1)
    assert_eager(module, rand(5, 6))


@pytest.mark.filterwarnings("ignore:old")
def test_a_new_global_is_no_change(tmp_path, monkeypatch):
    module = attached(tmp_path, warns)
    monkeypatch.setitem(globals(), "UNREAD", 1)
    assert_eager(module, rand(5, 6))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, gain: x * torch.tensor([gain]),
        lambda self, x, gain: x[0, 0] * torch.as_tensor(gain * 2),
        lambda self, x, gain: (x * 2, gain + 1),
        lambda self, x, gain: x[: len(range(int(gain)))] * torch.tensor([gain]),
    ],
)
def test_a_numpy_float_that_the_code_can_tell_from_a_float_runs_in_python(tmp_path, forward):
    module, x = attached(tmp_path, forward, (rand(4, 6), 2.0)), rand(4, 6)
    assert_eager(module, x, 2.0)
    with pytest.warns(aotc.FallbackWarning, match="gain is a float64"):
        assert repr(module(x, np.float64(2))) == repr(forward(module, x, np.float64(2)))


def test_a_numpy_float_argument_is_a_float(tmp_path):
    module = attached(tmp_path, lambda self, x, gain: x * gain, (rand(4, 6), np.float64(2)))
    assert_eager(module, rand(5, 6), np.float64(2))


@pytest.mark.parametrize("forward", [habits.asserts_a_float, habits.asserts_a_count, habits.asserts_a_size])
def test_an_assert_is_checked_on_every_call(forward, tmp_path):
    if forward is habits.asserts_a_float and torch.__version__ < "2.13":
        pytest.skip("this torch cannot export it, so it stays in Python")
    module = attached(tmp_path, forward, (torch.ones(4, 6),))
    assert_eager(module, torch.ones(6, 6))
    with pytest.raises((RuntimeError, aotc.InputMismatch), match=r"assert|built for"):
        module(torch.full((3, 6), 5.0))


def reads_much(self, x):
    x = x * self.training_scale * self.gains[Mode.FAST].value * self.recent[0] * self.root
    return x * float(os.environ.get("HABIT_GAIN", "1")) + (1 if self.options.training else 0)


CHANGES = {
    "training_scale": lambda m, patch: setattr(m, "training_scale", 3),
    "options.training": lambda m, patch: setattr(m.options, "training", True),
    "gains": lambda m, patch: setattr(m.gains[Mode.FAST], "value", 3),
    "recent": lambda m, patch: m.recent.appendleft(3),
    "root": lambda m, patch: setattr(m, "root", np.float32(3)),
    "HABIT_GAIN": lambda m, patch: patch.setenv("HABIT_GAIN", "3"),
}


@pytest.mark.parametrize("named", CHANGES)
def test_a_change_to_what_was_read_is_named(named, tmp_path, monkeypatch):
    module = attached(
        tmp_path,
        reads_much,
        training_scale=2,
        options=types.SimpleNamespace(training=False),
        gains={Mode.FAST: types.SimpleNamespace(value=2)},
        recent=collections.deque([2]),
        root=np.float32(2),
    )
    assert_eager(module, rand(5, 6))
    CHANGES[named](module, monkeypatch)
    with pytest.raises(aotc.CacheMiss, match=named):
        module(rand(5, 6))


def test_hooks_present_at_build_serve_another_instance_with_the_same(tmp_path):
    def hooked(gain):
        net = nn.Sequential(nn.Linear(6, 6)).eval()
        net[0].register_forward_hook(lambda module, args, result: result * gain)
        return net

    plans.build(hooked(2), (rand(4, 6),), tmp_path)
    assert_eager(aotc.attach(hooked(2), cache_dir=tmp_path), rand(5, 6))
    with pytest.raises(aotc.CacheMiss, match="_forward_hooks"):
        aotc.attach(hooked(3), cache_dir=tmp_path)


def autocasts(self, x):
    with torch.autocast("cpu"):
        inner = self.inner(x)
    return self.outer(inner.float())


def differentiates(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.inner(x).square().sum(), x)
    return self.outer(slope)


@pytest.mark.parametrize("forward", [autocasts, differentiates])
def test_a_child_under_autocast_or_autograd_stays_in_python(forward, tmp_path):
    module, x = attached(tmp_path, forward, inner=nn.Linear(6, 6), outer=nn.Linear(6, 6)), rand(5, 6)
    torch.testing.assert_close(module(x), forward(module, x))
    assert aotc.stats(module)["calls"] == {"dynamic": 2}


REFUSED = {
    "(?i)numpy": (lambda self, x: x + torch.from_numpy(self.table), {}),
    "defaultdict": (lambda self, x: collections.defaultdict(list, y=x * 2), {}),
    "mode is a Mode": (lambda self, x, mode: x * 2, {"mode": Mode.FAST}),
    "order": (lambda self, **parts: torch.cat(list(parts.values())), {"y": rand(4, 6)}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_trace_would_get_wrong_is_not_compiled(reason, tmp_path):
    forward, more = REFUSED[reason]
    with pytest.raises(aotc.BuildError, match=reason):
        plans.build(module_of(forward, table=np.ones(6)), {"x": rand(4, 6), **more}, tmp_path)


def test_operators_with_no_native_code_are_cuts(tmp_path):
    def forward(self, x):
        return torch.fft.rfft(self.rnn(x)[0]).abs().sin(), torch.linalg.det(x.T @ x), torch.linalg.norm(x)

    module = module_of(forward, rnn=nn.GRU(6, 6))
    steps = plans.program(tmp_path, plans.build(module, (rand(7, 6),), tmp_path)).variants[0].steps
    cuts = {step.op.split(".")[1] for step in steps if isinstance(step, Op) and step.cut == NO_CODE}
    assert cuts == {"gru", "fft_rfft", "abs", "linalg_det"}
    assert_eager(aotc.attach(module, cache_dir=tmp_path), rand(7, 6))


def test_another_default_dtype_is_written_into_the_plan_and_is_a_miss_elsewhere(tmp_path):
    module = module_of(lambda self, x: x + torch.ones(6) / 3)
    torch.set_default_dtype(torch.float64)
    try:
        outcome = plans.build(module, (rand(4, 6).float(),), tmp_path)
    finally:
        torch.set_default_dtype(torch.float32)
    loaded = aotc.load(key=outcome.manifest.key, cache_dir=tmp_path, weights={})
    assert loaded(rand(5, 6)).dtype == torch.float64
    with pytest.raises(aotc.CacheMiss, match="default_dtype"):
        aotc.attach(module, cache_dir=tmp_path)
