"""Places what the vision tower made of a prompt's images in the rows of a flat batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.layout import Span, TwoWayRun, TwoWayRuns
from aotc.runtime.device import Device


class ImageEmbeddings(NamedTuple):
    """The further inputs of a vision-language backbone, with a row for each token.

    Where `is_image` is set, `features` replaces the token's embedding, and elsewhere it is zeros. `offsets`
    is added to the token's position, with a column for each axis that the model's RoPE has.
    """

    features: torch.Tensor
    is_image: torch.Tensor
    offsets: torch.Tensor


@dataclass(frozen=True)
class PromptImages:
    """The `features` of the tokens at the rising `indices` of one prompt, on the device or on the host.

    `offsets` has a row for each token of the prompt, and one more, which holds for all that follow it.
    Where prefixes are shared, `digests` identifies the picture of each of `indices`.
    """

    features: torch.Tensor
    indices: np.ndarray
    offsets: np.ndarray
    two_way: Sequence[TwoWayRun] = ()
    digests: Sequence[bytes] = ()

    def chunk_end(self, wanted: int) -> int:
        """The first place from `wanted` on where a step may end. A two-way run needs all its keys at once."""
        return next((run.stop for run in self.two_way if run.start < wanted < run.stop), wanted)

    def chunk_start(self, wanted: int) -> int:
        """The last place up to `wanted` where a step may end."""
        return next((run.start for run in self.two_way if run.start < wanted < run.stop), wanted)

    def identity(self, start: int, stop: int) -> bytes:
        """All that the keys from `start` up to `stop` owe to images, besides what earlier tokens do.

        It is empty where they are as they would be in plain text.
        """
        assert len(self.digests) == len(self.indices)
        stop = self.chunk_end(stop)
        first, last = np.searchsorted(self.indices, [start, stop]).tolist()
        offsets = self.offsets[np.minimum(np.arange(start, stop), len(self.offsets) - 1)]
        if first == last and not offsets.any():
            return b""
        runs = [run for run in self.two_way if run.start < stop and start < run.stop]
        placed = repr((stop, self.indices[first:last].tolist(), runs)).encode()
        return b"".join([placed, offsets.astype(np.int64).tobytes(), *self.digests[first:last]])


def two_way_runs(prompts: Iterable[tuple[PromptImages, Span]]) -> TwoWayRuns:
    """The runs of each prompt that lie within its span."""
    return [
        (span, run)
        for images, span in prompts
        for run in images.two_way
        if span.cached <= run.start < span.cached + span.length
    ]


class ImageEmbedder:
    """Makes the image embeddings of one backbone's batches."""

    def __init__(self, spec: BackboneSpec, dtype: torch.dtype, device: Device) -> None:
        self.device = device
        self.axes: int = spec.rope_axes
        self._width: int = spec.hidden_size * spec.features_per_token
        self._dtype = dtype

    def blank(self, rows: int) -> ImageEmbeddings:
        """The embeddings of plain text."""
        return self.shifted(torch.zeros(rows, self.axes, dtype=torch.int64, device=self.device.torch))

    def shifted(self, offsets: torch.Tensor) -> ImageEmbeddings:
        """The embeddings of text that follows images. It never waits, so it can be captured."""
        rows = len(offsets)
        features = offsets.new_zeros(rows, self._width, dtype=self._dtype)
        return ImageEmbeddings(features, offsets.new_zeros(rows, dtype=torch.bool), offsets)

    def place(self, embeddings: ImageEmbeddings, prompts: Iterable[tuple[PromptImages, Span]]) -> None:
        """Writes into `embeddings` the part of each prompt's images that lies within its span."""
        for images, span in prompts:
            start, stop = span.cached, span.cached + span.length
            tokens = np.minimum(np.arange(start, stop), len(images.offsets) - 1)
            self.device.write(embeddings.offsets[span.row : span.row + span.length], images.offsets[tokens])
            first, last = np.searchsorted(images.indices, [start, stop]).tolist()
            if first < last:
                rows = self.device.upload(images.indices[first:last] + (span.row - start))
                features = images.features[first:last].to(self.device.torch, non_blocking=True)
                embeddings.features.index_copy_(0, rows, features)
                embeddings.is_image.index_fill_(0, rows, True)


class RunningImages:
    """Keeps each slot's images until its prompt is computed, and its offsets on the device after that."""

    def __init__(self, embedder: ImageEmbedder, slots: int) -> None:
        self._embedder = embedder
        self._offsets = embedder.blank(slots + 1).offsets
        self._in_prefill: dict[int, PromptImages] = {}

    def assign(self, slot: int, images: PromptImages | None) -> None:
        """Records the images of the request that takes `slot`."""
        if images is None:
            self._in_prefill.pop(slot, None)
            self._offsets[slot].zero_()
        else:
            self._in_prefill[slot] = images
            self._embedder.device.write(self._offsets[slot], images.offsets[-1])

    def decode(self, slots: torch.Tensor) -> ImageEmbeddings:
        """The embeddings of one new token in each of `slots`."""
        return self._embedder.shifted(self._offsets.index_select(0, slots))

    def for_spans(self, spans: Sequence[Span]) -> tuple[ImageEmbeddings, TwoWayRuns]:
        """The embeddings of any batch, and its two-way runs."""
        slots = np.repeat([span.slot for span in spans], [span.length for span in spans])
        prompts = []
        for span in spans:
            if images := self._in_prefill.get(span.slot):
                prompts.append((images, span))
                if span.cached + span.length >= len(images.offsets) - 1:
                    del self._in_prefill[span.slot]
        embeddings = self.decode(self._embedder.device.upload(slots))
        self._embedder.place(embeddings, prompts)
        return embeddings, two_way_runs(prompts)
