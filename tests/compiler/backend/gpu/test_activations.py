"""The kernels that round and reorder a linear layer's input, in Triton's interpreter and on a GPU."""

import pytest
import torch

from aotc.quant.packing import E4M3_MOST
from tests.support.interpreted_kernels import interpreting

pytest.importorskip("triton")

from aotc.compiler.backend.gpu import activations
from aotc.compiler.backend.gpu.kernels.activations import round_rows
from aotc.compiler.check.stand_ins import STAND_INS

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def uneven_rows(rows, columns, dtype, device):
    """The first row is all zeros, and the others differ in size."""
    torch.manual_seed(0)
    sizes = torch.linspace(0, 30, rows, device=device)[:, None]
    return (torch.randn(rows, columns, device=device) * sizes).to(dtype)


def factors_of(x):
    return (x.float().abs().amax(1, keepdim=True) * (1 / E4M3_MOST)).clamp(
        min=torch.finfo(torch.float32).tiny
    )


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_each_row_is_divided_by_its_own_factor(dtype):
    # The interpreter rounds to FP8 wrongly, so the quotients stay in float32.
    x = uneven_rows(4, 48, dtype, "cpu")
    quotients, factors, one = torch.empty(4, 48), torch.empty(4, 1), torch.zeros(1)
    with interpreting():
        round_rows[4,](x, quotients, factors, one, K=48, BLOCK_K=64)
    assert torch.equal(factors, factors_of(x)) and one == 1
    torch.testing.assert_close(quotients, x / factors, rtol=1e-6, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [48, 4096, 14336, 28672])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_rows_are_rounded_as_torch_rounds_them(dtype, columns):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    x = uneven_rows(301, columns, dtype, "cuda")
    codes, factors, one = activations.rounded_rows(x)
    assert torch.equal(factors, factors_of(x)) and one == 1
    assert torch.equal(codes.float(), (x / factors).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "kept"), [(5, 50), (70, 21)])
def test_blocks_share_the_rows_and_the_columns_to_pick(monkeypatch, rows, kept, dtype):
    monkeypatch.setattr(activations, "wrap_triton", lambda kernel: kernel)
    monkeypatch.setattr(activations, "_PICKED_AT_ONCE", 3 * 64)
    monkeypatch.setattr(activations, "_PICKED_FOR_FEW_ROWS", 16)
    x, order = uneven_rows(rows, 60, dtype, "cpu")[None, :, 10:], torch.randperm(50)[:kept]
    with interpreting():
        assert torch.equal(activations.picked_columns(x, order), x[..., order])


def test_the_check_of_a_graph_picks_the_same_columns():
    x, order, out = torch.randn(3, 9), torch.randperm(9)[:4], torch.empty(12)
    STAND_INS["pick_columns"](x=x, order=order, out=out, K=9)
    assert torch.equal(out.view(3, 4), x[:, order])


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "kept"), [(300, 300), (4096, 1024), (14336, 14336)])
@pytest.mark.parametrize("rows", [3, 1100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_columns_are_picked_on_a_gpu(dtype, rows, columns, kept):
    x, order = uneven_rows(rows, columns, dtype, "cuda"), torch.randperm(columns, device="cuda")[:kept]
    assert torch.equal(activations.index_select(x, -1, order), x[:, order])
