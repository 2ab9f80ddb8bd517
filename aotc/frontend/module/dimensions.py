"""Says which dimensions of a call's tensors a trace tries to keep dynamic."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from aotc.compiler.trace.calls import Example
from aotc.compiler.trace.errors import TraceError
from aotc.errors import UsageError


def with_listed_dims(example: Example, listed: Mapping[str, Sequence[int]]) -> Example:
    """`example`, with the dimensions that the user's `dynamic` lists for its tensors."""
    dynamic, paths = dict(example.dynamic), set()
    for name, path in example.paths.items():
        dims = listed.get(path, listed.get(path.partition("[")[0]))
        rank = example.tensors[name].dim()
        if dims is not None and any(not -rank <= dim < rank for dim in dims):
            raise UsageError(f"dynamic lists {dims} for {path}, which has {rank} dimensions", "count from 0")
        if dims is not None:
            dynamic[name] = frozenset(dim % rank for dim in dims)
            paths.add(path)
    return replace(example, dynamic=dynamic, listed=frozenset(paths))


def with_inner_dims(
    example: Example, target: object, outer: Sequence[Example | TraceError], generates: bool
) -> Example:
    """A part's sizes follow from its caller's in ways unseen, so more of them are taken to vary."""
    varying = {
        e.tensors[name].shape[dim]
        for e in outer
        if isinstance(e, Example)
        for name, dims in e.dynamic.items()
        for dim in dims
    }

    def dynamic(tensor: torch.Tensor) -> frozenset[int]:
        if inspect.isfunction(target):
            return frozenset(range(tensor.dim()))
        # The last dimension holds features, unless the tensor holds token ids or positions.
        inner = tensor.dim() - (tensor.is_floating_point() or not generates)
        leading = range(inner) if tensor.dim() <= 3 or generates else ()
        return frozenset(
            d for d, size in enumerate(tensor.shape) if d == 0 or d in leading or size in varying - {1}
        )

    return replace(example, dynamic={name: dynamic(t) for name, t in example.tensors.items()})
