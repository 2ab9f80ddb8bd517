"""Spells out single tokens and their logprobs, as an answer shows them."""

from collections.abc import Callable

# JSON has no infinity, and this is what OpenAI gives in its place.
_LEAST_LOGPROB = -9999.0


def finite(logprob: float) -> float:
    """A logprob that JSON can hold."""
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


class TokenTexts(dict[int, tuple[str, bytes]]):
    """Each token's text and bytes. It is filled as tokens are asked for."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes

    def __missing__(self, token: int) -> tuple[str, bytes]:
        data = self._token_bytes(token)
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        self[token] = text, data
        return text, data
