"""Quantized decoders, against eager ones whose weights were rounded alike."""

import copy
import math
import weakref

import pytest
import torch
import transformers

import aotc
from aotc.ir.plan import Op
from aotc.ops.library import EXPERT_LINEAR
from aotc.quant import operators
from aotc.runtime.weights.reading import load_weights, random_reader
from tests.support.decoders import PROMPTS
from tests.support.passes import (
    ANSWERS,
    answers,
    assert_as_eager,
    build,
    programs,
    round_weights,
    rounded,
    save_adapter,
    save_model,
)
from tests.support.processes import run_ranks

MODELS = ["llama", "gpt2", "qwen2_moe", "gpt_oss"]
TEXT = """\
The ferry left the harbour a little after six, while the town was still asleep. Anna stood at the rail and \
watched the lights of the fish market grow small. She had made this crossing every summer as a child, and \
she remembered it as an adventure that lasted all day. In fact it took fifty minutes.

The island has one road, one shop and a school with eleven pupils. Most of the people who live there used \
to work at sea, but today they earn more from visitors, who come in spring to see the birds. In winter the \
boat runs only twice a week, and when the wind is from the north it does not run at all.

Tides are caused by the pull of the moon and, to a lesser degree, of the sun. When the two are in line, \
their effects add up, and the water rises higher and falls lower than usual. Sailors keep a printed table \
of these times, because a channel that is safe at noon may be dry sand by the evening.

To make the bread that the shop sells, mix 500 grams of flour with a spoonful of salt and a little yeast. \
Add warm water, knead the dough for ten minutes, and leave it overnight in a cool place. Bake it in a very \
hot oven until the crust is dark and the loaf sounds hollow.

"How long will you stay?" the captain asked, as he tied the rope to the pier. "I have not decided," she \
said. "That is what they all say," he answered, "and some of them are still here."
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("quantization")


@pytest.fixture(scope="module")
def models(root):
    return {kind: save_model(root / kind, kind) for kind in MODELS}


@pytest.mark.parametrize("kind", MODELS)
def test_int8_equals_eager_on_rounded_weights(kind, root, models):
    build(root / kind, root / "cache", quantize="int8")
    model = aotc.load(root / kind, cache_dir=root / "cache", device="cpu", quantize="int8")
    assert_as_eager(answers(model), round_weights(copy.deepcopy(models[kind]), "int8"))


def test_two_ranks_are_as_close_to_the_exact_model_as_one(root, models):
    build(root / "llama", root / "cache", quantize="int8", tp=2)
    code = """
    result = answers(aotc.load(f"{given}/llama", cache_dir=f"{given}/cache", device="cpu", quantize="int8"))
    """
    first, second = run_ranks(2, ANSWERS + code, root)
    ids = torch.tensor(PROMPTS[:1])
    exact, one = (
        m(ids).logits[0] for m in (models["llama"], round_weights(copy.deepcopy(models["llama"]), "int8"))
    )
    # Each rank scales its own part of a row, so the rounding differs from one rank's.
    assert first == second
    assert 0.3 < (torch.tensor(first["logits"][0]) - exact).norm() / (one - exact).norm() < 1.5


def test_a_load_holds_one_layer_at_full_size_at_a_time(root, models):
    (program,) = programs(root / "cache", build(root / "llama", root / "cache", quantize="int8").manifest)
    made, alive, device = [], [], torch.device("cpu")

    def read(weight):
        tensor = random_reader(device, {"model.rotary_emb.inv_freq": torch.ones(4)})(weight)
        made.extend([weakref.ref(tensor)] if "proj.weight" in weight.name else [])
        return tensor

    def quantize(weight, format):
        made.append(weakref.ref(weight))
        alive.append({id(ref()) for ref in made if ref() is not None})
        return operators.quantize(weight, format)

    values = load_weights(program, read, device, {"aotc.quantize.default": quantize})
    assert [len(held) for held in alive] == [1] * 9
    assert [name for name, t in values.items() if t.dim() == 2 and t.dtype != torch.int8] == [
        "@model.embed_tokens.weight"
    ]


@pytest.mark.parametrize(("kind", "format"), [("llama", "fp8"), ("gpt_oss", "int4")])
def test_other_formats_equal_eager_on_rounded_weights(kind, format, root, models):
    build(root / kind, root / "cache", quantize=format)
    model = aotc.load(root / kind, cache_dir=root / "cache", device="cpu", quantize=format)
    assert_as_eager(answers(model), round_weights(copy.deepcopy(models[kind]), format))


def test_int4_with_a_tied_head_in_int8_runs_on_one_rank_and_on_two_with_an_adapter(tmp_path):
    # Each rank's part of a row is whole groups, so the rounding is that of one rank.
    eager = save_model(tmp_path / "model", "qwen2", hidden_size=192, intermediate_size=128, noise=0.05)
    round_weights(eager, "int4")
    eager.lm_head.weight = torch.nn.Parameter(rounded(eager.lm_head.weight.detach(), "int8"))
    build(tmp_path / "model", tmp_path / "one", quantize="int4")
    model = aotc.load(tmp_path / "model", cache_dir=tmp_path / "one", device="cpu", quantize="int4")
    assert_as_eager(answers(model), eager)
    merged = save_adapter(eager, tmp_path / "adapter", 2)
    build(tmp_path / "model", tmp_path / "cache", quantize="int4", tp=2, lora_rank=2)
    code = """
    model = aotc.load(f"{given}/model", cache_dir=f"{given}/cache", device="cpu", quantize="int4")
    result = [answers(model)]
    model.load_lora(f"{given}/adapter")
    result.append(answers(model))
    """
    (plain, adapted), _ = run_ranks(2, ANSWERS + code, tmp_path)
    assert_as_eager(plain, eager)
    assert_as_eager(adapted, merged, tolerance=1e-3)


def test_packed_experts_are_compiled_where_the_cpu_has_kernels(root, models):
    def cuts(target):
        outcome = build(root / "gpt_oss", root / "cache", quantize="int4", target=target)
        (program,) = programs(root / "cache", outcome.manifest)
        return {step.op for step in program.variants[0].steps if isinstance(step, Op)}

    assert cuts("x86-64-v2") - cuts("x86-64-v3") == {EXPERT_LINEAR}


@pytest.mark.compiled
def test_compiled_int8_equals_eager_and_widens_no_weight_for_a_few_tokens(tmp_path):
    eager = save_model(tmp_path / "model", "llama", num_hidden_layers=1)
    build(tmp_path / "model", tmp_path / "cache", quantize="int8", level=2)
    model = aotc.load(tmp_path / "model", cache_dir=tmp_path / "cache", device="cpu", quantize="int8")
    assert_as_eager(answers(model), round_weights(eager, "int8"))

    def largest_allocation(model, ids):
        with torch.profiler.profile(profile_memory=True) as profile:
            model(input_ids=torch.tensor([ids]))
        # Each allocation itself: an operator's total leaves out what it has freed again.
        return max(e.nbytes() for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")

    build(tmp_path / "model", tmp_path / "plain", quantize="int8")
    plain, half = (
        aotc.load(tmp_path / "model", cache_dir=tmp_path / "plain", quantize="int8"),
        eager.lm_head.weight.nbytes // 2,
    )
    for ids in ([5], [5, 6]):
        assert largest_allocation(model, ids) < half < largest_allocation(plain, ids)


@pytest.mark.hub
def test_int8_raises_the_perplexity_of_smollm2_by_less_than_2_percent(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    build(name, tmp_path, quantize="int8")
    model = aotc.load(name, cache_dir=tmp_path, device="cpu", quantize="int8")
    eager = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor([model.encode(TEXT)])
    with torch.no_grad():
        losses = [
            torch.nn.functional.cross_entropy(m(ids).logits[0, :-1], ids[0, 1:]) for m in (eager, model)
        ]
    exact, packed = map(math.exp, losses)
    print(f"perplexity over {ids.numel()} tokens: eager {exact:.3f}, int8 {packed:.3f}")
    assert 1e-5 < abs(packed / exact - 1) < 0.02
