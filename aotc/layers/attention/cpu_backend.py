"""Attention over the KV store with the bundle's CPU kernel, `compiler/backend/cpu/attention.cpp`."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_void_p

import numpy as np
import torch

from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.interface import RunCut
from aotc.layers.kernels import CppKernel
from aotc.layers.layout import Layout, row_indices
from aotc.layers.memory import LayerStore

KERNEL = CppKernel(
    name="cpu-attention",
    label="attention kernel",
    convention=1,
    source="attention.cpp",
    check="aotc.checker.attention:check_library",
)

_SIZES = ("heads", "kv_heads", "head_dim", "value_dim", "window", "chunk")


class _CLayer(ctypes.Structure):
    """The C++ file's `Layer`."""

    _fields_ = (
        *[(name, c_int64) for name in _SIZES],
        *[(name, c_float) for name in ("scale", "softcap")],
        *[(name, c_void_p) for name in ("keys", "values")],
    )


class CBatch(ctypes.Structure):
    """The C++ file's `Batch`."""

    _fields_ = (
        *[(name, c_int64) for name in ("rows", "page_size", "table_width")],
        *[(name, c_void_p) for name in ("table", "slots", "indices")],
    )


def describe_batch(layout: Layout, table: torch.Tensor) -> CBatch:
    """A step's rows as a kernel takes them, for the cuts that have this page table."""
    assert layout.store is not None
    lengths = [span.length for span in layout.spans]
    slots = np.repeat(np.array([span.slot for span in layout.spans], dtype=np.int64), lengths)
    indices = row_indices(layout.spans).astype(np.int64)
    places = table.data_ptr(), slots.ctypes.data, indices.ctypes.data
    batch = CBatch(len(slots), layout.store.page_size, table.shape[1], *places)
    batch.memory = layout.store, slots, indices  # what it points to must live as long
    return batch


class CpuAttention:
    """Makes each step's attention cut, for float32 sites."""

    def __init__(self, sites: Sequence[AttentionSpec], library: ctypes.CDLL) -> None:
        self._sites = sites
        self._kernel = library.aotc_attend
        self._kernel.argtypes, self._kernel.restype = (c_void_p,) * 7, ctypes.c_bool
        self._layers: weakref.WeakKeyDictionary[LayerStore, list[_CLayer]] = weakref.WeakKeyDictionary()

    def __call__(self, layout: Layout) -> RunCut:
        store = layout.store
        assert store is not None
        layers, kernel = self._layers_of(store), self._kernel
        whole = describe_batch(layout, store.table)
        windowed = {table: describe_batch(layout, table.tensor) for table in set(store.windowed.values())}
        batches = {number: windowed[table] for number, table in store.windowed.items()}

        def attend(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, number: int
        ) -> torch.Tensor:
            layer, batch = layers[number], batches.get(number, whole)
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
            sinks = None if sinks is None else sinks.float().contiguous()
            out = q.new_empty(batch.rows, layer.heads, layer.value_dim)
            tensors = q.data_ptr(), k.data_ptr(), v.data_ptr(), None if sinks is None else sinks.data_ptr()
            if not kernel(ctypes.addressof(layer), ctypes.addressof(batch), *tensors, out.data_ptr()):
                raise MemoryError("there is no memory left for attention")
            return out

        return attend

    def _layers_of(self, store: LayerStore) -> list[_CLayer]:
        if store not in self._layers:
            self._layers[store] = [
                _CLayer(
                    *[getattr(site, n) for n in _SIZES], site.scale, site.softcap, k.data_ptr(), v.data_ptr()
                )
                for site, (k, v) in zip(self._sites, store.layers, strict=True)
            ]
        return self._layers[store]
