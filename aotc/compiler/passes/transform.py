"""Makes each rank's graph of a decoder from its one trace, as the recipe asks."""

from dataclasses import dataclass

from aotc.compiler.graph import Graph
from aotc.compiler.passes.latent import find_latents, keep_latents
from aotc.compiler.passes.linears import join_linears
from aotc.compiler.passes.lora import add_adapters
from aotc.compiler.passes.pipeline import split_stages
from aotc.compiler.passes.quantize import quantize
from aotc.compiler.passes.repack import keep_packed
from aotc.compiler.passes.shared_keys import share_keys
from aotc.compiler.passes.stateful import Surveyed, number_cuts
from aotc.compiler.passes.tensor_parallel import split_tensors
from aotc.ir.specs.adapters import Adaptable, LoraSlot
from aotc.ir.specs.stored import StoredSpec
from aotc.recipes.recipe import Recipe

_EXPANDED_FOR_LORA = (
    "the KV cache holds each head's keys and values, and not the smaller latent, since with --lora-rank an "
    "adapter may change the layer that expands it"
)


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
    notes = [
        f"{len(whole)} linear layers are not split and run whole on each rank, such as {w}" for w in whole[:1]
    ]
    for part, local in enumerate(graphs):
        latents = find_latents(local, surveyed)
        if latents and recipe.lora_rank:
            notes.append(_EXPANDED_FOR_LORA)
        elif latents:
            keep_latents(local, latents)
        layers = join_linears(local)
        modules, slots = add_adapters(local, layers, recipe.lora_rank) if recipe.lora_rank else ([], [])
        keep_packed(local, layers)
        if recipe.quantize:
            quantize(local, layers, recipe.quantize)
        numbers = range(part, recipe.ranks, recipe.tp)
        for number, stage in zip(numbers, split_stages(local, numbers), strict=True):
            stateful = number_cuts(stage, share_keys(stage, surveyed))
            ranks[number] = RankGraph(stage, stateful, tuple(modules), _held_slots(stage, slots))
    return [ranks[number] for number in sorted(ranks)], list(dict.fromkeys(notes))


def _held_slots(graph: Graph, slots: list[LoraSlot]) -> tuple[LoraSlot, ...]:
    held = {name for op in graph.setup for name in op.out}
    return tuple(slot for slot in slots if slot.up in held)
