"""Our own Triton kernels, which a GPU build compiles ahead of time for each attention site."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from aotc.ir.plan import TensorType
from aotc.layers.attention.spec import AttentionSpec

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class KernelSpec:
    """A module that launches kernels, and its inputs in order. Each symbol is dynamic, from 1 up.

    The module may write to its inputs, and returns a tuple of tensors.
    """

    module: "nn.Module"
    inputs: dict[str, TensorType]


def _inputs(site: AttentionSpec, **own: TensorType) -> dict[str, TensorType]:
    """The new tokens, the KV store and its page table, then a kernel's `own`, then the sinks if any."""
    inputs = {
        "q": TensorType(("rows", site.heads, site.head_dim), site.dtype),
        "k": TensorType(("rows", site.kv_heads, site.head_dim), site.dtype),
        "v": TensorType(("rows", site.kv_heads, site.value_dim), site.dtype),
        "keys": TensorType(("slots", site.kv_heads, site.head_dim), site.dtype),
        "values": TensorType(("slots", site.kv_heads, site.value_dim), site.dtype),
        "table": TensorType(("seats", "pages"), "int32"),
        **own,
    }
    return {**inputs, "sinks": TensorType((site.heads,), site.dtype)} if site.sinks else inputs


def _prefill(site: AttentionSpec) -> KernelSpec:
    from aotc.compiler.backend.gpu.kernels.prefill import Prefill

    return KernelSpec(Prefill(site), _inputs(site, tiles=TensorType(("tiles", 4), "int32")))


def _decode(site: AttentionSpec, split: bool) -> KernelSpec:
    from aotc.compiler.backend.gpu.kernels.decode import Decode, SplitDecode

    own = {"seats": TensorType(("rows",), "int64"), "positions": TensorType(("rows",), "int64")}
    if not split:
        return KernelSpec(Decode(site), _inputs(site, **own))
    own["parts"] = TensorType(("rows", site.heads, "splits", site.value_dim), "float32")
    own["weights"] = TensorType(("rows", site.heads, "splits"), "float32")
    return KernelSpec(SplitDecode(site), _inputs(site, **own))


KERNELS: dict[str, Callable[[AttentionSpec], KernelSpec]] = {
    "prefill": _prefill,
    "decode": partial(_decode, split=False),
    "split_decode": partial(_decode, split=True),
}
