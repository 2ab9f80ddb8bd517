"""Formats that aotc does not ship: with padding, with other tensors, and with no kernels."""

import dataclasses

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import aotc
from aotc.compiler.backend.jobs import PieceJob, action_key
from aotc.compiler.check.graphs import check_graph
from aotc.compiler.check.inputs import Inputs
from aotc.compiler.check.trials import Wrong
from aotc.ir.plan import Op, Piece, Ref, TensorType
from aotc.layers.experts import expert_linear
from aotc.ops.library import QUANTIZED_LINEAR
from aotc.platform.target import Target
from aotc.quant.format import PackedTensor, WeightFormat
from aotc.quant.operators import dequantized_experts, packed_tensors, quantize, quantized_linear
from aotc.recipes.weight_formats import FORMATS

CPU = torch.device("cpu")


def pack_groups(weight):
    groups = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 5)).unflatten(1, (-1, 5))
    return [groups - groups.amin(2, keepdim=True), groups.amin(2)]


# Both lose nothing, so the weight itself is the judge.
GROUPS = WeightFormat(
    lambda n, k: [PackedTensor((n, -(-k // 5), *last), torch.float32) for last in ((5,), ())],
    pack_groups,
    lambda above, least: (above + least[..., None]).flatten(1),
    tolerance=0,
    column_step=5,
)
WHOLE = WeightFormat(
    lambda n, k: [PackedTensor((n, k), torch.float32), PackedTensor((), torch.float32)],
    lambda weight: [weight / weight.norm(), weight.norm()],
    torch.mul,
    tolerance=0,
)
MISSHAPEN = dataclasses.replace(WHOLE, pack=lambda weight: [weight[:1], weight.norm()])
UNFLATTENED = dataclasses.replace(GROUPS, dequantize=lambda above, least: above + least[..., None])
UNSLICEABLE = dataclasses.replace(WHOLE, column_step=1)


@pytest.fixture(autouse=True)
def table(monkeypatch):
    torch.manual_seed(0)
    for name in ("groups", "whole", "misshapen", "unflattened", "unsliceable"):
        monkeypatch.setitem(FORMATS, name, f"{__name__}:{name.upper()}")


def linear_piece(format, outputs, inputs):
    tensors = packed_tensors((outputs, inputs), format)
    weight = {
        f"w{n}": TensorType(t.shape, str(t.dtype).removeprefix("torch.")) for n, t in enumerate(tensors)
    }
    step = Op(QUANTIZED_LINEAR, (Ref("x"), tuple(map(Ref, weight)), format, None), ("y",))
    return Piece({"x": TensorType((3, inputs), "float32"), **weight}, (step,), ("y",))


@pytest.mark.parametrize("format", ["groups", "whole"])
def test_linears_and_experts_give_the_results_of_the_weight(format, monkeypatch):
    monkeypatch.setattr("aotc.quant.operators._BLOCK", 40)
    weight, x, bias = torch.randn(4, 7, 13), torch.randn(3, 13), torch.randn(7)
    out = quantized_linear(x, quantize(weight[0], format), format, bias)
    torch.testing.assert_close(out, x @ weight[0].T + bias)

    ids, packed = torch.tensor([[3, 0], [0, 1], [1, 3]]), quantize(weight, format)
    out = expert_linear(x, packed, format, ids, None, False)
    torch.testing.assert_close(out, torch.einsum("ti,tkoi->tko", x, weight[ids]))
    torch.testing.assert_close(dequantized_experts(packed, format, x), weight)


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("misshapen", r"packed a weight as .*\[1, 4\].* and says .*\[3, 4\]"),
        ("unsliceable", "tensor 1 .* needs a row for each of 3 outputs"),
        ("absent", "no weight format called 'absent'"),
    ],
)
def test_a_format_that_breaks_its_word_or_is_unknown_is_named(format, message):
    with pytest.raises(aotc.Error, match=message):
        quantize(torch.randn(3, 4), format)


def test_a_format_that_dequantizes_to_no_matrix_is_named():
    weight = quantize(torch.randn(3, 10), "unflattened")
    with pytest.raises(aotc.Error, match=r"unflattened dequantized a weight to the shape \[3, 2, 5\]"):
        quantized_linear(torch.randn(1, 10), weight, "unflattened", None)


@pytest.mark.parametrize("format", ["groups", "whole"])
def test_the_check_of_a_graph_tells_a_right_dequantization_from_a_wrong_one(format):
    piece, dequantize = linear_piece(format, 50, 102), globals()[format.upper()].dequantize
    tensors = Inputs(piece, CPU).make({}, 0)
    shapes = {name: kind.shape for name, kind in piece.inputs.items()}

    def check(matrix):
        graph = make_fx(lambda x, *weight: [x @ matrix(*weight)[:, :102].T])(*tensors)
        check_graph(piece, {}, (), graph, shapes)

    check(dequantize)
    with pytest.raises(Wrong):
        check(lambda values, other: dequantize(values, torch.ones_like(other)))


def test_the_rows_of_a_large_made_up_weight_stay_whole_and_differ():
    _, above, least = Inputs(linear_piece("groups", 40_000, 35), CPU).make({}, 0)
    assert (above.amin(2) == 0).all() and above.shape == (40_000, 7, 5)
    assert torch.equal(above[251:], above[:-251]) and torch.equal(least[251:], least[:-251])
    assert len(least.unique(dim=0)) == 251


def test_an_edit_to_a_formats_file_changes_the_keys_of_the_pieces_that_use_it(tmp_path, monkeypatch):
    jobs = [PieceJob(linear_piece(format, 4, 4), {}, "") for format in ("whole", "int8")]
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(FORMATS, "whole", "edited_format:WHOLE")
    keys = []
    for text in ("STEP = 1", "STEP = 2"):
        (tmp_path / "edited_format.py").write_text(text)
        keys.append([action_key(job, Target("x86-64-v3"), 2) for job in jobs])
    assert keys[0][0] != keys[1][0] and keys[0][1] == keys[1][1]
