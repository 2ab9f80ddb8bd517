"""Works out how long a sequence may be and how many pages and slots generation gets."""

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
_STATE_SHARE = 0.25  # the most that mixers' states take, beside the most that a KV store takes by default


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
    page_bytes = max(backbone.token_bytes, 1) * page_size
    useful = device.max_sequences * pages_for(max_length, page_size)
    if kv_cache_bytes is None:
        usual = pages_for(max(device.max_sequences * _USUAL_LENGTH, max_length), page_size)
        pages = max(min(_spare_bytes(backbone, group) // page_bytes, usual, useful), 1)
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
    """How many sequences may run at once. A hybrid model's states limit that, whatever their lengths."""
    slots = min(backbone.device.max_sequences, pages)
    if not backbone.has_states:
        return slots
    fitting = int(_spare_bytes(backbone, group) * _STATE_SHARE) // max(backbone.sequence_bytes, 1)
    slots = max(min(slots, fitting), 1)
    return slots if group is None else group.min_int(slots)


def _spare_bytes(backbone: Backbone, group: "Group | None") -> int:
    # Ranks share the host's memory, and over gloo they may share a GPU.
    sharing = 1 if group is None or group.capturable else group.size
    return backbone.device.spare_bytes() // sharing
