"""Makes the sites of recurrent layers' kernels as a build does, and judges kernels over several steps."""

import torch

from aotc.checker.recurrent import compare
from aotc.layers.recurrent_kernels import TritonRecurrence
from aotc.layers.table import find_layer

# Each step is how many decodes it has, then each sequence's earlier and new tokens.
STEPS = [(0, [(0, 2), (5, 67), (3, 1)]), (2, [(4, 1), (9, 1), (0, 1)]), (2, [(1, 1), (70, 1)])]


def convolution(dtype, channels, width, bias):
    weights = [_zeros(dtype, channels, 1, width), _zeros(dtype, channels) if bias else None]
    return _site("causal_conv", _zeros(dtype, 2, channels), *weights)


def scan(dtype, heads, size, groups, width):
    shared = _zeros(dtype, 2, groups, width)
    return _site("selective_scan", torch.zeros(2, heads, size), torch.zeros(2, heads), shared, shared)


def channel_scan(dtype, channels, width):
    own, shared = _zeros(dtype, 2, channels), _zeros(dtype, 2, width)
    return _site("channel_scan", own, own, shared, shared, torch.zeros(channels, width))


def delta(dtype, key_heads, heads, key_size, value_size, by_channel=False):
    key, value = _zeros(dtype, 2, key_heads, key_size), _zeros(dtype, 2, heads, value_size)
    decay = torch.zeros(2, heads, key_size) if by_channel else torch.zeros(2, heads)
    kind = "channel_delta" if by_channel else "gated_delta"
    return _site(kind, key, key, value, decay, torch.zeros(2, heads))


def check_steps(site, kernels, device, steps=STEPS):
    """Raises unless the runtime's use of `kernels` equals the layer's reference."""
    for decodes, step in steps:
        compare(site, TritonRecurrence([site], kernels.__getitem__), step, decodes, torch.device(device))


def _zeros(dtype, *shape):
    return torch.zeros(shape, dtype=getattr(torch, dtype))


def _site(kind, *args):
    layer = find_layer(kind)
    [site] = layer.sites([layer.spec(None, *args)])
    return site
