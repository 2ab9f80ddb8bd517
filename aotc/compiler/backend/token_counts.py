"""The numbers of tokens for which a GPU piece with packed weights has dynamic code of its own.

cuBLAS picks its kernel when it is called. aotc's kernels are picked when they are compiled.
"""

FEW_TOKENS = 64  # up to here, reading the weights takes longer than the arithmetic
SOME_TOKENS = 256  # above this, it pays to widen a whole weight for cuBLAS
MANY_TOKENS = 2048
# Each artifact serves up to its count, and the last serves any.
TOKEN_COUNTS = (FEW_TOKENS, SOME_TOKENS, MANY_TOKENS)
