"""What a recurrent layer gets by default, and what a build says of a faulty one."""

import pytest
import torch

from aotc.compiler.graph import Graph
from aotc.compiler.passes.stateful import number_cuts
from aotc.errors import BuildError, Error
from aotc.ir.plan import Op, Ref, TensorType
from aotc.ir.specs.stored import StoredSpec
from aotc.layers.layout import Span
from aotc.layers.recurrent import RecurrentLayer, Sequences
from aotc.layers.table import LAYERS, read_layers


class Total(RecurrentLayer):
    """A running sum from 1, times a weight."""

    arguments = "Tensor x, Tensor weight"

    def initial_state(self, x, weight):
        return x.new_ones(x.shape[1])

    def decode(self, states, x, weight):
        return (states + x) * weight, states + x


def graph_of(x, weight):
    types = {"x": x, "weight": weight, "y": x}
    op = Op("aotc.total.default", (Ref("x"), Ref("weight")), ("y",), module="mixer")
    return Graph({}, {"x": x}, [op], types, {})


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(LAYERS, "total", f"{__name__}:Total")


def test_a_step_continues_some_sequences_and_starts_others():
    x, weight = torch.arange(12.0).view(6, 2), torch.tensor([2.0, 3.0])
    states = torch.tensor([0.0, 10.0, 20.0, torch.nan])[:, None].repeat(1, 2)
    prompts = [Span(1, 2, 7, 1, None), Span(3, 3, 0, 3, None)]
    out = Total().run(Sequences([None, states], torch.tensor([2]), prompts), x, weight, 1)
    sums = torch.cat([20 + x[:1], 10 + x[1:3].cumsum(0), 1 + x[3:].cumsum(0)])
    assert torch.equal(out, sums * weight)
    assert torch.equal(states[1:], sums[[2, 0, 5]])


def test_a_cut_is_numbered_and_its_state_recorded():
    graph = graph_of(TensorType(("n", 5), "float16"), TensorType((5,), "float16"))
    graph.steps *= 2
    [(layer, specs)] = read_layers(number_cuts(graph, {})).values()
    assert [op.args[-1] for op in graph.steps] == [0, 1]
    assert [layer.footprint(spec).sequence_bytes for spec in specs] == [10, 10]


def test_a_result_of_another_dtype_is_refused():
    graph = graph_of(TensorType(("n", 5), "bfloat16"), TensorType((5,), "float32"))
    with pytest.raises(BuildError, match=r"Total.decode gives float32\[2, 5\] for 2 tokens, not bfloat16"):
        number_cuts(graph, {})


def test_a_state_that_changes_its_dtype_is_refused(monkeypatch):
    monkeypatch.setattr(Total, "initial_state", lambda self, x, weight: x.new_ones(5, dtype=torch.int64))
    graph = graph_of(TensorType(("n", 5), "float32"), TensorType((5,), "float32"))
    with pytest.raises(BuildError, match=r"Total.decode turns states of int64\[2, 5\] into float32"):
        number_cuts(graph, {})


@pytest.mark.parametrize(("x", "weight", "place"), [((1, "n", 5), (5,), 0), (("n", 5), ("n", 5), 1)])
def test_tokens_in_a_place_where_no_sequence_is_parted_are_refused(x, weight, place):
    graph = graph_of(TensorType(x, "float32"), TensorType(weight, "float32"))
    with pytest.raises(BuildError, match=f"argument {place} of aotc.total.default in mixer"):
        number_cuts(graph, {})


def test_a_bundle_with_an_unknown_layer_is_refused_by_its_kind():
    with pytest.raises(Error, match="'delta_rule', which this version of aotc does not know"):
        read_layers([StoredSpec("delta_rule")])
