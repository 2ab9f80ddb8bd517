"""The numbers of tokens for which a GPU piece has dynamic code of its own.

cuBLAS picks its kernel when it is called. aotc's kernels are picked when they are compiled.
"""

from aotc.platform.target import Target

STRIP_TOKENS = 32  # a decoder with plain weights has code for up to here
FEW_TOKENS = 64  # up to here, reading the weights takes longer than the arithmetic
SOME_TOKENS = 256  # above this, it pays to widen a whole weight for cuBLAS
MANY_TOKENS = 2048
# Each artifact serves up to its count, and the last serves any.
TOKEN_COUNTS = (FEW_TOKENS, SOME_TOKENS, MANY_TOKENS)


def has_strips(target: Target) -> bool:
    """Whether aotc's own kernel multiplies a few tokens by plain 16-bit weights. It is tuned for Hopper."""
    return target.device == "cuda" and target.capability == (9, 0)
