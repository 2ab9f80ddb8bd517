"""A weight format takes one file, `tests/support/toy_format.py`, and one entry in `FORMATS`."""

import pytest
import torch

import aotc
from aotc.compiler.backend.jobs import PieceJob
from aotc.compiler.backend.pool import Pool
from aotc.events import BuildSettings
from aotc.ir.plan import Op, Piece, Ref, TensorType
from aotc.ops.dispatch import dtype_name
from aotc.ops.library import QUANTIZED_LINEAR
from aotc.platform import host
from aotc.recipes.weight_formats import FORMATS
from aotc.runtime.execute.artifacts import open_artifact
from cache_store import Store, open_writer
from tests.support.bundles import aotc_command
from tests.support.decoders import PROMPTS, greedy, save_tiny
from tests.support.processes import ROOT
from tests.support.toy_format import dequantize, pack


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FORMATS, "six_bits", "tests.support.toy_format:SIX_BITS")


def rounded(weight):
    return dequantize(*pack(weight))[:, : weight.shape[1]].contiguous()


def output_of(*words):
    result = aotc_command(*words)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_aotc_knows_nothing_of_the_format():
    assert not [path for path in (ROOT / "aotc").rglob("*.py") if "six_bits" in path.read_text().lower()]


def test_the_commands_serve_it_and_it_gives_the_results_of_the_dequantized_weights(tmp_path):
    folder = tmp_path / "llama"
    eager = save_tiny(folder, "llama")  # Its feed-forward width is not a whole number of groups.
    for module in eager.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = rounded(module.weight.data)

    output_of("build", "--model", folder, "--quantize", "six_bits", "-O0", "--target", "cpu")
    assert "float32+six_bits" in output_of("inspect")
    assert "agrees with eager" in output_of("verify", "--against-eager", "--model", folder)
    with aotc.load(str(folder), quantize="six_bits") as model:
        assert model.generate(PROMPTS, 5, ignore_eos=True) == [greedy(eager, each, 5) for each in PROMPTS]
        ids = torch.tensor(PROMPTS[:1])
        torch.testing.assert_close(model(ids).logits, eager(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.compiled
def test_a_compiled_linear_layer_multiplies_by_the_dequantized_weight(tmp_path):
    torch.manual_seed(0)
    weight, store = torch.randn(9, 40), Store(tmp_path / "cache")
    packed = pack(weight)
    types = {f"w{n}": TensorType(tuple(each.shape), dtype_name(each.dtype)) for n, each in enumerate(packed)}
    step = Op(QUANTIZED_LINEAR, (Ref("x"), tuple(map(Ref, types)), "six_bits", None), ("y",))
    piece = Piece({"x": TensorType(("n", 40), "float32"), **types}, (step,), ("y",), batch=("n",))
    with open_writer(store) as writer, Pool(host.cpu(), 1, writer, BuildSettings(jobs=1)) as pool:
        [artifact] = pool.compile([PieceJob(piece, {}, "piece")])
    run = open_artifact(store.root / artifact.file, torch.device("cpu"))
    for x in (torch.randn(1, 40), torch.randn(7, 40)):
        torch.testing.assert_close(run([x, *packed])[0], x @ rounded(weight).T)
