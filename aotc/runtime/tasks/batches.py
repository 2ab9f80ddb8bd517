"""Puts a caller's texts or images into batches, and the results back in the caller's order."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from aotc.errors import InputMismatch
from aotc.runtime.io.processors import ImageProcessor
from aotc.runtime.io.text import Encoded
from aotc.runtime.tasks.family import RunResult
from aotc.runtime.tasks.padded import PaddedProgram, pad, padded_ids

BATCH = 32
# On a GPU each length has a CUDA graph of its own, so texts are padded to fewer lengths.
_GPU_LENGTH_STEP = 16


class Rows(NamedTuple):
    """The tensors of one call of the model, and the place of each of their rows among the caller's inputs."""

    places: list[int]
    tensors: dict[str, torch.Tensor]


def listed(inputs: Any, lists: type | tuple[type, ...] = (list, tuple)) -> tuple[list[Any], bool]:
    """One input or several as a list, and whether they came as one of `lists`."""
    many = isinstance(inputs, lists)
    items = list(inputs) if many else [inputs]
    if not items:
        raise InputMismatch("the list of inputs is empty", "pass at least one")
    return items, many


def check_texts(texts: Sequence[object], pairs: bool, hint: str = "for ids, call the model") -> None:
    """Refuses an input that is not a string or, with `pairs`, two strings."""
    for text in texts:
        parts = text if pairs and isinstance(text, tuple | list) and len(text) == 2 else [text]
        if not all(isinstance(part, str) for part in parts):
            wanted = "a string or a pair of strings" if pairs else "a string"
            raise InputMismatch(f"an input is a {type(text).__name__}, not {wanted}", hint)


def text_batches(
    encoded: Sequence[Encoded], program: PaddedProgram, config: Mapping[str, object]
) -> Iterator[Rows]:
    """Texts of like length share a batch, so that little of it is padding."""
    if not all(each.ids for each in encoded):
        raise InputMismatch("a text has no tokens", "pass some text")
    order = sorted(range(len(encoded)), key=lambda place: -len(encoded[place].ids))
    groups = [order]
    if not program.takes_mask:  # Nothing would hide padding from the model.
        groups = [list(same) for _, same in itertools.groupby(order, lambda place: len(encoded[place].ids))]
    for places in (group[start : start + BATCH] for group in groups for start in range(0, len(group), BATCH)):
        length = len(encoded[places[0]].ids)
        if program.device.type == "cuda" and program.takes_mask:
            length += -length % _GPU_LENGTH_STEP
        length = min(length, program.max_length or length)
        batch = padded_ids([encoded[place].ids for place in places], length, config)
        types = [ids for place in places if (ids := encoded[place].type_ids)]
        if types and program.stops.get("token_type_ids", 0) > 1:
            batch["token_type_ids"] = pad(types, length)
        yield Rows(places, batch)


def image_batches(images: Sequence[object], processor: ImageProcessor) -> Iterator[Rows]:
    """The `pixel_values` of a few images at a time."""
    for start in range(0, len(images), BATCH):
        part = images[start : start + BATCH]
        yield Rows(list(range(start, start + len(part))), {"pixel_values": processor(part)})


def in_order(
    batches: Iterable[Rows], result: Callable[[dict[str, torch.Tensor]], torch.Tensor]
) -> torch.Tensor:
    """The rows of each batch's `result` in float32, in the order of the caller's inputs."""
    order, parts = [], []
    for places, batch in batches:
        order += places
        parts.append(result(batch).float())
    return torch.cat(parts)[torch.tensor(order).argsort().to(parts[0].device)]


def embedding_results(inputs: Sequence[object], vectors: torch.Tensor) -> list[RunResult]:
    """What `aotc run` prints of each input's vector."""
    return [
        RunResult(str(each), {"embedding": vector}, [" ".join(f"{value:.6g}" for value in vector)])
        for each, vector in zip(inputs, vectors.tolist(), strict=True)
    ]
