"""What is fused for a few tokens, with the kernels in Triton's interpreter and as a build compiles them."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from aotc.compiler.backend.gpu import strip_fusion
from aotc.compiler.backend.gpu.fusion import fuse, overlaps
from aotc.compiler.backend.jobs import PieceJob
from aotc.compiler.backend.linears import gpu_lowerings
from aotc.compiler.backend.pool import Pool
from aotc.compiler.check.compare import TOLERANCES, form_difference, value_difference
from aotc.compiler.interpret import run_steps
from aotc.events import BuildSettings
from aotc.ir.plan import Op, Piece
from aotc.ops.dispatch import find_op
from aotc.ops.library import QUANTIZED_LINEAR
from aotc.platform import host
from aotc.platform.target import Target
from aotc.runtime.execute.artifacts import open_artifact
from cache_store import Store, open_writer
from tests.support.decoders import save_tiny
from tests.support.few_rows import heads, mlp
from tests.support.interpreted_kernels import StandIn, interpreting
from tests.support.passes import build, programs
from tests.support.pieces import op, random_inputs, run_eagerly

pytest.importorskip("triton")

CPU = torch.device("cpu")
MARKS = ("gain", "gate", "added", "leads", "in_parts")
WHOLE_MLP = ["strip_linear gate", "strip_linear in_parts", "summed_norm"]
GATE_ONLY = ["strip_linear gate", "strip_linear"]
WHOLE_HEADS = ["strip_linear in_parts", "split_heads in_parts"]


def assert_close(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        assert not form_difference(got, wanted)
        assert not value_difference(got, wanted, 2 * TOLERANCES[wanted.dtype])


def kernels(piece, rows, launch=lambda kernel: kernel, target="sm_90", is_bounded=True):
    """The fused steps of `piece`, once they have given the results of its own."""
    torch.manual_seed(0)
    sizes = dict.fromkeys(piece.batch, rows)
    inputs = random_inputs(piece, sizes)
    values, lowered = dict(zip(piece.inputs, inputs, strict=True)), gpu_lowerings(False, False)
    copies = [x.clone() for x in inputs]
    expected = run_steps(
        piece, sizes, copies, CPU, lambda step: find_op(step.op), on_result=values.__setitem__
    )
    fused = fuse(piece, values, Target(target), CPU, is_bounded, True)
    with (
        interpreting(),
        mock.patch("aotc.compiler.backend.gpu.linears.wrap_triton", launch),
        mock.patch("aotc.compiler.backend.gpu.strips.wrap_triton", launch),
        mock.patch("aotc.compiler.backend.gpu.heads.wrap_triton", launch),
    ):
        results = run_steps(fused, sizes, inputs, CPU, lambda step: lowered.get(step.op) or find_op(step.op))
    assert_close(results, expected)
    return [
        " ".join([step.op.split(".")[1], *[mark for mark in MARKS if mark in step.kwargs]])
        for step in fused.steps
        if step.op.startswith("aotc.")
    ]


@pytest.mark.parametrize(
    ("rows", "hidden", "inner", "dtype"),
    [(2, 72, 40, "bfloat16"), (19, 520, 24, "float16"), (64, 40, 648, "float16"), (3, 8, 1080, "float16")],
)
def test_an_mlp_is_right_with_odd_widths_and_split_sums(rows, hidden, inner, dtype):
    assert kernels(mlp(hidden=hidden, inner=inner, dtype=dtype), rows) == WHOLE_MLP


def test_a_strip_is_right_for_more_tokens_than_it_was_chosen_for():
    with mock.patch("aotc.compiler.backend.gpu.strips.example_of", return_value=8):
        assert kernels(mlp(inner=520), 19) == WHOLE_MLP


GELU = op("gelu.default", "open", "%first", approximate="tanh")
CASES = {
    "tanh GELU": (mlp(GELU), WHOLE_MLP),
    "tanh GELU of a split sum": (mlp(GELU, hidden=520), WHOLE_MLP),
    "a row that is not aligned": (mlp(hidden=70), WHOLE_MLP[1:]),
    "float32": (mlp(dtype="float32"), []),
    "a bias for each token": (mlp(down_bias=(1, "n", 72)), ["strip_linear gate"]),
    "a product that is also a result": (mlp(outputs=("product", "normed")), GATE_ONLY),
    "a residual that broadcasts": (mlp(residual=(72,)), GATE_ONLY),
    "a scaled sum": (mlp(op("add.Tensor", "sum", "%residual", "%product", alpha=2)), GATE_ONLY),
    "a gain for each token": (mlp(gain=(1, "n", 72)), GATE_ONLY),
    "a mean over the tokens": (mlp(op("mean.dim", "normed.mean", "%normed.square", (1,), True)), GATE_ONLY),
    "a change in place": (mlp(op("mul_.Tensor", "doubled", "%sum", 2)), ["strip_linear"] * 2),
    "heads": (heads(), WHOLE_HEADS),
    "heads of a whole sum": (heads(hidden=16, dtype="bfloat16"), WHOLE_HEADS),
    "results in another order": (heads(outputs=("v", "q", "k", "q")), WHOLE_HEADS),
    "a projection that is a result": (heads(outputs=(*"qkv", "all")), ["strip_linear", "split_heads"]),
    "keys with no norm": (heads(op("transpose.int", "k.turned", "%k.heads", 1, 2)), WHOLE_HEADS),
    "two epsilons": (heads(op("add.Tensor", "k.normed.padded", "%k.normed.mean", 0.5)), ["strip_linear"]),
    "other angles for keys": (heads(op("mul.Tensor", "k.straight", "%k.head", "%sin")), ["strip_linear"]),
    "halves that are not swapped": (heads(op("neg.default", "q.minus", "%q.low")), ["strip_linear"]),
    "a tail from elsewhere": (heads(op("slice.Tensor", "q.tail", "%q.turned", 3, 0, 4)), ["strip_linear"]),
    "values that are the keys": (heads(op("slice.Tensor", "v.cut", "%all", -1, 36, 48)), ["strip_linear"]),
    "no transpose": (heads(op("transpose.int", "q.turned", "%q.normed", 1, 1)), ["strip_linear"]),
}


@pytest.mark.parametrize("case", CASES)
def test_only_what_the_kernels_compute_is_fused(case):
    piece, expected = CASES[case]
    assert kernels(piece, 3) == expected


def test_many_tokens_and_other_gpus_are_left_to_cublas():
    assert kernels(heads(), 65) == kernels(heads(), 3, is_bounded=False) == []
    assert kernels(heads(), 3, target="sm_89") == ["split_heads"]


def test_inductors_kernels_overlap_only_among_those_for_a_few_tokens():
    def piece(*ops):
        return Piece({}, tuple(Op(name, (), ()) for name in ops), ())

    assert overlaps(piece(strip_fusion.STRIP_LINEAR)) and not overlaps(piece("aten.linear.default"))
    assert not overlaps(piece(strip_fusion.STRIP_LINEAR, QUANTIZED_LINEAR))


def test_rows_that_depend_on_data_are_left_to_cublas():
    piece = mlp(hidden=8, inner=8)
    with FakeTensorMode(shape_env=(shapes := ShapeEnv())):
        rows = shapes.create_unbacked_symint()
        x, up, bias = (torch.empty(shape, dtype=torch.float16) for shape in ((rows, 8), (16, 8), (16,)))
    piece = replace(piece, steps=piece.steps[:1], outputs=("both",))
    assert fuse(piece, {"x": x, "up": up, "up_bias": bias}, Target("sm_90"), CPU, True, False) == piece


def test_the_stand_ins_of_the_check_compute_what_the_kernels_do():
    # They keep only the first 32 columns of a weight.
    assert kernels(mlp(hidden=32, inner=24), 3, StandIn) == WHOLE_MLP
    assert kernels(heads(hidden=32), 3, StandIn) == WHOLE_HEADS


FOLDED = ["added leads", "gain gate leads", "added leads", "gain"]
SUMMED = ["strip_linear in_parts", "summed_norm"]


@pytest.mark.parametrize(
    ("kind", "folded", "summed"),
    [
        ("llama", FOLDED, SUMMED),
        ("phi3", FOLDED, SUMMED),
        ("qwen3", FOLDED, SUMMED),
        ("gemma3_text", ["", "gain gate leads", "", "gain"], ["strip_linear"]),
    ],
)
def test_a_decoders_layer_is_fused_up_to_its_attention(kind, folded, summed, tmp_path, monkeypatch):
    monkeypatch.setattr(strip_fusion, "_HALVES", (torch.float32,))
    save_tiny(tmp_path / "model", kind, intermediate_size=48)
    (program,) = programs(tmp_path / "cache", build(tmp_path / "model", tmp_path / "cache").manifest)
    piece = next(each for each in program.pieces.values() if len(each.outputs) == 4)
    assert kernels(piece, 1) == [*[f"row_linear {marks}".strip() for marks in folded], "split_heads"]
    assert kernels(piece, 3) == [*summed, "strip_linear gate", *summed, *WHOLE_HEADS]


def errors(results, piece, sizes, inputs):
    """For each result, how far it is from that of float32, above how far eager's is."""
    eager, exact = (run_eagerly(piece, sizes, each) for each in (inputs, [x.float() for x in inputs]))
    assert not any(map(form_difference, results, eager))
    return [
        torch.stack(both).flatten(1) - wanted.flatten()
        for *both, wanted in zip(results, eager, exact, strict=True)
    ]


def assert_as_accurate_as_eager(trials):
    """The `errors` of all trials are judged together, since one head of one token is too few to compare."""
    for each in zip(*trials, strict=True):
        ours, eager = torch.cat(each, 1)
        assert ours.norm() <= 1.25 * eager.norm() and ours.abs().max() <= 4 * eager.abs().max()


@pytest.mark.gpu
@pytest.mark.compiled
def test_compiled_kernels_equal_eager_at_every_size_while_their_inputs_are_rewritten(tmp_path):
    pieces = [
        mlp(hidden=1032, inner=4200, dtype="bfloat16"),
        mlp(GELU, hidden=520),
        heads(size=80, rotary=40),
    ]
    sizes = [({}, 32, (1, 9, 32, 70)), ({"n": 2}, None, (2,)), ({"n": 64}, None, (64,))]
    trials = [(PieceJob(piece, fixed, "few", most), rows) for piece in pieces for fixed, most, rows in sizes]
    with open_writer(Store(tmp_path)) as writer, Pool(host.gpu(), 2, writer, BuildSettings()) as pool:
        results = pool.compile([job for job, _ in trials])
    device = torch.device("cuda", 0)
    torch.manual_seed(0)
    for (job, counts), built in zip(trials, results, strict=True):
        assert not built.check.safer
        run = open_artifact(tmp_path / built.file, device)
        for rows in counts:
            inputs = random_inputs(job.piece, {"n": rows}, device)
            run(list(inputs))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured = run([x.normal_(0, 0.1) for x in inputs])
            found = []
            for _ in range(20):
                graph.replay()
                found.append(errors(captured, job.piece, {"n": rows}, inputs))
                assert all(map(torch.equal, captured, run(list(inputs))))
            assert_as_accurate_as_eager(found)
