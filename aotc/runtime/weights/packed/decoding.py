"""Turns the same rows and columns of several stored matrices into the tensors of a layout, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aotc.ir.specs.packing import Scheme, StoredPart
from aotc.quant.layout import PackedLayout
from aotc.quant.packing import SCALE_DTYPES, Parts, pack_codes
from aotc.runtime.weights.packed.matrices import Matrix, per_entry
from aotc.runtime.weights.uploads import Uploads

_LARGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Batch:
    """Some `rows` of matrices that have one scheme and one shape, on their way to `device`."""

    matrices: Sequence[Matrix]
    rows: range
    device: torch.device
    uploads: Uploads

    def upload(self, role: str, rows: range = range(1), columns: range = range(1)) -> Tensor:
        """These entries of one part of every matrix, stacked. Nothing else of a file is read."""
        cuts = [
            each.tensors[role][rows.start : rows.stop, columns.start : columns.stop] for each in self.matrices
        ]
        # What is stored transposed travels that way, since the device is faster at turning it.
        turned = cuts[0].stride(1) > cuts[0].stride(0)
        cuts = [cut.mT for cut in cuts] if turned else cuts
        if len(cuts) > 1 and cuts[0].nbytes < _LARGE_BYTES:
            placed = self._place(joined([cut[None] for cut in cuts]))
        else:
            placed = joined([self._place(cut)[None] for cut in cuts])
        return placed.mT if turned else placed

    def order(self) -> Tensor:
        """The inputs of each matrix, sorted by their groups: `[matrices, inputs]`."""
        return self.upload("groups", columns=range(self.matrices[0].inputs))[:, 0].argsort(stable=True)

    def _place(self, tensor: Tensor) -> Tensor:
        return self.uploads.place(tensor, self.device, tensor.dtype, copy=False)


def joined(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """As `torch.cat`, for any dtype, and with no copy of a single tensor."""
    if len(tensors) == 1:
        return tensors[0]
    if tensors[0].itemsize > 1:
        return torch.cat(list(tensors), dim)
    return torch.cat([each.view(torch.uint8) for each in tensors], dim).view(tensors[0].dtype)


def decode(batch: Batch, columns: range, layout: PackedLayout) -> list[Tensor]:
    """The layout's tensors, with each matrix's rows after the last one's.

    The `columns` of a reordered matrix count its inputs in the order of `Batch.order`.
    """
    scheme = batch.matrices[0].scheme
    assert scheme is not None
    values, paired = _values(batch, scheme, columns)
    scales = _scales(_by_block(batch, scheme, "scales", columns, layout), layout)
    parts = Parts(values, scales)
    if scheme.zeros:
        parts = parts._replace(zeros=_by_block(batch, scheme, "zeros", columns, layout))
    if scheme.tensor_scale:
        factors = batch.upload("tensor_scale")[:, 0].float()
        parts = parts._replace(row_scales=1 / factors if scheme.divides else factors)
    if layout.activations == "static":
        parts = parts._replace(input_scales=batch.upload("input_scale")[:, 0].float())
    return [tensor.flatten(0, 1) for tensor in pack_codes(layout, parts, paired)]


def _values(batch: Batch, scheme: Scheme, columns: range) -> tuple[Tensor, bool]:
    """The codes, and whether each byte still has two of them."""
    if scheme.reordered:
        codes = _codes(batch, scheme, "codes", batch.rows, range(batch.matrices[0].inputs))
        order = batch.order()[:, None, columns.start : columns.stop].expand(-1, len(batch.rows), -1)
        return codes.view(torch.uint8).gather(2, order).view(codes.dtype), False
    part, step = scheme.codes, per_entry(scheme.codes, scheme)
    if scheme.bits == 8 or part.packs is None or columns.start % 2 or columns.stop % 2:
        return _codes(batch, scheme, "codes", batch.rows, columns).contiguous(), False
    if part.packs == "inputs":
        pairs = _bytes(batch.upload("codes", batch.rows, _covering(columns, step)))
        return pairs.narrow(2, columns.start % step // 2, len(columns) // 2), True
    pairs = _paired_by_input(batch.upload("codes", _covering(batch.rows, step), columns).mT, part)
    return pairs.narrow(1, batch.rows.start % step, len(batch.rows)), True


def _paired_by_input(entries: Tensor, part: StoredPart) -> Tensor:
    """4-bit codes that are packed along their outputs, which come last, with two inputs in each byte."""
    even, odd = _bytes(entries).unflatten(1, (-1, 2)).unbind(2)
    halves = ((even & 15) | (odd << 4), (even >> 4) | (odd & 0xF0))
    # A CPU transposes in blocks only what has two dimensions, and is several times slower otherwise.
    shape = (entries.shape[2], entries.itemsize, len(entries), -1)
    turned = [half.flatten(0, 1).T.contiguous().view(shape) for half in halves]
    places = part.places or range(2 * entries.itemsize)
    return (
        torch.stack([turned[place % 2][:, place // 2] for place in places], 1).flatten(0, 1).transpose(0, 1)
    )


def _codes(batch: Batch, scheme: Scheme, role: str, rows: range, columns: range) -> Tensor:
    """Codes or zero points, one in each byte, as `pack_codes` takes them."""
    part: StoredPart = getattr(scheme, role)
    step = per_entry(part, scheme)
    if part.packs is None:
        codes = batch.upload(role, rows, columns)
        return (codes + 8).view(torch.uint8) if scheme.element == "int4" else codes
    if part.packs == "inputs":
        codes = _unpacked(batch.upload(role, rows, _covering(columns, step)), part, scheme.bits)
        codes = codes.narrow(2, columns.start % step, len(columns))
    else:
        codes = _unpacked(batch.upload(role, _covering(rows, step), columns).mT, part, scheme.bits)
        codes = codes.mT.narrow(1, rows.start % step, len(rows))
    if role == "zeros" and scheme.zero_offset:
        codes = (codes + scheme.zero_offset) & (1 << scheme.bits) - 1
    return (codes ^ 0x80).view(torch.int8) if scheme.element == "int8" else codes


def _unpacked(entries: Tensor, part: StoredPart, bits: int) -> Tensor:
    """The codes that are packed along the last dimension."""
    whole = _bytes(entries)
    if bits == 8:
        return whole
    halves = [half.unflatten(-1, (-1, entries.itemsize)) for half in (whole & 15, whole >> 4)]
    places = part.places or range(2 * entries.itemsize)
    return torch.stack([halves[place % 2][..., place // 2] for place in places], -1).flatten(-2)


def _bytes(entries: Tensor) -> Tensor:
    return entries.reshape(-1).contiguous().view(torch.uint8).view(*entries.shape[:-1], -1)


def _by_block(batch: Batch, scheme: Scheme, role: str, columns: range, layout: PackedLayout) -> Tensor:
    """Scales or zero points, repeated for each row and each group of `layout`."""
    matrix = batch.matrices[0]
    height, width = scheme.block[0] or matrix.outputs, scheme.block[1] or matrix.inputs
    window = _covering(batch.rows, height), _covering(columns, width)
    blocks = _codes(batch, scheme, role, *window) if role == "zeros" else batch.upload(role, *window)
    if blocks.is_floating_point() and blocks.itemsize == 1:
        blocks = blocks.view(torch.uint8)
    if len(window[0]) not in (1, len(batch.rows)):
        blocks = blocks.repeat_interleave(height, 1).narrow(1, batch.rows.start % height, len(batch.rows))
    if layout.group is None:
        return blocks[..., 0]
    if layout.group == width:
        return blocks
    first, count = columns.start % width // layout.group, -(-len(columns) // layout.group)
    return blocks.repeat_interleave(width // layout.group, 2).narrow(2, first, count)


def _scales(scales: Tensor, layout: PackedLayout) -> Tensor:
    wanted = SCALE_DTYPES[layout.scale]
    if scales.dtype == torch.uint8 and wanted != torch.uint8:
        scales = torch.exp2(scales.float() - 127)
    return scales.to(wanted)


def _covering(span: range, step: int) -> range:
    """The runs of `step` that `span` touches."""
    return range(span.start // step, -(-span.stop // step))
