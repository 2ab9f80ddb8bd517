"""Prepares a decoder whose RoPE changes with the length of a sequence.

transformers reads the greatest position in the batch, so in a flat batch one request would change another.
`longrope` has two forms, and each token takes the one for its own sequence. Dynamic RoPE has a form for each
length past the config's, so it is fixed at its first.
"""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

_DEFAULT_LENGTH = 2048
_LIMIT_REASON = "past that, longrope changes the encoding of every earlier token"


@dataclass(frozen=True)
class Context:
    """The longest sequence that is served, and the reason if that is less than the config's.

    A sequence that reaches the position `long_rope_from` takes RoPE's long form, and the modules `switches`
    test for that. With `recomputes`, a generation that gets there computes its earlier tokens again.
    """

    length: int
    limit_reason: str | None = None
    long_rope_from: int = 0
    recomputes: bool = False
    switches: tuple[str, ...] = ()


class _Switch(torch.nn.Module):
    """One op in a module of its own, by which a pass finds it and gives it each sequence's last position."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def forward(self, position_ids: torch.Tensor) -> torch.Tensor:
        return position_ids >= self.limit


class _BothForms(torch.nn.Module):
    def __init__(self, rotary: Any, limit: int) -> None:
        super().__init__()
        self.short, self.long, self.switch = rotary, copy.deepcopy(rotary), _Switch(limit)
        # transformers changes the frequencies when it sees such a position.
        self.long(torch.zeros(1), torch.tensor([[limit]]))
        self.short.rope_type = self.long.rope_type = "default"

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        is_long = self.switch(position_ids)[..., None]
        pairs = zip(self.long(x, position_ids), self.short(x, position_ids), strict=True)
        return tuple(torch.where(is_long, long, short) for long, short in pairs)


def named_length(model: PreTrainedModel) -> int | None:
    """The context length that the model's config gives, if it gives one."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def fix_rope(model: PreTrainedModel, plain_text: bool) -> Context:
    """Makes the RoPE of `model` read no other token's position, and says which sequences it then serves.

    Unless the model takes `plain_text`, its positions are not the runtime's, so it gets only the short form.
    """
    length = named_length(model) or _DEFAULT_LENGTH
    rotaries: dict[str, Any] = {path: m for path, m in model.named_modules() if hasattr(m, "rope_type")}
    limits = {path: found for path, rotary in rotaries.items() if (found := _limits(rotary))}
    limit, *others = sorted({each for found in limits.values() for each in found}) or [length]
    context = Context(length) if limit >= length else Context(limit, _LIMIT_REASON)
    if limit < length and plain_text and not others and all(_is_usual(rotaries[path]) for path in limits):
        recomputes = _recomputes(model, limit)
        if recomputes is not None:
            for path in limits:
                model.set_submodule(path, _BothForms(rotaries[path], limit))
            context = Context(length, None, limit, recomputes, tuple(f"{path}.switch" for path in limits))
    for rotary in rotaries.values():
        for layer, kind in _kinds(rotary).items():
            if kind == "longrope" or "dynamic" in kind:
                rotary.rope_type = rotary.rope_type | {layer: "default"} if layer else "default"
    return context


def _kinds(rotary: Any) -> dict[str | None, str]:
    """The kind of RoPE for each type of layer, or for `None` if all have the same."""
    return rotary.rope_type if isinstance(rotary.rope_type, dict) else {None: rotary.rope_type}


def _limits(rotary: Any) -> list[int]:
    layers = [layer for layer, kind in _kinds(rotary).items() if kind == "longrope"]
    settings = [rotary.config.rope_parameters[n] if n else rotary.config.rope_parameters for n in layers]
    return [each["original_max_position_embeddings"] for each in settings]


def _is_usual(rotary: Any) -> bool:
    """Whether it serves all layers alike, and gives tables with a row for each position."""
    if rotary.rope_type != "longrope":
        return False
    try:
        tables = rotary(torch.zeros(1), torch.arange(2)[None])
    except (IndexError, RuntimeError, TypeError):
        return False
    return isinstance(tables, tuple) and all(table.shape[:-1] == (1, 2) for table in tables)


def _recomputes(model: Any, limit: int) -> bool | None:
    """Whether `generate` starts again at the limit, as Phi-3's does, or keeps its keys. `None` if neither."""
    prepare = getattr(model, "prepare_inputs_for_generation", None)
    names = {"cache", "past_key_values"}.intersection(
        inspect.signature(prepare).parameters if prepare else ()
    )
    if prepare is None or len(names) != 1:
        return None
    cache, keys, ids = (
        DynamicCache(),
        torch.zeros(1, 1, limit, 1),
        torch.zeros(1, limit + 1, dtype=torch.long),
    )
    cache.update(keys, keys, 0)
    inputs = prepare(ids, next_sequence_length=1, **dict.fromkeys(names, cache))
    keeps = any(each is cache for each in inputs.values())
    return not keeps if inputs["input_ids"].shape[1] == (1 if keeps else limit + 1) else None
