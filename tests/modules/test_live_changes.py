"""What a program does to its model after `attach`, or during a build, is neither lost nor silent."""

import asyncio
import copy
import gc
import os
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import aotc
from aotc.api.recording import Printer
from aotc.cache.manifest import scan_manifests
from aotc.runtime.attach import newcomers
from cache_store import Store
from tests.support.compiled_things import Net, Noisy, assert_same, rand, served

pytestmark = pytest.mark.filterwarnings("ignore::aotc.FallbackWarning")
X = rand(2, 4)


@pytest.fixture(autouse=True)
def no_grad_or_wait(monkeypatch):
    monkeypatch.setattr(newcomers, "_SHARE", float("inf"))
    with torch.no_grad():
        yield


def pipeline():
    return types.SimpleNamespace(first=Net().eval(), more={"second": nn.Linear(4, 4).eval()})


def in_worker(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.no_grad()(function), *args).result()


def test_a_module_that_is_put_into_an_attached_holder_is_reported_and_the_old_one_freed():
    with aotc.record(pipe := pipeline(), level=0):
        pipe.first(pipe.more["second"](X))
    aotc.attach(pipe := pipeline()).more["second"](X)
    old = weakref.ref(pipe.more["second"].weight)
    pipe.more["second"] = nn.Linear(4, 4).eval()
    with pytest.warns(aotc.FallbackWarning, match="more.second was put in after attach"):
        pipe.first(X)
    gc.collect()
    assert old() is None
    pipe.third, pipe.step = Net().eval(), nn.ReLU()
    assert [reason.split()[0] for reason in aotc.stats(pipe)["fallbacks"]] == ["more.second", "third"]
    aotc.attach(pipe).more["second"](X)
    assert served(pipe) == (1, 0, 0)


def test_a_child_that_is_put_under_a_forward_in_python_is_reported():
    with aotc.record(model := Noisy().eval(), level=0):
        model(X)
    aotc.attach(model).head = nn.Linear(8, 3).eval()
    with pytest.warns(aotc.FallbackWarning, match="head was put in after attach"):
        model(X)


def test_compile_serves_a_module_that_is_put_in_and_one_that_was_taken_out_still_runs():
    pipe = aotc.compile(pipeline(), level=0)
    pipe.more["second"](X)
    eager, old = nn.Linear(4, 4).eval(), pipe.first
    pipe.more["second"], pipe.first = copy.deepcopy(eager), None
    assert_same(old, copy.deepcopy(old), X)
    assert_same(pipe.more["second"], eager, X)
    assert served(pipe) == (1, 2, 1)


def test_a_call_of_the_classs_forward_is_reported():
    aotc.build(model := Net().eval(), (X,), level=0)
    with pytest.warns(aotc.FallbackWarning, match=r"Net.forward\(module, ...\) bypasses"):
        Net.forward(aotc.attach(model), X)
    assert aotc.stats(model)["bypasses"] == 2


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.scale = 2.0
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        return super().forward(x) * self.scale + self.shift


@pytest.mark.parametrize("change", ["attribute", "state"])
def test_another_threads_change_during_a_build_stays(change, monkeypatch):
    eager = Scaled().eval()
    model = aotc.compile(copy.deepcopy(eager), level=0)

    def update():
        for each in (model, eager):
            if change == "attribute":
                each.scale = 3.0
            else:
                each.load_state_dict({name: torch.ones_like(t) for name, t in each.state_dict().items()})

    with monkeypatch.context() as patch:
        patch.setattr(Printer, "stage", lambda *_: in_worker(update))
        with pytest.warns(aotc.FallbackWarning, match="other threads"):
            in_worker(model, X)
    assert scan_manifests(Store(os.environ["AOTC_CACHE_DIR"]))[0] == []
    for _ in range(2):
        torch.testing.assert_close(in_worker(model, X), eager(X))
    assert served(model)[0] == 1


class Counting(Net):
    def __init__(self, most):
        super().__init__()
        self.seen, self.most, self.lock = 0, most, threading.Lock()

    def forward(self, x):
        with self.lock:
            self.seen = min(self.seen + 1, self.most)
        return super().forward(x)


@pytest.mark.parametrize(("most", "builds"), [(1, 1), (100, 0)])
def test_among_threads_only_a_call_that_changes_nothing_is_built(most, builds):
    model = aotc.compile(Counting(most).eval(), level=0)
    with pytest.warns(aotc.FallbackWarning, match="the state of Counting changed"):
        for _ in range(3):
            in_worker(model, X)
    assert (model.seen, aotc.stats(model)["builds"]) == (min(most, 3), builds)


def test_a_build_takes_nothing_from_an_iterator():
    class Feeding(Net):
        def forward(self, x, feed):
            return super().forward(x) + next(feed)

    feed = (number for number in range(9))
    with pytest.warns(aotc.FallbackWarning, match="iterator"):
        aotc.compile(Feeding().eval(), level=0)(X, feed)
    assert next(feed) == 1


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_async_forward_stays_one():
    class Waiting(Net):
        async def forward(self, x):
            return self.body(x)

    with pytest.raises(aotc.UsageError, match="async"):
        aotc.compile(Waiting.forward)
    model = aotc.compile(Waiting().eval(), level=0)
    with pytest.warns(aotc.FallbackWarning, match="forward is an async function"):
        results = [asyncio.run(model(X)) for _ in range(2)]
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_refused():
    with pytest.raises(aotc.UsageError, match="no forward that is written in Python"):
        aotc.compile(torch.jit.script(nn.Linear(4, 4)))


def test_a_key_that_is_not_in_the_source_is_not_in_the_bundle():
    class Summing(Net):
        def forward(self, parts):
            return sum(self.body(part) for part in parts.values())

    with aotc.record(model := Summing().eval(), level=0) as recording:
        model({"alice_smith": X, "o'brien": X + 1})
    assert "is pinned where parts[" in str(recording.result.builds[0].outcome.notes)
    files = [path for path in Path(os.environ["AOTC_CACHE_DIR"]).rglob("*") if path.is_file()]
    assert not any(word in path.read_bytes() for path in files for word in (b"alice", b"brien"))


@pytest.mark.parametrize("on_miss", ["error", "build"])
def test_stats_and_detach_reach_a_forward_that_has_been_wrapped(on_miss, tmp_path):
    model = Net().eval()
    aotc.build(model, (X,), cache_dir=tmp_path, level=0)
    expected, inner = aotc.attach(model, cache_dir=tmp_path, on_miss=on_miss)(X), model.forward
    model.forward = wrapper = lambda x: inner(x) * 2
    assert served(model) == (1, 0, 0)
    aotc.detach(model)
    assert vars(model).keys() - vars(Net()).keys() == {"forward"} and model.forward is wrapper
    before = inner.stats.snapshot()
    torch.testing.assert_close(model(X), expected * 2)
    torch.testing.assert_close(model.train()(X[None]), expected[None] * 2)
    assert inner.stats.snapshot() == before
    # The library takes its wrapper off again.
    model.eval().forward = inner
    torch.testing.assert_close(aotc.attach(model, cache_dir=tmp_path)(X), expected)
    assert served(model) == (1, 0, 0)
