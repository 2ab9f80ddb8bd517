"""Records, as a `Source`, how a function moves the elements of a checkpoint's tensors."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from aotc.compat.private_torch import OpOverload, TorchDispatchMode
from aotc.ir.plan import Merge, Source, View

_RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "alias", "detach")


class Rearranging(TorchDispatchMode):
    """Follows meta tensors through torch's operators. One that does more than move elements raises."""

    def __init__(self, sources: Mapping[torch.Tensor, Source]) -> None:
        super().__init__()
        self.sources = dict(sources)

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.overloadpacket.__name__
        if name in ("cat", "stack"):
            return self._merged(name == "stack", *args)
        result = func(*args, **(kwargs or {}))
        parts = result if isinstance(result, list | tuple) else [result]
        self.sources.update(zip(parts, self._moved(name, parts, *args), strict=True))
        return result

    def _moved(self, name: str, results: Sequence[torch.Tensor], x: torch.Tensor, *rest: Any) -> list[Source]:
        """The source of each result of an operator on one tensor."""
        if name in _RESHAPES:
            return [_reshaped(self.sources[x], x.shape, results[0].shape)]
        if name in ("t", "transpose", "permute"):
            order = tuple(dim % x.dim() for dim in rest[0]) if name == "permute" else _swap(x, *rest)
            return [View("permute", order, self.sources[x], tuple(x.shape))]
        if name in ("split", "split_with_sizes"):
            dim = rest[1] if len(rest) > 1 else 0
            bounds = itertools.accumulate((part.shape[dim] for part in results), initial=0)
            return [self._narrowed(x, dim, start, stop) for start, stop in itertools.pairwise(bounds)]
        if (
            name == "slice"
            and len(rest) > 2
            and (span := range(x.shape[rest[0]])[slice(*rest[1:])]).step == 1
        ):
            return [self._narrowed(x, rest[0], span.start, span.stop)]
        if name in ("select", "unbind"):
            dim = rest[0] if rest else 0
            rows = [rest[1] % x.shape[dim]] if name == "select" else range(len(results))
            shape = x.narrow(dim, 0, 1).shape
            return [_reshaped(self._narrowed(x, dim, at, at + 1), shape, results[0].shape) for at in rows]
        raise NotImplementedError(f"it calls torch's {name}")

    def _narrowed(self, x: torch.Tensor, dim: int, start: int, stop: int) -> Source:
        if stop - start == x.shape[dim]:
            return self.sources[x]
        return View("narrow", (dim % x.dim(), start, stop), self.sources[x], tuple(x.shape))

    def _merged(self, stacks: bool, parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
        # torch works out a meta tensor's shape in Python, which takes seconds for thousands of experts.
        shape = list(parts[0].shape)
        if stacks:
            dim %= len(shape) + 1
            shape.insert(dim, len(parts))
        else:
            dim %= len(shape)
            shape[dim] = sum(part.shape[dim] for part in parts)
        result = torch.empty(shape, dtype=parts[0].dtype, device="meta")
        sources = tuple(self.sources[part] for part in parts)
        is_whole = len(parts) == 1 and not stacks
        self.sources[result] = sources[0] if is_whole else Merge("stack" if stacks else "cat", dim, sources)
        return result


def _reshaped(source: Source, before: torch.Size, after: torch.Size) -> Source:
    return source if before == after else View("reshape", tuple(after), source, tuple(before))


def _swap(x: torch.Tensor, one: int = 0, other: int = -1) -> tuple[int, ...]:
    order = list(range(x.dim()))
    order[one], order[other] = order[other], order[one]
    return tuple(order)
