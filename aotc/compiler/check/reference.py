"""Runs a piece with torch's kernels: as it is, or with its inexact steps rounded in another way."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from aotc.compat.private_torch import tree_leaves, tree_map_only
from aotc.compiler.check.compare import TOLERANCES, typical
from aotc.compiler.check.inputs import INDEXING, PRODUCTS
from aotc.compiler.check.packed import may_round, rounded_linear
from aotc.compiler.interpret import run_steps
from aotc.compiler.operators import base_name, is_ours, is_pointwise, mutated
from aotc.ir.plan import Op, Piece, Ref, writes
from aotc.ops.dispatch import find_op

# These have one right answer. Every other step on floats depends on an order of sums or on a library.
_EXACT = re.compile(
    r"(add|r?sub|mul|div|neg|abs|sign|floor|ceil|round|trunc|clamp.*|relu|where|masked_fill|a?m(ax|in)(imum)?"
    r"|to|_to_copy|type_as|copy|clone|contiguous|reshape|flatten|cat|stack|repeat.*|flip|roll|.*pad(_nd)?|tri[lu]"
    r"|index|index_select|gather|embedding|sort|topk|(new_)?(full|zeros|ones)(_like)?|fill|scalar_tensor)_?"
)
_NOISE = {torch.float64: 1e-14, torch.float32: 4e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_TERMS_IN_AN_ELEMENTS_TIME = 32


class Refused(Exception):
    """A step raised, so the inputs are not valid for the piece."""

    def __init__(self, step: Op, cause: Exception) -> None:
        super().__init__(f"{step.op} raised {str(cause).partition(chr(10))[0][:200]}")
        self.step = step


class Reference:
    """The steps of one piece. `tolerance` suits the narrowest float that they have computed with.

    If it `rounds`, linear layers round their activations to FP8 wherever their format lets them.
    """

    def __init__(self, piece: Piece, device: torch.device, rounds: bool = False) -> None:
        self._piece, self._device, self._rounds = piece, device, rounds
        self.shapes: dict[str, Sequence[int]] = {}
        self.tolerance = TOLERANCES[torch.float64]

    def run(self, tensors: Sequence[Tensor], noise: tuple[int, int] | None = None) -> list[Tensor]:
        """The piece's results. `noise` is a seed and a sign, for errors of the size of rounding."""
        disturb = None
        if noise:
            disturb = partial(_disturb, torch.Generator(self._device).manual_seed(noise[0]), noise[1])
        for name, tensor in zip(self._piece.inputs, tensors, strict=True):
            self.shapes[name] = tensor.shape
        return run_steps(
            self._piece,
            {},
            tensors,
            self._device,
            lambda step: partial(self._call, step, disturb),
            on_result=self._note,
        )

    def _call(
        self, step: Op, disturb: Callable[..., None] | None, /, *args: object, **kwargs: object
    ) -> object:
        operator: Callable[..., object] = (
            rounded_linear if self._rounds and may_round(step) else find_op(step.op)
        )
        try:
            if self._device.type == "cuda" and INDEXING.fullmatch(base_name(step)) and not is_ours(step):
                # On a GPU a bad index ends the process, and on a CPU it raises.
                host_args, host_kwargs = tree_map_only(Tensor, _on_host, (args, kwargs))
                operator(*host_args, **host_kwargs)
            result = operator(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            raise Refused(step, error) from error
        if disturb and not _EXACT.fullmatch(base_name(step)):
            given = {_memory(arg) for arg in tree_leaves((args, kwargs)) if isinstance(arg, Tensor)}
            for made in tree_leaves(result):
                if isinstance(made, Tensor) and (mutated(step) or _memory(made) not in given):
                    disturb(made, is_pointwise(step))
        return result

    def _note(self, name: str, tensor: Tensor) -> None:
        self.shapes[name] = tensor.shape
        self.tolerance = max(self.tolerance, TOLERANCES.get(tensor.dtype.to_real(), 0.0))


def work(piece: Piece, shapes: Mapping[str, Sequence[int]], most_terms: float = math.inf) -> float:
    """About how long `piece` takes, in elements made. A matrix product sums at most `most_terms` terms."""
    total = 0.0
    for step in piece.steps:
        if not is_ours(step) and find_op(step.op).is_view:
            continue
        terms = 0.0
        left, right = [shapes.get(a.name, ()) if isinstance(a, Ref) else () for a in (*step.args, 0, 0)[:2]]
        if left and PRODUCTS.fullmatch(base_name(step)):
            terms = math.prod(right[1:]) if base_name(step).startswith("conv") else min(left[-1], most_terms)
        elements = sum(math.prod(shapes.get(name, ())) for name in writes(step))
        total += elements * (1 + terms / _TERMS_IN_AN_ELEMENTS_TIME)
    return total


def _disturb(generator: torch.Generator, sign: int, tensor: Tensor, is_elementwise: bool) -> None:
    if tensor.dtype not in _NOISE:
        return
    # The error of a sum follows the size of its terms, which the sum's neighbours show better than itself.
    size = tensor.abs().nan_to_num(0, 0) + (0 if is_elementwise else typical(tensor))
    errors = torch.randn(tensor.shape, generator=generator, device=generator.device).to(tensor.device)
    tensor.add_(size * errors * (sign * _NOISE[tensor.dtype]))


def _on_host(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu") if tensor.is_floating_point() else tensor.cpu()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
