"""Parts of torch and Python that a trace would treat otherwise than eager code does."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aotc
from aotc.compiler.trace.calls import make_example, trace_call
from aotc.modules.signature import Signature
from tests.support import plans
from tests.support.forwards import attach_whole, module_of
from tests.support.zoo import rand

X = rand(4, 6)
FIXED = {"dynamic": {"x": []}}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def checkpointed(self, x):
    x = checkpoint(self.inner, x, use_reentrant=True, preserve_rng_state=False)
    return checkpoint(lambda x, gain: x * gain * self.gain, x, gain=2, use_reentrant=False)


def test_a_checkpointed_function_is_compiled_and_checked(tmp_path):
    module = attach_whole(module_of(checkpointed, inner=nn.Linear(6, 6), gain=3), (X,), tmp_path, **FIXED)
    torch.testing.assert_close(module(X), module.inner(X) * 6)
    module.gain = 4
    with pytest.raises(aotc.CacheMiss, match="gain"):
        module(X)


@pytest.mark.parametrize("backend", [torch.backends.cudnn, torch.backends.mkldnn], ids=["cudnn", "mkldnn"])
def test_a_forward_sees_a_backend_as_enabled_though_an_export_turns_it_off(backend, tmp_path, monkeypatch):
    module = attach_whole(
        module_of(lambda self, x: x * (2 if backend.enabled else 3)), (X,), tmp_path, **FIXED
    )
    torch.testing.assert_close(module(X), X * 2)
    monkeypatch.setattr(backend, "enabled", False)
    with pytest.raises(aotc.CacheMiss, match="enabled"):
        module(X)


@pytest.mark.parametrize("method", ["__mul__", "__rsub__"])
def test_a_patched_operator_is_noticed(method, tmp_path):
    module = attach_whole(module_of(lambda self, x: 1 - x * 2), (X,), tmp_path / "plain", **FIXED)
    own = vars(torch.Tensor).get(method)
    setattr(torch.Tensor, method, lambda one, other: one)
    try:
        with pytest.raises(aotc.CacheMiss, match=method):
            module(X)
        with pytest.raises(aotc.BuildError, match=method):
            plans.build(module, (X,), tmp_path / "patched", **FIXED)
    finally:
        setattr(torch.Tensor, method, own) if own else delattr(torch.Tensor, method)


def maps_a_child(self, x):
    print(end="")
    return self.last(torch.vmap(self.inner)(x))


@pytest.mark.filterwarnings("ignore:.*left in Python")
def test_a_child_that_its_parent_calls_under_vmap_stays_in_python(tmp_path):
    module = module_of(maps_a_child, inner=nn.Linear(6, 6), last=nn.Linear(6, 2))
    expected, outcome = module(X), plans.build(module, (X,), tmp_path, **FIXED)
    assert plans.places(outcome) == [["last"]] and "under vmap" in str(outcome.notes)
    torch.testing.assert_close(aotc.attach(module, cache_dir=tmp_path)(X), expected)


@functools.cache
def noise():
    return torch.randn(6)


class Settings:
    gain = 2


@functools.cache
def settings():
    return Settings()


@functools.lru_cache
def ramp(size):
    return torch.arange(size), size / 2


def assigns_data(self, x):
    self.weight.data = self.weight.clamp(max=0.5)
    return x * self.weight


LEFT = {
    "keeps random numbers": lambda self, x: x * noise(),
    "keeps an object": lambda self, x: x * settings().gain,
    "writes to a tensor that the cache of ramp": lambda self, x: x * ramp(6)[0].add_(1),
    "assigning to .data": assigns_data,
}


@pytest.mark.parametrize("reason", LEFT)
def test_a_forward_whose_state_a_plan_would_lose_stays_in_python(reason, tmp_path):
    with pytest.raises(aotc.BuildError, match=reason):
        plans.build(module_of(LEFT[reason], weight=nn.Parameter(torch.ones(6))), (X,), tmp_path, **FIXED)


def scales_data(self, x):
    steps, middle = ramp(6)
    self.weight.data *= middle
    return x * self.weight + steps


def test_a_pure_cached_function_and_a_write_through_data_are_compiled(tmp_path):
    ramp.cache_clear()
    module = attach_whole(module_of(scales_data, weight=nn.Parameter(torch.ones(6))), (X,), tmp_path, **FIXED)
    for gain in (3.0, 9.0):
        torch.testing.assert_close(module(X), X * gain + torch.arange(6))
        assert module.weight.eq(gain).all()


def test_a_step_names_its_submodule_plainly_under_a_parents_own_getattr():
    class Parent(nn.Module):
        def __getattr__(self, name):
            return (
                self.__dict__["old"][name]
                if name in self.__dict__.get("old", ())
                else super().__getattr__(name)
            )

        def forward(self, x):
            return self.blocks[0](x)

    parent = Parent()
    parent.blocks = nn.ModuleList([nn.Linear(6, 6)])
    graph = trace_call(parent, make_example(Signature.of(parent.forward), (X,), {}), X.device).graph
    assert [op.module for op in graph.ops()] == ["blocks.0"]
