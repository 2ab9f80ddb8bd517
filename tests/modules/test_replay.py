"""The logic around CUDA graphs, on the CPU, with a stand-in that records operators and replays them."""

import pytest
import torch

import aotc
from aotc.runtime.execute import replay
from aotc.runtime.execute.executor import Executor, Setting
from aotc.runtime.rank import Rank
from tests.support import plans
from tests.support.capture import Capturing
from tests.support.zoo import CASES, Scaled, compare, rand

pytestmark = pytest.mark.filterwarnings("ignore:.*empty tensor")


class Device(Capturing):
    def on_default_stream(self):
        return True


@pytest.fixture(autouse=True)
def graphs_at_every_size(monkeypatch):
    def bind(rank, name, weights, ops, **options):
        setting = Setting(rank.device, rank.artifact, rank.stats, range(100))
        replayer = replay.Replayer(Device(rank.device), rank.stats)
        return Executor(rank.program(name), weights, ops, setting, replayer)

    monkeypatch.setattr(Rank, "bind", bind)


def attached(name, cache):
    plans.build(CASES[name].module(), CASES[name].examples(), cache)
    return aotc.attach(CASES[name].module(), cache_dir=cache)


# Of the four calls of "size", three take the side whose sizes depend on data, which has no graph.
@pytest.mark.parametrize(
    ("name", "replays"), [("two reads", 10), ("size", 1), ("in place", 6), ("lookup", 2)]
)
def test_replayed_results_equal_eagers(name, replays, tmp_path):
    module = attached(name, tmp_path)
    compare(CASES[name], module, CASES[name].module())
    assert aotc.stats(module)["graph_replays"] == replays


@torch.no_grad()
def test_a_graph_follows_its_scalars_and_the_number_of_graphs_is_capped(tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "MAX_GRAPHS", 3)
    module = attached("factor", tmp_path)
    inputs = [rand(rows, 6) * scale for rows in (4, 5) for scale in (1, 9, 0.1)]
    results = [module(x) for x in inputs]
    torch.testing.assert_close(results, [Scaled.forward(module, x) for x in inputs])
    stats = aotc.stats(module)
    assert (stats["graph_captures"], stats["graph_replays"], stats["steps_past_graph_cap"]) == (3, 9, 3)


@torch.no_grad()
def test_a_replay_follows_weights_that_were_loaded_replaced_or_moved(tmp_path):
    module, x = attached("factor", tmp_path), rand(4, 6)
    for change in (
        lambda: None,
        lambda: module.load_state_dict(Scaled().state_dict()),
        lambda: module.load_state_dict(Scaled().state_dict(), assign=True),
        lambda: module.to(torch.bfloat16).to(torch.float32),
    ):
        change()
        torch.testing.assert_close(module(x), Scaled.forward(module, x))
    assert aotc.stats(module)["graph_replays"] == 8


class Centred(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_a_module_that_reduces_over_the_batch_is_never_padded_to_a_captured_size(tmp_path):
    plans.build(Centred().eval(), (rand(4, 6),), tmp_path)
    module = aotc.attach(Centred().eval(), cache_dir=tmp_path)
    assert module(torch.full((4, 6), torch.nan)).isnan().all()
    for x in (rand(3, 6), rand(4, 6)):
        torch.testing.assert_close(module(x), x - x.mean(0))
    assert aotc.stats(module)["graph_replays"] == 3
