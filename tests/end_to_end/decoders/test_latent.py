"""Tiny decoders with latent attention, against transformers."""

import peft
import pytest
import torch

import aotc
from aotc.layers.latent import torch_backend
from aotc.layers.table import footprints_of
from aotc.runtime.device import Cpu
from aotc.runtime.weights.reading import narrow_values
from tests.support.decoders import PROMPTS, greedy, save_tiny
from tests.support.kernel_steps import from_the_store
from tests.support.passes import answers, assert_as_eager, build, programs
from tests.support.processes import run_ranks

NEW = 6
ALL = [*PROMPTS, [(7 * i) % 101 for i in range(110)]]
RANK, ROTARY, OWN, VALUE, HEADS = 20, 4, 10, 12, 6
SIZES = dict(
    num_key_value_heads=HEADS,
    q_lora_rank=16,
    kv_lora_rank=RANK,
    qk_rope_head_dim=ROTARY,
    qk_nope_head_dim=OWN,
    v_head_dim=VALUE,
    first_k_dense_replace=2,
)


def save(folder, **changes):
    return save_tiny(folder, "deepseek_v3", **SIZES | changes)


def kept_for_a_token(folder, **choices):
    """For each rank, the values that each of its layers stores."""
    ranks = programs(folder / "cache", build(folder, folder / "cache", **choices).manifest)
    return [[each.token_bytes // 4 for each in footprints_of(rank.spec.layers)] for rank in ranks]


def load(folder, **options):
    return aotc.load(folder, cache_dir=folder / "cache", device="cpu", **options)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent")
    eager = save(folder)
    assert kept_for_a_token(folder) == [[RANK + ROTARY] * 2]
    return folder, eager, [greedy(eager, prompt, NEW) for prompt in ALL]


def test_logits_match_transformers(built):
    assert_as_eager(answers(load(built[0])), built[1])


# Short chunks are absorbed and long ones are expanded, a few heads at a time.
@pytest.mark.parametrize("step_tokens", [7, 70, 512])
def test_prompts_in_chunks_beside_other_requests_get_the_same_tokens(built, step_tokens, monkeypatch):
    monkeypatch.setattr(Cpu, "step_tokens", step_tokens)
    monkeypatch.setattr(Cpu, "max_sequences", 3)
    for bound, value in dict(_EXPANDED_BYTES=50_000, _MASKED_QUERIES=30, _MOST_SCORES=1000).items():
        monkeypatch.setattr(torch_backend, bound, value)
    assert load(built[0]).generate(ALL, NEW, ignore_eos=True) == built[2]


def test_a_users_attention_is_given_every_heads_keys_and_values(built):
    model = load(built[0], attention=from_the_store)
    assert [(site.kv_heads, site.head_dim) for site in model.sites] == [(HEADS, OWN + ROTARY)] * 2
    assert model.generate(ALL, NEW, ignore_eos=True) == built[2]


def test_two_ranks_each_run_half_of_the_heads(built):
    folder = built[0]
    assert kept_for_a_token(folder, tp=2) == [[RANK + ROTARY] * 2] * 2
    code = f"""
    model = aotc.load(given, cache_dir=given + "/cache", device="cpu")
    result = [[site.heads for site in model.sites], model.generate({ALL}, {NEW}, ignore_eos=True)]
    """
    assert run_ranks(2, code, folder) == [[[3, 3], built[2]]] * 2


def test_an_adapter_of_the_expanding_layer_equals_peft(tmp_path):
    eager = save(tmp_path, num_hidden_layers=1)
    assert "not the smaller latent" in " ".join(build(tmp_path, tmp_path / "cache", lora_rank=2).notes)
    options = peft.LoraConfig(r=2, target_modules=["kv_b_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(eager, options).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    model = load(tmp_path)
    model.load_lora(tmp_path / "adapter")
    assert_as_eager(answers(model), adapted)


@pytest.mark.compiled
def test_compiled_code_reads_a_16_bit_checkpoint_and_matches_transformers(tmp_path, monkeypatch):
    eager = save(tmp_path, num_hidden_layers=1).bfloat16()
    eager.save_pretrained(tmp_path)
    eager = type(eager).from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    [program] = programs(
        tmp_path / "cache", build(tmp_path, tmp_path / "cache", level=1, dtype="float32").manifest
    )
    if program.kernels:
        assert any(
            "kv_b_proj" in program.weights[name].name for name in narrow_values(program) & {*program.weights}
        )
    monkeypatch.setattr(Cpu, "step_tokens", 52)
    model = load(tmp_path)
    assert model.generate(ALL, NEW, ignore_eos=True) == [greedy(eager, prompt, NEW) for prompt in ALL]
    assert_as_eager(answers(model), eager)
    assert not aotc.stats(model)["fallbacks"]
