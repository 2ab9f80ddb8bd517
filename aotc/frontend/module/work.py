"""Counts the work of torch's operators, in arithmetic operations, to weigh the parts of a model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from aotc.compat.private_torch import (
    OpOverload,
    TorchDispatchMode,
    current_dispatch_mode,
    schema_of,
    tree_leaves,
)

# Each product, with the place among its tensors of the one whose last dimension is summed over.
_PRODUCTS = {
    **dict.fromkeys(
        ("mm", "bmm", "mv", "dot", "matmul", "linear", "_scaled_mm", "_int_mm", "_grouped_mm"), 0
    ),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), 1),
}
# Operators that hold whole layers, and multiply each row of their input by each of their matrices.
_LAYERS = ("rnn", "lstm", "gru", "multi_head_attention", "transformer_encoder_layer")


class CountingWork(TorchDispatchMode):
    """Tells `note` the work of each operator that this thread runs."""

    supports_higher_order_operators = True

    def __init__(self, note: Callable[[int], None]) -> None:
        super().__init__()
        self._note = note

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Steps aside if it can, since under any mode torch is slower and takes other paths."""
        with contextlib.ExitStack() as stack:
            if current_dispatch_mode() is self:
                self.__exit__(None, None, None)
                stack.callback(self.__enter__)
            yield

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if isinstance(op, OpOverload) and not op.is_view and (made := _tensors(result)):
            self._note(_work(op, _tensors(args), made))
        return result


def _work(op: OpOverload, given: list[torch.Tensor], made: list[torch.Tensor]) -> int:
    namespace, _, name = schema_of(op).name.partition("::")
    written = sum(tensor.numel() for tensor in made)
    if not given or not written or any(tensor.is_nested for tensor in (*given, *made)):
        return written
    if name in _PRODUCTS:
        return 2 * written * given[_PRODUCTS[name]].shape[-1]
    if "conv" in name and len(given) > 1 and given[1].dim() > 2:
        # A transposed convolution spreads each element of its input, and has its weight the other way round.
        is_transposed = given[1].shape[0] != made[0].shape[1 - given[1].dim()]
        return 2 * (given[0].numel() if is_transposed else written) * given[1].shape[1:].numel()
    if "scaled_dot_product" in name:
        return 2 * (given[0].numel() + made[0].numel()) * given[1].shape[-2]
    if namespace != "aten" or any(layer in name for layer in _LAYERS):
        matrices = [t for t in given[1:] if t.dim() == 2 and isinstance(t, torch.nn.Parameter)]
        return written + 2 * given[0].shape[:-1].numel() * sum(matrix.numel() for matrix in matrices)
    is_lookup = name.startswith(("embedding", "index", "gather")) or name.endswith("_like")
    return written if is_lookup else max(written, given[0].numel())


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
