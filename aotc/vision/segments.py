"""Defines the attention cut of a vision tower."""

from aotc.ops.library import define

SEGMENT_ATTENTION = "aotc.segment_attention.default"
# What a patch attends to: all of its image, or its window.
IMAGES, WINDOWS = 0, 1


def define_segment_attention() -> None:
    """Defines attention within runs of a flat batch: `[patches, heads, size]` in and out."""
    define(
        "segment_attention(Tensor q, Tensor k, Tensor v, float scale, int reach) -> Tensor",
        lambda q, k, v, scale, reach: q.new_empty(q.shape),
    )
