"""Works out, from a model alone, the names under which a checkpoint may hold each of its weights."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from aotc.compiler.graph import Graph
from aotc.errors import BuildError
from aotc.frontend.hf.compat import optional_key_patterns, unsaved_keys
from aotc.frontend.hf.conversions import record_conversions
from aotc.frontend.hf.packings import Packings
from aotc.hf.quantized.config import FIELD
from aotc.ir.plan import Source


def name_sources(model: PreTrainedModel, graphs: list[Graph]) -> None:
    """Says where a load finds each weight of the graphs. A tensor with several names becomes one weight."""
    state = model.state_dict(keep_vars=True)
    conversions, ties = record_conversions(model), declared_ties(model)
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        aliases[id(tensor)].append(name)

    def spelt(names: Iterable[str]) -> tuple[Source, ...]:
        found: list[Source] = []
        for name in names:
            if name in conversions.failures:
                raise BuildError(f"transformers loads {name} through {conversions.failures[name]}")
            found += conversions.sources.get(name, ())
        return tuple(dict.fromkeys(found))

    for graph in graphs:
        same = {}
        for ref, weight in list(graph.weights.items()):
            if weight.name not in state:
                continue
            names = aliases[id(state[weight.name])]
            stored = weight.stored and any(_may_be_absent(model, name) for name in names)
            first = f"@{names[0]}"
            graph.types[first] = weight.type
            graph.weights[first] = replace(
                weight,
                name=weight.name if stored else names[0],
                sources=spelt(names),
                stored=stored,
                tied=spelt(tied for name in names for tied in _tied_with(name, ties)),
            )
            if ref != first:
                same[ref] = first
        graph.rename(same)
        graph.prune()
    if getattr(model.config, FIELD, None):
        packings = Packings(model)
        for graph in graphs:
            graph.weights = {ref: packings.packed(weight) for ref, weight in graph.weights.items()}


def declared_ties(model: torch.nn.Module) -> Mapping[str, str]:
    """For each weight that transformers ties, the weight that it is tied to."""
    # Remote code has this only if it calls `post_init`.
    return getattr(model, "all_tied_weights_keys", {})


def _tied_with(name: str, ties: Mapping[str, str]) -> list[str]:
    """`name` and the weights tied with it, in the order in which transformers fills it from them."""

    def chain(start: str) -> list[str]:
        names = [start]
        while names[-1] in ties and ties[names[-1]] not in names:
            names.append(ties[names[-1]])
        return names

    direct = chain(name)
    others = [other for other in ties if chain(other)[-1] == direct[-1]]
    return [*direct, *others] if others else []


def _may_be_absent(model: PreTrainedModel, name: str) -> bool:
    """Whether the model says that a checkpoint may lack this buffer, as BART does of its logits' bias."""
    return name in unsaved_keys(model) or any(re.search(each, name) for each in optional_key_patterns(model))
