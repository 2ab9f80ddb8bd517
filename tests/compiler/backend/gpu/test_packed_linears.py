"""Every way to multiply by a packed weight, against the float32 matrix that it stands for.

Small cases run in Triton's interpreter, which cannot run the code for pairs of 16-bit floats. A GPU does.
"""

import pytest
import torch
from torch.nn import functional

from aotc.compiler.backend.gpu.row_fusion import ROW_LINEAR
from aotc.compiler.backend.linears import gpu_lowerings
from aotc.compiler.check.stand_ins import TERMS
from aotc.ops.library import EXPERT_LINEAR, QUANTIZED_LINEAR
from aotc.quant.layout import read_key
from aotc.quant.operators import dequantized, dequantized_experts, quantize
from aotc.quant.packing import rounded_activations
from tests.support.interpreted_kernels import StandIn, interpreting

pytest.importorskip("triton")

from aotc.compiler.backend.gpu import experts, linears, many_rows
from aotc.compiler.backend.gpu.blocks import row_blocks
from aotc.compiler.backend.gpu.stored import Stored

LOWERED = gpu_lowerings(overlap=False, tuned=False)
MXFP4, NVFP4, AWQ = "e2m1-g32-e8m0", "e2m1-g16-e4m3-rowscale", "int4-g128-float16-zeros"
PUBLISHED = ["int4", "int8", "fp8", AWQ, MXFP4, NVFP4, "e4m3-g128-float32", "int8-g64-bfloat16-zeros"]
UNUSUAL = ["int4-row-float32-zeros-rowscale", "int4-g12-float32-zeros", "int8-g5-float16", "e2m1-row-e8m0"]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


@pytest.fixture
def interpreter(monkeypatch):
    for module in (experts, linears, many_rows):
        monkeypatch.setattr(module, "wrap_triton", lambda kernel: kernel)
    with interpreting():
        yield


def packed(shape, format, device):
    """Rows and columns differ in size, and the mean is not 0, so that a wrong scale or zero point shows."""
    torch.manual_seed(0)
    *rows, inputs = shape
    sizes = torch.rand(*rows, 1, device=device) * torch.linspace(0.5, 2, inputs, device=device)
    return quantize((torch.randn(shape, device=device) + 0.3) * (sizes + 0.2) * inputs**-0.5, format)


def assert_close(out, expected, dtype):
    assert (out.dtype, out.shape) == (dtype, expected.shape)
    errors = (out - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < TOLERANCES[dtype]


def check_linear(format, tokens, shape, dtype, device):
    weight = packed(shape, format, device)
    x, bias = (torch.randn(size, device=device).to(dtype) for size in ((1, tokens, shape[1]), shape[0]))
    expected = functional.linear(x.float(), dequantized(weight, format, x.float()), bias.float())
    assert_close(LOWERED[QUANTIZED_LINEAR](x, weight, format, bias), expected, dtype)


def check_fused_row(format, shape, dtype, device):
    weight, (outputs, inputs) = packed(shape, format, device), shape
    x, gain, added = (torch.randn(n, device=device).to(dtype) for n in (inputs, inputs, outputs // 2))
    fused = {"gain": gain, "epsilon": 0.25, "gate": "silu", "added": added}
    out = LOWERED[ROW_LINEAR](format, x=x, weight=weight, shape=added.shape, dtype=dtype, **fused)
    normed = functional.rms_norm(x.float(), (inputs,), gain.float(), 0.25)
    gate, value = (dequantized(weight, format, normed) @ normed).chunk(2)
    assert_close(out, functional.silu(gate) * value + added, dtype)


def check_experts(format, tokens, shape, dtype, device):
    weight, (experts, _, inputs) = packed(shape, format, device), shape
    ids = torch.rand(tokens, experts, device=device).topk(2).indices
    x = torch.randn(tokens, inputs, device=device).to(dtype)
    every = torch.einsum("ti,eoi->teo", x.float(), dequantized_experts(weight, format, x.float()))
    out = LOWERED[EXPERT_LINEAR](x, weight, format, ids, None, False)
    assert_close(out, every.take_along_dim(ids[..., None], 1), dtype)


@pytest.mark.parametrize("format", PUBLISHED + UNUSUAL)
def test_each_layout_is_right_for_one_row_and_for_a_few(interpreter, format):
    check_fused_row(format, (10, 333), torch.float32, "cpu")
    check_linear(format, 3, (19, 601), torch.float16, "cpu")


@pytest.mark.parametrize(
    ("format", "tokens", "shape", "dtype"),
    [
        (AWQ, 1, (5, 4200), torch.float32),
        ("int4", 1, (9, 7), torch.float16),
        (NVFP4, 20, (35, 70), torch.float32),
        (MXFP4, 130, (20, 96), torch.bfloat16),
        (NVFP4, 513, (11, 530), torch.float32),
        ("fp8", 513, (11, 33), torch.float16),
    ],
)
def test_each_number_of_rows_is_right(interpreter, format, tokens, shape, dtype):
    check_linear(format, tokens, shape, dtype, "cpu")


@pytest.mark.parametrize(("format", "tokens"), [(MXFP4, 1), (AWQ, 9), (NVFP4, 40)])
def test_each_expert_has_its_own_scales(interpreter, format, tokens):
    check_experts(format, tokens, (4, 12, 160), torch.float16, "cpu")


@pytest.mark.parametrize(("format", "outputs"), [("int4", 64), (f"{AWQ}-rowscale", 58)])
def test_a_block_of_a_tall_weight_takes_rows_in_turn(interpreter, monkeypatch, format, outputs):
    monkeypatch.setattr(linears, "tall_blocks", lambda weight: 3)
    check_fused_row(format, (outputs, 1000), torch.float32, "cpu")
    check_linear(format, 1, (outputs - 1, 1024), torch.float16, "cpu")


@pytest.mark.parametrize("format", PUBLISHED + UNUSUAL)
def test_the_check_of_a_graph_reads_each_layout_from_the_arguments_of_a_kernel(monkeypatch, format):
    for module in (experts, linears, many_rows):
        monkeypatch.setattr(module, "wrap_triton", StandIn)
    check_fused_row(format, (10, TERMS), torch.float32, "cpu")
    check_linear(format, 513, (10, TERMS), torch.float32, "cpu")
    check_experts(format, 9, (4, 10, TERMS), torch.float32, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("format", PUBLISHED + UNUSUAL)
def test_each_layout_is_right_on_a_gpu(format, dtype):
    shape = (6144, 4096) if format in PUBLISHED else (1030, 2101)
    check_fused_row(format, shape, dtype, "cuda")
    for tokens in (5, 12, 50, 200, 600):
        check_linear(format, tokens, shape, dtype, "cuda")


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("inputs", [7, 48, 512, 1500, 4096])
def test_every_thread_of_a_block_has_its_own_part_of_a_packed_row(format, inputs):
    weight = Stored(packed((2, inputs), format, "cpu"), read_key(format), inputs)
    for block in row_blocks(weight, is_routed=False):
        assert block.kwargs["BLOCK_K"] * weight.bits == block.num_warps * 32 * 128


@pytest.mark.gpu
@pytest.mark.parametrize("format", PUBLISHED)
def test_narrow_weights_are_right_on_a_gpu(format):
    check_fused_row(format, (96, 48), torch.float32, "cuda")
    check_experts(format, 1, (8, 64, 256), torch.bfloat16, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(28672, 4096), (37890, 3584), (50257 * 2, 2048)], ids=str)
@pytest.mark.parametrize("format", ["int4", AWQ])
def test_tall_weights_are_right_on_a_gpu(format, shape):
    check_fused_row(format, shape, torch.bfloat16, "cuda")
    check_linear(format, 1, shape, torch.float16, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [12, 50, 200])
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_products_are_the_same_each_time_beside_other_work(format, tokens):
    weight, x = packed((6144, 4096), format, "cuda"), torch.randn(tokens, 4096, device="cuda").half()
    first, other = LOWERED[QUANTIZED_LINEAR](x, weight, format, None), torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    for _ in range(50):
        with torch.cuda.stream(other):
            x.T @ x
        assert torch.equal(LOWERED[QUANTIZED_LINEAR](x, weight, format, None), first)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 2000])
@pytest.mark.parametrize("format", [MXFP4, AWQ, "e4m3-g128-float32"])
def test_experts_are_right_on_a_gpu(format, tokens):
    check_experts(format, tokens, (8, 2880, 2880), torch.bfloat16, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", ["row-float32-xrow", "row-bfloat16-xstatic", "g128-float32-xgroup"])
def test_many_rows_are_rounded_where_the_layout_asks(format, dtype):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other GPUs round for only some layouts")
    format = f"e4m3-{format}"
    weight, x = packed((6144, 4096), format, "cuda"), torch.randn(301, 4096, device="cuda").to(dtype)
    expected = rounded_activations(read_key(format), x, weight) @ dequantized(weight, format, x.float()).T
    assert_close(LOWERED[QUANTIZED_LINEAR](x, weight, format, None), expected, dtype)
    check_linear(format, 16, (6144, 4096), dtype, "cuda")
