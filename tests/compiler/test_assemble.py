"""Which artifacts a piece gets, and which of them a call takes."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from aotc.cache.checks import RUN, Check
from aotc.compiler.assemble import Compiled, piece_jobs, size_one_jobs
from aotc.compiler.backend.jobs import Built, Rejected, describe
from aotc.ir.plan import Call, Op, Piece, Program, Ref, TensorType, Variant
from aotc.ir.specs.programs import BackboneSpec, ModuleSpec
from aotc.ops.library import QUANTIZED_LINEAR
from aotc.platform.target import Target
from aotc.runtime.execute.pieces import PieceRunner
from aotc.runtime.stats import Stats
from tests.support.pieces import layer, op

GPU = Target("sm_90")
PACKED = Piece(
    {
        "x": TensorType(("n", 4), "bfloat16"),
        "weight": TensorType((4, 4), "int8"),
        "scale": TensorType((4,), "float32"),
    },
    (Op(QUANTIZED_LINEAR, (Ref("x"), (Ref("weight"), Ref("scale")), "int8", None), ("y",)),),
    ("y",),
    batch=("n",),
)


def program_and_jobs(piece, target):
    program = Program((Variant({}, {}, (), (Call("piece", (), ()),)),), pieces={"piece": piece})
    return program, piece_jobs([program], SimpleNamespace(batch_sizes=(1, 8), level=2), target)


@pytest.mark.parametrize(
    ("piece", "target", "count"), [(PACKED, GPU, 5), (PACKED, Target("x86-64-v3"), 3), (layer(), GPU, 3)]
)
def test_only_packed_weights_on_a_gpu_get_code_for_ranges_of_tokens(piece, target, count):
    _, jobs = program_and_jobs(piece, target)
    assert len(jobs) == len({repr(describe(job)) for job in jobs.values()}) == count


def decoder_jobs(target, weight):
    """Those of a decoder whose one piece is called twice, the second time with `weight`."""
    types = {"x": TensorType(("n", 8), "bfloat16"), "weight": TensorType((8, 8), "bfloat16")}
    piece = Piece(types, (op("linear.default", "y", "%x", "%weight"),), ("y",), batch=("n",))
    calls = Call("piece", ("x", "joined"), ("y",)), Call("piece", ("y", weight), ("z",))
    setup, spec = (op("clone.default", "joined", "%stored"),), mock.Mock(BackboneSpec)
    program = Program((Variant({}, {}, (), calls),), {"stored": None}, setup, {"piece": piece}, spec=spec)
    return piece_jobs([program], SimpleNamespace(batch_sizes=(1,), level=2), target).values()


@pytest.mark.parametrize(("target", "tokens"), [(GPU, [None, 32, None]), (Target("sm_89"), [None, None])])
def test_a_decoder_with_plain_weights_gets_code_for_a_few_tokens_on_hopper(target, tokens):
    assert [job.tokens for job in decoder_jobs(target, "stored")] == tokens


def test_only_weights_that_every_call_of_a_decoder_takes_from_the_load_are_settled():
    assert all(describe(job)["settled"] for job in decoder_jobs(GPU, "stored"))
    others = [*decoder_jobs(GPU, "y"), *program_and_jobs(PACKED, GPU)[1].values()]
    assert not any("settled" in describe(job) for job in others)


def test_a_call_takes_the_code_for_its_size_or_else_for_the_narrowest_range():
    program, jobs = program_and_jobs(PACKED, GPU)
    jobs = dict(reversed(jobs.items()))
    built = [Built(job.label.partition(", ")[2], (), {}, False, (), Check(RUN)) for job in jobs.values()]
    piece = Compiled(jobs, built).complete(program, GPU).pieces["piece"]
    run = PieceRunner(piece, torch.device("cpu"), lambda file: lambda tensors: file, Stats())
    assert {tokens: run([torch.empty(tokens, 4)]) for tokens in (2, 8, 64, 65, 256, 257, 9000)} == {
        2: "up to 64 tokens",
        8: "batch 8",
        64: "up to 64 tokens",
        65: "up to 256 tokens",
        256: "up to 256 tokens",
        257: "dynamic",
        9000: "dynamic",
    }


def module_and_jobs():
    """A module's piece with static code for its example's sizes, and then dynamic code."""
    fixed, types = ({"n": 4, "h": 8},), {"x": TensorType(("n", "h"), "float32")}
    piece = Piece(types, (op("sin.default", "y", "%x"),), ("y",), ("n",), fixed=fixed, samples=fixed)
    variant = Variant({}, {}, (("ge", "n", 1),), (Call("piece", (), ()),), ("n",), fixed=fixed)
    program = Program((variant,), pieces={"piece": piece}, spec=ModuleSpec())
    return program, piece_jobs([program], SimpleNamespace(batch_sizes=(), level=2), GPU)


def built_with(*guards):
    return Built("file", guards, {}, False, (), Check(RUN))


def test_a_module_gets_code_for_one_row_only_if_its_dynamic_code_cannot_take_that():
    program, jobs = module_and_jobs()
    assert not size_one_jobs([program], jobs, [built_with(), built_with(("gt", "h", 1))])
    more = size_one_jobs([program], jobs, [built_with(), built_with(("gt", "n", 1))])
    assert [job.sizes for job in more.values()] == [{"n": 1}]


def test_a_module_keeps_its_static_code_if_only_its_spare_dynamic_code_fails():
    program, jobs = module_and_jobs()
    compiled = Compiled(jobs, [built_with(), Rejected("it did not compile")])
    assert [each.sizes for each in compiled.complete(program, GPU).pieces["piece"].artifacts] == [
        {"n": 4, "h": 8}
    ]
    assert "it did not compile" in compiled.notes()[0]
    lost = Compiled(jobs, [Rejected("it is wrong"), built_with()])
    assert not lost.complete(program, GPU).pieces["piece"].artifacts
