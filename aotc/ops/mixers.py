"""Defines the cuts of a hybrid decoder. Their last argument numbers the state that each keeps."""

from aotc.ops.library import define

CONVOLUTION = "aotc.causal_conv.default"
SCAN = "aotc.selective_scan.default"


def define_mixers() -> None:
    """Defines both on a flat batch. Each result has the type of `x`."""
    # x is [tokens, channels], and weight is [channels, 1, width].
    define(
        "causal_conv(Tensor x, Tensor weight, Tensor? bias, int state) -> Tensor",
        lambda x, weight, bias, state: x.new_empty(x.shape),
    )
    # x is [tokens, heads, size], decay is [tokens, heads], and b and c are [tokens, groups, state size].
    define(
        "selective_scan(Tensor x, Tensor decay, Tensor b, Tensor c, int state) -> Tensor",
        lambda x, decay, b, c, state: x.new_empty(x.shape),
    )
