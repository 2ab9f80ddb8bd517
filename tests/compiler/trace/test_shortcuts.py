"""Work that aotc spares a trace, which must not change what the trace finds."""

import operator

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.profiler import profile

from aotc.compat.patches import patched
from aotc.compiler.trace.compat.quick_sizes import QUICK_SIZES
from aotc.compiler.trace.dynamo import export
from tests.support.forwards import module_of


def test_a_trace_copies_no_weight():
    layer = nn.Linear(1024, 1024)
    with profile(profile_memory=True) as profiler:
        export(layer, [torch.ones(2, 1024)], [[0]])
    assert 0 < max(event.cpu_memory_usage for event in profiler.events()) < layer.weight.nbytes


@torch.compiler.assume_constant_result
def doubled_sum(weight):
    return int(weight.detach().mul_(2).sum())


def test_a_function_that_dynamo_runs_is_given_a_copy_of_a_weight():
    module = module_of(lambda self, x: x * doubled_sum(self.weight), weight=nn.Parameter(torch.ones(3)))
    program = export(module, [torch.ones(2)], [[]]).program
    assert program.module()(torch.ones(2)).tolist() == [6, 6]
    assert module.weight.tolist() == [1, 1, 1]


def sizes(*values):
    source, shape_env = torch._dynamo.source.ConstantSource, ShapeEnv(duck_shape=False)
    symbols = [shape_env.create_symbol(value, source(f"size_{n}")) for n, value in enumerate(values)]
    return [shape_env.create_symintnode(s, hint=value) for s, value in zip(symbols, values, strict=True)]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"])
def test_remembered_arithmetic_is_torchs_own_before_and_after_a_size_is_learned(name):
    def results():
        found, (a, b, c) = [], sizes(5, 5, 7)
        for learn in (lambda: None, lambda: None, lambda: bool(a == b), lambda: int(c)):
            learn()
            for left, right in ((a, b), (b, a), (a, 5), (a, 7), (a, c), (c, 7), (a * c, b * c)):
                result = getattr(operator, name)(left, right)
                node = getattr(result, "node", None)
                found.append((str(result), type(result), node and (node.hint, node.maybe_as_bool())))
            found += [(a - b).node.maybe_as_int(), c.node.maybe_as_int()]
        return found

    expected = results()
    with patched(QUICK_SIZES):
        assert results() == expected


def test_arithmetic_that_was_remembered_still_reaches_a_graph():
    with patched(QUICK_SIZES):
        graph = make_fx(
            lambda x: x.flatten().new_ones(len(x.shape) * x.shape[0] * x.shape[1]), tracing_mode="symbolic"
        )(torch.ones(3, 4))
    assert graph(torch.ones(5, 6)).shape == (60,)
