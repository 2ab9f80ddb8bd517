"""Reads a rank's slices of the weights and runs the setup steps on them."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from aotc.bundle.errors import Error
from aotc.bundle.plan import Op, Program, Weight, leaves, reads, tensors_read, writes
from aotc.ops.dispatch import find_dtype
from aotc.runtime.checkpoint import Checkpoint
from aotc.runtime.huge_pages import HugePages
from aotc.runtime.steps import Scope, Values, bind_step, conform

# Gives the slice that a weight names, on any device and in any dtype.
Reader: TypeAlias = Callable[[Weight], torch.Tensor]


def checkpoint_reader(checkpoint: Checkpoint, constants: Mapping[str, torch.Tensor]) -> Reader:
    """Reads from `checkpoint`, and from the bundle's constants what it lacks."""

    def read(weight: Weight) -> torch.Tensor:
        tensor = checkpoint.find(weight)
        if tensor is not None:
            return tensor
        if weight.stored:
            return _sliced(constants[weight.name], weight)
        raise Error(
            f"{checkpoint.origin} has no tensor {weight.name}",
            "check that the checkpoint is complete and belongs to this model",
        )

    return read


def random_reader(device: torch.device, constants: Mapping[str, torch.Tensor]) -> Reader:
    """Makes up weights for benchmarks: the same on every rank and in every process."""

    def read(weight: Weight) -> torch.Tensor:
        if weight.stored:
            return _sliced(constants[weight.name], weight)
        tensor = torch.zeros(weight.type.shape, dtype=find_dtype(weight.type.dtype), device=device)
        if not tensor.is_floating_point():
            return _sliced(tensor, weight)
        generator = torch.Generator(device).manual_seed(zlib.crc32(weight.name.encode()))
        is_scale = tensor.dim() == 1 and not weight.name.endswith("bias")
        return _sliced(tensor.normal_(float(is_scale), 0.02, generator=generator), weight)

    return read


def load_weights(
    program: Program, read: Reader, device: torch.device, ops: Mapping[str, Callable[..., Any]]
) -> Values:
    """Every tensor that the program's steps read. A setup step's sources are freed as soon as it has run."""
    needed = {name for variant in program.variants for step in variant.steps for name in reads(step)}
    last_use = {name: step for step in program.setup for name in tensors_read(step)}
    values: Values = {}
    pages = HugePages() if device.type == "cpu" else None

    def fetch(name: str) -> None:
        if name not in values:
            weight = program.weights[name]
            values[name] = _place(read(weight), weight, device, pages if name in needed else None)

    for step in program.setup:
        if pages and needed.issuperset(writes(step)) and (parts := _joined_weights(program, step)):
            values[writes(step)[0]] = pages.join(list(map(read, parts)), find_dtype(parts[0].type.dtype))
            continue
        for name in tensors_read(step):
            fetch(name)
        bind_step(step, Scope(device, ops, {}))(values)
        for name in writes(step):
            tensor = values[name]
            values[name] = pages.copy(tensor, tensor.dtype) if pages and name in needed else conform(tensor)
        for name in tensors_read(step):
            if last_use[name] is step and name not in needed:
                del values[name]
    for name in program.weights:
        if name in needed:
            fetch(name)
    if pages:
        pages.promote()
    return values


def _joined_weights(program: Program, step: Op) -> list[Weight]:
    """The weights whose rows `step` joins, if that is all that it does."""
    if step.op != "aten.cat.default" or step.args[1:] != (0,):
        return []
    parts = [program.weights.get(getattr(leaf, "name", "")) for leaf in leaves(step.args[0])]
    weights = [part for part in parts if part]
    return weights if len(weights) == len(parts) and len({w.type.dtype for w in weights}) == 1 else []


def _sliced(tensor: torch.Tensor, weight: Weight) -> torch.Tensor:
    for dim, start, stop in weight.slices:
        tensor = tensor.narrow(dim, start, stop - start)
    return tensor


def _place(
    tensor: torch.Tensor, weight: Weight, device: torch.device, pages: HugePages | None
) -> torch.Tensor:
    # A slice is copied, or it would keep the whole tensor alive. What needs no copy stays mapped.
    place, dtype = "cpu" if weight.type.host else device, find_dtype(weight.type.dtype)
    if pages and (weight.slices or tensor.dtype != dtype):
        return pages.copy(tensor, dtype)
    return conform(tensor.to(place, dtype, copy=bool(weight.slices)))
