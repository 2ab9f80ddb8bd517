"""Packs weights and multiplies by them, in plain torch and for any format.

This is what `-O0` runs, and what compiled code must equal. A packed `weight` is the list of its format's
tensors. For a layer of experts, each of them has one more dimension in front.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from aotc.errors import Error
from aotc.ops.library import implement
from aotc.quant.format import PackedTensor, find_format

# A format that can be sliced is widened this many elements at a time, so that no copy of the whole is made.
_BLOCK = 1 << 20


def define_quantized() -> None:
    """Registers the operators of this file."""
    implement("quantize(Tensor weight, str format) -> Tensor[]", quantize)
    implement(
        "quantized_linear(Tensor x, Tensor[] weight, str format, Tensor? bias) -> Tensor", quantized_linear
    )


def packed_tensors(shape: Sequence[int], format: str) -> list[PackedTensor]:
    """The tensors that hold a weight of this shape."""
    *experts, outputs, inputs = shape
    tensors = find_format(format).tensors(outputs, inputs)
    for number, tensor in enumerate(tensors if find_format(format).column_step else tensors[:1]):
        if tuple(tensor.shape[:1]) != (outputs,):
            raise Error(
                f"tensor {number} of the format {format} has shape {list(tensor.shape)}, "
                f"and needs a row for each of {outputs} outputs",
                "correct the format's `tensors`",
            )
    return [PackedTensor((*experts, *tensor.shape), tensor.dtype) for tensor in tensors]


def quantize(weight: Tensor, format: str) -> list[Tensor]:
    """`weight`, a matrix or one for each expert, as the tensors of `format`."""
    packed = [weight.new_empty(shape, dtype=dtype) for shape, dtype in packed_tensors(weight.shape, format)]
    # On a GPU, small blocks would spend the load on launches.
    elements = _BLOCK * (16 if weight.is_cuda else 1)
    for matrix in _matrices([weight, *packed], format) if weight.dim() == 3 else [[weight, *packed]]:
        for _, (rows, *places) in _blocks(matrix, format, elements // weight.shape[-1]):
            made = find_format(format).pack(rows.float())
            # A copy would broadcast or cast a wrong tensor without a word.
            if _types(made) != _types(places):
                raise Error(
                    f"the format {format} packed a weight as {_types(made)}, and says {_types(places)}",
                    "make the format's `pack` agree with its `tensors`",
                )
            for place, tensor in zip(places, made, strict=True):
                place.copy_(tensor)
    return packed


def quantized_linear(x: Tensor, weight: Sequence[Tensor], format: str, bias: Tensor | None) -> Tensor:
    """`linear` with the matrix that `weight` stands for."""
    out = x.new_empty(*x.shape[:-1], len(weight[0]))
    for rows, block in _blocks(weight, format, _BLOCK // x.shape[-1]):
        matrix = dequantized(block, format, x)
        out[..., rows] = torch.nn.functional.linear(x, matrix, None if bias is None else bias[rows])
    return out


def dequantized(weight: Sequence[Tensor], format: str, x: Tensor) -> Tensor:
    """The matrix that `weight` stands for, with the width and the dtype of the input `x`."""
    matrix = find_format(format).dequantize(*weight)
    if matrix.dim() != 2:
        raise Error(
            f"the format {format} dequantized a weight to the shape {list(matrix.shape)}",
            "make the format's `dequantize` return a matrix",
        )
    return matrix[:, : x.shape[-1]].to(x.dtype)


def dequantized_experts(weight: Sequence[Tensor], format: str, x: Tensor) -> Tensor:
    """As `dequantized`, for a layer of experts: `[experts, outputs, inputs]`."""
    rows = torch.cat([dequantized(matrix, format, x) for matrix in _matrices(weight, format)])
    return rows.unflatten(0, weight[0].shape[:2])


def _matrices(experts: Sequence[Tensor], format: str) -> list[Sequence[Tensor]]:
    """The tensors of each expert, or of one tall matrix if the format's rows can be joined."""
    if find_format(format).column_step:
        return [[tensor.flatten(0, 1) for tensor in experts]]
    return list(zip(*[tensor.unbind() for tensor in experts], strict=True))


def _blocks(matrix: Sequence[Tensor], format: str, rows: int) -> Iterator[tuple[slice, Sequence[Tensor]]]:
    """Runs of about this many rows, each with its part of every tensor, or else the whole matrix."""
    if not find_format(format).column_step:
        yield slice(None), matrix
        return
    rows = max(rows, 1)
    for start in range(0, len(matrix[0]), rows):
        block = slice(start, start + rows)
        yield block, [tensor[block] for tensor in matrix]


def _types(tensors: Sequence[Tensor]) -> list[tuple[torch.dtype, list[int]]]:
    return [(tensor.dtype, list(tensor.shape)) for tensor in tensors]
