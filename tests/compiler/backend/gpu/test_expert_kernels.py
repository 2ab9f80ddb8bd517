"""What is folded into the kernels of a mixture of experts, and those kernels against plain torch."""

import pytest
import torch

from aotc.compiler.backend.gpu.expert_fusion import TOP_CHOICES, fuse_experts
from aotc.compiler.backend.linears import gpu_lowerings
from aotc.compiler.check.stand_ins import TERMS
from aotc.compiler.interpret import run_steps
from aotc.ir.plan import Const, Op, Piece, Ref, Sym, TensorType
from aotc.layers.experts import define_experts, expert_linear
from aotc.ops.dispatch import find_op
from aotc.ops.library import EXPERT_LINEAR
from aotc.quant.operators import dequantized_experts, quantize
from tests.support.interpreted_kernels import StandIn, interpreting
from tests.support.pieces import op, random_inputs, run_eagerly

pytest.importorskip("triton")

from aotc.compiler.backend.gpu import experts, linears
from aotc.compiler.backend.gpu.blocks import Tile

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture
def interpreter(monkeypatch):
    torch.manual_seed(0)
    for module in (experts, linears):
        monkeypatch.setattr(module, "wrap_triton", lambda kernel: kernel)
    with interpreting():
        yield


def linear(out, x, weight, shares=None):
    return Op(
        EXPERT_LINEAR, (Ref(x), (Ref(weight),), None, Ref("routed"), shares and Ref(shares), False), (out,)
    )


LAYER = (
    op("rms_norm.default", "normed", "%x", (TERMS,), "%gain", 0.25),
    op("linear.default", "logits", "%normed", "%router"),
    op("softmax.int", "scores", "%logits", -1),
    op("topk.default", ("top", "ids"), "%scores", 3),
    op("sum.dim_IntList", "total", "%top", (-1,), True),
    op("div.Tensor", "fractions", "%top", "%total"),
    op("to.dtype", "shares", "%fractions", Const("dtype", "float32")),
    op("select.int", "first", "%ids", 0, 0),
    op("where.self", "routed", "%is_padding", "%first", "%ids"),
    linear("both", "normed", "up"),
    op("slice.Tensor", "low", "%both", 2, 0, 7),
    op("slice.Tensor", "high", "%both", 2, 7, 14),
    op("silu.default", "open", "%low"),
    op("mul.Tensor", "gated", "%open", "%high"),
    linear("mixed", "gated", "down", "shares"),
    op("reshape.default", "shaped", "%mixed", (Sym("n"), TERMS)),
    op("add.Tensor", "sum", "%x", "%shaped"),
)


def layer(*changes, outputs=("sum",)):
    """A router and its experts. Each change replaces the step that has its result."""
    shapes = {
        "x": ("n", TERMS),
        "gain": (TERMS,),
        "router": (5, TERMS),
        "up": (5, 14, TERMS),
        "down": (5, TERMS, 7),
    }
    inputs = {name: TensorType(shape, "float32") for name, shape in shapes.items()}
    steps = {step.out: step for step in (*LAYER, *changes)}
    return Piece(inputs | {"is_padding": TensorType(("n", 1), "bool")}, tuple(steps.values()), outputs)


def folded(piece, tokens):
    """What the fused steps took in, once the fused piece has given the results of the plain one."""
    define_experts()
    sizes, lowered = {"n": tokens}, gpu_lowerings(False, False)
    inputs = [*random_inputs(piece, sizes)[:-1], torch.arange(tokens)[:, None] == 2]
    values = dict(zip(piece.inputs, inputs, strict=True))
    run_steps(piece, sizes, inputs, CPU, lambda step: find_op(step.op), on_result=values.__setitem__)
    fused = fuse_experts(piece, values, CPU)
    results = run_steps(fused, sizes, inputs, CPU, lambda step: lowered.get(step.op) or find_op(step.op))
    torch.testing.assert_close(results, run_eagerly(piece, sizes, inputs), atol=1e-4, rtol=1e-4)
    found = [step for step in fused.steps if step.op in (TOP_CHOICES, EXPERT_LINEAR)]
    names = ("softmax", "shares", "gain", "gate", "added")
    return [" ".join(name for name in names if step.kwargs.get(name)) for step in found]


ALL = ["softmax shares", "gain gate", "added"]
CASES = {
    "all": (layer(), ALL),
    "a softmax of the chosen": (
        layer(
            op("sigmoid.default", "scores", "%logits"),
            op("softmax.int", "fractions", "%top", 1),
            op("neg.default", "total", "%x"),
        ),
        ["shares", *ALL[1:]],
    ),
    "a softmax over tokens": (layer(op("softmax.int", "shares", "%fractions", 0)), ALL),
    "a sum that is also a result": (layer(outputs=("sum", "total")), ["softmax", *ALL[1:]]),
    "values that are also a result": (layer(outputs=("sum", "top")), ["softmax", *ALL[1:]]),
    "a sum of other values": (
        layer(op("sum.dim_IntList", "total", "%logits", (-1,), True)),
        ["softmax", *ALL[1:]],
    ),
    "the smallest": (layer(op("topk.default", ("top", "ids"), "%scores", 3, -1, False)), ALL[1:]),
    "tanh GELU": (layer(op("gelu.default", "open", "%low", approximate="tanh")), ALL),
    "exact GELU": (layer(op("gelu.default", "open", "%low")), [ALL[0], "gain", "added"]),
    "a mixture that is also a result": (layer(outputs=("sum", "mixed")), [*ALL[:2], ""]),
    "a doubled mixture": (layer(op("add.Tensor", "sum", "%shaped", "%shaped")), [*ALL[:2], ""]),
}


@pytest.mark.parametrize("case", CASES)
def test_only_what_the_kernels_compute_is_folded(interpreter, case):
    piece, expected = CASES[case]
    assert folded(piece, 1) == expected


def test_several_tokens_share_one_grouping(interpreter, monkeypatch):
    launched = []
    monkeypatch.setattr(experts, "wrap_triton", lambda kernel: launched.append(kernel.fn.__name__) or kernel)
    assert folded(layer(), 4) == ["softmax shares", "gate", ""]
    assert launched == ["top_choices", "group_pairs", "expert_products", "expert_products"]


@pytest.mark.parametrize("tokens", [1, 40])
def test_the_check_of_a_graph_has_a_stand_in_for_each_kernel(monkeypatch, tokens):
    for module in (experts, linears):
        monkeypatch.setattr(module, "wrap_triton", StandIn)
    assert len(folded(layer(), tokens)) == 3


def check_choices(width, chosen, dtype, device):
    scores = torch.randn(6, width, device=device).mul(2).round().add(0.0).to(dtype)
    scores[0, -1], scores[1], scores[2, 0] = torch.nan, -torch.inf, torch.inf
    values, ids = gpu_lowerings(False, False)[TOP_CHOICES](scores, chosen, dtype)
    ranked = scores.cpu().sort(stable=True, descending=True)
    assert torch.equal(ids.cpu(), ranked.indices[:, :chosen])
    torch.testing.assert_close(values.cpu(), ranked.values[:, :chosen], atol=0, rtol=0, equal_nan=True)


def check_layer(tokens, shape, dtype, device, format=None, chosen=2):
    """Both layers of experts. The first expert has most tokens, and nothing may read the second."""
    count, hidden, inner = shape
    weights = []
    for size in ((count, 2 * inner, hidden), (count, hidden, inner)):
        weight = (torch.randn(size, device=device) * size[-1] ** -0.5).to(dtype)
        weights.append(
            quantize(weight, format)
            if format
            else [weight.index_fill_(0, torch.tensor(1, device=device), torch.nan)]
        )
    liking = torch.rand(tokens, count, device=device)
    liking[:, 0], liking[:, 1] = 0.9, -1
    ids, shares = liking.topk(chosen).indices, torch.rand(tokens, chosen, device=device).to(dtype)
    lowered = gpu_lowerings(False, False)[EXPERT_LINEAR]

    def exact(x, weight, shares):
        wide = dequantized_experts(weight, format, x.float()) if format else weight[0].float()
        return expert_linear(x.float(), [wide], None, ids, shares, False)

    x = torch.randn(tokens, hidden, device=device).to(dtype)
    gated = lowered(x, weights[0], format, ids, None, False, gate="silu")
    gate, value = exact(x, weights[0], None).chunk(2, -1)
    mixed = lowered(gated, weights[1], format, ids, shares, False)
    wanted = torch.nn.functional.silu(gate) * value, exact(gated, weights[1], shares)
    for got, expected in zip((gated, mixed), wanted, strict=True):
        assert got.dtype == dtype
        assert (got - expected).abs().max() <= TOLERANCES[dtype] * expected.abs().max()


@pytest.mark.parametrize(("width", "chosen"), [(1, 1), (5, 5), (60, 6)])
def test_the_first_of_equal_scores_is_chosen_and_nan_is_the_greatest(interpreter, width, chosen):
    check_choices(width, chosen, torch.float16, "cpu")


@pytest.mark.parametrize(("tokens", "format"), [(1, None), (1, "int4"), (9, None), (45, None), (9, "fp8")])
def test_whole_and_short_tiles_equal_plain_torch(interpreter, monkeypatch, tokens, format):
    monkeypatch.setattr(experts, "_block", lambda *_: (Tile(32, 32, 32, 4, 2), 16))
    check_layer(tokens, (5, 40, 19), torch.float16, "cpu", format)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "chosen"), [(1, 1), (5, 2), (8, 2), (32, 4), (60, 6), (128, 8), (512, 10)])
def test_choices_are_right_on_a_gpu(width, chosen):
    check_choices(width, chosen, torch.bfloat16, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 300, 3000])
@pytest.mark.parametrize(
    ("shape", "dtype", "format", "chosen"),
    [
        ((64, 2048, 768), torch.bfloat16, None, 8),
        ((5, 1001, 333), torch.float16, None, 3),
        ((5, 48, 22), torch.float32, None, 2),
        ((16, 2048, 768), torch.bfloat16, "e4m3-g128-float32", 4),
        ((8, 2880, 2880), torch.bfloat16, "e2m1-g32-e8m0", 2),
    ],
    ids=str,
)
def test_layers_are_right_on_a_gpu(tokens, shape, dtype, format, chosen):
    check_layer(tokens, shape, dtype, "cuda", format, chosen)
