"""What the check accepts from code that multiplies by a packed weight."""

import pytest
import torch

from aotc.compiler.check.packed import packed_linear_as_step, rounded_linear
from aotc.compiler.check.trials import Candidate, Wrong, check_piece
from aotc.ir.plan import Op, Piece, Ref, TensorType
from aotc.ops.dispatch import dtype_name
from aotc.ops.library import QUANTIZED_LINEAR
from aotc.quant.layout import read_key
from aotc.quant.operators import define_quantized, packed_tensors, quantize, quantized_linear
from aotc.quant.packing import rounded_activations

WIDTH = 256


def check(key, linear):
    define_quantized()
    tensors = packed_tensors((128, WIDTH), key)
    weight = {f"w{n}": TensorType(shape, dtype_name(dtype)) for n, (shape, dtype) in enumerate(tensors)}
    step = Op(QUANTIZED_LINEAR, (Ref("x"), tuple(map(Ref, weight)), key, None), ("y",))
    piece = Piece({"x": TensorType((4, WIDTH), "float16"), **weight}, (step,), ("y",))
    candidate = Candidate(piece, {}, (), (), lambda given: [linear(given[0], given[1:], key, None)])
    check_piece(candidate, torch.device("cpu"))


@pytest.mark.parametrize(
    "key", ["e4m3-g128-float32-xgroup", "e4m3-row-float32-xrow", "e4m3-row-float32-xstatic"]
)
def test_code_may_round_activations_or_not_where_the_format_asks_for_it(key):
    check(key, quantized_linear)
    check(key, rounded_linear)
    with pytest.raises(Wrong):
        check(key, lambda *args: rounded_linear(*args) * 1.2)


def test_code_that_rounds_activations_for_a_weights_only_format_is_wrong():
    def rounding(x, weight, *rest):
        return quantized_linear(rounded_activations(read_key("fp8"), x, weight).half(), weight, *rest)

    with pytest.raises(Wrong):
        check("fp8", rounding)


@pytest.mark.parametrize(
    ("key", "part"), [("e4m3-g128-float32", 1), ("e2m1-g32-e8m0", 1), ("int4-g128-float16-zeros", 2)]
)
def test_code_that_takes_the_scale_or_the_zero_of_another_group_is_wrong(key, part):
    def confused(x, weight, *rest):
        return quantized_linear(x, [*weight[:part], weight[part].roll(1, 1), *weight[part + 1 :]], *rest)

    with pytest.raises(Wrong):
        check(key, confused)


def test_the_stand_in_for_the_cpu_kernel_finds_the_layout_again():
    define_quantized()
    x, key = torch.randn(3, 80), "int4-g64-float16-zeros"
    weight = quantize(torch.randn(8, 80), key)
    assert torch.equal(
        packed_linear_as_step(x, *weight, None, 8, 0, 1), quantized_linear(x, weight, key, None)
    )
