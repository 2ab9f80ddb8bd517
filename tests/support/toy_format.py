"""A toy weight format: 6 bits for each weight, in groups of 16 that have a scale and an offset."""

import torch

from aotc.quant.format import PackedTensor, WeightFormat

GROUP = 16


def tensors(outputs, inputs):
    groups = -(-inputs // GROUP)
    each_group = PackedTensor((outputs, groups, 1), torch.float16)
    return [PackedTensor((outputs, groups, GROUP // 4, 3), torch.uint8), each_group, each_group]


def pack(weight):
    groups = torch.nn.functional.pad(weight, (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    offset = groups.amin(2, keepdim=True).half()
    scale = ((groups.amax(2, keepdim=True) - offset) / 63).clamp(min=1e-6).half()
    levels = ((groups - offset) / scale).round().clamp(0, 63).to(torch.uint8).unflatten(2, (-1, 4))
    # Of four levels, three take the low bits of a byte each, and the fourth is spread over the high bits.
    spread = levels[..., 3:] >> torch.arange(0, 6, 2, dtype=torch.uint8, device=weight.device) & 3
    return [levels[..., :3] | spread << 6, scale, offset]


def dequantize(packed, scale, offset):
    high = packed >> 6
    fourth = high[..., :1] | high[..., 1:2] << 2 | high[..., 2:] << 4
    levels = torch.cat([packed & 63, fourth], dim=3).flatten(2)
    return (levels.float() * scale.float() + offset.float()).flatten(1)


SIX_BITS = WeightFormat(tensors, pack, dequantize, tolerance=0.2, column_step=GROUP)
