"""Reads a rank's slices of the weights and runs the setup steps on them."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import torch

from aotc.errors import Error
from aotc.ir.expr import evaluate
from aotc.ir.plan import Call, Op, Program, Ref, Step, Weight, leaves, reads, tensors_read, walk, writes
from aotc.layers.table import find_layer, kind_of
from aotc.ops.dispatch import find_dtype
from aotc.ops.library import REPACK
from aotc.quant.format import find_format
from aotc.runtime.execute.orders import in_order, is_in_order, weight_orders
from aotc.runtime.execute.steps import Scope, bind_step, conform
from aotc.runtime.weights.checkpoint import Checkpoint, are_equal
from aotc.runtime.weights.uploads import Uploads

# The reader of quantized checkpoints is imported only for those.
if TYPE_CHECKING:
    from aotc.runtime.weights.packed.finding import PackedWeight

# Gives the slice that a weight names, on any device and in any dtype, or the tensors of a quantized one.
Reader: TypeAlias = Callable[[Weight], "torch.Tensor | PackedWeight"]
_MOVES = ("aten.cat.default", "aten.transpose.int")


def checkpoint_reader(checkpoint: Checkpoint, constants: Mapping[str, torch.Tensor]) -> Reader:
    """Reads from `checkpoint`, and from the bundle's constants what a checkpoint need not hold."""

    def read(weight: Weight) -> "torch.Tensor | PackedWeight":
        if weight.packing:
            from aotc.runtime.weights.packed.finding import find_packed, refuse_absent

            if packed := find_packed(checkpoint, weight):
                return packed
            refuse_absent(checkpoint, weight)
        return plain_weight(checkpoint, weight, constants)

    return read


def plain_weight(
    checkpoint: Checkpoint, weight: Weight, constants: Mapping[str, torch.Tensor]
) -> torch.Tensor:
    """Reads a weight that is not quantized."""
    tensor = checkpoint.find(weight)
    if tensor is not None:
        return tensor
    if weight.stored:
        return _sliced(constants[weight.name], weight)
    raise Error(
        f"{checkpoint.origin} has no tensor {weight.name}",
        "check that the checkpoint is complete and belongs to this model",
    )


def whole_values(read: Reader, weight: Weight, device: torch.device) -> torch.Tensor:
    """The values of a weight on `device`, widened if it is quantized."""
    found, uploads = read(weight), Uploads()
    values = found.to(device) if isinstance(found, torch.Tensor) else _widened(found, device, uploads)
    uploads.finish()
    return values


def holds(checkpoint: Checkpoint, weight: Weight) -> bool:
    """Whether `checkpoint` has this weight, quantized or not."""
    if weight.packing:
        from aotc.runtime.weights.packed.finding import find_packed

        if find_packed(checkpoint, weight):
            return True
    return checkpoint.find(weight) is not None


def random_reader(device: torch.device, constants: Mapping[str, torch.Tensor]) -> Reader:
    """Makes up weights for benchmarks: the same on every rank and in every process."""
    # A second copy would be freed again, but would leave a hole in a GPU's memory.
    tied: dict[Hashable, torch.Tensor] = {}

    def read(weight: Weight) -> "torch.Tensor | PackedWeight":
        if weight.stored:
            return _sliced(constants[weight.name], weight)
        seed = zlib.crc32(min(map(str, weight.tied), default=weight.name).encode())
        generator = torch.Generator(device).manual_seed(seed)
        if weight.packing and weight.packing.is_certain:
            from aotc.runtime.weights.packed.finding import random_packed

            return random_packed(weight, generator)
        group = frozenset(weight.tied), weight.type
        tensor = tied[group] if group in tied else _random_tensor(weight, generator)
        if weight.tied:
            tied[group] = tensor
        return _sliced(tensor, weight)

    return read


def _random_tensor(weight: Weight, generator: torch.Generator) -> torch.Tensor:
    shape = [evaluate(size, {}) for size in weight.type.shape]
    tensor = torch.zeros(shape, dtype=find_dtype(weight.type.dtype), device=generator.device)
    if not tensor.is_floating_point():
        return tensor
    is_scale = tensor.dim() == 1 and not weight.name.endswith("bias")
    return tensor.normal_(float(is_scale), 0.02, generator=generator)


def load_weights(
    program: Program, read: Reader, device: torch.device, ops: Mapping[str, Callable[..., object]]
) -> dict[str, torch.Tensor]:
    """Every tensor that the program's steps read. A setup step's sources are freed as soon as it has run."""
    needed = {name for variant in program.variants for step in variant.steps for name in reads(step)}
    last_use = {name: step for step in program.setup for name in tensors_read(step)}
    narrow, orders = narrow_values(program), weight_orders(program)
    values: dict[str, torch.Tensor] = {}
    uploads = Uploads()
    # Each tied weight as it was read and as it was placed. An equal one shares its memory.
    tied: dict[Hashable, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)

    def fetch(name: str) -> None:
        if name in values:
            return
        weight = program.weights[name]
        tensor = read(weight)
        if not isinstance(tensor, torch.Tensor):
            values[name] = conform(_widened(tensor, device, uploads))
            return
        group = frozenset(weight.tied), weight.type, weight.slices, name in narrow
        twins = tied[group] if weight.tied else []
        placed = next((placed for twin, placed in twins if are_equal(twin, tensor)), None)
        if placed is None:
            placed = _place(tensor, weight, device, name in narrow, uploads)
            placed = _in_best_order(placed, tensor, orders[name]) if name in orders else conform(placed)
            twins.append((tensor, placed))
        values[name] = placed

    for step in program.setup:
        if step.op == REPACK:
            values.update(zip(writes(step), _repacked(step, program, read, device, uploads), strict=True))
        else:
            for name in tensors_read(step):
                fetch(name)
            bind_step(step, Scope(device, ops, {}))(values)
        for name in writes(step):
            values[name] = conform(values[name])
        for name in tensors_read(step):
            if last_use[name] is step and name not in needed:
                values.pop(name, None)
    for name in program.weights:
        if name in needed:
            fetch(name)
    uploads.finish()
    return values


def _widened(weight: "PackedWeight", device: torch.device, uploads: Uploads) -> torch.Tensor:
    from aotc.runtime.weights.packed.repacking import widen

    return widen(weight, device, uploads)


def _repacked(
    step: Op, program: Program, read: Reader, device: torch.device, uploads: Uploads
) -> list[torch.Tensor]:
    """The results of a step that joins quantized weights in a layout. It never widens them."""
    from aotc.runtime.weights.packed.repacking import repack

    parts, layout = [], find_format(str(step.args[1])).layout
    for weight in [program.weights[ref.name] for ref in leaves(step.args[0]) if isinstance(ref, Ref)]:
        if isinstance(part := read(weight), torch.Tensor):
            raise Error(
                f"{weight.name} of these weights is not quantized, and the bundle's config says that it is",
                "use that config's own weights, or list the module among those that it leaves alone",
            )
        parts.append(part)
    assert layout is not None
    return repack(parts, layout, device, uploads)


def narrow_values(program: Program) -> set[str]:
    """The weights that may stay in 16 bits, because all that reads them widens them or only moves them."""
    widened = {
        name: set.intersection(*[set(artifact.widens) for artifact in piece.artifacts])
        for name, piece in program.pieces.items()
        if piece.artifacts
    }
    has_cpu_kernels = any(kernel.is_library for kernel in program.kernels.values())
    narrow: set[str] = set()
    wide: set[str] = set()
    for step in (step for variant in program.variants for step in walk(variant.steps)):
        if isinstance(step, Call):
            for place, name in enumerate(step.args):
                (narrow if place in widened.get(step.piece, ()) else wide).add(name)
        else:
            taken = _widened_by_cut(step) if has_cpu_kernels else set()
            narrow |= taken
            wide |= set(tensors_read(step)) - taken
    for step in reversed(program.setup):
        moves = step.op in _MOVES and all(name in narrow and name not in wide for name in writes(step))
        (narrow if moves else wide).update(tensors_read(step))
    return narrow - wide


def _widened_by_cut(step: Step) -> set[str]:
    if not isinstance(step, Op) or (kind := kind_of(step.op)) is None:
        return set()
    taken = [step.args[place] for place in find_layer(kind).widened_arguments]
    return {arg.name for arg in taken if isinstance(arg, Ref)}


def _sliced(tensor: torch.Tensor, weight: Weight) -> torch.Tensor:
    for dim, start, stop in weight.slices:
        tensor = tensor.narrow(dim, start, stop - start)
    return tensor


def _place(
    tensor: torch.Tensor, weight: Weight, device: torch.device, may_be_narrow: bool, uploads: Uploads
) -> torch.Tensor:
    is_narrow = may_be_narrow and tensor.dtype in (torch.bfloat16, torch.float16)
    place, dtype = torch.device("cpu") if weight.type.host else device, find_dtype(weight.type.dtype)
    # A slice is copied, or it would keep the whole tensor alive. What needs no copy stays mapped.
    return uploads.place(tensor, place, tensor.dtype if is_narrow else dtype, copy=bool(weight.slices))


def _in_best_order(placed: torch.Tensor, read: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """A copy is laid out as its pieces read it. The caller's own tensor stays, so that writes to it count."""
    return placed if placed is read or is_in_order(placed, order) else in_order(placed, order)
