"""aotc's Triton kernels for linear layers in plain torch, with the short sums of `graphs.py`.

Each takes the arguments of its kernel by name, and writes to `out`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aotc.compiler.element_numbers import ELEMENTS
from aotc.quant.layout import PackedLayout, Scale
from aotc.quant.packing import CODE_DTYPES, dequantize, part_types

TERMS = 32


def folded(x: Tensor) -> Tensor:
    """`x` with its columns added up into at most `TERMS`."""
    if x.shape[-1] <= TERMS:
        return x
    return functional.pad(x, (0, -x.shape[-1] % TERMS)).unflatten(-1, (-1, TERMS)).sum(-2)


def _first_columns(given: dict[str, Any], expert: int) -> Tensor:
    """What the first columns of one expert's weight stand for."""
    outputs, columns, element = given["N"], min(given["K"], TERMS), ELEMENTS[given["ELEMENT"]]
    if element is None:
        return given["weight"].view(-1, outputs, given["K"])[expert, :, :columns].float()
    scale: Scale = "e8m0" if given["E8M0"] else "e4m3" if given["scales"].dtype == torch.uint8 else "float32"
    group = given["GROUP"] if 0 < given["GROUP"] <= given["STORED"] else None
    layout = PackedLayout(element, group, scale, bool(given["ZEROS"]), bool(given["ROW_SCALED"]))
    tensors = given | {"values": given["weight"].view(CODE_DTYPES[element])}
    kept, parts = part_types(layout, 1, columns), []
    for name, (shape, _) in part_types(layout, outputs, given["K"]).items():
        part = tensors[name].view(-1, *shape)[expert]
        parts.append(part[:, : kept[name][0][1]] if part.dim() > 1 else part)
    return dequantize(layout, *parts)[:, :columns]


def _products(x: Tensor, given: dict[str, Any], ids: Tensor | None) -> Tensor:
    """Each row of `x` times its expert's weight."""
    ids = torch.zeros(len(x), dtype=torch.int64) if ids is None else ids
    rows, out = folded(x).repeat_interleave(given["FAN"], 0), x.new_empty(len(ids), given["N"])
    for expert in ids.unique().tolist():
        out[ids == expert] = rows[ids == expert] @ _first_columns(given, expert).T
    return out


def _gated(result: Tensor, kind: int) -> Tensor:
    if not kind:
        return result
    gate, value = result.chunk(2, -1)
    return (functional.silu(gate) if kind == 1 else functional.gelu(gate, approximate="tanh")) * value


def _row_products(**given: Any) -> None:
    x = given["x"].view(-1, given["K"]).float()
    if given["gain"] is not None:
        x = functional.rms_norm(x, (given["K"],), given["gain"].float(), given["EPSILON"])
    result = _products(x, given, given["ids"])
    if given["bias"] is not None:
        result += given["bias"]
    result = _gated(result, given["GATE"])
    if given["added"] is not None:
        result += given["added"]
    given["out"].copy_(result.flatten())


def _top_choices(scores: Tensor, values: Tensor, ids: Tensor, **given: Any) -> None:
    rows = scores.view(-1, given["WIDTH"]).float()
    top, places = (rows.softmax(1) if given["SOFTMAX"] else rows).topk(given["CHOSEN"])
    values.copy_((top, top / top.sum(1, keepdim=True), top.softmax(1))[given["SHARES"]].flatten())
    ids.copy_(places.flatten())


def _group_pairs(ids: Tensor, order: Tensor, owners: Tensor, **given: Any) -> None:
    tiles = [part for expert in ids.unique() for part in (ids == expert).nonzero()[:, 0].split(given["TILE"])]
    order.fill_(-1)
    owners.fill_(-1)
    for number, pairs in enumerate(tiles):
        order.view(len(owners), -1)[number, : len(pairs)], owners[number] = pairs, ids[pairs[0]]


def _expert_products(order: Tensor, owners: Tensor, **given: Any) -> None:
    is_real = order >= 0
    ids = owners.repeat_interleave(given["BLOCK_M"])[is_real][order[is_real].argsort()]
    result = _products(given["x"].view(-1, given["K"]).float(), given, ids)
    given["out"].copy_(_gated(result, given["GATE"]).flatten())


def _mixed_products(**given: Any) -> None:
    plain = given | {"ELEMENT": ELEMENTS.index(None), "FAN": 1}
    results = _products(given["x"].view(-1, given["K"]).float(), plain, given["ids"])
    given["out"].copy_(given["shares"].float() @ results + (given["added"] if given["ADDED"] else 0))


def _strip_products(**given: Any) -> None:
    parts = given["out"].view(-(-given["K"] // given["PART"]), -1)
    plain = {"ELEMENT": ELEMENTS.index(None), "FAN": 1, "ids": None, "gain": None, "added": None}
    _row_products(**given | plain | {"out": parts[0]})
    parts.copy_(parts[0] / len(parts))


def _sum_norm(
    parts: Tensor, residual: Tensor, gain: Tensor, total: Tensor, normed: Tensor, **given: Any
) -> None:
    total.copy_(residual + parts.view(given["PARTS"], -1).float().sum(0))
    rows = total.view(-1, len(gain)).float()
    normed.copy_(functional.rms_norm(rows, gain.shape, gain.float(), given["EPSILON"]).flatten())


def _split_heads(**given: Any) -> None:
    counts, size, rotary = [given["HEADS"], *[given["KV_HEADS"]] * 2], given["SIZE"], given["ROTARY"]
    heads = given["x"].view(given["PARTS"], -1, sum(counts), size).float().sum(0)
    for name, x in zip("qkv", heads.split(counts, 1), strict=True):
        if (gain := given.get(f"{name}_gain")) is not None:
            x = functional.rms_norm(x, (size,), gain.float(), given["EPSILON"])
        if rotary and name != "v":
            cos, sin = (given[angle].view(-1, 1, rotary) for angle in ("cos", "sin"))
            low, high = x[..., :rotary].chunk(2, -1)
            rotated = x[..., :rotary] * cos + torch.cat([-high, low], -1) * sin
            x = torch.cat([rotated, x[..., rotary:]], -1)
        given[name].copy_(x.flatten())


def _tile_products(**given: Any) -> None:
    result = _products(given["x"].view(-1, given["K"]).float(), given | {"FAN": 1}, None)
    parts = given["out"].view(-(-given["K"] // given["PART"]), *result.shape)
    parts.copy_(result / len(parts))


def _widen_weight(**given: Any) -> None:
    given["out"].view(given["N"], given["K"])[:, :TERMS] = _first_columns(given, 0)


def _pick_columns(x: Tensor, order: Tensor, out: Tensor, **given: Any) -> None:
    out.copy_(x.view(-1, given["K"]).index_select(1, order).flatten())


def _depthwise_filter(x: Tensor, weight: Tensor, out: Tensor, **given: Any) -> None:
    filtered = functional.conv2d(x.movedim(3, 1), weight, None, given["STRIDE"], given["PAD"], 1, given["C"])
    out.copy_(filtered.movedim(1, 3).flatten())


STAND_INS: dict[str, Callable[..., None]] = {
    "row_products": _row_products,
    "tall_products": _row_products,
    "top_choices": _top_choices,
    "strip_products": _strip_products,
    "sum_norm": _sum_norm,
    "split_heads": _split_heads,
    "group_pairs": _group_pairs,
    "expert_products": _expert_products,
    "mixed_products": _mixed_products,
    "tile_products": _tile_products,
    "widen_weight": _widen_weight,
    "pick_columns": _pick_columns,
    "depthwise_filter": _depthwise_filter,
}
