"""Works out, from a model alone, the names under which a checkpoint may hold each of its weights."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from aotc.compiler.graph import Graph
from aotc.frontend.hf.compat import optional_key_patterns, unsaved_keys
from aotc.ir.plan import Merge, Source

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
# The rows and columns of each expert in a stand-in for their weights.
_PROBE = (12, 5)


def name_sources(model: PreTrainedModel, graphs: list[Graph]) -> None:
    """Says where a load finds each weight of the graphs. A tensor with several names becomes one weight."""
    state = model.state_dict(keep_vars=True)
    spellings, ties = _spellings(model, state), declared_ties(model)
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        aliases[id(tensor)].append(name)

    def spelt(names: Iterable[str]) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(source for name in names for source in spellings.get(name, ())))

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


def _spellings(model: PreTrainedModel, state: dict[str, torch.Tensor]) -> dict[str, list[Source]]:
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


def _merges(
    model: PreTrainedModel, stacks: dict[str, torch.Tensor], saved: dict[str, torch.Tensor]
) -> dict[str, Merge]:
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
