"""Says where a prompt's images are: in its messages, among its tokens, and along the axes of its RoPE."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aotc.errors import InputMismatch
from aotc.runtime.vision.pictures import Picture


def with_images(text: str, count: int) -> list[Mapping[str, Any]]:
    """A chat in which the user shows `count` images and then says `text`."""
    return [{"role": "user", "content": [*[{"type": "image"}] * count, {"type": "text", "text": text}]}]


def in_parts(messages: Sequence[Any]) -> list[Any]:
    """`messages` with plain text as a list of one part, the one form that every template reads."""
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message, Mapping) and isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


def expand(ids: np.ndarray, image_token: int, stand_ins: Sequence[Sequence[int]]) -> np.ndarray:
    """`ids` with each image token replaced by the next of `stand_ins`."""
    marks = np.flatnonzero(ids == image_token)
    if len(marks) != len(stand_ins):
        raise InputMismatch(
            f"a prompt marks the places of {len(marks)} images, but is given {len(stand_ins)}",
            'give each image one {"type": "image"} part in the messages, or one image token in the text',
        )
    first, *rest = np.split(ids, marks)
    joined = [part for own, after in zip(stand_ins, rest, strict=True) for part in (np.array(own), after[1:])]
    return np.concatenate([first, *joined])


def deal(pictures: Sequence[Picture], counts: Sequence[int]) -> list[Sequence[Picture]]:
    """The pictures of each prompt, given how many image tokens each has."""
    ends = np.cumsum([0, *[len(picture.groups) for picture in pictures]]).tolist()
    wanted = np.cumsum([0, *counts]).tolist()
    if wanted[-1] != ends[-1] or not set(wanted) <= set(ends):
        raise InputMismatch(
            f"the prompts have {list(counts)} image tokens, and the images call for {ends[-1]} in all",
            "pass the input_ids and pixel_values of one call of the processor, with no truncation",
        )
    bounds = np.searchsorted(ends, wanted)
    return [pictures[bounds[index] : bounds[index + 1]] for index in range(len(counts))]


def grid_offsets(length: int, indices: np.ndarray, pictures: Sequence[Picture]) -> np.ndarray:
    """How far each token's position is from its index, along time, rows and columns, and one row more.

    An image's tokens, which are at `indices`, take their places in its grid, and the text goes on from the
    greatest of those.
    """
    offsets = np.zeros((length + 1, 3), dtype=np.int64)
    for picture in pictures:
        count = len(picture.groups)
        start, last, indices = indices[0], indices[count - 1], indices[count:]
        if last - start != count - 1:
            raise InputMismatch(
                "the tokens of an image are not all together", "pass the processor's input_ids"
            )
        places = np.indices((1, *picture.shape)).reshape(3, -1).T
        offsets[start : last + 1] += places - np.arange(count)[:, None]
        offsets[last + 1 :] += max(picture.shape) - count
    return offsets
