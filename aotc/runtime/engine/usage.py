"""The numbers that say how busy a decoder is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    """Pages and requests as they are now, and three counts since the load.

    `pages_in_use` are held by running requests. `pages_cached` are free, but still hold a prefix.
    `cached_tokens` are those of the `prompt_tokens` that did not have to be computed.
    """

    pages_total: int = 0
    pages_in_use: int = 0
    pages_cached: int = 0
    waiting: int = 0
    running: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
