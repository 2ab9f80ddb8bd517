"""Works out, from a model alone, the names under which a checkpoint may hold each of its weights."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from aotc.bundle.plan import Source
from aotc.compiler.graph import Graph

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


def name_sources(model: Any, graphs: list[Graph]) -> None:
    """Fills in the `sources` of the graphs' weights. Tied weights become one, with the spellings of all."""
    state = model.state_dict(keep_vars=True)
    spellings = _spellings(model, state)
    tied: dict[int, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        tied[id(tensor)].append(name)
    for graph in graphs:
        same = {}
        for ref, weight in list(graph.weights.items()):
            if weight.name not in state:
                continue
            names = tied[id(state[weight.name])]
            sources = tuple(dict.fromkeys(source for name in names for source in spellings[name]))
            first = f"@{names[0]}"
            graph.weights[first], graph.types[first] = replace(weight, sources=sources), weight.type
            if not weight.stored:
                graph.weights[first] = replace(graph.weights[first], name=names[0])
            if ref != first:
                same[ref] = first
        graph.rename(same)
        graph.prune()


def _spellings(model: Any, state: dict[str, torch.Tensor]) -> dict[str, list[Source]]:
    blanks = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in state.items()}
    saved = revert_weight_conversion(model, dict(blanks))
    renamed = {id(tensor): key for key, tensor in saved.items()}
    result: dict[str, list[Source]] = {}
    for name, blank in blanks.items():
        # Where saving changes a weight's values, its own name is safe to read only if saving renames it too.
        keys = [] if name in saved else [name]
        if id(blank) in renamed:
            keys = [renamed[id(blank)], name]
        keys += [key.replace(new, old) for key in keys for new, old in _OLD_NAMES.items()]
        result[name] = [spelling for key in keys for spelling in _prefixed(key, model.base_model_prefix)]
    return result


def _prefixed(key: str, prefix: str) -> list[str]:
    return [key, key.removeprefix(f"{prefix}."), f"{prefix}.{key}"] if prefix else [key]
