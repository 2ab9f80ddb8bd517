"""Makes each recorded call again, eagerly and then attached, as production would."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from aotc.api.attach_bundle import attach_bundle
from aotc.api.subjects import Live, live_model
from aotc.api.verify.compare_pieces import distance, tolerance_for
from aotc.cache.manifest import Manifest
from aotc.compat.private_torch import OpOverload, TorchDispatchMode, schema_of, tree_leaves, tree_map_only
from aotc.errors import BuildError, CacheMiss, FallbackWarning, InputMismatch
from aotc.frontend.module.snapshot import restoring
from aotc.modules.calls import Call, copied, leaves
from aotc.modules.holders import places_in
from aotc.ops.dispatch import dtype_name
from aotc.runtime.attach.stand_in import detached, stand_ins
from aotc.runtime.stats import Stats
from cache_store import Store

# A result that rounding alone moves by this fraction of its distance from eager's says nothing of the code.
_NOISE, _NOISY_RUNS = 0.25, 4


@dataclass(frozen=True)
class _Gap:
    what: str
    distance: float


def replay_calls(live: Live, store: Store, manifest: Manifest) -> list[str]:
    """Notes on how the calls compare. Raises if one is refused, falls back or gives another result."""
    counters, notes, worst = Stats(), [], 0.0
    with live.pristine(), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore", FallbackWarning)
        # The fast path of torch's transformer layers zeroes padded positions, which a trace computes.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        attach_bundle(live_model(live.model), store, manifest, live.subject.device, counters)
        for each in stand_ins(live.model):
            stack.callback(each.remove)
        for call in live.subject.calls:
            gap, is_noise = _compare(live, call, counters)
            worst = worst if is_noise else max(worst, gap.distance)
            if is_noise:
                notes.append(f"{gap.what} of {_name(live, call)} is too unsteady in eager to be compared")
    count = len(live.subject.calls)
    replayed = f"replayed {count} distinct call{'s' * (count > 1)}, within {worst:.1g} of eager"
    return [*dict.fromkeys(notes), replayed]


def _compare(live: Live, call: Call, counters: Stats) -> tuple[_Gap, bool]:
    """The largest gap that is too wide, and whether it is noise. Else the largest gap."""
    with detached(live.model):
        expected = _effects(live, call)
    actual = _attached_effects(live, call, counters)
    weights: Iterable[torch.Tensor] = getattr(live.subject.target(call), "parameters", list)()
    dtypes = {dtype_name(t.dtype) for t in (*weights, *expected.values()) if isinstance(t, torch.Tensor)}
    limit = max(tolerance_for(dtype, live.subject.device.type) for dtype in dtypes or ["float32"])
    gaps = sorted(_gaps(actual, expected), key=lambda gap: -gap.distance)
    wide = [gap for gap in gaps if gap.distance > limit]
    for seed in range(_NOISY_RUNS):
        # A near tie in an argmax, a difference of near numbers, or a reading of the clock.
        with detached(live.model), contextlib.suppress(Exception):
            noisy = _gaps(_effects(live, call, _Rounding(seed)), expected) if wide else ()
            noise = {gap.what: gap.distance for gap in noisy}
            wide = [gap for gap in wide if noise.get(gap.what, 0) < _NOISE * gap.distance]
    if wide:
        amount = f" by {wide[0].distance:.2g}" if wide[0].distance < torch.inf else ""
        raise BuildError(
            f"in a recorded call of {_name(live, call)}, {wide[0].what} differs from eager's{amount}",
            "record with level=0 to tell a fault in the trace from one in the code, and mark the part eager",
        )
    return gaps[0], gaps[0].distance > limit


def _attached_effects(live: Live, call: Call, counters: Stats) -> dict[str, Any]:
    subject = f"in production, a recorded call of {_name(live, call)} would"
    hint = "change how it is called, or leave that part in Python with eager=[its class]"
    try:
        effects = _effects(live, call)
    except (CacheMiss, InputMismatch) as error:
        raise type(error)(f"{subject} be refused: {error.message}", hint) from error
    except Exception as error:
        raise BuildError(f"{subject} fail with {type(error).__name__}: {error}", hint) from error
    fallbacks: Any = counters.snapshot()["fallbacks"]
    if fallbacks:
        raise BuildError(f"{subject} run eagerly: {next(iter(fallbacks))}", hint)
    return effects


def _effects(live: Live, call: Call, mode: TorchDispatchMode | None = None) -> dict[str, Any]:
    """What a call returns, and leaves in its arguments and buffers. It draws the same random numbers."""
    target = live.subject.target(call)
    is_module = isinstance(target, torch.nn.Module)
    weights = list(target.parameters()) if is_module else []
    args, kwargs = copied(
        [call.args, call.kwargs], [live.model, *places_in(live.subject.root).values(), *weights]
    )
    call.rewind()
    # Rewinding leaves out the values of parameters, and the random generators.
    with restoring(weights):
        # The module's hooks ran before the call was recorded.
        with call.modes.set(), mode or contextlib.nullcontext():
            result = (target.forward if is_module else live.model)(*args, **kwargs)
        named = live.subject.arguments(Call(args, kwargs, call.place))
        found = [*leaves(result, "the result")]
        found += [leaf for name, value in named.items() for leaf in leaves(value, f"the argument {name}")]
        found += [(f"the buffer {name}", t) for name, t in (target.named_buffers() if is_module else ())]
        return {
            what: leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf
            for what, leaf in found
        }


def _gaps(actual: dict[str, Any], expected: dict[str, Any]) -> Iterator[_Gap]:
    for what in dict.fromkeys([*expected, *actual]):
        is_in_both = what in actual and what in expected
        yield _Gap(what, _distance(actual[what], expected[what]) if is_in_both else torch.inf)


def _distance(actual: Any, expected: Any) -> float:
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        if actual.dtype != expected.dtype:
            return torch.inf
        if expected.is_nested:
            return max(map(_distance, actual.unbind(), expected.unbind()), default=0.0)
        actual, expected = (t.dequantize() if t.is_quantized else t.to_dense() for t in (actual, expected))
        if torch.equal(actual, expected):
            return 0.0
        if expected.is_floating_point() or expected.is_complex() or actual.shape != expected.shape:
            return distance(actual, expected)
        return float((actual != expected).double().mean())
    if type(actual) is not type(expected):
        return torch.inf
    if isinstance(expected, float | complex) or hasattr(expected, "__array_interface__"):
        with contextlib.suppress(TypeError):  # An array of strings or objects.
            return _distance(torch.tensor(actual), torch.tensor(expected))
    return torch.inf if isinstance(expected, int | str | type) and actual != expected else 0.0


def _name(live: Live, call: Call) -> str:
    return call.place or live.name


class _Rounding(TorchDispatchMode):
    """Moves each result that is worked out from floats by about its last bit, as another kernel might."""

    supports_higher_order_operators = True

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        is_new = isinstance(op, OpOverload) and not any(each.alias_info for each in schema_of(op).returns)
        if is_new and any(isinstance(t, torch.Tensor) and t.is_floating_point() for t in tree_leaves(args)):
            return tree_map_only(torch.Tensor, self._moved, result)
        return result

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        steps = torch.randint(-1, 2, tensor.shape, generator=self._generator, device="cpu").to(tensor)
        return torch.where(tensor.isfinite(), tensor + tensor * steps * torch.finfo(tensor.dtype).eps, tensor)
