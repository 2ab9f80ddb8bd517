"""A tiny llama with each attention backend, and with the manual's own engine."""

import runpy

import pytest
import torch

import aotc
from aotc.layers.attention import user_backend as registry
from tests.support.decoders import PROMPTS, greedy, save_tiny
from tests.support.kernel_steps import from_the_store
from tests.support.processes import ROOT

NEW = 8


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder, "llama", num_hidden_layers=1)


@pytest.mark.compiled
@pytest.mark.filterwarnings("ignore:attention mine")
def test_another_backend_compiles_nothing_again_and_all_agree(llama, tmp_path, monkeypatch):
    folder, eager = llama
    monkeypatch.setattr(registry, "_registered", {})
    calls = []
    aotc.register_attention("mine", lambda *args: calls.append(args) or from_the_store(*args))
    compiled = []
    for backend in ("paged", "sdpa", "mine"):
        outcome = (
            aotc.build(folder, cache_dir=tmp_path, level=1, target="cpu", attention=backend).builds[0].outcome
        )
        compiled.append(outcome.compiled)
        # By its key, so that the backend comes from the build.
        model = aotc.load(folder, cache_dir=tmp_path, key=outcome.manifest.key)
        assert model.generate(PROMPTS, NEW, ignore_eos=True) == [greedy(eager, p, NEW) for p in PROMPTS]
        ids = torch.tensor(PROMPTS[:1])
        torch.testing.assert_close(model(ids).logits, eager(ids).logits, atol=1e-4, rtol=1e-4)
        assert bool(calls) == (backend == "mine")
    assert compiled == [4, 0, 0]  # two pieces, and the kernels for attention and for sampling


def test_the_engine_example_of_the_manual_gives_the_tokens_of_transformers(tmp_path):
    eager = save_tiny(tmp_path / "model", "llama")
    aotc.build(tmp_path / "model", level=0)
    example = (ROOT / "docs/generation.md").read_text().split("```python\n")[-1].split("```")[0]
    example = example.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(str(tmp_path / "model")))
    (tmp_path / "example.py").write_text(example)
    tokens = runpy.run_path(str(tmp_path / "example.py"))["tokens"]
    assert tokens[3:] == greedy(eager, tokens[:3], NEW)
