"""The recurrent layers' kernels in Triton's interpreter, and the check that a build gives them."""

import pkgutil
from dataclasses import replace

import pytest
import torch

from aotc.checker import recurrent as checker
from aotc.compiler.check.trials import Wrong
from aotc.layers.layout import Layout, Span, Tile, prefill_tiles
from aotc.layers.memory import SPARE, LayerStore
from aotc.layers.recurrent import Sequences, StateSpec
from aotc.layers.recurrent_kernels import ROLES, TritonRecurrence
from aotc.layers.table import find_layer
from aotc.runtime.device import open_device
from tests.support.interpreted_kernels import stand_ins
from tests.support.recurrent_sites import channel_scan, check_steps, convolution, delta, scan

pytest.importorskip("triton")

CPU = torch.device("cpu")
# A token at a time is slow in the interpreter, and has no chunk to cross.
SHORT_STEPS = [(0, [(0, 3), (5, 2)]), (2, [(4, 1), (9, 1), (0, 1)])]


def kernels_of(site):
    return stand_ins([site.kernel(role) for role in ROLES])


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (convolution, ("float32", 130, 4, True)),
        (convolution, ("bfloat16", 3, 2, False)),
        (scan, ("bfloat16", 4, 3, 2, 5)),
        (scan, ("bfloat16", 1, 40, 1, 200)),
        (delta, ("bfloat16", 2, 4, 20, 5)),
        (delta, ("bfloat16", 1, 1, 96, 72)),
        (delta, ("bfloat16", 1, 2, 20, 5, True)),
    ],
)
def test_kernels_that_take_chunks_equal_the_reference(make, sizes):
    site = make(*sizes)
    check_steps(site, kernels_of(site), "cpu")


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (scan, ("float32", 4, 3, 2, 5)),
        (scan, ("float16", 1, 20, 1, 100)),
        (channel_scan, ("float32", 70, 12)),
        (channel_scan, ("bfloat16", 3, 1)),
        (delta, ("float32", 2, 4, 6, 5)),
        (delta, ("float16", 1, 1, 96, 36, True)),
    ],
)
def test_kernels_that_take_tokens_equal_the_reference(make, sizes):
    site = make(*sizes)
    check_steps(site, kernels_of(site), "cpu", SHORT_STEPS)


@pytest.mark.parametrize(
    ("make", "sizes"), [(scan, (1, 4, 1, 16)), (delta, (1, 1, 16, 4)), (delta, (1, 1, 16, 4, True))]
)
def test_a_decay_that_forgets_everything_costs_later_tokens_no_precision(make, sizes):
    site = make("bfloat16", *sizes)
    layer = pkgutil.resolve_name(site.layer)()
    inputs = checker.random_inputs(site, 40, torch.Generator().manual_seed(0))
    decay = inputs[1 if make is scan else 3]
    decay[3], decay[20:30] = -1e9, -20
    states, expected = torch.ones(1, *site.shape), []
    spans = torch.tensor([Tile(0, 40, 1, 0)], dtype=torch.int32)
    [out] = kernels_of(site)[site.kernel("prefill").name]([*inputs, states.clone(), spans, spans])
    for row in range(40):
        given = [each[row : row + 1] for each in inputs]
        expected.append(layer.run(Sequences([states], torch.tensor([0]), ()), *given, 0))
    expected = torch.cat(expected)
    torch.testing.assert_close(out, expected, rtol=0, atol=0.02 * float(expected.abs().max()))


def test_a_graphs_tiles_are_joined_into_each_sequences_span():
    site = convolution("float32", 3, 4, False)
    spans = [Span(0, 130, 7, 2, None), Span(130, 2, 0, 1, None)]
    padding = [Tile(132, 64, 0, SPARE), Tile(196, 4, 0, SPARE), Tile(0, 0, 0, SPARE)]
    tiles = torch.tensor([*prefill_tiles(spans), *padding], dtype=torch.int32)
    generator = torch.Generator().manual_seed(0)
    inputs, states = checker.random_inputs(site, 200, generator), torch.randn(3, 3, 3, generator=generator)
    twin = states.clone()
    backend = TritonRecurrence([site], kernels_of(site).__getitem__)
    out = backend.prefill(LayerStore([()], [states], None, 0, None), tiles)(*inputs, 0)
    everything = Sequences([twin], None, [*spans, Span(132, 68, 0, SPARE, None)])
    torch.testing.assert_close((out, states), (find_layer("causal_conv").run(everything, *inputs, 0), twin))


@pytest.mark.parametrize("role", ROLES)
def test_the_check_notices_a_state_that_is_not_read_or_not_written(role):
    site = scan("bfloat16", 1, 4, 1, 4)
    check, launch = getattr(checker, f"check_{role}"), kernels_of(site)[site.kernel(role).name]
    check(site, launch, CPU)
    with pytest.raises(Wrong, match="the state store is wrong"):
        check(site, lambda tensors: launch([each.clone() for each in tensors]), CPU)
    with pytest.raises(Wrong, match="its result is wrong"):
        check(site, lambda tensors: launch([*tensors[:4], tensors[4].mul_(0), *tensors[5:]]), CPU)


def test_cuts_that_no_kernel_can_serve_name_none():
    layer, site = find_layer("causal_conv"), convolution("float32", 3, 4, False)
    spec = StateSpec(site.shape, site.dtype, site.operands)
    assert [each.spec for each in layer.gpu_kernels([spec, spec])] == [site, site]
    released, stateless = replace(spec, operands=()), replace(spec, shape=(3, 0))
    assert layer.gpu_kernels([released]) == layer.gpu_kernels([spec, stateless]) == []


def test_whole_sequences_need_no_stored_state():
    site = scan("bfloat16", 1, 4, 1, 4)
    spans = [Span(0, 3, 0, 1, None), Span(3, 2, 0, 2, None)]
    inputs = checker.random_inputs(site, 5, torch.Generator().manual_seed(0))
    layout = Layout(None, spans, LayerStore([()], [None], None, 0, open_device(CPU)))
    out = TritonRecurrence([site], kernels_of(site).__getitem__)(layout)(*inputs, 0)
    expected = find_layer("selective_scan").run(Sequences([None], None, spans), *inputs, 0)
    torch.testing.assert_close(out, expected, atol=0.05, rtol=0.03)
