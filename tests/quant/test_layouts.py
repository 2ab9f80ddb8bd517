"""The family of layouts: their keys, what exact codes stand for, and how near a rounded weight comes."""

import pytest
import torch

import aotc
from aotc.quant.format import find_format
from aotc.quant.layout import PackedLayout, read_key
from aotc.quant.operators import quantize
from aotc.quant.packing import Parts, dequantize, pack_codes, rounded_activations
from tests.support.layouts import LAYOUTS

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def codes(*shape):
    return torch.randint(16, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def test_keys_name_their_layouts():
    assert [read_key(key).key for key in LAYOUTS] == LAYOUTS
    assert read_key("int4-g128-float16-zeros") == PackedLayout("int4", 128, "float16", zeros=True)
    for key in ("int4-g0-float16", "e2m1-g32-e8m0-zeros", "int3-row-float32"):
        with pytest.raises(aotc.Error, match="no weight format called"):
            find_format(key)


def test_integers_stand_for_their_distance_from_the_zero():
    layout = PackedLayout("int4", 6, "float16", zeros=True)
    values, zeros, scales = codes(3, 15), codes(3, 3), torch.arange(9.0).view(3, 3).half()
    group = torch.arange(15) // 6
    matrix = dequantize(layout, *pack_codes(layout, Parts(values, scales, zeros)))
    assert torch.equal(matrix[:, :15], (values.float() - zeros[:, group]) * scales[:, group])


def test_pairs_of_floats_take_powers_of_two_and_a_scale_for_the_tensor():
    layout = PackedLayout("e2m1", 32, "e8m0", row_scale=True)
    values, powers = codes(2, 3, 64), codes(2, 3, 2) + 120
    given = Parts(values[..., 0::2] | values[..., 1::2] << 4, powers, row_scales=torch.tensor([3.0]))
    matrix = dequantize(layout, *[tensor[1] for tensor in pack_codes(layout, given, paired=True)])
    assert torch.equal(matrix, 3 * E2M1[values[1].long()] * 2 ** (powers[1] - 127.0).repeat_interleave(32, 1))


def test_codes_are_never_cast():
    with pytest.raises(aotc.Error, match=r"int4-g8-float16 is packed from.*float16.*was given.*float32"):
        pack_codes(PackedLayout("int4", 8, "float16"), Parts(codes(2, 8), torch.ones(2, 1)))


@pytest.mark.parametrize("key", LAYOUTS)
def test_a_rounded_weight_is_near_the_original(key):
    weight = torch.randn(9, 203, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    matrix = find_format(key).dequantize(*quantize(weight, key))[:, :203]
    most = {"int8": 0.01, "e4m3": 0.03, "int4": 0.12, "e2m1": 0.13}[read_key(key).element]
    assert (matrix - weight).norm() < most * weight.norm()
    assert not matrix[3].any()


def test_the_search_for_scales_beats_scaling_by_the_largest_element():
    groups = torch.randn(512, 32, generator=torch.Generator().manual_seed(0))
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / scales).round().clamp(-8, 7) * scales
    searched = find_format("int4").dequantize(*quantize(groups, "int4"))
    assert (searched - groups).norm() < 0.97 * (plain - groups).norm()


def test_activations_are_rounded_by_the_scale_of_their_row_their_group_or_the_weight():
    x = torch.zeros(1, 130)
    x[0, [0, 1, 129]] = torch.tensor([448.0, 17.5, 17.5])

    def rounded(activations, *stored):
        weight = [torch.zeros(1, 130), torch.ones(1), *stored]
        return rounded_activations(PackedLayout("e4m3", activations=activations), x, weight)[0, [0, 1, 129]]

    assert rounded("row").tolist() == [448, 18, 18]
    assert rounded("group").tolist() == [448, 18, 17.5]
    assert rounded("static", torch.tensor([0.5])).tolist() == [224, 18, 18]
