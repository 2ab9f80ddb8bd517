"""Real libraries' objects, recorded in one process and given other calls in one with no compiler."""

import importlib.util
import os
import runpy
import shutil

import pytest
import torch
import transformers

import aotc
from aotc.cache.manifest import scan_manifests
from cache_store import Store
from tests.support import libraries
from tests.support.compiled_things import served
from tests.support.libraries import CASES, TIMM_CASES
from tests.support.manual import blocks_under, only_trace
from tests.support.processes import run_without_compiler

pytest.importorskip("diffusers")
pytest.importorskip("sentence_transformers")
pytestmark = pytest.mark.compiled

HAS_TIMM = (libraries.APART / "timm").is_dir() or importlib.util.find_spec("timm")
# The libraries import these themselves.
THEIRS = ("torch._dynamo", "torch._inductor", "triton", "transformers")
STEP = """
    from tests.support import libraries
    result = libraries.each(getattr(libraries, given["step"]), given["names"], given["folder"])
    assert ("aotc.compiler" in sys.modules) == (given["step"] == "record")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    libraries.save_models(folder)
    return folder


@pytest.fixture(scope="module")
def outcomes(folder):
    """For each case, the stats of the process that served it, or what went wrong."""

    def elsewhere(step, names, **options):
        return run_without_compiler(STEP, {"step": step, "names": names, "folder": folder}, THEIRS, **options)

    failures = libraries.each(libraries.record, CASES, folder)
    if HAS_TIMM:
        failures |= elsewhere("record", list(TIMM_CASES), env={"PATH": os.environ["PATH"]})
    stats = elsewhere("serve", list(failures))
    return {name: failure or stats[name] for name, failure in failures.items()}


def bundle(folder, name):
    (manifest,) = scan_manifests(Store(folder / "cache" / name))[0]
    return manifest


def compiled_places(folder, name):
    return {place for part in bundle(folder, name).identity.parts.values() for place in part.at}


@pytest.mark.parametrize("name", [*CASES, *TIMM_CASES])
def test_other_calls_get_eagers_results_from_compiled_code(name, outcomes, folder):
    if name not in outcomes:
        pytest.skip("needs timm, which scripts/test installs")
    stats, case = outcomes[name], (CASES | TIMM_CASES)[name]
    assert isinstance(stats, dict), stats
    assert (stats["fallbacks"], stats["bypasses"], sum(stats["calls"].values())) == ({}, 0, case.calls)
    assert bundle(folder, name).report["compiled_share"] > 0.8
    assert bool(bundle(folder, name).artifacts) == bool(case.level)


def test_generate_runs_whole_layers(outcomes, folder):
    assert {"model.layers.0", "model.layers.1"} <= compiled_places(folder, "Llama")
    assert "decoder.model.decoder.layers.0" in compiled_places(folder, "TrOCR")


def test_each_module_of_a_pipeline_is_compiled_whole(outcomes, folder):
    assert {"text_encoder", "unet", "vae.decoder"} <= compiled_places(folder, "Stable Diffusion")


def test_compile_takes_what_record_built(outcomes, folder):
    case = CASES["SentenceTransformer"]
    model = aotc.compile(case.make(folder), cache_dir=folder / "cache" / "SentenceTransformer")
    libraries.assert_same(case.others(model), case.others(case.make(folder)))
    assert served(model) == (case.calls, 0, 0)


@pytest.mark.parametrize(
    ("heading", "name", "saved", "published"),
    [
        (
            "sentence-transformers",
            "SentenceTransformer",
            "BertModel",
            "sentence-transformers/all-MiniLM-L6-v2",
        ),
        ("diffusers", "Stable Diffusion", "diffusion", "stable-diffusion-v1-5/stable-diffusion-v1-5"),
    ],
)
def test_the_manuals_examples(
    heading, name, saved, published, outcomes, folder, tmp_path, monkeypatch, capsys
):
    shutil.copytree(folder / saved, tmp_path / published)
    monkeypatch.setenv("AOTC_CACHE_DIR", str(shutil.copytree(folder / "cache" / name, tmp_path / "cache")))
    monkeypatch.chdir(tmp_path)
    only_trace(monkeypatch)
    for block in blocks_under("modules", heading):
        (tmp_path / "example.py").write_text(block)
        runpy.run_path("example.py")
    printed = capsys.readouterr().out
    assert "is up to date" in printed and printed.endswith(block.rpartition("# ")[2])


def test_a_call_that_was_not_recorded_is_counted_and_says_what_to_record(outcomes, folder):
    model = aotc.attach(CASES["CLIP"].make(folder), cache_dir=folder / "cache" / "CLIP")
    with torch.no_grad(), pytest.warns(aotc.FallbackWarning, match="aotc.record"):
        model(libraries.ids(2, 5), libraries.rand(2, 3, 24, 24))
    assert aotc.stats(model)["bypasses"] == 1


def test_dynamic_applies_to_a_batch_encoding(folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "BertModel")

    class Pooled(torch.nn.Embedding):
        def forward(self, batch):
            return super().forward(batch["input_ids"]).sum(1)

    def encoded(*lengths):
        return tokenizer(list(map(libraries.text, lengths)), padding=True, return_tensors="pt")

    model = Pooled(128, 4).eval()
    aotc.build(model, (encoded(2, 3),), dynamic={"batch": [0]}, cache_dir=tmp_path, level=0)
    wanted = model(encoded(3, 1, 2))
    torch.testing.assert_close(aotc.attach(model, cache_dir=tmp_path)(encoded(3, 1, 2)), wanted)
    with pytest.raises(aotc.InputMismatch, match=r"batch\['input_ids'\] has shape"):
        model(encoded(2, 7))


def test_a_build_from_no_calls_is_an_error():
    with pytest.raises(aotc.UsageError, match="no call to build"):
        aotc.build(torch.nn.Linear(2, 2).eval(), [])
