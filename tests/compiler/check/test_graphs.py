"""The check for a builder that cannot run the target."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from aotc.compiler.check.graphs import NotRunnable, check_graph
from aotc.compiler.check.trials import Wrong
from aotc.ir.plan import Piece, TensorType
from tests.support.pieces import op

SHAPES = {"x": (3, 100), "weight": (50, 100), "y": (3, 50), "z": (3, 50)}
PIECE = Piece(
    {name: TensorType(SHAPES[name], "float32") for name in ("x", "weight")},
    (op("linear.default", "y", "%x", "%weight"), op("softmax.int", "z", "%y", 1)),
    ("z",),
)


def check(function, shapes=SHAPES):
    graph = make_fx(lambda x, weight: [function(x, weight)])(torch.ones(3, 100), torch.ones(50, 100))
    check_graph(PIECE, {}, (), graph, shapes)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, weight: (x @ weight.T).softmax(0),
        lambda x, weight: (x.index_fill(1, torch.tensor([99]), 0) @ weight.T).softmax(1),
        lambda x, weight: (x @ weight.flip(0).T).softmax(1),
    ],
    ids=["another axis", "the last column of a long sum", "other rows of the weight"],
)
def test_a_rewritten_graph_passes_only_if_it_equals_the_steps(wrong):
    check(lambda x, weight: (x @ weight.T).log_softmax(1).exp())
    with pytest.raises(Wrong):
        check(wrong)


def test_a_graph_that_is_too_large_says_so():
    with pytest.raises(NotRunnable, match="too large"):
        check(lambda x, weight: x, SHAPES | {"z": (10**6, 10**4)})
