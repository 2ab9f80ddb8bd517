"""Checks what callers pass to a decoder, because compiled code checks nothing."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass

import numpy as np
import torch

from aotc.errors import InputMismatch
from aotc.runtime.engine.capacity import Limit
from aotc.runtime.io.chat.template import is_chat

# Arguments of transformers' `forward` that change nothing in the logits.
_HARMLESS = ("use_cache", "return_dict")
# Those that ask for nothing when they are None or False.
_UNSERVED = (
    "past_key_values",
    "inputs_embeds",
    "labels",
    "token_type_ids",
    "cache_position",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
)


@dataclass(frozen=True)
class Flattened:
    """A padded batch without its padding. `kept` marks, in the padded shape, where the tokens came from.

    `last_position` is the greatest of all, with those of the padding.
    """

    token_ids: np.ndarray
    positions: np.ndarray
    lengths: list[int]
    kept: np.ndarray
    last_position: int


def is_text(prompt: object) -> bool:
    """Whether `prompt` is a string or a list of messages."""
    return isinstance(prompt, str) or is_chat(prompt)


def is_empty(value: object) -> bool:
    """Whether `value` is a list or a 1-D tensor with nothing in it."""
    return isinstance(value, Sized) and getattr(value, "ndim", 1) == 1 and not len(value)


def split_prompts(prompts: object) -> tuple[list[object], bool]:
    """The prompts in `prompts`, and whether it was a single one."""
    if isinstance(prompts, torch.Tensor | np.ndarray):
        return (list(prompts), False) if prompts.ndim == 2 else ([prompts], True)
    # An empty list is an empty prompt, and is refused as one.
    if isinstance(prompts, list | tuple) and prompts:
        first = prompts[0]
        if isinstance(first, str | list | tuple | range) or getattr(first, "ndim", 0) > 0:
            return list(prompts), False
    return [prompts], True


def integers(value: object, name: str, dims: int) -> np.ndarray:
    """A copy of `value` as an int64 array that has `dims` dimensions and is not empty."""
    hint = f"pass integers, as a {'list' if dims == 1 else 'list of equally long lists'} or a {dims}-D tensor"
    try:
        array = np.asarray(value.tolist() if isinstance(value, torch.Tensor) else value)
    except (ValueError, TypeError, RuntimeError):
        raise InputMismatch(f"{name} is not an array of integers", hint) from None
    if not array.size:
        raise InputMismatch(f"{name} is empty", "pass at least one token")
    if array.dtype.kind not in "iu":
        came = (
            value.dtype
            if isinstance(value, torch.Tensor)
            else f"{type(value).__name__} of {array.dtype.name}"
        )
        raise InputMismatch(f"{name} must hold integers, but is {came}", hint)
    if array.ndim != dims:
        raise InputMismatch(f"{name} has shape {list(array.shape)}, but must be {dims}-D", hint)
    return array.astype(np.int64, order="C")


def check_below(array: np.ndarray, stop: int, name: str, what: str, hint: str) -> None:
    """Refuses a value outside 0 to `stop - 1`."""
    outside = array[(array < 0) | (array >= stop)]
    if outside.size:
        raise InputMismatch(f"{name} holds {outside[0]}, but {what} are 0 to {stop - 1}", hint)


def check_token_ids(ids: np.ndarray, name: str, vocab_size: int) -> None:
    """Refuses an id that the model has no embedding for."""
    check_below(ids, vocab_size, name, "the token ids of the vocabulary", "use this model's own tokenizer")


def check_positions(positions: np.ndarray, name: str, limit: Limit) -> None:
    """Refuses a position outside the context."""
    check_below(positions, limit.tokens, name, "the positions within the context length", limit.hint)


def check_length(length: int, name: str, limit: Limit) -> None:
    """Refuses a sequence that is longer than the context."""
    if length > limit.tokens:
        raise InputMismatch(
            f"{name} has {length} tokens, past the context length of {limit.tokens}", limit.hint
        )


def check_other_arguments(arguments: Mapping[str, object]) -> None:
    """Refuses an argument of the eager model that would be ignored."""
    for name, value in arguments.items():
        if name not in _HARMLESS and not (name in _UNSERVED and (value is None or value is False)):
            raise InputMismatch(
                f"a compiled decoder cannot honour the argument {name!r}",
                "pass input_ids, attention_mask and position_ids, or use generate or step",
            )


def whole_lengths(positions: np.ndarray) -> list[int] | None:
    """The length of each sequence, if `positions` is nothing but runs that count up from 0."""
    if positions[0] != 0 or not ((positions[1:] == 0) | (np.diff(positions) == 1)).all():
        return None
    return np.diff(np.flatnonzero(positions == 0), append=len(positions)).tolist()


def last_positions(positions: np.ndarray, lengths: list[int] | None, long_rope_from: int) -> np.ndarray:
    """The last position of each token's sequence, in a flat batch of a model with `longrope`."""
    if lengths is not None:
        return np.repeat(np.array(lengths) - 1, lengths)
    hint = "past those, longrope changes the encoding of every earlier token: use generate"
    check_below(positions, long_rope_from, "positions", "those that can continue a sequence", hint)
    return positions


def check_counted(flat: Flattened) -> None:
    """Refuses positions that are not the tokens' columns, for a model with a layer that reads the columns."""
    if not np.array_equal(flat.positions, flat.kept.nonzero()[1]):
        raise InputMismatch(
            "position_ids do not count up from 0 in each row, and a layer of this model would ignore them",
            "leave position_ids out",
        )


def flatten(
    input_ids: object, attention_mask: object, position_ids: object, gap_objection: str | None
) -> Flattened:
    """The unmasked tokens of a call in transformers' form, with the positions that eager gives them.

    `gap_objection` names the layers, if there are any, to which a masked token still counts as distance.
    """
    if input_ids is None:
        raise InputMismatch(
            "input_ids is missing", "call model(input_ids=ids), with ids of shape [batch, length]"
        )
    ids = integers(input_ids, "input_ids", 2)
    kept = (
        np.ones(ids.shape, dtype=bool)
        if attention_mask is None
        else _mask(attention_mask, ids.shape, gap_objection)
    )
    positions = np.arange(ids.shape[1])
    if position_ids is not None:
        positions = integers(position_ids, "position_ids", 2)
        if positions.shape not in (ids.shape, (1, ids.shape[1])):
            raise InputMismatch(
                f"position_ids has shape {list(positions.shape)}, but input_ids has {list(ids.shape)}",
                "pass one position for each token",
            )
        if attention_mask is None and (np.diff(positions) != 1).any():
            # transformers reads these as packed sequences or as one, depending on use_cache.
            raise InputMismatch(
                "position_ids do not count up by one, and there is no attention_mask to say what that means",
                "pass an attention_mask to treat each row as one sequence, or use step for packed sequences",
            )
    lengths = [length for length in kept.sum(1).tolist() if length]
    return Flattened(
        ids[kept], np.broadcast_to(positions, ids.shape)[kept], lengths, kept, int(positions.max())
    )


def _mask(attention_mask: object, shape: tuple[int, ...], gap_objection: str | None) -> np.ndarray:
    hint = "pass 1 for each token and 0 for padding, in the shape of input_ids"
    try:
        mask = np.asarray(
            attention_mask.tolist() if isinstance(attention_mask, torch.Tensor) else attention_mask
        )
    except (ValueError, TypeError, RuntimeError):
        raise InputMismatch("attention_mask is not an array", hint) from None
    if mask.shape != shape:
        raise InputMismatch(
            f"attention_mask has shape {list(mask.shape)}, but input_ids has {list(shape)}", hint
        )
    kept = mask == 1
    if not (kept | (mask == 0)).all():
        raise InputMismatch("attention_mask holds values other than 0 and 1", hint)
    if not kept.any():
        raise InputMismatch("attention_mask masks every token", hint)
    runs = kept[:, 0] + (kept[:, 1:] & ~kept[:, :-1]).sum(1)
    if (runs > 1).any() and gap_objection:
        raise InputMismatch(
            f"attention_mask has a gap inside a sequence, which this model's {gap_objection} cannot honour",
            "pad on the left or on the right",
        )
    return kept
