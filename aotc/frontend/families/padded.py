"""Traces a transformers model on a padded batch, once, for every batch size and length."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers import AttentionMaskInterface, PreTrainedConfig, PreTrainedModel, masking_utils

from aotc.compiler.graph import Graph
from aotc.compiler.passes.dense_attention import cut_views, share_masks
from aotc.compiler.passes.linears import join_linears
from aotc.compiler.passes.repack import keep_packed
from aotc.compiler.passes.simplify import simplify
from aotc.compiler.trace.convert import convert
from aotc.compiler.trace.dynamo import export, quietly
from aotc.compiler.trace.size_one import check_size_one
from aotc.errors import BuildError
from aotc.frontend.hf.compat import constructor_of, unsaved_keys
from aotc.frontend.hf.overflow import unbranch_overflow
from aotc.frontend.hf.spellings import name_sources
from aotc.frontend.hf.weightless import instantiate
from aotc.ir.expr import Expr, evaluate, render, symbols
from aotc.recipes.recipe import Recipe

# Some models spend their first few positions on padding.
_MOST_RESERVED_POSITIONS = 4
_LONG = 600

Tensors: TypeAlias = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Input:
    """A tensor argument. A string in `shape` names a size that varies. Integers are below `stop`."""

    shape: tuple[str | int, ...]
    dtype: torch.dtype = torch.long
    stop: int = 2


class PaddedForward(torch.nn.Module):
    """`function(model, inputs by name)`, as a module that takes and returns flat tuples."""

    def __init__(
        self,
        model: PreTrainedModel,
        inputs: Mapping[str, Input],
        function: Callable[[PreTrainedModel, Tensors], Tensors],
    ) -> None:
        super().__init__()
        self.root, self.inputs, self.function = model, dict(inputs), function

    def named(self, *tensors: torch.Tensor) -> Tensors:
        """The results by name."""
        given: Tensors = {}
        sizes: dict[str, int] = {}
        for (name, expected), tensor in zip(self.inputs.items(), tensors, strict=True):
            for size, actual in zip(expected.shape, tensor.shape, strict=True):
                if isinstance(size, str):
                    torch._check(sizes.setdefault(size, actual) == actual)
            # So a GPU can start on ids that the host is still checking, and never read past a table.
            given[name] = tensor.clamp(0, expected.stop - 1) if name.endswith("_ids") else tensor
        return self.function(self.root, given)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(*tensors).values())

    def example(self, sizes: Mapping[str, int]) -> list[torch.Tensor]:
        """Inputs of these sizes, with no padding in them."""
        pad = getattr(self.root.config, "pad_token_id", None)
        return [
            torch.full(
                [sizes[size] if isinstance(size, str) else size for size in expected.shape],
                0 if name.endswith("_ids") and pad == 1 else 1,
                dtype=expected.dtype,
            )
            for name, expected in self.inputs.items()
        ]

    def rehearse(self, sizes: Mapping[str, int]) -> Tensors:
        """The results of an eager run without weights: their shapes are right, and indices are checked."""
        try:
            with torch.no_grad(), quietly(), _IndexCheck():
                return self.named(*self.example(sizes))
        except Exception as error:
            cause = str(error).partition("\n")[0][:200].rstrip(".")
            raise BuildError(
                f"it does not run on {', '.join(self.inputs)} without weights "
                f"({type(error).__name__}: {cause})"
            ) from error


class PaddedTrace(NamedTuple):
    """A graph, the names of its results, and the code objects that Dynamo ran."""

    graph: Graph
    outputs: list[str]
    code: list[CodeType]


def make_model(name: str, config: PreTrainedConfig, recipe: Recipe) -> PreTrainedModel:
    """The transformers class of this name, without weights."""
    maker = SimpleNamespace(from_config=constructor_of(getattr(transformers, name)))
    model = instantiate(maker, config, recipe.dtype)
    if recipe.dtype == "float16":
        unbranch_overflow(model)
    # Marian's sinusoidal positions are parameters that its checkpoints leave out, so the bundle holds them.
    for key in unsaved_keys(model):
        table = model.get_submodule(key.rpartition(".")[0]) if key in model.state_dict() else None
        if table is not None and hasattr(table, "create_weight"):
            values = table.create_weight().to(table.weight.dtype)
            del table.weight
            table.register_buffer("weight", values)
    return model


def longest(forward: PaddedForward, sizes: Iterable[str], size: str, positions: int | None) -> int | None:
    """The greatest value of `size` that a model with this many positions has an embedding for."""
    if not positions or positions < 0:
        return None
    for length in range(positions, max(positions - _MOST_RESERVED_POSITIONS, 0), -1):
        # With no masks, whose memory grows with the square of the length.
        with contextlib.suppress(BuildError), _masks(lambda **_: None):
            forward.rehearse({**dict.fromkeys(sizes, 1), size: length})
            return length
    raise BuildError(f"it does not run on the {positions} positions that its config promises")


def trace(
    forward: PaddedForward, limits: Mapping[str, int | None], least: Mapping[str, int] | None = None
) -> PaddedTrace:
    """The graph of `forward` for each size from 1, or from its entry in `least`, to its limit.

    `limits` has an entry for each size that varies, the batch first.
    """
    least = dict.fromkeys(limits, 1) | dict(least or {})
    usual = {name: least[name] * factor for name, factor in zip(limits, (3, 7, 5), strict=False)}
    sizes = {name: min(size, limits[name] or size) for name, size in usual.items()}
    results = list(forward.rehearse(least))
    dynamic = [
        [d for d, s in enumerate(each.shape) if isinstance(s, str)] for each in forward.inputs.values()
    ]
    with _masks(_lean_mask):
        exported = export(forward, forward.example(sizes), dynamic)
    graph = convert(exported.program, list(forward.inputs), torch.device("cpu"), prefix="root.")
    _widen(graph, forward, limits, least)
    for case in _least_cases(forward, sizes, limits, least):
        described = " and ".join(f"a {name} of {size}" for name, size in case.items() if size == least[name])
        with _masks(_lean_mask):
            check_size_one(graph, forward, forward.example(case), described)
    name_sources(forward.root, [graph])
    simplify(graph)
    share_masks(graph)
    graph.checked = True
    return PaddedTrace(graph, results, exported.code)


def finish(graph: Graph) -> Graph:
    """`graph` with its linear layers joined, and with no copies around attention."""
    keep_packed(graph, join_linears(graph))
    cut_views(graph)
    return graph


def _widen(
    graph: Graph, forward: PaddedForward, limits: Mapping[str, int | None], least: Mapping[str, int]
) -> None:
    """Admits every size from its least up to its limit. Dynamo rules out 1."""
    named: dict[str, str] = {}
    for name, expected in forward.inputs.items():
        for size, traced in zip(expected.shape, graph.shape(name), strict=True):
            if isinstance(size, int):
                continue
            if not isinstance(traced, str) or named.setdefault(traced, size) != size:
                raise BuildError(f"its trace holds for only one {size}")
    tried = {symbol: _some_sizes(least[size], limits[size]) for symbol, size in named.items()}
    for guard in graph.guards:
        names = symbols(guard)
        for values in itertools.product(*[tried[name] for name in names]):
            if not evaluate(guard, dict(zip(names, values, strict=True))):
                legend = ", ".join(f"{name} is the {named[name]}" for name in names)
                raise BuildError(f"its trace holds only where {render(guard)} ({legend})")
    floors = {symbol: least[size] for symbol, size in named.items()}
    others = [
        _or_ones(guard, floors)
        for guard in graph.guards
        if guard not in [("ge", symbol, 2) for symbol in named]
    ]
    bounds = [("le", symbol, limit) for symbol, size in named.items() if (limit := limits[size])]
    graph.guards = tuple(dict.fromkeys([*[("ge", *floor) for floor in floors.items()], *bounds, *others]))
    graph.batch = tuple(named)[:1]
    graph.least = {symbol: size for symbol, size in floors.items() if size > 1}


def _or_ones(guard: Expr, least: Mapping[str, int]) -> Expr:
    """`guard`, or that each of its sizes that may be 1 is 1. `least` is by symbol.

    That case is checked apart, and says nothing of the others.
    """
    if evaluate(guard, least):
        return guard
    return ("or", guard, ("eq", ("max", 1, *[name for name in symbols(guard) if least[name] == 1]), 1))


def _least_cases(
    forward: PaddedForward,
    usual: Mapping[str, int],
    limits: Mapping[str, int | None],
    least: Mapping[str, int],
) -> Iterator[dict[str, int]]:
    """Each way for some sizes to be their least, and one long sequence alone."""
    for sizes in itertools.product(*[(least[name], size) for name, size in usual.items()]):
        case = dict(zip(usual, sizes, strict=True))
        if case.items() & least.items():
            yield case
    batches = {each.shape[0] for each in forward.inputs.values()}
    if lengths := [name for name in limits if name not in batches]:
        long = {name: least[name] * _LONG for name in lengths}
        yield dict(least) | {name: min(limits[name] or size, size) for name, size in long.items()}


def _some_sizes(least: int, limit: int | None) -> list[int]:
    largest = limit or 4099 * least
    sizes = (max(least, 2), least + 2, 16 * least, 61 * least, 600 * least, largest)
    return [size for size in sizes if size <= largest]


class _IndexCheck(TorchFunctionMode):
    """Raises for a real index past the end of a fake table, as a real table would."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is torch.nn.functional.embedding or function is torch.Tensor.__getitem__:
            index, table = args[:2] if function is torch.nn.functional.embedding else args[1::-1]
            if type(index) is torch.Tensor and index.dtype != torch.bool and index.max() >= len(table):
                raise IndexError(f"index {int(index.max())} is past a table of {len(table)}")
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _masks(make: Callable[..., torch.Tensor | None]) -> Iterator[None]:
    AttentionMaskInterface.register("sdpa", make)
    try:
        yield
    finally:
        AttentionMaskInterface.register("sdpa", masking_utils.sdpa_mask)


def _lean_mask(**options: Any) -> torch.Tensor | None:
    """In a trace, transformers spells out every mask in full, even one that hides nothing."""
    function, padding, queries = options["mask_function"], options["attention_mask"], options["q_length"]
    if function is masking_utils.bidirectional_mask_function:
        if padding is not None:
            return padding[:, None, None, :].expand(-1, 1, queries, -1)
        if options.get("allow_is_bidirectional_skip"):
            return None
    if function is masking_utils.causal_mask_function and padding is None and queries == 1:
        return None
    return masking_utils.sdpa_mask(**options)
