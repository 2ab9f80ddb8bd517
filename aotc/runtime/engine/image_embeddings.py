"""Lays what the vision tower made of a prompt's images over the rows of a flat batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.layout import Span
from aotc.runtime.device import Device


class Overlay(NamedTuple):
    """The further inputs of a vision-language backbone, with a row for each token.

    Where `is_image` is set, `features` replaces the token's embedding. `offsets` is added to its position,
    with a column for each axis that the model's RoPE has.
    """

    features: torch.Tensor
    is_image: torch.Tensor
    offsets: torch.Tensor


@dataclass(frozen=True)
class PromptImages:
    """The `features` of the tokens at the rising `indices` of one prompt.

    `offsets` has a row for each token of the prompt, and one more, which holds for all that follow it.
    """

    features: torch.Tensor
    indices: np.ndarray
    offsets: np.ndarray


class Overlays:
    """Makes the overlays of one backbone."""

    def __init__(self, spec: BackboneSpec, dtype: str, device: Device) -> None:
        self.device = device
        self.axes: int = spec.rope_axes
        self._width: int = spec.hidden_size
        self._dtype = getattr(torch, dtype)

    def blank(self, rows: int) -> Overlay:
        """The overlay of plain text."""
        return self.shifted(torch.zeros(rows, self.axes, dtype=torch.int64, device=self.device.torch))

    def shifted(self, offsets: torch.Tensor) -> Overlay:
        """The overlay of text that follows images. It never waits, so it can be captured."""
        rows = len(offsets)
        features = offsets.new_zeros(rows, self._width, dtype=self._dtype)
        return Overlay(features, offsets.new_zeros(rows, dtype=torch.bool), offsets)

    def paint(self, overlay: Overlay, parts: Iterable[tuple[PromptImages, int, int, int]]) -> Overlay:
        """Fills in each part: a prompt's images, its first row here, its tokens here, and those before."""
        for images, row, length, before in parts:
            tokens = np.minimum(np.arange(before, before + length), len(images.offsets) - 1)
            self.device.write(overlay.offsets[row : row + length], images.offsets[tokens])
            first, stop = np.searchsorted(images.indices, [before, before + length]).tolist()
            if first < stop:
                rows = self.device.upload(images.indices[first:stop] + (row - before))
                overlay.features.index_copy_(0, rows, images.features[first:stop])
                overlay.is_image.index_fill_(0, rows, True)
        return overlay


class RunningImages:
    """Keeps each slot's images while its prompt is being fed, and on the device its offsets after that."""

    def __init__(self, overlays: Overlays, slots: int) -> None:
        self._overlays = overlays
        self._offsets = overlays.blank(slots + 1).offsets
        self._feeding: dict[int, PromptImages] = {}

    def assign(self, slot: int, images: PromptImages | None) -> None:
        """Records the images of the request that takes `slot`."""
        if images is None:
            self._feeding.pop(slot, None)
            self._offsets[slot].zero_()
        else:
            self._feeding[slot] = images
            self._overlays.device.write(self._offsets[slot], images.offsets[-1])

    def decode(self, slots: torch.Tensor) -> Overlay:
        """The overlay of one new token in each of `slots`."""
        return self._overlays.shifted(self._offsets.index_select(0, slots))

    def step(self, spans: Sequence[Span]) -> Overlay:
        """The overlay of any step."""
        slots = np.repeat([span.slot for span in spans], [span.length for span in spans])
        parts = []
        for span in spans:
            if images := self._feeding.get(span.slot):
                parts.append((images, span.row, span.length, span.cached))
                if span.cached + span.length >= len(images.offsets) - 1:
                    del self._feeding[span.slot]
        return self._overlays.paint(self.decode(self._overlays.device.upload(slots)), parts)
