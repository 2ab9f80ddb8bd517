"""Experts, adapters, quantized weights and pipelines on a GPU, against transformers."""

import pytest
import torch

import aotc
from tests.support.decoders import PROMPTS, greedy
from tests.support.gpu import build_for_gpu, need_gpu
from tests.support.passes import (
    ANSWERS,
    NEW,
    answers,
    assert_as_eager,
    round_weights,
    save_adapter,
    save_model,
)
from tests.support.processes import run_ranks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.compiled,
    pytest.mark.filterwarnings("error::aotc.FallbackWarning"),
]
LONG = [(7 * i) % 101 for i in range(100)]


@pytest.fixture
def build(tmp_path, gpu_cache):
    def build(**options):
        key = build_for_gpu(tmp_path / "model", gpu_cache, **{"batch_sizes": [1]} | options)
        need_gpu()
        return {"model": tmp_path / "model", "cache_dir": gpu_cache, "key": key, "kv_cache_bytes": 1 << 26}

    return build


def assert_serves_as(model, eager):
    before = aotc.stats(model).get("graph_replays", 0)
    assert_as_eager(answers(model), eager, tolerance=1e-3)
    assert model.generate(LONG, NEW, ignore_eos=True) == greedy(eager, LONG, NEW)
    assert aotc.stats(model)["graph_replays"] >= before + 2 * (NEW - 1)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mixtral", dict(num_hidden_layers=1)),
        ("glm4_moe_lite", {}),
        ("llama4_text", dict(num_experts_per_tok=1)),
    ],
)
def test_routing_changes_from_one_replay_of_a_graph_to_the_next(kind, changes, tmp_path, build):
    eager = save_model(tmp_path / "model", kind, **changes)
    assert_serves_as(aotc.load(**build(dtype="float32")), eager)


def test_longrope_changes_its_form_between_replays_of_a_graph(tmp_path, build):
    rope = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[9.0] * 4, rope_theta=1e4)
    rope |= dict(original_max_position_embeddings=13, factor=4.0)
    eager = save_model(tmp_path / "model", "llama", rope_parameters=rope)
    model = aotc.load(**build(dtype="float32"))
    # The first prompt crosses the limit, and the last starts past it.
    prompts, expected = [*PROMPTS, LONG], []
    for ids in (torch.tensor([prompt]) for prompt in prompts):
        options = dict(max_new_tokens=NEW, do_sample=False, eos_token_id=None)
        whole = eager.generate(ids, attention_mask=torch.ones_like(ids), **options)
        expected.append(whole[0, -NEW:].tolist())
    assert model.generate(prompts, NEW, ignore_eos=True) == expected
    assert aotc.stats(model)["graph_replays"] >= NEW - 1


def test_adapters_are_swapped_on_int8_weights_after_capture(tmp_path, build):
    base = round_weights(save_model(tmp_path / "model", "llama", num_hidden_layers=1), "int8")
    adapted = {rank: save_adapter(base, tmp_path / f"rank {rank}", rank) for rank in (8, 3)}
    model = aotc.load(**build(dtype="float32", quantize="int8", lora_rank=8))
    assert_serves_as(model, base)
    captures = aotc.stats(model)["graph_captures"]
    for rank, eager in adapted.items():
        model.load_lora(tmp_path / f"rank {rank}")
        assert_serves_as(model, eager)
    model.unload_lora()
    assert_serves_as(model, base)
    assert aotc.stats(model)["graph_captures"] == captures


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_each_bfloat16_kernel_is_close_to_float32_on_rounded_weights(kind, tmp_path, build):
    # Every token takes every expert, so that bfloat16's rounding cannot change the choice.
    sizes = dict(hidden_size=512, num_attention_heads=8, num_key_value_heads=2, num_hidden_layers=1)
    sizes |= dict(shared_expert_intermediate_size=2304, moe_intermediate_size=320)
    exact = save_model(tmp_path / "model", "qwen2_moe", noise=0.02, num_experts=2, **sizes)
    bundle = build(dtype="bfloat16", quantize=kind, batch_sizes=[1, 4])
    for parameter in exact.parameters():
        parameter.data = parameter.data.bfloat16().float()
    round_weights(exact, kind)
    model = aotc.load(**bundle)
    for length in (1, 4, 100):
        ids = torch.tensor([LONG[-length:]])
        with torch.no_grad():
            truth = exact(ids).logits
        distance = (model(input_ids=ids).logits.float().cpu() - truth).norm() / truth.norm()
        print(f"{kind}, {length} tokens: relative distance from float32 {distance:.4f}")
        assert distance < 0.02
    assert len(model.generate(PROMPTS[0], NEW, ignore_eos=True)) == NEW
    assert aotc.stats(model)["graph_replays"] > 0


def test_two_stages_that_share_a_card_equal_transformers(tmp_path, build):
    eager = save_model(tmp_path / "model", "llama")
    bundle = build(dtype="float32", pp=2, level=0)
    for rank in run_ranks(2, ANSWERS + "    result = answers(aotc.load(**given))\n", bundle):
        assert_as_eager(rank, eager, tolerance=1e-3)
