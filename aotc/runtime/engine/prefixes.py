"""Names each page of a sequence by everything that its contents depend on."""

import hashlib
from typing import TypeAlias

import numpy as np

from aotc.runtime.engine.image_embeddings import PromptImages
from aotc.runtime.engine.request import RequestState

DecoderState: TypeAlias = RequestState[PromptImages | None]


class PageNames:
    """A name is the SHA-256 of the one before it, the page's tokens and their images.

    The chain starts from whether the prompt takes RoPE's long form. The weights are no part of it: when they
    change, all names are dropped.
    """

    def __init__(self, state: DecoderState, page_size: int, long_rope: bool) -> None:
        self._state, self._page_size = state, page_size
        self._prompt = state.request.prompt.astype(np.int64, copy=False)
        self._last = bytes([long_rope]) * hashlib.sha256().digest_size
        self._names: list[bytes] = []

    def between(self, first: int, tokens: int) -> list[bytes]:
        """The names of the full pages from page `first` up to token `tokens`, as far as tokens are known."""
        output, images, size = self._state.output, self._state.request.inputs, self._page_size
        count = min(tokens, len(self._prompt) + len(output)) // size
        for start in range(len(self._names) * size, count * size, size):
            digest = hashlib.sha256(self._last + self._prompt[start : start + size].tobytes())
            if (made := start + size - len(self._prompt)) > 0:
                digest.update(output[max(made - size, 0) : made].tobytes())
            if images:
                digest.update(images.identity(start, start + size))
            self._last = digest.digest()
            self._names.append(self._last)
        return self._names[first:count]
