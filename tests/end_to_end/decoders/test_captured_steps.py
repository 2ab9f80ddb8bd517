"""Decode steps of hybrid, vision-language and adapted models, replayed on the CPU as a CUDA graph is."""

from dataclasses import replace

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import aotc
from aotc.compiler.assemble import layer_kernels
from aotc.ir.plan import Artifact
from aotc.ir.specs.kernels import StoredKernel
from aotc.layers.attention import triton_backend
from aotc.platform.target import Target
from aotc.runtime.engine import backbone
from aotc.runtime.engine.prompt_graphs import Shape
from aotc.runtime.execute.pieces import PieceRunner
from tests.support import decoders, vision_language
from tests.support.capture import Capturing, recordable
from tests.support.hybrids import save_hybrid
from tests.support.interpreted_kernels import stand_ins
from tests.support.passes import save_model

pytest.importorskip("triton")
NEW = 4


@pytest.fixture
def load_capturing(monkeypatch):
    monkeypatch.setattr(backbone, "open_device", Capturing)
    monkeypatch.setattr(triton_backend, "_BLOCKS_TO_FILL", 1)

    def load(folder, **choices):
        """An -O0 bundle, dressed up with the artifacts, the kernels and the level of one for a GPU."""
        aotc.build(folder, level=0, target="cpu", **choices)
        model = aotc.load(folder, device="cpu")
        rank = model._rank
        listed = layer_kernels(rank.program("backbone").spec, Target("sm_90"))
        kernels = stand_ins(listed)
        rank.manifest = replace(rank.manifest, recipe=replace(rank.manifest.recipe, level=2))
        plain = rank.program("backbone").pieces
        pieces = {name: replace(piece, artifacts=(Artifact(name),)) for name, piece in plain.items()}
        rank._programs["backbone"] = replace(
            rank.program("backbone"),
            pieces=pieces,
            kernels={each.name: StoredKernel(each.name, each.convention, each.page_size) for each in listed},
        )
        rank.artifact = lambda name: (
            PieceRunner(plain[name], rank.device, None, rank.stats)
            if name in plain
            else recordable(kernels[name])
        )
        return type(model)(rank)

    return load


def assert_prompts_join_a_stream(model, eager):
    """The first step with both kinds of row is padded, and the second is a replay."""
    model._generation._started[0]._prompt_graphs._shapes = [Shape(16, 4)]
    replays, (first, *others) = aotc.stats(model)["prompt_graph_replays"], decoders.PROMPTS[:3]
    stream = model.stream(first, 5, ignore_eos=True)
    start = next(stream)
    assert [model.generate(ids, 1) for ids in others] == [decoders.greedy(eager, ids, 1) for ids in others]
    assert [start, *stream] == decoders.greedy(eager, first, 5)
    assert aotc.stats(model)["prompt_graph_replays"] == replays + 1


def test_replays_carry_each_sequences_states_past_padding_rows(tmp_path, load_capturing):
    sizes = {"mamba_n_heads": 2, "mamba_d_head": 48, "num_attention_heads": 1, "num_key_value_heads": 1}
    eager = save_hybrid(tmp_path, "bamba", num_hidden_layers=2, attn_layer_indices=[1], **sizes)
    model = load_capturing(tmp_path)
    # The second chunk of this prompt is the step that is captured, and it must advance the state only once.
    long = decoders.PROMPTS[0] + decoders.PROMPTS[3]
    assert model.generate(long, 1) == decoders.greedy(eager, long, 1)
    assert aotc.stats(model)["prompt_graph_replays"] == 1
    for prompts in (decoders.PROMPTS[:3], decoders.PROMPTS[3:]):
        assert model.generate(prompts, NEW, ignore_eos=True) == [
            decoders.greedy(eager, p, NEW) for p in prompts
        ]
    assert aotc.stats(model)["graph_replays"] == 2 * (NEW - 1)
    assert_prompts_join_a_stream(model, eager)


def test_replays_read_the_latents_of_each_sequence(tmp_path, load_capturing, monkeypatch):
    monkeypatch.setattr("aotc.layers.latent.triton_backend._BLOCKS_TO_FILL", 2)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    eager = save_model(tmp_path, "glm4_moe_lite", num_hidden_layers=1, **heads)
    model, long = load_capturing(tmp_path), decoders.PROMPTS[0] + decoders.PROMPTS[3]
    for prompts in ([long], decoders.PROMPTS[:3]):
        expected = [decoders.greedy(eager, prompt, NEW) for prompt in prompts]
        assert model.generate(prompts, NEW, ignore_eos=True) == expected
    assert aotc.stats(model)["prompt_graph_replays"] and aotc.stats(model)["graph_replays"] == 2 * (NEW - 1)
    assert_prompts_join_a_stream(model, eager)


def test_padding_rows_read_no_experts_of_their_own(tmp_path, load_capturing, monkeypatch):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    eager = save_model(tmp_path, "mixtral", num_hidden_layers=1, num_local_experts=24, **heads)
    model, prompts, routes = load_capturing(tmp_path), [[7], [8], [9]], []
    expected = [decoders.greedy(eager, prompt, NEW) for prompt in prompts]

    class Routes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.name() == "aotc::expert_linear":
                routes.append(args[3].clone())
            return op(*args, **kwargs or {})

    with Routes():
        assert model.generate(prompts, NEW, ignore_eos=True) == expected
    assert {len(ids) for ids in routes} == {16, 4}
    assert all((ids[3:] == ids[0]).all() for ids in routes)
    assert any((ids[1:3] != ids[0]).any() for ids in routes)


def test_replays_go_on_from_the_positions_that_images_left(tmp_path, load_capturing):
    eager = vision_language.save_tiny(tmp_path, "qwen2_5_vl", num_hidden_layers=1)
    model = load_capturing(tmp_path)
    for rows in ([[(3, 4)]], [[]], [[(2, 2)]]):
        tensors = vision_language.batch("qwen2_5_vl", rows)
        tokens = model.generate(**tensors, max_new_tokens=NEW, ignore_eos=True)
        assert tokens == vision_language.greedy(eager, tensors, NEW)
    assert (aotc.stats(model)["graph_captures"], aotc.stats(model)["graph_replays"]) == (1, 3 * (NEW - 1))


def test_replays_follow_an_adapter_that_came_after_the_capture(tmp_path, load_capturing):
    peft, prompt = pytest.importorskip("peft"), decoders.PROMPTS[2]
    eager = decoders.save_tiny(tmp_path / "model", "llama", num_hidden_layers=1, num_key_value_heads=1)
    model, plain = load_capturing(tmp_path / "model", lora_rank=4), decoders.greedy(eager, prompt, NEW)
    assert model.generate(prompt, NEW, ignore_eos=True) == plain
    config = peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(eager, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    model.load_lora(tmp_path / "adapter")
    assert model.generate(prompt, NEW, ignore_eos=True) == decoders.greedy(adapted, prompt, NEW) != plain
    assert (aotc.stats(model)["graph_captures"], aotc.stats(model)["graph_replays"]) == (1, 2 * (NEW - 1))
