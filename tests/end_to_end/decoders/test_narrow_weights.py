"""A float32 bundle for the CPU, run on a checkpoint that stores 16 bits."""

import copy
from pathlib import Path

import pytest
import torch

import aotc
from aotc.compiler.backend.cxx import has_custom_kernels
from aotc.ir.plan import Artifact, Call, Op, Piece, Program, Ref, Return, Variant
from aotc.platform import host
from aotc.runtime.weights import huge_pages
from aotc.runtime.weights.reading import narrow_values
from tests.support.passes import answers, assert_as_eager, build, programs, save_model


def test_a_weight_is_narrow_only_if_every_reader_widens_it():
    both = (Artifact("one", widens=(0, 1)), Artifact("any", widens=(0,)))
    pieces = {"compiled": Piece({}, (), (), artifacts=both), "plain": Piece({}, (), ())}
    firsts = ["fine", "cut", "returned", "interpreted", "twice", "joined", "scaled", "half_joined"]
    steps = (
        *[Call("compiled", (name, "twice", "second"), ()) for name in firsts],
        Call("plain", ("interpreted",), ()),
        Op("aten.sum.default", (Ref("cut"),), ("sum",)),
        Return((Ref("returned"), Ref("half_joined"))),
    )
    setup = (
        Op("aten.transpose.int", (Ref("flipped"), 0, 1), ("part",)),
        Op("aten.cat.default", ((Ref("part"), Ref("other")), 0), ("joined",)),
        Op("aten.mul.Tensor", (Ref("unscaled"), 3.0), ("scaled",)),
        Op("aten.cat.default", ((Ref("a"), Ref("b")), 0), ("half_joined",)),
    )
    program = Program((Variant({}, {}, guards=(), steps=steps),), {}, setup, pieces)
    assert narrow_values(program) == {"fine", "joined", "part", "other", "flipped", "scaled"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not has_custom_kernels(host.cpu()):
        pytest.skip("needs an x86 CPU with AVX2")
    folder = tmp_path_factory.mktemp("narrow")
    sizes = dict(hidden_size=192, intermediate_size=210, num_hidden_layers=1, dtype="float32")
    eager = save_model(folder / "model", "qwen2", noise=0.05, **sizes)
    return folder, eager, build(folder / "model", folder / "cache", level=1, dtype="float32").manifest


@pytest.mark.compiled
def test_no_weight_is_copied_to_join_it(built):
    folder, eager, manifest = built
    (program,) = programs(folder / "cache", manifest)
    matrices = {name for name, tensor in eager.state_dict().items() if tensor.dim() == 2}
    assert not program.setup
    assert {program.weights[name].name for name in narrow_values(program) & set(program.weights)} == matrices


@pytest.mark.compiled
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_results_are_those_of_the_checkpoint_in_float32(built, dtype, tmp_path):
    folder, eager, _ = built
    rounded = copy.deepcopy(eager)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.to(dtype)
    rounded.save_pretrained(tmp_path)
    rounded.float()
    options = dict(cache_dir=folder / "cache", device="cpu")
    narrow = aotc.load(folder / "model", weights=tmp_path, **options)
    wide = aotc.load(folder / "model", weights=rounded.state_dict(), **options)
    assert {w.dtype for w in narrow._backbone.executor.weights.values() if w.numel() > 4096} == {dtype}
    first = answers(narrow)
    assert_as_eager(first, rounded)
    narrow.warmup()
    wide.warmup()
    assert first == answers(narrow) == answers(wide)
    assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == (huge_pages._spare_bytes() == 0)
    # The caller's tensors are used where they are.
    given = {parameter.data_ptr() for parameter in rounded.parameters()}
    assert given <= {weight.data_ptr() for weight in wide._backbone.executor.weights.values()}
