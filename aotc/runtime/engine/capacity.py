"""Works out how long a sequence may be, and divides one budget of memory into pages and slots."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from aotc.errors import UsageError
from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.memory import pages_for
from aotc.runtime.engine.backbone import Backbone
from aotc.runtime.sampling.params import is_integer

if TYPE_CHECKING:
    from aotc.runtime.group import Group

_USUAL_LENGTH = 1024  # by default, a full batch of sequences this long is enough
_LEAST_FOR_STATES = 0.25  # of the budget, however much of it a caller gives to pages


@dataclass(frozen=True)
class Limit:
    """The most tokens in one sequence, and a hint for a caller who needs more."""

    tokens: int
    hint: str


def check_positive(name: str, value: object) -> None:
    """Refuses a capacity option that is given and is not a count."""
    if value is not None and not (is_integer(value) and value > 0):
        raise UsageError(
            f"{name} must be a whole number above 0, not {value!r}", f"correct {name}, or leave it out"
        )


def context_limit(spec: BackboneSpec, max_model_len: int | None) -> Limit:
    """The bundle's context length, or the caller's shorter one."""
    check_positive("max_model_len", max_model_len)
    most = spec.max_model_len
    why = f" ({spec.limit_reason})" if spec.limit_reason else ""
    if max_model_len is None or max_model_len == most:
        return Limit(most, f"use a shorter prompt: this model serves {most} tokens{why}")
    if max_model_len > most:
        raise UsageError(
            f"max_model_len is {max_model_len}, but this model serves {most} tokens{why}",
            f"pass max_model_len={most} or less",
        )
    return Limit(int(max_model_len), f"use a shorter prompt, or raise max_model_len, up to {most}")


def store_pages(
    backbone: Backbone, group: "Group | None", max_length: int, kv_cache_bytes: int | None
) -> int:
    """How many pages to allocate. Every rank gets the same answer, so that all schedule alike."""
    device, page_size = backbone.device, backbone.page_size
    page_bytes = backbone.token_bytes * page_size
    useful = device.max_sequences * pages_for(max_length, page_size)
    usual = min(pages_for(max(device.max_sequences * _USUAL_LENGTH, max_length), page_size), useful)
    if not backbone.token_bytes:
        # Pages that hold nothing must not be what limits a batch, here or on another stage.
        pages = usual if kv_cache_bytes is None else useful
    elif kv_cache_bytes is None:
        budget = _spare_bytes(backbone, group)
        pages = max(min((budget - _state_bytes(backbone, budget, max_length)) // page_bytes, usual), 1)
    else:
        pages = min(int(kv_cache_bytes) // page_bytes, useful)
    if group is not None:
        pages = group.min_int(pages)
    if not pages:
        raise UsageError(
            f"kv_cache_bytes is {kv_cache_bytes}, too little for a page of {page_size} tokens on some rank",
            f"pass {page_bytes} or more; {page_bytes * pages_for(max_length, page_size)} holds a context",
        )
    return pages


def slot_count(backbone: Backbone, group: "Group | None", pages: int) -> int:
    """How many sequences may run at once. Their states get what the pages leave of the budget."""
    slots = min(backbone.device.max_sequences, pages)
    if not backbone.has_states:
        return slots
    budget = _spare_bytes(backbone, group)
    left = max(budget - pages * backbone.page_size * backbone.token_bytes, int(budget * _LEAST_FOR_STATES))
    slots = max(min(slots, left // max(backbone.sequence_bytes, 1)), 1)
    return slots if group is None else group.min_int(slots)


def _state_bytes(backbone: Backbone, budget: int, max_length: int) -> int:
    """What to set aside for the states of as many sequences of the usual length as `budget` holds.

    It is less if the pages would then not hold one full context, for which they may take half the budget.
    """
    each = backbone.sequence_bytes + min(_USUAL_LENGTH, max_length) * backbone.token_bytes
    sequences = min(backbone.device.max_sequences, budget // each)
    context = pages_for(max_length, backbone.page_size) * backbone.page_size * backbone.token_bytes
    return min(sequences * backbone.sequence_bytes, budget - min(context, budget // 2))


def _spare_bytes(backbone: Backbone, group: "Group | None") -> int:
    # Ranks share the host's memory, and over gloo they may share a GPU.
    sharing = 1 if group is None or group.capturable else group.size
    return backbone.device.spare_bytes() // sharing
