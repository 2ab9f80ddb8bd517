"""Absorbed latent attention with the bundle's CPU kernel, `compiler/backend/cpu/latent.cpp`."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_void_p

import torch
from torch import Tensor

from aotc.layers.attention.cpu_backend import describe_batch
from aotc.layers.interface import RunCut
from aotc.layers.kernels import CppKernel
from aotc.layers.latent.spec import LatentSpec
from aotc.layers.latent.torch_backend import TorchLatent
from aotc.layers.layout import Layout

KERNEL = CppKernel(
    name="cpu-latent",
    label="latent attention kernel",
    convention=1,
    source="latent.cpp",
    check="aotc.checker.latent:check_library",
)

# The kernel reads a sequence's latents once for each of its rows, so torch is faster for a longer prompt.
_MOST_ROWS_OF_A_SEQUENCE = 4
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SIZES = ("heads", "own_dim", "shared_dim", "value_dim", "rank")


class _CSite(ctypes.Structure):
    """The C++ file's `Site`."""

    _fields_ = (*[(name, c_int64) for name in _SIZES], ("scale", c_float))


class CpuLatent:
    """Makes each step's cut."""

    def __init__(self, sites: Sequence[LatentSpec], library: ctypes.CDLL) -> None:
        self._sites = sites
        self._described = [_CSite(*[getattr(site, name) for name in _SIZES], site.scale) for site in sites]
        self._kernel = library.aotc_attend_latent
        self._kernel.argtypes, self._kernel.restype = (*[c_void_p] * 7, c_int64, c_int64), ctypes.c_bool

    def __call__(self, layout: Layout) -> RunCut:
        store = layout.store
        assert store is not None
        if max(span.length for span in layout.spans) > _MOST_ROWS_OF_A_SEQUENCE:
            return TorchLatent(self._sites, layout)
        batch = describe_batch(layout, store.table)

        def attend(q: Tensor, latents: Tensor, weight: Tensor, number: int) -> Tensor:
            site = self._described[number]
            out = q.new_empty(batch.rows, site.heads, site.value_dim, dtype=torch.float32)
            tensors = [each.contiguous() for each in (q.float(), latents, weight, *store.layers[number], out)]
            places = ctypes.addressof(site), ctypes.addressof(batch), *[each.data_ptr() for each in tensors]
            if not self._kernel(*places, _DTYPES.index(latents.dtype), _DTYPES.index(weight.dtype)):
                raise MemoryError("there is no memory left for attention")
            return out.to(q.dtype)

        return attend
