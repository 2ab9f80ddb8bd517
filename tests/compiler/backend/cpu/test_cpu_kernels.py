"""The C++ in `backend/cpu/`, for each instruction set that this machine runs, against torch."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
import torch

from aotc.compiler.backend.cxx import has_custom_kernels
from aotc.compiler.backend.jobs import PieceJob
from aotc.compiler.backend.pool import Pool
from aotc.events import BuildSettings
from aotc.ir.plan import Const, Op, Piece, Ref, TensorType
from aotc.layers.attention.cpu_backend import KERNEL, CpuAttention
from aotc.layers.attention.spec import AttentionSpec
from aotc.ops.library import QUANTIZED_LINEAR
from aotc.platform import host
from aotc.platform.target import Target
from aotc.runtime.execute.artifacts import open_artifact
from cache_store import Store, open_writer
from tests.support.kernel_steps import check_backend
from tests.support.pieces import op, random_inputs, run_eagerly

pytestmark = pytest.mark.compiled

# No size is a multiple of a register or of a tile, and the weight takes two blocks to widen for BLAS.
INNER, COLUMNS = 531, 2003
_SHAPES = {
    "x": (("n", INNER), "float32"),
    "weight": ((COLUMNS, INNER), "float32"),
    "bias": ((COLUMNS,), "float32"),
    "ids": (("n",), "int64"),
    "steps": ((9, INNER), "int8"),
    "scale": ((9,), "float32"),
    "also_added": ((9, INNER), "float32"),
}
PIECE = Piece(
    {name: TensorType(*kind) for name, kind in _SHAPES.items()},
    (
        op("linear.default", "products", "%x", "%weight", "%bias"),
        op("embedding.default", "rows", "%weight", "%ids"),
        Op(QUANTIZED_LINEAR, (Ref("x"), (Ref("steps"), Ref("scale")), "int8", None), ("scaled",)),
        op("linear.default", "few", "%x", "%also_added"),
        op("add.Tensor", "sum", "%also_added", 1.0),
    ),
    ("products", "rows", "scaled", "few", "sum"),
)
BASE = AttentionSpec(heads=6, kv_heads=2, head_dim=32, value_dim=32, dtype="float32", scale=0.2)
SITES = {
    "grouped": BASE,
    "odd sizes": replace(BASE, heads=1, kv_heads=1, head_dim=21, value_dim=43),
    "narrow, with a window": replace(BASE, window=37, head_dim=6, value_dim=5),
    "many heads to a KV head": replace(BASE, heads=14, kv_heads=2, head_dim=80, value_dim=100),
    "window of one": replace(BASE, window=1),
    "chunk": replace(BASE, chunk=48),
    "softcap and sinks": replace(BASE, softcap=1.5, sinks=True, window=20),
    "sharp": replace(BASE, scale=4.0, head_dim=4, sinks=True),
}


@pytest.fixture(scope="module", params=["x86-64-v3", "x86-64-v4"])
def built(request, tmp_path_factory):
    target, store = Target(request.param), Store(tmp_path_factory.mktemp("cache"))
    if not host.cpu().runs(target):
        pytest.skip(f"needs a CPU that runs {target}")
    with open_writer(store) as writer, Pool(target, 2, writer, BuildSettings(jobs=1)) as pool:
        piece, library = pool.compile([PieceJob(PIECE, {}, "piece"), KERNEL])
    run = open_artifact(store.root / piece.file, torch.device("cpu"))
    return {"run": run, "widens": piece.widens, "library": ctypes.CDLL(str(store.root / library.file))}


def inputs(rows):
    torch.manual_seed(rows)
    return {
        name: torch.randn(size)
        if dtype == "float32"
        else torch.randint(-127, 128, size).to(getattr(torch, dtype))
        for name, (shape, dtype) in _SHAPES.items()
        for size in [[rows if n == "n" else n for n in shape]]
    } | {"ids": torch.randint(COLUMNS, (rows,))}


def run(built, given):
    return built["run"](list(given.values()))


@pytest.mark.parametrize("rows", [*range(1, 9), 13, 48, 49, 192, 193])
def test_linears_and_embeddings_match_float64(built, rows):
    given = inputs(rows)
    x, weight, bias, _, steps, scale, added = [tensor.double() for tensor in given.values()]
    products, looked_up, scaled, few, _ = run(built, given)
    assert torch.equal(looked_up, given["weight"][given["ids"]])
    for result, exact in ((products, x @ weight.T + bias), (scaled, x @ steps.T * scale), (few, x @ added.T)):
        assert (result - exact).abs().max() < 2e-6 * exact.abs().max()


def test_only_an_input_that_nothing_else_reads_may_be_narrow(built):
    assert [list(_SHAPES)[place] for place in built["widens"]] == ["weight"]


def test_a_weight_with_any_other_reader_is_right_from_a_16_bit_checkpoint(tmp_path):
    """Inductor lists reads in one way for a loop, in others for a call of torch and a scatter's index."""
    other_reads = {
        "alone": (),
        "multiplied": (op("mm.default", "product", "%x", "%multiplied"),),
        "searched": (op("cummax.default", ("tops", None), "%searched", 0),),
        "as_input": (op("linear.default", "square", "%as_input", "%as_input"),),
        "as_index": (
            op("gt.Scalar", "positive", "%as_index", 0),
            op("to.dtype", "index", "%positive", Const("dtype", "int64")),
            op("index_put.default", "marked", "%table", ("%index",), "%one", True),
        ),
    }
    shapes = {"x": (3, 64), "table": (2,), "one": ()} | dict.fromkeys(other_reads, (64, 64))
    steps = [op("linear.default", f"by_{name}", "%x", f"%{name}") for name in other_reads]
    piece = Piece(
        {name: TensorType(shape, "float32") for name, shape in shapes.items()},
        (*steps, *[step for reads in other_reads.values() for step in reads]),
        (*[step.out[0] for step in steps], "product", "tops", "square", "marked"),
    )
    if not has_custom_kernels(host.cpu()):
        pytest.skip("needs an x86 CPU with AVX2")
    store = Store(tmp_path)
    with open_writer(store) as writer, Pool(host.cpu(), 1, writer, BuildSettings(jobs=1)) as pool:
        (artifact,) = pool.compile([PieceJob(piece, {}, "piece")])
    assert [list(shapes)[place] for place in artifact.widens] == ["alone"]
    wide = [tensor.bfloat16().float() for tensor in random_inputs(piece, {})]
    given = [tensor.bfloat16() if place in artifact.widens else tensor for place, tensor in enumerate(wide)]
    results = open_artifact(store.root / artifact.file, torch.device("cpu"))(given)
    torch.testing.assert_close(results, run_eagerly(piece, {}, wide))


@pytest.mark.parametrize("rows", [1, 7, 193])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weight_in_16_bits_gives_what_its_float32_copy_gives(built, dtype, rows):
    given = inputs(rows)
    narrow = given["weight"].to(dtype)
    narrow[0, :3] = torch.tensor([torch.inf, -0.0, 6e-8])
    narrow[1, -1] = torch.nan
    results, expected = [run(built, given | {"weight": weight}) for weight in (narrow, narrow.float())]
    # BLAS may add in another order when it is given the weight in blocks.
    exactly = dict(atol=1e-4, rtol=0) if rows > 192 else dict(atol=0, rtol=0)
    torch.testing.assert_close(results, expected, equal_nan=True, **exactly)
    assert not results[0][:, :2].isfinite().any() and results[0][:, 2:].isfinite().all()


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(built):
    given, before = inputs(53), torch.get_num_threads()
    whole = run(built, given)[0]
    try:
        for rows, threads in ((1, 1), (1, 3), (5, 7), (53, 1)):
            torch.set_num_threads(threads)
            part = run(built, given | {name: given[name][:rows].clone() for name in ("x", "ids")})[0]
            assert torch.equal(part, whole[:rows])
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("index", [-1, COLUMNS, 1 << 32])
def test_an_index_outside_the_table_raises(built, index):
    with pytest.raises(RuntimeError):
        run(built, inputs(2) | {"ids": torch.tensor([0, index])})


@pytest.mark.parametrize("name", SITES)
def test_attention_equals_plain_attention_on_scattered_pages(built, name):
    steps = [
        (0, [(0, 3), (1, 32)]),
        (1, [(0, 1), (1, 31), (2, 1)]),
        *[(3, [(0, 1), (1, 1), (2, 1)])] * 3,
        (1, [(0, 1), (1, 60)]),
        *[(1, [(1, 1), (2, 2)])] * 4,
    ]
    check_backend(SITES[name], CpuAttention([SITES[name]], built["library"]), "cpu", steps)


def test_attention_over_a_context_with_several_blocks_in_each_part(built):
    steps = [(0, [(0, 1022)]), *[(1, [(0, 1)])] * 4, (0, [(0, 1100)]), (0, [(0, 5)])]
    check_backend(BASE, CpuAttention([BASE], built["library"]), "cpu", steps, [np.arange(34, 0, -1)])


@pytest.mark.parametrize("name", SITES)
def test_attention_for_long_prompts_in_chunks_that_end_anywhere(built, name):
    steps = [(0, [(0, 301), (1, 25)]), (1, [(1, 1), (0, 97), (2, 2)]), (0, [(2, 49), (1, 130), (0, 7)])]
    pages = [np.arange(first, 22, 3)[::-1].copy() for first in (1, 2, 3)]
    check_backend(SITES[name], CpuAttention([SITES[name]], built["library"]), "cpu", steps, pages)
