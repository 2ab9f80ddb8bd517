"""Tiny random decoders at -O0, on one rank and on several, against transformers."""

import pytest
import torch
import transformers

import aotc
from aotc.cache.manifest import read_program
from cache_store import Store
from tests.support.decoders import PROMPTS, SETTINGS, VOCAB, greedy, save_tiny, tiny_config
from tests.support.processes import run_ranks

NEW = 10
CASES = {kind: (kind, {}) for kind in SETTINGS} | {
    "gpt_neox": ("gpt_neox", {}),
    "olmo2": ("olmo2", {}),
    "granite": ("granite", dict(logits_scaling=4.0, residual_multiplier=0.5, attention_multiplier=0.2)),
}
GENERATE = """
    result = {}
    for name, folder in given["models"].items():
        model = aotc.load(folder, cache_dir=given["cache"], device="cpu")
        result[name] = {
            "batch": model.generate(given["prompts"], given["new"], ignore_eos=True),
            "alone": model.generate(given["prompts"][0], given["new"], ignore_eos=True),
            "logits": model(input_ids=torch.tensor(given["prompts"][:1])).logits.tolist(),
        }
"""


def build(folder, cache, **choices):
    return aotc.build(folder, cache_dir=cache, level=0, target="cpu", **choices).builds[0].outcome


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in CASES}
    return {name: (folders[name], save_tiny(folders[name], k, **more)) for name, (k, more) in CASES.items()}


def on_ranks(count, models, cache):
    for folder, _ in models.values():
        build(folder, cache, tp=count)
    folders = {name: folder for name, (folder, _) in models.items()}
    return run_ranks(count, GENERATE, {"models": folders, "cache": cache, "prompts": PROMPTS, "new": NEW})


def assert_as_eager(result, eager):
    expected = [greedy(eager, prompt, NEW) for prompt in PROMPTS]
    assert (result["batch"], result["alone"]) == (expected, expected[0])
    logits = eager(torch.tensor(PROMPTS[:1])).logits
    torch.testing.assert_close(torch.tensor(result["logits"]), logits, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def two_ranks(models, cache):
    return on_ranks(2, models, cache)


@pytest.mark.parametrize("name", CASES)
def test_one_rank_matches_transformers(name, models, cache):
    folder, eager = models[name]
    outcome = build(folder, cache)
    assert (outcome.pieces, outcome.distinct) == (3, 3)
    model = aotc.load(folder, cache_dir=cache)
    result = {
        "batch": model.generate(PROMPTS, NEW, ignore_eos=True),
        "alone": model.generate(PROMPTS[0], NEW, ignore_eos=True),
        "logits": model(input_ids=torch.tensor(PROMPTS[:1])).logits.tolist(),
    }
    assert_as_eager(result, eager)


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_match_transformers(name, models, two_ranks):
    for rank in two_ranks:
        assert_as_eager(rank[name], models[name][1])


def test_more_ranks_than_kv_heads_and_heads_that_do_not_divide_match_transformers(tmp_path):
    models = {}
    for heads in (6, 4):
        folder, sizes = tmp_path / str(heads), dict(num_attention_heads=heads, num_key_value_heads=2)
        models[folder.name] = folder, save_tiny(folder, "llama", **sizes)
    for rank in on_ranks(3, models, tmp_path / "cache"):
        for name, (_, eager) in models.items():
            assert_as_eager(rank[name], eager)


@pytest.mark.parametrize("name", ["llama", "phi3", "gpt2", "gpt_neox"])
def test_each_rank_reads_its_own_slice_of_every_matrix(name, models, cache, two_ranks):
    folder, eager = models[name]
    manifest = build(folder, cache, tp=2).manifest
    programs = [read_program(Store(cache), manifest, rank, "backbone") for rank in (0, 1)]
    reads = {
        key: torch.zeros(p.shape) for key, p in eager.named_parameters() if p.dim() == 2 and "wpe" not in key
    }
    for weight in [weight for program in programs for weight in program.weights.values()]:
        if weight.name in reads:
            assert weight.slices, weight.name
            part = reads[weight.name]
            for dim, start, stop in weight.slices:
                part = part.narrow(dim, start, stop - start)
            part += 1
    assert all((count == 1).all() for count in reads.values())
    if name == "llama":
        first = [program.spec.layers[0].settings for program in programs]
        assert [(each["heads"], each["kv_heads"]) for each in first] == [(4, 2), (2, 1)]


def test_a_block_that_cannot_be_split_is_reported(models, cache, two_ranks):
    # olmo2 normalises q across all its heads.
    (note,) = build(models["olmo2"][0], cache, tp=2).notes
    assert "run whole on each rank" in note and "self_attn" in note


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("bloom", "attention interface"),
        ("git", "served: its attention does not go through"),
        ("jetmoe", "JetMoeTopKGating takes its sizes or its branches from a tensor's values"),
        ("rwkv", "cannot be served"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(kind, reason, tmp_path):
    tiny_config(kind).save_pretrained(tmp_path / "model")
    with pytest.raises(aotc.BuildError, match=reason):
        build(tmp_path / "model", tmp_path / "cache")
    assert Store(tmp_path / "cache").keys() == []


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x.cumsum(1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x.roll(1, 1),
        lambda x: x + torch.arange(x.shape[1])[:, None],
        lambda x: x / x.shape[1],
        lambda x: x * x.max(),
    ],
)
def test_a_decoder_that_mixes_tokens_outside_attention_is_refused(mix, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", lambda self, x: mix(x))
    tiny_config("llama", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    with pytest.raises(aotc.BuildError, match=r"in model\.layers\.0\.mlp mixes tokens"):
        build(tmp_path / "model", tmp_path / "cache")


def test_sparse_attention_with_a_learned_indexer_is_refused_by_that_cause(tmp_path):
    config = transformers.AutoConfig.for_model("glm_moe_dsa", num_hidden_layers=1, vocab_size=VOCAB)
    config.save_pretrained(tmp_path / "model")
    with pytest.raises(aotc.BuildError, match="sparse attention with a learned indexer"):
        build(tmp_path / "model", tmp_path / "cache")


def test_dynamic_rope_is_served_up_to_where_it_changes_and_refused_past_it(tmp_path):
    rope = dict(rope_type="dynamic", factor=4.0, rope_theta=1e4)
    changes = dict(rope_parameters=rope, max_position_embeddings=24, num_hidden_layers=1)
    eager, ids = save_tiny(tmp_path / "model", "llama", **changes), torch.arange(24)[None]
    build(tmp_path / "model", tmp_path / "cache")
    model = aotc.load(tmp_path / "model", cache_dir=tmp_path / "cache")
    torch.testing.assert_close(model(input_ids=ids).logits, eager(ids).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(aotc.InputMismatch, match="context length of 24"):
        model.generate([3] * 25)


@pytest.mark.parametrize("prompt", [[-1], [VOCAB], [], [3] * 129])
def test_a_bad_prompt_is_an_error_and_the_next_call_works(prompt, models, cache):
    folder, eager = models["llama"]
    build(folder, cache)
    model = aotc.load(folder, cache_dir=cache)
    with pytest.raises(aotc.InputMismatch):
        model.generate([PROMPTS[0], prompt])
    assert model.generate(PROMPTS[0], 3, ignore_eos=True) == greedy(eager, PROMPTS[0], 3)
