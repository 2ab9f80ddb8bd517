"""Tiny random mixtures of experts, against transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

import aotc
from aotc.compiler.operators import named_arguments
from aotc.ir.plan import Merge
from aotc.layers.experts import expert_linear
from aotc.runtime.weights.checkpoint import Checkpoint
from tests.support.decoders import tiny_config
from tests.support.passes import ANSWERS, EXPERTS, answers, assert_as_eager, build, programs, save_model
from tests.support.processes import run_ranks


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("experts")


@pytest.fixture(scope="module")
def models(root):
    return {kind: save_model(root / kind, kind) for kind in EXPERTS}


@pytest.fixture(scope="module")
def two_ranks(root, models):
    for kind in models:
        build(root / kind, root / "cache", tp=2)
    code = """
    load = lambda kind: aotc.load(f"{given['root']}/{kind}", cache_dir=f"{given['root']}/cache", device="cpu")
    result = {kind: answers(load(kind)) for kind in given["kinds"]}
    """
    return run_ranks(2, ANSWERS + code, {"root": root, "kinds": list(models)})


def load(root, kind, **options):
    build(root / kind, root / "cache")
    return aotc.load(root / kind, cache_dir=root / "cache", device="cpu", **options)


@pytest.mark.parametrize("kind", EXPERTS)
def test_one_rank_matches_transformers(kind, root, models):
    assert_as_eager(answers(load(root, kind)), models[kind])


@pytest.mark.parametrize("kind", EXPERTS)
def test_two_ranks_match_transformers(kind, models, two_ranks):
    for rank in two_ranks:
        assert_as_eager(rank[kind], models[kind])


@pytest.mark.parametrize("kind", EXPERTS)
def test_two_ranks_each_hold_half_of_every_expert(kind, root, models, two_ranks):
    whole = sum(p.numel() for p in models[kind].parameters() if p.dim() == 3)
    for program in programs(root / "cache", build(root / kind, root / "cache", tp=2).manifest):
        stacks = [weight for weight in program.weights.values() if len(weight.type.shape) == 3]
        held = 0
        for weight in stacks:
            part = torch.empty(weight.type.shape)
            for dim, start, stop in weight.slices:
                part = part.narrow(dim, start, stop - start)
            held += part.numel()
        assert held == whole / 2


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_saved_one_by_one_are_merged_to_the_very_weights(kind, root, models):
    (program,) = programs(root / "cache", build(root / kind, root / "cache").manifest)
    saved = load_file(root / kind / "model.safetensors")
    assert all(tensor.dim() < 3 for tensor in saved.values())
    state, checkpoint = models[kind].state_dict(), Checkpoint.from_tensors(saved, "saved")
    merged = [w for w in program.weights.values() if any(isinstance(s, Merge) for s in w.sources)]
    assert len(merged) == 4 and all(torch.equal(checkpoint.find(w), state[w.name]) for w in merged)


def test_more_than_ten_experts_keep_their_order(tmp_path):
    eager = save_model(tmp_path / "model", "mixtral", num_local_experts=12, num_hidden_layers=1)
    assert_as_eager(answers(load(tmp_path, "model")), eager)


def test_a_router_that_first_chooses_a_group_of_experts_matches_transformers(tmp_path):
    groups = dict(n_routed_experts=8, n_group=2, topk_group=1, num_experts_per_tok=2, first_k_dense_replace=0)
    sizes = dict(moe_intermediate_size=22, head_dim=16, num_hidden_layers=1)
    eager = save_model(tmp_path / "model", "glm4_moe", **groups, **sizes)
    assert_as_eager(answers(load(tmp_path, "model")), eager)
    # The model asks for any order, in which a padding row would have no one result.
    (program,) = programs(tmp_path / "cache", build(tmp_path / "model", tmp_path / "cache").manifest)
    tops = [step for piece in program.pieces.values() for step in piece.steps if "topk" in step.op]
    assert [named_arguments(step)["sorted"] for step in tops] == [True] * 3


def test_positions_that_a_layer_of_the_eager_model_would_ignore_are_refused(root, models):
    model, ids = load(root, "llama4_text"), torch.tensor([[5, 9, 77]])
    assert torch.equal(model(ids, position_ids=[[0, 1, 2]]).logits, model(ids).logits)
    with pytest.raises(aotc.InputMismatch, match="position_ids do not count up from 0"):
        model(ids, position_ids=[[4, 5, 6]])


def test_a_model_with_its_own_loop_over_experts_is_refused(tmp_path):
    tiny_config("jetmoe", num_attention_heads=None, kv_channels=8).save_pretrained(tmp_path / "model")
    with pytest.raises(aotc.BuildError, match=r"\(jetmoe\) cannot be served"):
        build(tmp_path / "model", tmp_path / "cache")


def test_experts_that_are_stacked_already_load_too(root, models):
    model = load(root, "mixtral", weights=models["mixtral"].state_dict())
    assert_as_eager(answers(model), models["mixtral"])


def test_a_missing_expert_is_named(root, models, tmp_path):
    saved, key = (
        load_file(root / "mixtral/model.safetensors"),
        "model.layers.1.block_sparse_moe.experts.3.w3.weight",
    )
    del saved[key]
    save_file(saved, tmp_path / "model.safetensors")
    with pytest.raises(aotc.Error, match=f"has no tensor {key}"):
        load(root, "mixtral", weights=tmp_path / "model.safetensors")


def test_only_the_chosen_experts_run():
    weight, ids = torch.randn(64, 7, 5), torch.tensor([[3, 60], [60, 9], [9, 3]])
    with FlopCounterMode(display=False) as counter:
        expert_linear(torch.randn(3, 5), [weight], None, ids, None, False)
    assert counter.get_total_flops() == 2 * ids.numel() * 7 * 5


@pytest.mark.compiled
def test_compiled_experts_match_transformers(tmp_path):
    eager = save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=1)
    build(tmp_path / "model", tmp_path / "cache", level=1)
    assert_as_eager(answers(aotc.load(tmp_path / "model", cache_dir=tmp_path / "cache", device="cpu")), eager)
