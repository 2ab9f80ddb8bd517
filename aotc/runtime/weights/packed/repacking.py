"""Makes a rank's tensors of a quantized weight: packed in a layout, or widened for other operators."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from aotc.errors import Error
from aotc.ops.dispatch import find_dtype
from aotc.quant.layout import PackedLayout
from aotc.quant.packing import dequantize, named_parts
from aotc.quant.stored import columns_of, layout_of
from aotc.runtime.weights.packed.decoding import Batch, decode, joined
from aotc.runtime.weights.packed.finding import ROWS, PackedWeight
from aotc.runtime.weights.uploads import Uploads

# Elements that are widened to float32 at a time.
_BLOCK = 1 << 24


def repack(
    parts: Sequence[PackedWeight], layout: PackedLayout, device: torch.device, uploads: Uploads
) -> list[Tensor]:
    """The layout's tensors for these weights side by side, and then the order of a reordered one's inputs."""
    made, dim = [], parts[0].ids.dim() - 1
    for part in parts:
        batches, places = _batches(part, device, uploads)
        decoded = [decode(batch, columns_of(part.weight)[0], layout) for batch in batches]
        made.append([_arranged(each, places) for each in zip(*decoded, strict=True)])
    tensors = _with_nan_in_scales(layout, [joined(each, dim) for each in zip(*made, strict=True)])
    if (scales := named_parts(layout, tensors).input_scales) is not None:
        # The input is rounded once for all the parts, and the largest of their scales clips least.
        scales = scales.amax(-1, keepdim=True).expand_as(scales).contiguous()
        tensors = [
            each for each in named_parts(layout, tensors)._replace(input_scales=scales) if each is not None
        ]
    scheme = parts[0].matrices[0].scheme
    return [*tensors, _order(parts[0], device, uploads)] if scheme and scheme.reordered else tensors


def _with_nan_in_scales(layout: PackedLayout, tensors: list[Tensor]) -> list[Tensor]:
    """Kernels widen an e4m3 number by its bits, and would read NaN as 480. So its row gets a NaN scale."""
    parts = named_parts(layout, tensors)
    if layout.element == "e4m3":
        rows = _has_nan(parts.values)
        parts = parts._replace(
            scales=parts.scales.masked_fill(rows[..., None] if layout.group else rows, torch.nan)
        )
    if layout.scale == "e4m3" and parts.row_scales is not None:
        rows = _has_nan(parts.scales if layout.group else parts.scales[..., None])
        parts = parts._replace(row_scales=parts.row_scales.masked_fill(rows, torch.nan))
    return [each for each in parts if each is not None]


def _has_nan(codes: Tensor) -> Tensor:
    """For each row of e4m3 numbers, with no copy of them. Either NaN is the greatest byte of its sign."""
    return (codes.view(torch.int8).amax(-1) == 0x7F) | (codes.view(torch.uint8).amax(-1) == 0xFF)


def widen(packed: PackedWeight, device: torch.device, uploads: Uploads) -> Tensor:
    """The values that a weight stands for, in its own shape and dtype."""
    weight = packed.weight
    assert weight.packing is not None
    batches, places = _batches(packed, device, uploads)
    columns, dtype = columns_of(weight)[0], find_dtype(weight.type.dtype)
    rows = _arranged([_widened(batch, dtype)[:, columns.start : columns.stop] for batch in batches], places)
    return (rows.mT if weight.packing.transposed else rows).contiguous()


def _widened(batch: Batch, dtype: torch.dtype) -> Tensor:
    scheme, inputs = batch.matrices[0].scheme, batch.matrices[0].inputs
    if scheme is None:
        return batch.upload("codes", batch.rows, range(inputs)).flatten(0, 1).to(dtype)
    layout = layout_of(scheme, range(inputs), inputs, "float32")
    blocks = [tensor.split(max(_BLOCK // inputs, 1)) for tensor in decode(batch, range(inputs), layout)]
    rows = joined([dequantize(layout, *block)[:, :inputs].to(dtype) for block in zip(*blocks, strict=True)])
    if not scheme.reordered:
        return rows
    places = batch.order().argsort()[:, None].expand(-1, len(batch.rows), -1)
    return rows.unflatten(0, places.shape[:2]).gather(2, places).flatten(0, 1)


def _batches(packed: PackedWeight, device: torch.device, uploads: Uploads) -> tuple[list[Batch], Tensor]:
    """The stored rows that a weight needs, and the place among them of each of its rows.

    A layer may have a thousand small matrices, so those that are alike are decoded together.
    """
    numbers, rows = packed.ids // ROWS, packed.ids % ROWS
    blank = rows.new_zeros(len(packed.matrices))
    firsts, lasts = (
        blank.scatter_reduce(0, numbers.flatten(), rows.flatten(), how, include_self=False).tolist()
        for how in ("amin", "amax")
    )
    alike: dict[tuple[int, int, range], list[int]] = defaultdict(list)
    for number in dict.fromkeys(numbers.unique_consecutive().tolist()):
        matrix = packed.matrices[number]
        alike[id(matrix.scheme), matrix.outputs, range(firsts[number], lasts[number] + 1)].append(number)
    batches, shifts, done = [], blank.tolist(), 0
    for (_, _, span), members in alike.items():
        batches.append(Batch([packed.matrices[number] for number in members], span, device, uploads))
        for number in members:
            shifts[number], done = done - span.start, done + len(span)
    return batches, blank.new_tensor(shifts)[numbers] + rows


def _arranged(batches: Sequence[Tensor], places: Tensor) -> Tensor:
    """The rows of `batches` at `places`, with those dimensions in place of their first."""
    rows, flat = joined(batches), places.flatten()
    if not torch.equal(flat, torch.arange(len(rows), device="cpu")):
        bits = rows.view(torch.uint8) if rows.itemsize == 1 else rows
        rows = bits.index_select(0, flat.to(rows.device)).view(rows.dtype)
    return rows.unflatten(0, places.shape)


def _order(packed: PackedWeight, device: torch.device, uploads: Uploads) -> Tensor:
    """The input that each stored column multiplies, for the matrix or for each expert."""
    chosen = []
    for numbers in (packed.ids // ROWS).reshape(-1, packed.ids.shape[-1]):
        first, *others = (packed.matrices[number] for number in numbers.unique().tolist())
        for other in others:
            if not torch.equal(first.tensors["groups"], other.tensors["groups"]):
                raise Error(
                    f"{first.name} and {other.name} have their inputs in different orders, "
                    "and the model reads them as one layer",
                    "use a checkpoint without act-order",
                )
        chosen.append(first)
    columns = columns_of(packed.weight)[0]
    orders = Batch(chosen, range(0), device, uploads).order()[:, columns.start : columns.stop]
    return orders.reshape(*packed.ids.shape[:-1], -1).contiguous()
