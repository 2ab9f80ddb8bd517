"""Calls a bundle's sampling kernels. Each takes logits, the slots' settings, slots and positions."""

import ctypes
from ctypes import c_int64, c_void_p
from functools import partial

import torch

from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.kernels import BundleKernels, Launch
from aotc.layers.sampling import CPU_SAMPLING, sampling_kernels


def bundle_samplers(kernels: BundleKernels, spec: BackboneSpec) -> dict[str, Launch]:
    """The kernel for each dtype. It is opened on its first use, so a greedy request does not wait for it."""
    on_gpu = sampling_kernels(spec)
    if kernels.has(list(on_gpu.values())):
        return {dtype: partial(_launch, kernels, kernel.name) for dtype, kernel in on_gpu.items()}
    if kernels.has([CPU_SAMPLING]):
        return dict.fromkeys(
            on_gpu, lambda tensors: sample_on_cpu(kernels.library(CPU_SAMPLING.name), tensors)
        )
    return {}


def _launch(kernels: BundleKernels, name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return kernels.launch(name)(tensors)


def sample_on_cpu(library: ctypes.CDLL, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each row's token and greatest logit, from `compiler/backend/cpu/sampling.cpp`."""
    logits, settings, slots, positions = tensors
    best, tokens = logits.max(-1)
    given = logits.float(), best.float(), settings, slots.long(), positions.long(), tokens
    kernel = library.aotc_sample
    kernel.argtypes, kernel.restype = (*[c_void_p] * len(given), c_int64, c_int64), ctypes.c_bool
    if not kernel(*[tensor.data_ptr() for tensor in given], *logits.shape):
        raise MemoryError("there is no memory left for sampling")
    return [tokens, best]
