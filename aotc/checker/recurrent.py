"""Runs a recurrent layer's kernel beside its reference, each on its own copy of the states."""

import pkgutil
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from aotc.compiler.check.compare import TOLERANCES, form_difference, value_difference
from aotc.compiler.check.trials import Wrong
from aotc.layers.interface import RunCut
from aotc.layers.kernels import Launch
from aotc.layers.layout import Layout, Span, row_indices
from aotc.layers.memory import LayerStore
from aotc.layers.recurrent import RecurrentLayer, Sequences
from aotc.layers.recurrent_kernels import ROWS, RecurrentSite, TritonRecurrence
from aotc.ops.dispatch import find_dtype
from aotc.runtime.device import open_device

# For each sequence of a step: the tokens that its state has had, and the new ones.
_PROMPTS = ([(0, 1)], [(0, 2), (61, 19), (1, 1), (0, 131), (67, 65)])
_DECODES = ([(1, 1)], [(63, 1), (2, 1), (130, 1)])


def check_prefill(site: RecurrentSite, launch: Launch, device: torch.device) -> None:
    """Raises `Wrong` if the prefill kernel of `site` differs from its layer's reference."""
    for step in _PROMPTS:
        compare(site, _with_only("prefill", site, launch), step, 0, device)


def check_decode(site: RecurrentSite, launch: Launch, device: torch.device) -> None:
    """The same for its decode kernel."""
    for step in _DECODES:
        compare(site, _with_only("decode", site, launch), step, len(step), device)


def compare(
    site: RecurrentSite,
    bind: Callable[[Layout], RunCut],
    step: Sequence[tuple[int, int]],
    decodes: int,
    device: torch.device,
) -> None:
    """Raises `Wrong` unless `bind` gives the reference's result and states, and touches no other slot."""
    layer: RecurrentLayer = pkgutil.resolve_name(site.layer)()
    spans: list[Span] = []
    for cached, new in step:
        row = sum(span.length for span in spans)
        spans.append(Span(row, new, cached, len(step) - len(spans), np.arange(0)))
    rows = sum(span.length for span in spans)
    generator = torch.Generator(device).manual_seed(len(step))
    inputs = random_inputs(site, rows, generator)
    # The first and the last slot belong to no sequence.
    states = torch.full((len(step) + 2, *site.shape), torch.nan, dtype=find_dtype(site.dtype), device=device)
    for span in spans:
        if span.cached:
            states[span.slot].normal_(generator=generator)
    twin = states.clone()

    store = LayerStore([()], [states], torch.empty(0), 0, open_device(device))
    slots = store.device.upload(np.array([span.slot for span in spans]))[:decodes]
    result = bind(Layout(store.device.upload(row_indices(spans)), spans, store, slots))(*inputs, 0)
    expected = layer.run(Sequences([twin], slots, spans[decodes:]), *inputs, 0)

    tolerance = max(TOLERANCES[each.dtype] for each in inputs if each is not None)
    for name, got, wanted in (("its result", result, expected), ("the state store", states, twin)):
        # An element is a sum, whose error follows the size of its terms and not its own.
        spread = wanted.float().square().nanmean().sqrt() * (tolerance / 4)
        if difference := form_difference(got, wanted) or value_difference(got, wanted, tolerance, spread):
            raise Wrong(f"for {rows} tokens of {len(step)} sequences, {name} {difference}")


def random_inputs(site: RecurrentSite, rows: int, generator: torch.Generator) -> list[Tensor | None]:
    """Arguments for the operator of `site`."""
    layer: RecurrentLayer = pkgutil.resolve_name(site.layer)()
    assert layer.kernels is not None
    names = [argument.split()[-1] for argument in layer.arguments.split(",")]
    inputs: list[Tensor | None] = []
    for name, operand in zip(names, site.operands, strict=True):
        if operand is None:
            inputs.append(None)
            continue
        shape, dtype = operand
        values = torch.empty([rows if size == ROWS else int(size) for size in shape], device=generator.device)
        if name in layer.kernels.ranges:
            values.uniform_(*layer.kernels.ranges[name], generator=generator)
        else:
            values.normal_(generator=generator)
        inputs.append(values.to(find_dtype(dtype)))
    return inputs


def _with_only(role: str, site: RecurrentSite, launch: Launch) -> TritonRecurrence:
    """A backend that has one kernel, so that a step for which it picks the other is an error."""
    return TritonRecurrence([site], {site.kernel(role).name: launch}.__getitem__)
