"""Makes each rank's graph of a decoder from its one trace, as the recipe asks."""

from dataclasses import dataclass

from aotc.compiler.graph import Graph
from aotc.compiler.passes.linears import join_linears
from aotc.compiler.passes.lora import add_adapters
from aotc.compiler.passes.pipeline import split_stages
from aotc.compiler.passes.quantize import quantize
from aotc.compiler.passes.stateful import Surveyed, number_cuts
from aotc.compiler.passes.tensor_parallel import split_tensors
from aotc.ir.specs.adapters import Adaptable, LoraSlot
from aotc.ir.specs.stored import StoredSpec
from aotc.recipes.recipe import Recipe


@dataclass(frozen=True)
class RankGraph:
    """One rank's graph, its stateful layers, and its slots for a LoRA adapter."""

    graph: Graph
    layers: tuple[StoredSpec, ...]
    lora_modules: tuple[Adaptable, ...]
    lora_slots: tuple[LoraSlot, ...]


def transform(
    graph: Graph, surveyed: Surveyed, vocab_size: int, recipe: Recipe
) -> tuple[list[RankGraph], list[str]]:
    """Each rank's part of `graph`, and notes for the user. A stage's ranks are next to each other."""
    graphs, whole = split_tensors(graph, recipe.tp, vocab_size) if recipe.tp > 1 else ([graph], [])
    ranks = {}
    for part, local in enumerate(graphs):
        layers = join_linears(local)
        modules, slots = add_adapters(local, layers, recipe.lora_rank) if recipe.lora_rank else ([], [])
        if recipe.quantize:
            quantize(local, layers, recipe.quantize)
        numbers = range(part, recipe.ranks, recipe.tp)
        for number, stage in zip(numbers, split_stages(local, numbers), strict=True):
            stateful = number_cuts(stage, surveyed)
            ranks[number] = RankGraph(stage, stateful, tuple(modules), _held_slots(stage, slots))
    notes = [
        f"{len(whole)} linear layers are not split and run whole on each rank, such as {w}" for w in whole[:1]
    ]
    return [ranks[number] for number in sorted(ranks)], notes


def _held_slots(graph: Graph, slots: list[LoraSlot]) -> tuple[LoraSlot, ...]:
    held = {name for op in graph.setup for name in op.out}
    return tuple(slot for slot in slots if slot.up in held)
