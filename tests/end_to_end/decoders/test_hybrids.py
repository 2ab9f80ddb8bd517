"""Tiny random decoders with Mamba or convolution layers, against transformers."""

import pytest
import torch

import aotc
from aotc.cache.manifest import read_program
from aotc.ir.plan import Op
from aotc.runtime.device import Cpu
from cache_store import Store
from tests.support.decoders import PROMPTS, greedy, tiny_config
from tests.support.hybrids import HYBRIDS, save_hybrid
from tests.support.processes import run_ranks, run_without_compiler

NEW = 8
LONG = [(7 * i) % 101 for i in range(150)]
GENERATE = """
    model = aotc.load(given["model"], cache_dir=given["cache"], device="cpu")
    result = [model.generate(given["prompts"], given["new"], ignore_eos=True), aotc.stats(model)["fallbacks"]]
"""


class Built:
    def __init__(self, folder, kind):
        self.kind, self.folder, self.cache = kind, folder / "model", folder / "cache"
        self.eager = save_hybrid(self.folder, kind)
        self.outcome = self.build(self.cache, level=0)
        self.prompts = [*PROMPTS, LONG]
        self.expected = [greedy(self.eager, prompt, NEW) for prompt in self.prompts]

    def build(self, cache, **choices):
        return aotc.build(self.folder, cache_dir=cache, target="cpu", **choices).builds[0].outcome

    def load(self, **options):
        return aotc.load(self.folder, cache_dir=self.cache, device="cpu", **options)

    def given(self, cache):
        return {"model": self.folder, "cache": cache, "prompts": self.prompts, "new": NEW}


@pytest.fixture(scope="module", params=HYBRIDS)
def built(request, tmp_path_factory):
    return Built(tmp_path_factory.mktemp(request.param), request.param)


def test_only_the_cores_of_the_mixers_and_attention_are_cuts(built):
    program = read_program(Store(built.cache), built.outcome.manifest, 0, "backbone")
    cuts = [step.op.split(".")[1] for step in program.variants[0].steps if isinstance(step, Op)]
    mixer = ["causal_conv", "selective_scan"] if built.kind == "bamba" else ["causal_conv"]
    assert cuts == [*mixer, *mixer, "attention", *mixer]
    assert built.outcome.pieces == len(cuts) + 1


def test_logits_match_transformers_in_a_padded_batch(built):
    ids = torch.tensor([LONG, [0] * 139 + PROMPTS[0]])
    mask = (torch.arange(150) >= torch.tensor([[0], [139]])).long()
    logits = built.load()(ids, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits
    for row, prompt in zip(logits, (LONG, PROMPTS[0]), strict=True):
        expected = built.eager(torch.tensor([prompt])).logits[0]
        torch.testing.assert_close(row[-len(prompt) :], expected, atol=2e-4, rtol=2e-4)


def test_requests_in_a_batch_get_the_tokens_that_transformers_gives_each_alone(built):
    assert built.load().generate(built.prompts, NEW, ignore_eos=True) == built.expected


@pytest.mark.parametrize("step_tokens", [2, 5, 70])
def test_prompts_in_chunks_on_reused_slots_get_the_same_tokens(built, step_tokens, monkeypatch):
    monkeypatch.setattr(Cpu, "step_tokens", step_tokens)
    monkeypatch.setattr(Cpu, "max_sequences", 2)
    model = built.load()
    assert model.generate(built.prompts, NEW, ignore_eos=True) == built.expected
    assert model.generate(built.prompts[::-1], NEW, ignore_eos=True) == built.expected[::-1]


def test_a_forward_pass_leaves_a_running_stream_as_it_was(built):
    model = built.load()
    stream = model.stream(PROMPTS[0], NEW, ignore_eos=True)
    first = [next(stream) for _ in range(3)]
    model(torch.tensor([LONG]))
    assert [*first, *stream] == built.expected[0]


def test_fewer_sequences_run_at_once_where_their_states_would_not_fit(built, monkeypatch):
    monkeypatch.setattr(Cpu, "spare_bytes", lambda self: 1000)
    model = built.load(kv_cache_bytes=1 << 20)
    assert model.generate(built.prompts, NEW, ignore_eos=True) == built.expected
    assert aotc.stats(model)["steps"] == len(built.prompts) * NEW


def test_calls_that_the_mixers_cannot_honour_are_refused(built):
    with pytest.raises(aotc.InputMismatch, match=r"gap.*mixers"):
        built.load()(torch.tensor([[4, 5, 6]]), torch.tensor([[1, 0, 1]]))
    with pytest.raises(aotc.InputMismatch, match="no state for the mixers"):
        built.load(attention=lambda q, *others: q).step([4], [3], [0])


@pytest.mark.parametrize("built", ["bamba"], indirect=True)
def test_two_ranks_match_transformers(built, tmp_path):
    built.build(tmp_path, level=0, tp=2)
    assert run_ranks(2, GENERATE, built.given(tmp_path)) == [[built.expected, {}]] * 2


def test_pipeline_stages_keep_the_states_of_their_own_layers(tmp_path):
    eager = save_hybrid(tmp_path / "model", "lfm2", layer_types=["conv", "full_attention"] * 2)
    aotc.build(tmp_path / "model", cache_dir=tmp_path / "cache", level=0, target="cpu", pp=2)
    given = {"model": tmp_path / "model", "cache": tmp_path / "cache", "prompts": PROMPTS, "new": NEW}
    assert run_ranks(2, GENERATE, given) == [[[greedy(eager, p, NEW) for p in PROMPTS], {}]] * 2


@pytest.mark.parametrize("built", ["lfm2"], indirect=True)
def test_a_pipeline_stage_of_mixers_alone_is_refused(built, tmp_path):
    with pytest.raises(aotc.BuildError, match="one of 2 pipeline stages would have no attention layer"):
        built.build(tmp_path, level=0, pp=2)


@pytest.mark.compiled
@pytest.mark.parametrize("built", ["bamba"], indirect=True)
def test_compiled_code_matches_transformers_with_no_compiler(built, tmp_path):
    built.build(tmp_path, level=1)
    assert run_without_compiler(GENERATE, built.given(tmp_path)) == [built.expected, {}]


@pytest.mark.parametrize("kind", ["jamba", "falcon_h1", "qwen3_next"])
def test_another_mixer_is_refused_by_name(kind, tmp_path):
    tiny_config(kind).save_pretrained(tmp_path / "model")
    with pytest.raises(aotc.BuildError, match="is a mixer that aotc has no cut for") as refusal:
        aotc.build(tmp_path / "model", cache_dir=tmp_path / "cache", level=0, target="cpu")
    assert "aotc.attach" in refusal.value.hint
