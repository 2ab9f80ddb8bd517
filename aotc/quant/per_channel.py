"""int8 and fp8: one byte for each element of a weight, and a float32 scale for each output channel."""

from functools import partial

import torch
from torch import Tensor

from aotc.quant.format import PackedTensor, WeightFormat

_CPU_KERNEL = "aotc.compiler.backend.cpu.weights:scaled_linear"
_GPU_KERNELS = "aotc.compiler.backend.gpu.linears:GpuLinears"


def _tensors(dtype: torch.dtype, outputs: int, inputs: int) -> list[PackedTensor]:
    return [PackedTensor((outputs, inputs), dtype), PackedTensor((outputs,), torch.float32)]


def _pack(dtype: torch.dtype, weight: Tensor) -> list[Tensor]:
    most = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    scale = (weight.abs().amax(1) / most).clamp(min=torch.finfo(torch.float32).tiny)
    scaled = (weight / scale[:, None]).clamp_(-most, most)
    return [(scaled if dtype.is_floating_point else scaled.round_()).to(dtype), scale]


def _dequantize(values: Tensor, scale: Tensor) -> Tensor:
    return values.float().mul_(scale.unsqueeze(1))


def _per_channel(dtype: torch.dtype, kernels: dict[str, str]) -> WeightFormat:
    return WeightFormat(
        tensors=partial(_tensors, dtype),
        pack=partial(_pack, dtype),
        dequantize=_dequantize,
        tolerance=0.15,
        column_step=1,
        kernels=kernels,
    )


INT8 = _per_channel(torch.int8, {"cpu": _CPU_KERNEL, "cuda": _GPU_KERNELS})
FP8 = _per_channel(torch.float8_e4m3fn, {"cuda": _GPU_KERNELS})
