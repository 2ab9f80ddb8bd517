"""Finds attention whose keys and values are a linear map of a narrow tensor, and makes it latent attention.

It runs on each rank's graph, so the heads and the weight have been split already.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from aotc.compiler.analysis.origins import TOKENS, number_elements, sources
from aotc.compiler.graph import Graph, resized
from aotc.compiler.operators import mutated
from aotc.compiler.passes.linears import Linear, as_linear, replace_steps
from aotc.compiler.passes.simplify import RESHAPE, shape_arg
from aotc.compiler.passes.stateful import Surveyed
from aotc.ir.plan import Op, Ref, TensorType, tensors_read, writes
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.table import operator_of

# A GPU's block holds the queries and results of 16 heads or more, each as wide as a latent.
_MOST_RANK, _MOST_SHARED = 512, 128


class Latent(NamedTuple):
    """An attention's op, the layer that makes its keys and values, and any tensor that ends every key."""

    attention: Op
    linear: Linear
    shared: str | None


def find_latents(graph: Graph, surveyed: Surveyed) -> list[Latent]:
    """Every attention of `graph`, if each is proved to be latent. So cuts keep their numbers either way."""
    makers, found = {name: op for op in graph.ops() for name in writes(op)}, []
    for op in graph.ops():
        if op.op == operator_of("attention"):
            latent = _as_latent(graph, makers, op) if _is_plain(surveyed[writes(op)[0]]) else None
            if latent is None:
                return []
            found.append(latent)
    return [] if any(map(mutated, graph.ops())) else found


def keep_latents(graph: Graph, latents: list[Latent]) -> None:
    """Replaces each attention and its linear layer by one cut, which takes that layer's input and weight."""
    changes = {}
    for op, linear, shared in latents:
        q, k, _ = tensors_read(op)
        steps: list[Op] = []
        rank = graph.shape(linear.x)[-1]
        narrow = TensorType((graph.shape(q)[0], rank), graph.types[q].dtype)
        kept = graph.emit(steps, RESHAPE, (Ref(linear.x), shape_arg(narrow)), narrow, module=op.module)
        graph.bases[kept.name] = linear.x
        if shared:
            end = resized(narrow, 1, graph.shape(k)[2] - _own_dim(graph, op, linear))
            ends = graph.emit(steps, RESHAPE, (Ref(shared), shape_arg(end)), end, module=op.module)
            graph.bases[ends.name] = shared
            whole = resized(narrow, 1, rank + graph.shape(ends)[1])
            kept = graph.emit(steps, "aten.cat.default", ((kept, ends), 1), whole, module=op.module)
        cut = replace(op, op=operator_of("latent_attention"), args=(Ref(q), kept, Ref(linear.weight)))
        changes[writes(op)[0]] = [*steps, cut]
    replace_steps(graph, changes)


def _is_plain(site: object) -> bool:
    return isinstance(site, AttentionSpec) and not (site.window or site.chunk or site.softcap or site.sinks)


def _own_dim(graph: Graph, attention: Op, linear: Linear) -> int:
    """What the layer's result has for each head, besides its value."""
    _, heads, value_dim = graph.shape(tensors_read(attention)[-1])
    return int(graph.shape(linear.out)[-1] // heads - value_dim)


def _as_latent(graph: Graph, makers: Mapping[str, Op], op: Op) -> Latent | None:
    if len(tensors_read(op)) != 3:
        return None
    q, k, v = tensors_read(op)
    source, *others = sources(graph, makers, [v])
    linear = as_linear(graph, makers[source]) if source in makers else None
    if others or linear is None or linear.bias or linear.transposed or linear.routing:
        return None
    (_, heads, head_dim), (_, kv_heads, value_dim) = graph.shape(q), graph.shape(v)
    rank, own_dim = graph.shape(linear.x)[-1], _own_dim(graph, op, linear)
    shared_dim = head_dim - own_dim
    is_narrow = rank <= _MOST_RANK and rank + shared_dim < heads * (head_dim + value_dim)
    if heads != kv_heads or own_dim <= 0 or not 0 <= shared_dim <= _MOST_SHARED or not is_narrow:
        return None

    numbered = number_elements(graph, makers, [k, v])
    own, ends = numbered[k].split([own_dim, shared_dim], 2)
    by_head = torch.cat([own, numbered[v]], 2)
    if not torch.equal(by_head.view(TOKENS, -1), numbered[source].flatten(0, -2)):
        return None
    if not shared_dim:
        return Latent(op, linear, None)
    if not (ends == ends[:, :1]).all():
        return None
    wanted = ends[:, 0].flatten()
    shared = next((name for name, each in numbered.items() if torch.equal(each.flatten(), wanted)), None)
    return Latent(op, linear, shared) if shared else None
