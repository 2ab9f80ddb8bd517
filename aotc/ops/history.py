"""The cut through which an encoder-decoder's decoder keeps its own keys and values."""

from aotc.ops.library import define

HISTORY = "aotc.history.default"


def define_history() -> None:
    """Defines the op that stores `[batch, heads, 1, size]` at `length - 1`, and returns all up to there."""
    define(
        "history(Tensor new, SymInt length, int slot) -> Tensor",
        lambda new, length, slot: new.new_empty((*new.shape[:2], length, new.shape[3])),
    )
