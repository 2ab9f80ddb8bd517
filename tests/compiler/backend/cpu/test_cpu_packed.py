"""`backend/cpu/packed.cpp`, for each instruction set that this machine runs, against float64."""

import pytest
import torch

from aotc.compiler.backend.jobs import PieceJob
from aotc.compiler.backend.pool import Pool
from aotc.events import BuildSettings
from aotc.ir.plan import Op, Piece, Ref, TensorType
from aotc.ops.dispatch import dtype_name
from aotc.ops.library import EXPERT_LINEAR, QUANTIZED_LINEAR
from aotc.platform import host
from aotc.platform.target import Target
from aotc.quant.format import find_format
from aotc.quant.operators import quantize
from aotc.runtime.execute.artifacts import open_artifact
from cache_store import Store, open_writer
from tests.support.layouts import LAYOUTS

pytestmark = pytest.mark.compiled

# One width needs padding, and 8-bit layouts read the other directly. Each has an odd number of runs. The last
# number of outputs is no multiple of the streams.
SHAPES = {"odd": (44, 275), "even": (40, 96), "ragged": (7, 96)}
LINEARS = [(key, shape) for key in LAYOUTS for shape in ("odd", "even")] + [("int4", "ragged")]
EXPERTS = ["int8", "int4-g128-float16-zeros", "e2m1-g16-e4m3-rowscale"]
COUNT, CHOSEN, WIDTH = 5, 2, 96


def packed(key, *shape):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.rand(*shape[:-1], 1, generator=generator) * torch.linspace(0.2, 3, shape[-1])
    return quantize(torch.randn(shape, generator=generator) * sizes, key)


WEIGHTS = {f"{key} {shape}": packed(key, *SHAPES[shape]) for key, shape in LINEARS}
WEIGHTS |= {f"{key} experts": packed(key, COUNT, WIDTH, WIDTH) for key in EXPERTS}
TENSORS = {f"{name} {n}": tensor for name, weight in WEIGHTS.items() for n, tensor in enumerate(weight)}


def make_piece():
    def refs(name):
        return tuple(Ref(f"{name} {n}") for n in range(len(WEIGHTS[name])))

    inputs = {name: TensorType(("n", width), "float32") for name, (_, width) in SHAPES.items()}
    inputs |= {"ids": TensorType(("n", CHOSEN), "int64"), "shares": TensorType(("n", CHOSEN), "float32")}
    inputs |= {name: TensorType(tuple(each.shape), dtype_name(each.dtype)) for name, each in TENSORS.items()}
    steps = [
        Op(QUANTIZED_LINEAR, (Ref(shape), refs(f"{key} {shape}"), key, None), (f"{key} {shape}",))
        for key, shape in LINEARS
    ]
    for key in EXPERTS:
        experts = refs(f"{key} experts"), key, Ref("ids")
        steps.append(Op(EXPERT_LINEAR, (Ref("even"), *experts, None, False), (f"{key} up",)))
        steps.append(Op(EXPERT_LINEAR, (Ref(f"{key} up"), *experts, Ref("shares"), False), (f"{key} down",)))
    return Piece(inputs, tuple(steps), tuple(step.out[0] for step in steps))


PIECE = make_piece()


@pytest.fixture(scope="module", params=["x86-64-v3", "x86-64-v4"])
def run(request, tmp_path_factory):
    target, store = Target(request.param), Store(tmp_path_factory.mktemp("cache"))
    if not host.cpu().runs(target):
        pytest.skip(f"needs a CPU that runs {target}")
    with open_writer(store) as writer, Pool(target, 2, writer, BuildSettings(jobs=1)) as pool:
        (built,) = pool.compile([PieceJob(PIECE, {}, "piece")])
    assert built.check.how == "run"
    artifact = open_artifact(store.root / built.file, torch.device("cpu"))
    return lambda given: dict(zip(PIECE.outputs, artifact([*given.values(), *TENSORS.values()]), strict=True))


def inputs(rows):
    torch.manual_seed(rows)
    given = {name: torch.randn(rows, width) + 0.5 for name, (_, width) in SHAPES.items()}
    return given | {"ids": torch.randint(COUNT, (rows, CHOSEN)), "shares": torch.rand(rows, CHOSEN)}


def matrix(key, weight, width):
    return find_format(key).dequantize(*weight)[:, :width].double()


def assert_near(name, result, exact):
    assert (result - exact).abs().max() < 5e-6 * exact.abs().max(), name


@pytest.mark.parametrize("rows", [1, 3, 5, 6, 50, 193, 600])
def test_every_layout_matches_float64(run, rows):
    given = inputs(rows)
    results = run(given)
    for key, shape in LINEARS:
        name, x = f"{key} {shape}", given[shape].double()
        assert_near(name, results[name], x @ matrix(key, WEIGHTS[name], x.shape[1]).T)
    for key in EXPERTS:
        each = zip(*WEIGHTS[f"{key} experts"], strict=True)
        chosen = torch.stack([matrix(key, weight, WIDTH) for weight in each])[given["ids"]]
        up = torch.einsum("ncok,nk->nco", chosen, given["even"].double())
        down = torch.einsum("ncok,nck,nc->no", chosen, up, given["shares"].double())
        assert_near(key, results[f"{key} up"], up)
        assert_near(key, results[f"{key} down"], down)


def test_an_expert_out_of_range_raises_and_the_next_call_works(run):
    given = inputs(2)
    with pytest.raises(RuntimeError):
        run(given | {"ids": given["ids"] + COUNT})
    assert run(given)["int8 up"].isfinite().all()
