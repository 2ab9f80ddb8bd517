"""Adapters that peft saved, against peft."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import aotc
from tests.support.decoders import greedy
from tests.support.passes import ANSWERS, answers, assert_as_eager, build, round_weights, save_model
from tests.support.processes import run_ranks

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

RANK = 8
MODELS = ["llama", "gpt2", "phi3", "gemma3_text", "mixtral"]
ADAPTERS = {
    "q and v": ("llama", dict(r=2, lora_alpha=3, target_modules=["q_proj", "v_proj"])),
    "every linear": ("llama", dict(r=RANK, lora_alpha=4, target_modules="all-linear")),
    "rslora": ("llama", dict(r=5, lora_alpha=2, use_rslora=True, target_modules=["k_proj", "down_proj"])),
    "patterns": (
        "llama",
        dict(
            r=3,
            lora_alpha=2,
            target_modules="all-linear",
            rank_pattern={"up_proj": 7, r"layers\.1\..*o_proj": 1},
            alpha_pattern={"^model.layers.0.self_attn.q_proj": 6, "proj": 50},
        ),
    ),
    "one layer": ("llama", dict(r=4, target_modules=["gate_proj"], layers_to_transform=[1])),
    "embedding and head": ("llama", dict(r=4, lora_alpha=1, target_modules=["embed_tokens", "lm_head"])),
    "scaled and tied": ("gemma3_text", dict(r=4, lora_alpha=1, target_modules=["embed_tokens", "lm_head"])),
    "fan_in_fan_out": ("gpt2", dict(r=4, lora_alpha=2, fan_in_fan_out=True, target_modules="all-linear")),
    "fused": ("phi3", dict(r=6, lora_alpha=3, target_modules="all-linear")),
    "beside experts": ("mixtral", dict(r=4, lora_alpha=2, target_modules=["q_proj", "o_proj"])),
}


def save_adapter(base, folder, noise=0.1, **options):
    """Saves an adapter whose every factor matters, and returns peft's model of it."""
    torch.manual_seed(1)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, noise)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def bases(root):
    return {kind: save_model(root / kind, kind) for kind in MODELS}


@pytest.fixture(scope="module")
def adapted(root, bases):
    return {name: save_adapter(bases[kind], root / name, **more) for name, (kind, more) in ADAPTERS.items()}


@pytest.fixture(scope="module")
def served(root, bases):
    for kind in bases:
        build(root / kind, root / "cache", lora_rank=RANK)
    return {kind: aotc.load(root / kind, cache_dir=root / "cache", device="cpu") for kind in bases}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_takes_the_place_of_the_last_and_equals_peft(name, root, served, adapted):
    model = served[ADAPTERS[name][0]]
    before = answers(model)
    model.load_lora(root / name)
    assert answers(model) != before
    assert_as_eager(answers(model), adapted[name])


def test_no_prefix_outlives_the_adapter_that_it_was_computed_with(root, served, bases, tmp_path):
    model, ids = served["llama"], list(range(3, 43))
    model.unload_lora()
    stream = model.stream(ids[:30], 40, ignore_eos=True)
    begun = [next(stream)]
    for noise in (0.1, 0.3):
        eager = save_adapter(bases["llama"], tmp_path, noise, r=2, target_modules=["k_proj", "v_proj"])
        model.load_lora(tmp_path)
        answers = [model.generate(ids, 4, ignore_eos=True, details=True) for _ in range(2)]
        assert [each.token_ids for each in answers] == [greedy(eager, ids, 4)] * 2
        assert [each.cached_tokens for each in answers] == [0, 32]
    model.unload_lora()
    # The stream's pages hold the keys of several adapters.
    answer = model.generate(mixed := [*ids[:30], *begun, *stream], 4, ignore_eos=True, details=True)
    assert (answer.token_ids, answer.cached_tokens) == (greedy(bases["llama"], mixed, 4), 0)


def test_unloading_gives_the_base_model_back(root, served, bases, adapted):
    served["llama"].load_lora(root / "every linear")
    served["llama"].unload_lora()
    assert_as_eager(answers(served["llama"]), bases["llama"])


@pytest.mark.parametrize(
    ("options", "kinds"), [({"tp": 2}, ["llama", "gpt2", "phi3"]), ({"pp": 2}, ["llama"])]
)
def test_ranks_swap_adapters_together_with_no_compiler(options, kinds, root, bases, adapted, tmp_path):
    for kind in kinds:
        build(root / kind, tmp_path, lora_rank=RANK, **options)
    code = """
    import os
    root, result = given["root"], {}
    for kind, names in given["adapters"].items():
        model = aotc.load(f"{root}/{kind}", cache_dir=given["cache"], device="cpu")
        for name in names:
            model.load_lora(f"{root}/{name}")
            try:
                model.load_lora(f"{root}/{names[0] if os.environ['RANK'] == '0' else 'absent'}")
            except aotc.Error as error:
                result["refusal"] = str(error)
            result[name] = answers(model)
        model.unload_lora()
        result[kind] = answers(model)
    """
    adapters = {kind: [name for name in ADAPTERS if ADAPTERS[name][0] == kind] for kind in kinds}
    for rank in run_ranks(2, ANSWERS + code, {"root": root, "cache": tmp_path, "adapters": adapters}):
        assert "has no adapter_config.json" in rank.pop("refusal")
        for name, result in rank.items():
            assert_as_eager(result, (bases | adapted)[name])


def test_an_adapter_adds_to_quantized_weights(root, bases, tmp_path):
    base = round_weights(copy.deepcopy(bases["llama"]), "int8")
    eager = save_adapter(base, tmp_path / "adapter", **ADAPTERS["every linear"][1])
    build(root / "llama", tmp_path / "cache", lora_rank=RANK, quantize="int8")
    model = aotc.load(root / "llama", cache_dir=tmp_path / "cache", device="cpu", quantize="int8")
    model.load_lora(tmp_path / "adapter")
    assert_as_eager(answers(model), eager)


def assert_refused(model, folder, reason, root):
    model.load_lora(root / "rslora")
    before = answers(model)
    with pytest.raises(aotc.Error, match=reason):
        model.load_lora(folder)
    assert answers(model) == before


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(use_dora=True), "use_dora"),
        (dict(modules_to_save=["lm_head"]), "modules_to_save"),
        (dict(bias="all"), "sets bias"),
        (dict(lora_bias=True), "lora_bias"),
        (dict(init_lora_weights="pissa"), "init_lora_weights to 'pissa'"),
        (dict(r=RANK + 1), "rank 9 in .* room for 8"),
        (dict(rank_pattern={"1.self_attn.v_proj": 16}), r"(?s)rank 16 in model.layers.1.*--lora-rank 16"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, reason, root, served, bases, adapted, tmp_path):
    save_adapter(bases["llama"], tmp_path, target_modules=["q_proj", "v_proj"], **options)
    assert_refused(served["llama"], tmp_path, reason, root)


def edit_tensors(part, change):
    def edit(folder):
        tensors = load_file(folder / "adapter_model.safetensors")
        changed = {key: change(tensor) if part in key else tensor for key, tensor in tensors.items()}
        save_file({k: t.clone() for k, t in changed.items() if t is not None}, folder / "new")
        (folder / "new").replace(folder / "adapter_model.safetensors")

    return edit


def edit_config(**changes):
    def edit(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (edit_tensors("lm_head.lora_B", lambda t: None), "lora_B of lm_head .* is missing"),
        (edit_tensors("lm_head.lora_A", lambda t: t[:, 1:]), r"is \[4, 47\], and the model needs \[4, 48\]"),
        (edit_tensors("lm_head.lora_B", lambda t: t / 0), "lm_head that are NaN"),
        (edit_tensors("lm_head.base_layer", lambda t: t + 1), "replaces the weight of lm_head"),
        (edit_config(peft_type="IA3"), "IA3"),
        (edit_config(target_modules=None), "has no target_modules"),
        (edit_config(target_modules="("), "target_modules .* is not valid"),
        (edit_config(target_modules=["q_proj"]), "has no factors for a module that its target_modules"),
        (edit_config(exclude_modules=7), "exclude_modules .* is 7"),
        (edit_config(layers_to_transform="0"), "layers_to_transform .* is '0'"),
        (edit_config(layers_pattern="layers"), "a layers_pattern and no layers_to_transform"),
        (
            edit_config(target_modules=["lm_head", "q_proj"], init_lora_weights=False),
            "no factors for model.layers.0.self_attn.q_proj",
        ),
        (edit_config(r="four"), "not a number"),
        (edit_config(alpha_pattern={"(": 1}), "alpha_pattern .* is not valid"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("cut short"), "cannot be read"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model"),
    ],
)
def test_a_damaged_adapter_is_refused(damage, reason, root, served, adapted, tmp_path):
    damage(shutil.copytree(root / "embedding and head", tmp_path / "adapter"))
    assert_refused(served["llama"], tmp_path / "adapter", reason, root)


@pytest.mark.parametrize(
    "changes",
    [
        dict(target_modules=["q_proj", "mlp.down_proj", "proj"]),
        dict(target_modules=r".*\.1\..*(q|up)_proj|k_proj"),
        dict(target_modules="ALL-LINEAR", exclude_modules=["o_proj", "model.layers.0.mlp.up_proj"]),
        dict(exclude_modules=r".*\.mlp\..*"),
        dict(layers_to_transform=0),
        dict(layers_to_transform=[]),
        dict(layers_to_transform=[1], layers_pattern=["blocks", "layers"], target_modules=["v_proj"]),
        dict(layers_to_transform=[1], target_modules=["v_proj", "model.layers.0.mlp.up_proj", "lm_head"]),
        dict(target_modules=["q_proj", "embed_tokens"]),
    ],
    ids=str,
)
def test_the_config_and_not_the_tensors_says_what_is_adapted(changes, root, served, bases, tmp_path):
    linears = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]
    save_adapter(bases["llama"], tmp_path, r=2, target_modules=linears)
    edit_config(**changes)(tmp_path)
    served["llama"].load_lora(tmp_path)
    eager = peft.PeftModel.from_pretrained(copy.deepcopy(bases["llama"]), tmp_path)
    assert_as_eager(answers(served["llama"]), eager)


def test_a_pattern_that_peft_widens_beside_experts_is_refused(root, served, adapted, tmp_path):
    shutil.copytree(root / "beside experts", tmp_path / "adapter")
    edit_config(target_modules=r".*\.0\..*q_proj")(tmp_path / "adapter")
    with pytest.raises(aotc.Error, match=r"target_modules .* leaves out model\.layers\.1\.self_attn\.q_proj"):
        served["mixtral"].load_lora(tmp_path / "adapter")


def test_an_adapter_of_another_model_is_refused(root, served, adapted):
    assert_refused(served["llama"], root / "fan_in_fan_out", "changes transformer.h.0", root)


@pytest.fixture(scope="module")
def beside(root, adapted):
    """A model's folder that holds an adapter too."""
    folder = shutil.copytree(root / "llama", root / "beside")
    return shutil.copytree(root / "patterns", folder, dirs_exist_ok=True)


def test_an_adapter_beside_the_weights_is_applied(root, served, bases, beside):
    eager = transformers.AutoModelForCausalLM.from_pretrained(beside)
    options = dict(cache_dir=root / "cache", device="cpu")
    assert_as_eager(answers(aotc.load(beside, **options)), eager)
    assert_as_eager(answers(aotc.load(root / "llama", weights=beside, **options)), eager)
    assert_as_eager(answers(aotc.load(beside, weights=root / "llama", **options)), bases["llama"])


def test_a_bundle_with_no_room_says_how_to_build_one(root, beside, tmp_path):
    build(root / "llama", tmp_path)
    with pytest.raises(aotc.Error, match="--lora-rank"):
        aotc.load(root / "llama", cache_dir=tmp_path, device="cpu").load_lora(root / "rslora")
    with pytest.raises(aotc.Error, match=r"(?s)has an adapter \(adapter_config.json\).*--lora-rank 7"):
        aotc.load(beside, cache_dir=tmp_path, device="cpu")


@pytest.mark.hub
@pytest.mark.compiled
def test_compiled_smollm2_equals_peft(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    build(name, tmp_path / "cache", lora_rank=16, level=1)
    model = aotc.load(name, cache_dir=tmp_path / "cache", device="cpu")
    ids = torch.tensor([model.encode("The capital of France is")])
    for options in (dict(r=16, target_modules="all-linear"), dict(r=4, use_rslora=True)):
        eager = save_adapter(base, tmp_path / "adapter", noise=0.03, **options)
        model.load_lora(tmp_path / "adapter")
        with torch.no_grad():
            torch.testing.assert_close(model(ids).logits, eager(ids).logits, atol=1e-3, rtol=1e-3)
            assert (eager(ids).logits - base(ids).logits).abs().max() > 0.1
