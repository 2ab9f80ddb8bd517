"""Works out, from a model alone, the names under which a checkpoint may hold each of its weights."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from aotc.bundle.plan import Merge, Source
from aotc.compiler.graph import Graph

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
# The rows and columns of each expert in a stand-in for their weights.
_PROBE = (12, 5)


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
    merges = _merges(model, {n: t for n, t in blanks.items() if t.dim() == 3 and id(t) not in renamed}, saved)
    result: dict[str, list[Source]] = {}
    for name, blank in blanks.items():
        # Where saving changes a weight's values, its own name is safe to read only if saving renames it too.
        keys = [] if name in saved else [name]
        if id(blank) in renamed:
            keys = [renamed[id(blank)], name]
        keys += [key.replace(new, old) for key in keys for new, old in _OLD_NAMES.items()]
        result[name] = [spelling for key in keys for spelling in _prefixed(key, model.base_model_prefix)]
        if name in merges:
            result[name] += [merges[name], _without_prefix(merges[name], model.base_model_prefix)]
    return result


def _merges(model: Any, stacks: dict[str, torch.Tensor], saved: dict[str, torch.Tensor]) -> dict[str, Merge]:
    """How to put together the weights that transformers saves one expert at a time.

    Small stand-ins, in which every element differs, are saved in their place. A merge is kept only if it
    gives the stand-in back, and if the real parts have the shapes that it needs.
    """
    size = max((len(stack) for stack in stacks.values()), default=0) * math.prod(_PROBE)
    probes = {
        name: torch.arange(len(stack) * math.prod(_PROBE)).view(-1, *_PROBE) + number * size
        for number, (name, stack) in enumerate(stacks.items())
    }
    try:
        parts = revert_weight_conversion(model, dict(probes)) if probes else {}
    except (RuntimeError, ValueError, IndexError):
        # This conversion depends on the real sizes, so it is more than stacking.
        return {}
    found: dict[int, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for first, key in sorted((int(part.flatten()[0]), key) for key, part in parts.items() if part.dim() == 2):
        found[first // size][first % math.prod(_PROBE)].append(key)
    merges = {}
    for number, (name, stack) in enumerate(stacks.items()):
        bands = list(found[number].values())
        if _gives_back(bands, parts, probes[name]) and _has_shape(bands, saved, stack.shape):
            stacked = [Merge("stack", 0, tuple(band)) for band in bands]
            merges[name] = Merge("cat", 1, tuple(stacked)) if len(stacked) > 1 else stacked[0]
    return merges


def _gives_back(bands: list[list[str]], parts: dict[str, torch.Tensor], whole: torch.Tensor) -> bool:
    return _has_shape(bands, parts, whole.shape) and torch.equal(
        torch.cat([torch.stack([parts[key] for key in band]) for band in bands], 1), whole
    )


def _has_shape(bands: list[list[str]], parts: dict[str, torch.Tensor], shape: torch.Size) -> bool:
    """Whether stacking each band's matrices, and joining the bands by rows, gives this shape."""
    rows = 0
    for band in bands:
        shapes = {tuple(parts[key].shape) if key in parts else () for key in band}
        if len(band) != shape[0] or len(shapes) != 1 or min(shapes)[1:] != (shape[2],):
            return False
        rows += min(shapes)[0]
    return rows == shape[1]


def _without_prefix(source: Source, prefix: str) -> Source:
    if isinstance(source, Merge):
        return replace(source, parts=tuple(_without_prefix(part, prefix) for part in source.parts))
    return source.removeprefix(f"{prefix}.")


def _prefixed(key: str, prefix: str) -> list[str]:
    return [key, key.removeprefix(f"{prefix}."), f"{prefix}.{key}"] if prefix else [key]
