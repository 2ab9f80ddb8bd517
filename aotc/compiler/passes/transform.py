"""Makes each rank's graph of a decoder from its one trace, as the recipe asks."""

from dataclasses import dataclass, replace

from aotc.compiler.graph import Graph
from aotc.compiler.passes.linears import join_linears
from aotc.compiler.passes.lora import add_adapters
from aotc.compiler.passes.pipeline import split_stages
from aotc.compiler.passes.quantize import quantize
from aotc.compiler.passes.tensor_parallel import shard
from aotc.ir.plan import Op
from aotc.ir.specs.adapters import Adaptable, LoraSlot
from aotc.layers.attention.spec import AttentionSpec
from aotc.ops.library import ATTENTION
from aotc.recipes.recipe import Recipe


@dataclass(frozen=True)
class RankGraph:
    """One rank's graph, its attention sites by number, and its slots for a LoRA adapter."""

    graph: Graph
    sites: tuple[AttentionSpec, ...]
    lora_modules: tuple[Adaptable, ...]
    lora_slots: tuple[LoraSlot, ...]


def transform(
    graph: Graph, sites: list[AttentionSpec], vocab_size: int, recipe: Recipe
) -> tuple[list[RankGraph], list[str]]:
    """Each rank's part of `graph`, and notes for the user. A stage's ranks are next to each other."""
    graphs, whole = shard(graph, recipe.tp, vocab_size) if _has_collectives(recipe) else ([graph], [])
    ranks = {}
    for part, own in enumerate(graphs):
        layers = join_linears(own)
        modules, slots = add_adapters(own, layers, recipe.lora_rank) if recipe.lora_rank else ([], [])
        if recipe.quantize:
            quantize(own, layers, recipe.quantize)
        numbers = range(part, recipe.ranks, recipe.tp)
        for number, stage in zip(numbers, split_stages(own, numbers), strict=True):
            ranks[number] = RankGraph(
                stage, _own_sites(stage, sites), tuple(modules), _held_slots(stage, slots)
            )
    notes = [
        f"{len(whole)} linear layers are not split and run whole on each rank, such as {w}" for w in whole[:1]
    ]
    return [ranks[number] for number in sorted(ranks)], notes


def _has_collectives(recipe: Recipe) -> bool:
    return recipe.tp > 1


def _own_sites(graph: Graph, sites: list[AttentionSpec]) -> tuple[AttentionSpec, ...]:
    """Numbers one rank's attention cuts from 0, and gives their sites with the head counts that it has."""
    own: list[AttentionSpec] = []
    for index, step in enumerate(graph.steps):
        if isinstance(step, Op) and step.op == ATTENTION:
            q, k, v, sinks, number = step.args
            assert isinstance(number, int)
            graph.steps[index] = replace(step, args=(q, k, v, sinks, len(own)))
            own.append(replace(sites[number], heads=graph.shape(q)[1], kv_heads=graph.shape(k)[1]))
    return tuple(own)


def _held_slots(graph: Graph, slots: list[LoraSlot]) -> tuple[LoraSlot, ...]:
    held = {name for op in graph.setup for name in op.out}
    return tuple(slot for slot in slots if slot.up in held)
