"""Runs the `vision` program on any number of pictures."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from aotc.runtime.device import open_device
from aotc.runtime.tasks.vision_language.segments import Segments
from aotc.vision.architecture import Picture
from aotc.vision.segments import IMAGES, SEGMENT_ATTENTION, WINDOWS

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank


class Tower:
    """One call at a time, from pictures to the embeddings of their tokens."""

    def __init__(self, rank: "Rank") -> None:
        self._device = open_device(rank.device)
        self._dtype = rank.dtype
        segments: dict[int, Segments] = {}

        def attend(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, reach: int
        ) -> torch.Tensor:
            return segments[reach].attend(q, k, v, scale)

        self._segments = segments
        self._executor = rank.executor("vision", {SEGMENT_ATTENTION: attend})

    def run(self, pictures: Sequence[Picture]) -> torch.Tensor:
        """`[tokens, hidden]`, for the tokens of each of `pictures` in turn."""
        return torch.cat([self._run(batch) for batch in _batches(pictures, self._device.step_patches)])

    def _run(self, pictures: list[Picture]) -> torch.Tensor:
        device = self._device
        lengths = np.array([len(picture.patches) for picture in pictures])
        masks = np.concatenate([picture.seen for picture in pictures])
        seen = None if masks.all() else masks
        self._segments[IMAGES] = Segments(lengths, seen, device)
        self._segments[WINDOWS] = Segments(np.concatenate([p.windows for p in pictures]), seen, device)
        groups = [p.groups + start for p, start in zip(pictures, lengths.cumsum() - lengths, strict=True)]
        return self._executor.run(
            torch.cat([picture.patches.to(device.torch, self._dtype) for picture in pictures]),
            device.upload(np.concatenate([picture.places for picture in pictures])),
            device.upload(np.concatenate(groups)),
        )


def token_digests(pictures: Sequence[Picture]) -> list[bytes]:
    """For each image token, the SHA-256 of all that the tower reads of its picture."""
    digests = []
    for picture in pictures:
        patches, arrays = (
            picture.patches.detach(),
            (picture.places, picture.groups, picture.windows, picture.seen),
        )
        digest = hashlib.sha256(
            repr((patches.dtype, patches.shape, [each.shape for each in arrays])).encode()
        )
        digest.update(patches.cpu().contiguous().view(torch.uint8).numpy().data)
        for array in arrays:
            digest.update(array.tobytes())
        digests += [digest.digest()] * len(picture.groups)
    return digests


def _batches(pictures: Sequence[Picture], most: int) -> Iterator[list[Picture]]:
    """Runs of pictures with at most `most` patches, or of one picture."""
    batch: list[Picture] = []
    patches = 0
    for picture in pictures:
        if batch and patches + len(picture.patches) > most:
            yield batch
            batch, patches = [], 0
        batch.append(picture)
        patches += len(picture.patches)
    yield batch
