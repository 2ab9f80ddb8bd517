"""Makes the launcher of each attention kernel. `layers/attention/triton_backend.py` calls the results."""

from aotc.compiler.backend.gpu.kernels import Launcher
from aotc.compiler.backend.gpu.kernels.decode import Decode, SplitDecode
from aotc.compiler.backend.gpu.kernels.prefill import Prefill, by_warp_groups
from aotc.ir.plan import TensorType
from aotc.layers.attention.spec import AttentionSpec

_EACH_ROW = TensorType(("rows",), "int64")


def prefill(site: AttentionSpec) -> Launcher:
    """Attention for the rows in some tiles of prompts."""
    inputs = _inputs(site, tiles=TensorType(("tiles", 4), "int32"))
    return Launcher(Prefill(site), inputs, by_warp_groups(site))


def decode(site: AttentionSpec) -> Launcher:
    """Attention for one new token of each sequence."""
    return Launcher(Decode(site), _inputs(site, sequence_slots=_EACH_ROW, positions=_EACH_ROW))


def split_decode(site: AttentionSpec) -> Launcher:
    """`decode` for a small batch, with scratch tensors for the parts into which it splits each context."""
    parts = TensorType(("rows", site.heads, "splits", site.value_dim), "float32")
    weights = TensorType(("rows", site.heads, "splits"), "float32")
    inputs = _inputs(site, sequence_slots=_EACH_ROW, positions=_EACH_ROW, parts=parts, weights=weights)
    return Launcher(SplitDecode(site), inputs)


def _inputs(site: AttentionSpec, **more: TensorType) -> dict[str, TensorType]:
    """The new tokens, the KV store and its page table, then `more`, then the sinks if any."""
    inputs = {
        "q": TensorType(("rows", site.heads, site.head_dim), site.dtype),
        "k": TensorType(("rows", site.kv_heads, site.head_dim), site.dtype),
        "v": TensorType(("rows", site.kv_heads, site.value_dim), site.dtype),
        "keys": TensorType(("slots", site.kv_heads, site.head_dim), site.dtype),
        "values": TensorType(("slots", site.kv_heads, site.value_dim), site.dtype),
        "table": TensorType(("sequences", "pages"), "int32"),
        **more,
    }
    return {**inputs, "sinks": TensorType((site.heads,), site.dtype)} if site.sinks else inputs
