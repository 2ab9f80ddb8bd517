"""Makes each rank's graph of a decoder from its one trace, as the recipe asks."""

from dataclasses import dataclass, field
from typing import Any

from aotc.bundle.errors import BuildError
from aotc.bundle.recipe import Recipe
from aotc.bundle.site import Site
from aotc.compiler.graph import Graph
from aotc.compiler.linears import join_linears
from aotc.compiler.shard import local_sites, shard


@dataclass(frozen=True)
class RankGraph:
    """One rank's graph, its attention sites by number, and what else its program needs to run."""

    graph: Graph
    sites: tuple[Site, ...]
    meta: dict[str, Any] = field(default_factory=dict)
    kernels: tuple[tuple[str, Any], ...] = ()


def transform(
    graph: Graph, sites: list[Site], vocab_size: int, recipe: Recipe
) -> tuple[list[RankGraph], list[str]]:
    """Each rank's part of `graph`, and notes for the user."""
    if recipe.pp > 1 or recipe.quantize or recipe.lora_rank:
        raise BuildError("pp, quantize and lora_rank are not supported")
    graphs, whole = shard(graph, recipe.tp, vocab_size) if _has_collectives(recipe) else ([graph], [])
    for own in graphs:
        join_linears(own)
    notes = [
        f"{len(whole)} linear layers are not split and run whole on each rank, such as {w}" for w in whole[:1]
    ]
    return [RankGraph(own, local_sites(own, sites)) for own in graphs], notes


def _has_collectives(recipe: Recipe) -> bool:
    return recipe.tp > 1
