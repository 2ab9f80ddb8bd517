"""The tensors that hold one quantized matrix: found in a checkpoint and checked, or made up."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from aotc.errors import Error
from aotc.ir.specs.packing import EXPONENTS, Scheme, StoredPart
from aotc.ops.dispatch import dtype_name, find_dtype
from aotc.runtime.weights.checkpoint import Checkpoint

_INCOMPLETE = "check that the checkpoint is complete, and that its quantization config is its own"
# About the size of a random code, so that random weights have the usual size of 0.02.
_TYPICAL = {"int4": 6.0, "int8": 100.0, "e4m3": 0.5, "e2m1": 3.0}


@dataclass(frozen=True)
class Matrix:
    """`tensors` has each part by its field of `Scheme`, as a view with two dimensions and outputs first.

    A plain matrix has no scheme, and its elements are its `codes`.
    """

    name: str
    scheme: Scheme | None
    outputs: int
    inputs: int
    tensors: dict[str, Tensor]


def per_entry(part: StoredPart, scheme: Scheme) -> int:
    """How many codes each entry of a part holds."""
    return find_dtype(part.dtypes[0]).itemsize * 8 // scheme.bits if part.packs else 1


def part_names(key: str, part: StoredPart) -> list[str]:
    """The names that a part may have, where the unquantized tensor is called `key`."""
    if key.endswith(".weight"):
        return [key.removesuffix("weight") + suffix for suffix in part.suffixes]
    # A stack of experts is a parameter of its layer, such as `down_proj` beside `down_proj_scale_inv`.
    short = [key + suffix.removeprefix("weight") for suffix in part.suffixes if suffix.startswith("weight")]
    return [*short, *[f"{key}_{suffix}" for suffix in part.suffixes]]


def is_packed(checkpoint: Checkpoint, key: str, scheme: Scheme | None) -> bool:
    """Whether the checkpoint has codes, and not plain numbers, for the tensor `key`."""
    name = _present(checkpoint, key, scheme.codes) if scheme else None
    return name is not None and not _is_plain(checkpoint.tensor(name))


def stored_outputs(checkpoint: Checkpoint, key: str, scheme: Scheme | None, flipped: bool) -> int:
    """The outputs of the tensor `key`, to judge by its codes."""
    part = scheme.codes if scheme else StoredPart(("weight",))
    shape = (1, 1, *checkpoint.tensor(_needed(checkpoint, key, part)).shape)
    size = shape[-1 if _is_transposed(part, flipped) else -2]
    return size * per_entry(part, scheme) if scheme and part.packs == "outputs" else size


def find_matrices(
    checkpoint: Checkpoint, key: str, scheme: Scheme | None, shape: tuple[int, ...], flipped: bool
) -> list[Matrix]:
    """The matrix `key`, or one for each expert. `shape` ends in outputs and inputs, `flipped` or not."""
    *experts, outputs, inputs = shape
    parts = _grids(scheme, outputs, inputs) if scheme else {"codes": (StoredPart(("weight",)), shape[-2:])}
    stacks = {}
    for role, (part, grid) in parts.items():
        if role == "groups" and scheme and not scheme.reordered and not _present(checkpoint, key, part):
            continue
        name = _needed(checkpoint, key, part)
        transposed = role != "groups" and _is_transposed(part, flipped)
        stack = _checked(checkpoint, name, part, experts, grid[::-1] if transposed else grid, role == "codes")
        stacks[role] = stack.mT if transposed else stack
        if role == "groups" and scheme:
            _check_groups(stack, scheme, f"{name} in {checkpoint.origin}")
        if role == "zeros" and scheme and scheme.centred:
            _check_offset(stack, scheme, f"{name} in {checkpoint.origin}")
    if scheme and scheme.foreign:
        _refuse_foreign(checkpoint, part_names(key, scheme.foreign))
    return _unstacked(key.removesuffix(".weight"), scheme, outputs, inputs, stacks)


def random_matrices(
    name: str, scheme: Scheme, shape: tuple[int, ...], generator: torch.Generator
) -> list[Matrix]:
    """As `find_matrices`, with made-up tensors on the generator's device."""
    *experts, outputs, inputs = shape
    stacks = {
        role: _random(role, part, scheme, (math.prod(experts), *grid), generator)
        for role, (part, grid) in _grids(scheme, outputs, inputs).items()
    }
    return _unstacked(name, scheme, outputs, inputs, stacks)


def _unstacked(
    name: str, scheme: Scheme | None, outputs: int, inputs: int, stacks: dict[str, Tensor]
) -> list[Matrix]:
    each = zip(*[stack.unbind() for stack in stacks.values()], strict=True)
    return [Matrix(name, scheme, outputs, inputs, dict(zip(stacks, parts, strict=True))) for parts in each]


def _grids(scheme: Scheme, outputs: int, inputs: int) -> dict[str, tuple[StoredPart, tuple[int, ...]]]:
    """Each part that the scheme has, and its shape with outputs first."""
    blocks = (-(-outputs // (scheme.block[0] or outputs)), -(-inputs // (scheme.block[1] or inputs)))
    every = {
        "codes": (scheme.codes, (outputs, inputs)),
        "scales": (scheme.scales, blocks),
        "zeros": (scheme.zeros, blocks),
        "tensor_scale": (scheme.tensor_scale, (1, 1)),
        "input_scale": (scheme.input_scale, (1, 1)),
        "groups": (scheme.groups, (1, inputs)),
    }
    grids: dict[str, tuple[StoredPart, tuple[int, ...]]] = {}
    for role, (part, (rows, columns)) in every.items():
        if part and part.packs == "outputs":
            grids[role] = part, (-(-rows // per_entry(part, scheme)), columns)
        elif part:
            grids[role] = part, (rows, -(-columns // per_entry(part, scheme)))
    return grids


def _is_transposed(part: StoredPart, flipped: bool) -> bool:
    return part.lies == "transposed" or (flipped and part.lies == "as_weight")


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _present(checkpoint: Checkpoint, key: str, part: StoredPart) -> str | None:
    return next((name for name in part_names(key, part) if name in checkpoint), None)


def _needed(checkpoint: Checkpoint, key: str, part: StoredPart) -> str:
    if name := _present(checkpoint, key, part):
        return name
    raise Error(f"{checkpoint.origin} has no tensor {part_names(key, part)[0]}", _INCOMPLETE)


def _checked(
    checkpoint: Checkpoint,
    name: str,
    part: StoredPart,
    experts: list[int],
    grid: tuple[int, ...],
    is_codes: bool,
) -> Tensor:
    """The tensor `name`, with one dimension for the experts and then `grid`."""
    tensor, needed = checkpoint.tensor(name), [*experts, *grid]
    if dtype_name(tensor.dtype) not in part.dtypes:
        raise Error(
            f"{name} in {checkpoint.origin} is {dtype_name(tensor.dtype)}, "
            f"and its quantization config calls for {' or '.join(part.dtypes)}",
            _INCOMPLETE,
        )
    # Codes may have a dimension for the bytes of each block.
    shape = tensor.flatten(-2).shape if is_codes and tensor.dim() == len(needed) + 1 else tensor.shape
    # Libraries differ in the dimensions of size 1 that they keep, and experts may share a single number.
    if tensor.numel() == 1 == math.prod(grid):
        return tensor.reshape(1, 1, 1).expand(math.prod(experts), 1, 1)
    if [size for size in shape if size != 1] != [size for size in needed if size != 1]:
        raise Error(
            f"{name} in {checkpoint.origin} has shape {list(tensor.shape)}, and the model needs {needed}",
            _INCOMPLETE,
        )
    return tensor.reshape(-1, *grid)


def _check_groups(groups: Tensor, scheme: Scheme, what: str) -> None:
    inputs = groups.shape[-1]
    in_order = torch.arange(inputs, device=groups.device) // (scheme.block[1] or inputs)
    if (groups == in_order).all():
        return
    if not (groups.sort().values == in_order).all():
        raise Error(f"{what} does not put {scheme.block[1] or inputs} inputs in each group", _INCOMPLETE)
    if not scheme.reordered:
        raise Error(
            f"{what} has the inputs out of order, and its quantization config does not say so",
            "set desc_act or actorder in that config, and build again",
        )


def _check_offset(zeros: Tensor, scheme: Scheme, what: str) -> None:
    """Many configs claim symmetry falsely, so only zero points that are all one off are refused."""
    entry = zeros.flatten()[:1]
    first = int(entry) & (1 << scheme.bits) - 1
    ones = sum(1 << shift for shift in range(0, 8 * entry.itemsize, scheme.bits))
    is_uniform = int(entry) % (1 << 8 * entry.itemsize) == first * ones
    point, middle = first + scheme.zero_offset, 1 << scheme.bits - 1
    if abs(point - middle) == 1 and is_uniform and (zeros == entry).all():
        raise Error(
            f"{what} has {point} for every zero point, and its quantization config calls for {middle}",
            "they are in another version of the format: correct its checkpoint_format, and build again",
        )


def _refuse_foreign(checkpoint: Checkpoint, names: list[str]) -> None:
    for name in names:
        if name in checkpoint and checkpoint.tensor(name).float().any():
            raise Error(
                f"{checkpoint.origin} has {name}, which its quantization config has no use for", _INCOMPLETE
            )


def _random(
    role: str, part: StoredPart, scheme: Scheme, shape: tuple[int, ...], generator: torch.Generator
) -> Tensor:
    dtype, device = find_dtype(part.dtypes[0]), generator.device
    if role in ("codes", "zeros"):
        count = math.prod(shape) * dtype.itemsize
        words = torch.empty(-(-count // 8), dtype=torch.int64, device=device)
        bits = words.random_(-(1 << 63), None, generator=generator).view(torch.uint8)[:count]
        if scheme.element == "e4m3":
            bits &= 0xBF  # No number is then above 2, or NaN.
        codes = bits.view(dtype).view(shape)
        return codes >> 4 if scheme.bits == 4 and not part.packs else codes
    if role == "input_scale":
        return torch.full(shape, 0.125, device=device)
    uniform = torch.rand(shape, generator=generator, device=device)
    if role == "groups":
        places = (
            uniform.argsort() if scheme.reordered else torch.arange(shape[-1], device=device).expand(shape)
        )
        return places // (scheme.block[1] or shape[-1])
    typical = 0.02 / _TYPICAL[scheme.element]
    if role == "tensor_scale":
        return (uniform + 0.5) * (1 / typical if scheme.divides else typical)
    if part.dtypes == EXPONENTS:
        return (uniform * 2 + 126 + math.log2(typical)).to(torch.uint8)
    return ((uniform + 0.5) * (1 if scheme.tensor_scale else typical)).bfloat16().to(dtype)
