"""Which attention is proved to be latent, and which to share its keys."""

from dataclasses import replace

import pytest
import torch

from aotc.compiler.passes.latent import find_latents, keep_latents
from aotc.compiler.passes.normalize.normal_form import normalise
from aotc.compiler.passes.shared_keys import share_keys
from aotc.compiler.passes.stateful import match_surveys, number_cuts
from aotc.compiler.trace.convert import convert
from aotc.frontend.hf.stateful_layers import layer_options
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.table import footprints_of

HEADS, RANK, OWN, ENDS, VALUE = 3, 5, 4, 2, 4
SITE = AttentionSpec(HEADS, HEADS, OWN + ENDS, VALUE, "float32", 0.3)
EXPANDED = HEADS * (OWN + ENDS + VALUE)


class Layers(torch.nn.Module):
    """Attends once for each function, which gives the keys and values."""

    def __init__(self, functions, bias):
        super().__init__()
        self.functions, self.up = functions, torch.nn.Linear(RANK, HEADS * (OWN + VALUE), bias=bias)

    def forward(self, x):
        own, v = self.up(x[:, :RANK].tanh()).view(-1, HEADS, OWN + VALUE).split([OWN, VALUE], 2)
        ends = x[:, None, RANK:].sin().expand(-1, HEADS, -1)
        k = torch.cat([own, ends], 2)
        given = [function(k, v, own, ends) for function in self.functions]
        return sum(torch.ops.aotc.attention(k.detach().new_ones(k.shape), k, v, None) for k, v in given)


def kept_for_a_token(*functions, sites=None, bias=False):
    layer_options()
    shapes, example = ({0: torch.export.Dim.AUTO},), (torch.ones(7, RANK + ENDS),)
    program = torch.export.export(Layers(functions, bias), example, dynamic_shapes=shapes, strict=False)
    graph = convert(program, ("x",), torch.device("cpu"), prefix="")
    normalise(graph)
    surveyed = match_surveys(graph, {"attention": sites or [SITE] * len(functions)})
    keep_latents(graph, find_latents(graph, surveyed))
    return [each.token_bytes // 4 for each in footprints_of(number_cuts(graph, share_keys(graph, surveyed)))]


def as_made(k, v, own, ends):
    return k, v


def turned(k, v, own, ends):
    return torch.cat([own.tanh(), ends], 2), v


def test_the_latent_is_kept_however_it_is_rearranged():
    def another_way(k, v, own, ends):
        return torch.cat([own.transpose(0, 2), ends[:, :1].repeat(1, HEADS, 1).permute(2, 1, 0)]).transpose(
            0, 2
        ), v

    assert kept_for_a_token(as_made, another_way) == [RANK + ENDS] * 2


@pytest.mark.parametrize(
    "function",
    [
        turned,
        lambda k, v, own, ends: (torch.cat([ends, own], 2), v),
        lambda k, v, own, ends: (torch.cat([v, ends], 2), own),
        lambda k, v, own, ends: (k, torch.cat([v[:, 1:], v[:, :1]], 1)),
        lambda k, v, own, ends: (torch.cat([own, own[..., :ENDS]], 2), v),
        lambda k, v, own, ends: (k.half().float(), v),
    ],
    ids=["not linear", "ends first", "values first", "other heads' values", "no shared end", "rounded"],
)
def test_one_layer_that_only_looks_latent_keeps_the_heads_of_all(function):
    assert kept_for_a_token(as_made, function) == [EXPANDED] * 2


def test_a_bias_or_a_window_keeps_the_heads():
    assert kept_for_a_token(as_made, bias=True) == [EXPANDED]
    assert kept_for_a_token(as_made, sites=[replace(SITE, window=4)]) == [EXPANDED]


def test_layers_share_a_store_only_for_the_same_keys_values_and_window():
    def other_values(k, v, own, ends):
        return k, own

    sites = [SITE] * 3 + [replace(SITE, window=4)] * 2
    kept = kept_for_a_token(as_made, other_values, as_made, as_made, as_made, sites=sites)
    assert kept == [EXPANDED, EXPANDED, 0, EXPANDED, 0]
