"""The tensors of a `PackedLayout`: how exact codes are put into them, and the matrix that they stand for."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aotc.errors import Error
from aotc.quant.layout import ACTIVATION_GROUP, RUN, PackedLayout

CODE_DTYPES = {"int4": torch.uint8, "e2m1": torch.uint8, "int8": torch.int8, "e4m3": torch.float8_e4m3fn}
SCALE_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": torch.uint8,  # its bits, since older GPUs cannot point to the type
    "e8m0": torch.uint8,  # the code c stands for 2 ** (c - 127)
}
E4M3_MOST = 448.0


class Parts(NamedTuple):
    """A packed weight's tensors by name. Its list has those that are not `None`, in this order.

    Each has one more dimension in front for a layer of experts. `width` is `PackedLayout.width`.
    """

    values: Tensor  # [outputs, width], or [outputs, width / 2] for 4 bits
    scales: Tensor  # [outputs, width / group], or [outputs] for whole rows
    zeros: Tensor | None = None  # shaped as the scales, one byte each, in the dtype of the values
    row_scales: Tensor | None = None  # [outputs], float32
    input_scales: Tensor | None = None  # [outputs], float32, the same in every row of one matrix


def named_parts(layout: PackedLayout, weight: Sequence[Tensor]) -> Parts:
    """The list of a weight's tensors, by name."""
    return Parts(**dict(zip(part_types(layout, 1, 1), weight, strict=True)))


def part_types(
    layout: PackedLayout, outputs: int, inputs: int
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each of the `Parts` that a matrix has."""
    width, codes = layout.width(inputs), CODE_DTYPES[layout.element]
    groups = (outputs, width // layout.group) if layout.group else (outputs,)
    types = {
        "values": ((outputs, width * layout.bits // 8), codes),
        "scales": (groups, SCALE_DTYPES[layout.scale]),
        "zeros": (groups, codes) if layout.zeros else None,
        "row_scales": ((outputs,), torch.float32) if layout.row_scale else None,
        "input_scales": ((outputs,), torch.float32) if layout.activations == "static" else None,
    }
    return {name: found for name, found in types.items() if found}


def pack_codes(layout: PackedLayout, given: Parts, paired: bool = False) -> list[Tensor]:
    """The tensors of `layout` for exact codes, on their device. Nothing is rounded.

    `given.values` is `[..., outputs, inputs]`, with a code in each byte. If `paired`, a byte has the 4-bit
    codes of two columns, the first in its low half. The other parts have their final dtypes. They need no
    padding, and any of their dimensions may be 1, to be repeated: a scale for a whole tensor is `[1]`.
    """
    *experts, outputs, inputs = given.values.shape
    inputs *= 2 if paired else 1
    types = part_types(layout, outputs, inputs)
    present = {name: tensor for name, tensor in given._asdict().items() if tensor is not None}
    dtypes = {name: tensor.dtype for name, tensor in present.items()}
    if dtypes != (wanted := {name: dtype for name, (_, dtype) in types.items()}):
        raise Error(f"the layout {layout.key} is packed from {wanted}, and was given {dtypes}")
    # A column of padding multiplies no input, so it may stand for any finite number.
    present["values"] = _stored_codes(layout, given.values, paired)
    packed = []
    for name, (shape, _) in types.items():
        tensor = present[name]
        if name in ("scales", "zeros") and layout.group and tensor.shape[-1] == -(-inputs // layout.group):
            tensor = _padded(tensor, shape[-1])
        packed.append(tensor.expand(*experts, *shape).contiguous())
    return packed


def _stored_codes(layout: PackedLayout, codes: Tensor, paired: bool) -> Tensor:
    per_byte = 2 if paired else 1
    codes = _padded(codes, layout.width(codes.shape[-1] * per_byte) // per_byte)
    if layout.bits == 8:
        return codes
    runs = codes.new_empty(*codes.shape[:-1], codes.shape[-1] * per_byte // RUN, 8, 2)
    for half in range(2):
        # Byte `half` of each word takes its nibbles from two neighbouring sets of eight columns.
        low, high = codes.unflatten(-1, (-1, 2, 2, 8 // per_byte))[..., half, :, :].unbind(-2)
        if paired:
            torch.add(low & 15, high, alpha=16, out=runs[..., 0::2, half])
            torch.add(low >> 4, high & 0xF0, out=runs[..., 1::2, half])
        else:
            torch.add(low, high, alpha=16, out=runs[..., half])
    return runs.flatten(-3)


def _padded(tensor: Tensor, size: int) -> Tensor:
    if tensor.shape[-1] == size:
        return tensor
    # `pad` takes no 8-bit floats.
    extra = (size - tensor.shape[-1]) * tensor.element_size()
    return pad(tensor.contiguous().view(torch.uint8), (0, extra)).view(tensor.dtype)


def elements(layout: PackedLayout, values: Tensor) -> Tensor:
    """What each code of `values` stands for, in float32, before its zero and its scale."""
    if layout.bits == 8:
        return values.float()
    halves = values.unflatten(-1, (-1, 8, 2)).mT
    codes = torch.stack([halves & 15, halves >> 4], -2).flatten(-4)
    if layout.element == "int4":
        return codes.float()
    # The sizes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    step = (codes & 7).float()
    size = (step + (step - 4).clamp(min=0) + 2 * (step - 6).clamp(min=0)) / 2
    return torch.where(codes > 7, -size, size)


def scale_values(layout: PackedLayout, scales: Tensor) -> Tensor:
    """What stored scales stand for, in float32."""
    if layout.scale != "e8m0":
        return (scales.view(torch.float8_e4m3fn) if layout.scale == "e4m3" else scales).float()
    # The least of them, 2 ** -127, is a subnormal number.
    return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)


def dequantize(layout: PackedLayout, *weight: Tensor) -> Tensor:
    """The float32 matrix that the tensors of one weight stand for, with its columns of padding."""
    parts = named_parts(layout, weight)
    outputs = len(parts.values)
    scales = scale_values(layout, parts.scales).reshape(outputs, -1, 1)
    if parts.row_scales is not None:
        scales = scales * parts.row_scales[:, None, None]
    groups = elements(layout, parts.values).view(outputs, scales.shape[1], -1)
    if parts.zeros is not None:
        groups -= parts.zeros.reshape(outputs, -1, 1)
    elif layout.element == "int4":
        groups -= 8
    return groups.mul_(scales).flatten(1)


def rounded_activations(layout: PackedLayout, x: Tensor, weight: Sequence[Tensor]) -> Tensor:
    """`x` as a kernel sees it that rounds it for one matrix of `layout`, in float32."""
    groups = x.float().unsqueeze(-2)
    if layout.activations == "group":
        groups = pad(x.float(), (0, -x.shape[-1] % ACTIVATION_GROUP)).unflatten(-1, (-1, ACTIVATION_GROUP))
    if (stored := named_parts(layout, weight).input_scales) is not None:
        scale = stored[0]
    else:
        scale = (groups.abs().amax(-1, keepdim=True) / E4M3_MOST).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (groups / scale).clamp(-E4M3_MOST, E4M3_MOST).to(torch.float8_e4m3fn)
    return (codes.float() * scale).flatten(-2)[..., : x.shape[-1]]
