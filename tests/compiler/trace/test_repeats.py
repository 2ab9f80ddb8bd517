"""Equal layers are traced once, and the graph is the one that a whole trace gives."""

import pytest
import torch
from torch import nn

from aotc.compiler.trace import repeats
from aotc.compiler.trace.equal_layers import find_equal_layers
from aotc.compiler.trace.errors import TraceError
from aotc.ir.plan import Ref, Sym, map_args, writes

X = torch.ones(7, 4)


class Layer(nn.Module):
    def __init__(self, index, compute):
        super().__init__()
        self.index, self.half_index, self.compute = index, index // 2, compute
        self.linear = nn.Linear(4, 4)
        self.register_buffer("shift", torch.full([4], float(index)), persistent=False)

    def forward(self, x, shared):
        return self.compute(self, self.linear(x).t().t() + self.shift, shared)


class Stack(nn.Module):
    def __init__(self, compute, change=None):
        super().__init__()
        self.root = nn.ModuleDict({"layers": nn.ModuleList(Layer(index, compute) for index in range(4))})
        if change:
            change(self.root.layers)

    def forward(self, x):
        shared = {"scale": x + 1, "rows": x.shape[0]}
        for layer in self.root.layers:
            x = layer(x, shared)
        return (x,)


def ignoring(x, index):
    return x


def plain(layer, x, shared):
    return ignoring(x, layer.index).mul_(shared["scale"]) + shared["rows"]


def swallowing(layer, x, shared):
    try:
        return x + [1, 2, 3, 4][layer.index]
    except Exception:
        return x


def handing_on(layer, x, shared):
    shared["scale"] = x * 2
    return x


def groups(model):
    return [[int(path[-1]) for path in group.paths] for group in find_equal_layers(model, [X])]


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (plain, [[0, 1, 2, 3]]),
        (lambda layer, x, shared: x * layer.half_index, [[0, 1], [2, 3]]),
        (lambda layer, x, shared: x[-100 - layer.index :] + 1, []),
        (lambda layer, x, shared: x + 1 if layer.index else x + 2, []),
        (lambda layer, x, shared: x + 1 if layer.index in {9} else x + 2, []),
        (lambda layer, x, shared: x + len(f"{layer.index}"), []),
        (lambda layer, x, shared: x.roll(layer.index, 1), []),
        (lambda layer, x, shared: x + isinstance(layer.index, int), []),
        (lambda layer, x, shared: shared["scale"].add_(x), []),
        (swallowing, []),
        (handing_on, []),
    ],
)
def test_layers_are_equal_only_if_their_code_cannot_tell_them_apart(compute, expected):
    model = Stack(compute)
    assert groups(model) == expected
    assert [layer.index for layer in model.root.layers] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: setattr(layers[2], "linear", nn.Linear(4, 4, bias=False)),
        lambda layers: setattr(layers[2], "compute", lambda layer, x, shared: x + 1),
        lambda layers: setattr(layers[2], "table", torch.ones(2)),
        lambda layers: layers[2].linear.register_forward_hook(lambda module, args, result: result + 1),
        lambda layers: setattr(layers[2].linear, "again", layers[2].linear.weight),
    ],
)
def test_a_layer_that_is_built_otherwise_stands_alone(change):
    assert groups(Stack(plain, change)) == [[0, 1, 3]]


def described(graph):
    """All of a graph that the passes read, with each tensor named by its place."""
    names = {name: f"v{i}" for i, name in enumerate(name for op in graph.ops() for name in writes(op))}
    names |= {name: name for name in (*graph.inputs, *graph.weights)}

    def renamed(arg):
        return Ref(names[arg.name]) if isinstance(arg, Ref) else arg

    ops = [(op.op, op.args, op.kwargs, op.module) for op in (map_args(op, renamed) for op in graph.ops())]
    tensors = {
        new: (graph.types.get(old), graph.orders.get(old), names.get(graph.bases.get(old)))
        for old, new in names.items()
    }
    constants = {name: value.tolist() for name, value in graph.constants.items()}
    return ops, tensors, graph.weights, constants, graph.guards, renamed(graph.steps[-1].value[0])


def reading_data(layer, x, shared):
    return x * x.argmax().item()


@pytest.mark.parametrize(("compute", "exports"), [(plain, 1), (reading_data, 2)])
def test_the_graph_is_that_of_a_whole_trace(compute, exports, monkeypatch):
    model, export, sizes = Stack(compute), repeats.export, []

    def counting(*args):
        exported = export(*args)
        sizes.append(sum(str(node.target) == "aten.linear.default" for node in exported.program.graph.nodes))
        return exported

    monkeypatch.setattr(repeats, "export", counting)
    graph, _ = repeats.trace_layers(model, {"x": X})
    assert sizes == [1, 4][:exports]
    assert {type(layer) for layer in model.root.layers} == {Layer}
    monkeypatch.setattr(repeats, "find_equal_layers", lambda *args: [])
    assert described(graph) == described(repeats.trace_layers(model, {"x": X})[0])


def test_arguments_that_are_equal_at_only_the_traced_size_are_told_apart():
    rows = len(X)

    class Capped(Stack):
        def forward(self, x):
            x = self.root.layers[0](x, {"scale": x + 1, "rows": x.shape[0]})
            return (self.root.layers[1](x, {"scale": x + 1, "rows": rows}),)

    model = Capped(plain)
    assert groups(model) == [[0, 1]]
    graph, _ = repeats.trace_layers(model, {"x": X})
    added = [op.args[1] for op in graph.ops() if op.op == "aten.add.Tensor"]
    assert Sym("s0") in added and rows in added


def test_a_layer_that_does_not_trace_is_refused_for_its_own_cause():
    def printing(layer, x, shared):
        print("here")
        return x

    with pytest.raises(TraceError, match="it calls print"):
        repeats.trace_layers(Stack(printing), {"x": X})
