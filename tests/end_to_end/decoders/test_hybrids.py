"""Tiny random decoders with each kind of mixer, against transformers."""

import pytest
import torch
from transformers.models.lfm2 import modeling_lfm2

import aotc
from aotc.cache.manifest import read_program
from aotc.ir.plan import Op
from aotc.layers.table import LAYERS, footprints_of
from aotc.runtime.device import Cpu
from cache_store import Store
from tests.support.decoders import PROMPTS, greedy
from tests.support.hybrids import HYBRIDS, save_hybrid
from tests.support.passes import build, programs
from tests.support.processes import run_ranks, run_without_compiler

NEW = 8
LONG = [(7 * i) % 101 for i in range(150)]
_MAMBA_2 = ["causal_conv", "selective_scan"]
CUTS = {
    "bamba": [*_MAMBA_2, *_MAMBA_2, "attention", *_MAMBA_2],
    "lfm2": ["causal_conv", "causal_conv", "attention", "causal_conv"],
    "qwen3_next": ["causal_conv", "gated_delta", "attention"],
    "mamba": ["causal_conv", "channel_scan"] * 2,
    "kimi_linear": ["causal_conv", "channel_delta", "latent_attention"],
}
# Changes that leave one layer, which is a mixer. Each has the convolution too.
ONE_MIXER = {
    "bamba": dict(attn_layer_indices=[]),
    "qwen3_next": dict(layer_types=["linear_attention"]),
    "mamba": {},
    "kimi_linear": dict(layer_types=["linear_attention"], mlp_layer_types=["dense"]),
}
GENERATE = f"""
    result = []
    for folder in given:
        model = aotc.load(folder, cache_dir=folder + "/cache", device="cpu")
        tokens = model.generate({[*PROMPTS, LONG]}, {NEW}, ignore_eos=True)
        result.append([tokens, aotc.stats(model)["fallbacks"]])
"""


def expected_of(eager):
    """What `GENERATE` gives for one model."""
    return [[greedy(eager, prompt, NEW) for prompt in (*PROMPTS, LONG)], {}]


def state_bytes(program):
    return sum(each.sequence_bytes for each in footprints_of(program.spec.layers))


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


@pytest.fixture(scope="module", params=HYBRIDS)
def built(request, tmp_path_factory):
    return Built(tmp_path_factory.mktemp(request.param), request.param)


def test_only_the_cores_of_the_mixers_and_attention_are_cuts(built):
    program = read_program(Store(built.cache), built.outcome.manifest, 0, "backbone")
    cuts = [step.op.split(".")[1] for step in program.variants[0].steps if isinstance(step, Op)]
    assert cuts == CUTS[built.kind]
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


def test_a_preempted_sequence_gets_its_state_back_and_no_prefix_is_shared(built):
    prompts = [LONG[:30], LONG[:31]]
    model = built.load(kv_cache_bytes=64 * built.load()._backbone.token_bytes or None)
    assert model.generate(prompts, 4, ignore_eos=True) == [greedy(built.eager, ids, 4) for ids in prompts]
    assert (model.usage().preemptions, model.usage().cached_tokens) == (int(built.kind != "mamba"), 0)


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


def test_two_ranks_each_run_their_own_heads_and_match_transformers(tmp_path):
    # With one group, the ranks share `b` and `c`, and the norm spans both.
    cases = [*ONE_MIXER.items(), ("bamba", ONE_MIXER["bamba"] | {"mamba_n_groups": 1})]
    heads = dict(bamba=[3, 3], qwen3_next=[4, 2], mamba=[48, 48], kimi_linear=[2, 1])
    expected = {}
    for number, (kind, changes) in enumerate(cases):
        folder = tmp_path / str(number)
        expected[folder] = expected_of(save_hybrid(folder, kind, num_hidden_layers=1, **changes))
        ranks = programs(folder / "cache", build(folder, folder / "cache", tp=2).manifest)
        states = [footprints_of(rank.spec.layers)[-1].per_sequence for rank in ranks]
        assert [state.shape[0] for state in states] == heads[kind]
    assert run_ranks(2, GENERATE, list(expected)) == [list(expected.values())] * 2


def test_pipeline_stages_keep_the_states_of_their_own_layers_and_need_no_attention(tmp_path):
    eager = save_hybrid(tmp_path, "lfm2")
    first, second = programs(tmp_path / "cache", build(tmp_path, tmp_path / "cache", pp=2).manifest)
    assert state_bytes(first) == 2 * state_bytes(second) > 0
    assert run_ranks(2, GENERATE, [tmp_path]) == [[expected_of(eager)]] * 2


@pytest.mark.compiled
def test_compiled_code_matches_transformers_with_no_compiler(tmp_path):
    expected = {}
    for kind, changes in ONE_MIXER.items():
        folder = tmp_path / kind
        expected[folder] = expected_of(save_hybrid(folder, kind, num_hidden_layers=1, **changes))
        build(folder, folder / "cache", level=1)
    assert run_without_compiler(GENERATE, list(expected)) == list(expected.values())


def test_a_mixer_with_no_cut_is_refused_by_name(tmp_path, monkeypatch):
    save_hybrid(tmp_path, "lfm2")
    monkeypatch.delitem(LAYERS, "causal_conv")
    with pytest.raises(aotc.BuildError, match="Lfm2ShortConv is a mixer that aotc has no cut for") as refusal:
        build(tmp_path, tmp_path / "cache")
    assert "aotc.attach" in refusal.value.hint


def test_a_mixer_whose_scan_has_no_cut_is_refused_though_its_convolution_has(tmp_path, monkeypatch):
    save_hybrid(tmp_path, "mamba", num_hidden_layers=1)
    monkeypatch.delitem(LAYERS, "channel_scan")
    with pytest.raises(aotc.BuildError, match="cannot be served"):
        build(tmp_path, tmp_path / "cache")


@pytest.mark.parametrize("built", ["lfm2"], indirect=True)
def test_a_build_gives_transformers_its_functions_back(built):
    for function in (modeling_lfm2.causal_conv1d_fn, modeling_lfm2.apply_mask_to_padding_states):
        assert not function.__module__.startswith("aotc")
