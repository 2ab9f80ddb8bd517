"""What is read of a quantization config, and what is refused."""

import json

import pytest

import aotc
from aotc.hf.files import open_model
from aotc.hf.identity import whole_config
from aotc.hf.quantized.config import FIELD, rule_of
from aotc.hf.quantized.rules import Layer

FP8 = dict(quant_method="fp8", weight_block_size=[128, 128])
GPTQ = dict(quant_method="gptq", bits=4)
INT4 = dict(num_bits=4, type="int", group_size=32, strategy="group")


def compressed(format="pack-quantized", weights=INT4, group=(), **more):
    groups = {"group_0": dict(targets=["Linear"], weights=weights, **dict(group))}
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups, **more)


@pytest.fixture
def read(tmp_path_factory):
    def read(config=(), **files):
        folder = tmp_path_factory.mktemp("model")
        for name, contents in {"config": {"model_type": "llama", **dict(config)}, **files}.items():
            (folder / f"{name}.json").write_text(json.dumps(contents), encoding="utf-8-sig")
        return whole_config(open_model(folder))

    return read


def test_settings_are_the_same_wherever_their_library_wrote_them(read):
    inner = dict(quant_algo="NVFP4", group_size=16, exclude_modules=["b*", "a"], kv_cache_quant_algo="FP8")
    beside = dict(producer={"name": "modelopt"}, quantization=inner)
    within = {FIELD: dict(quant_method="modelopt", quant_algo="NVFP4", ignore=["a", "b*"], config_groups={})}
    assert read(hf_quant_config=beside) == read(within) == read(within, hf_quant_config=beside) != read()
    old = read(quant_config=dict(w_bit=4, q_group_size=64, version="GEMM", zero_point=True))
    assert old == read({FIELD: dict(quant_method="AWQ", bits=4, group_size=64)})
    assert read(quantize_config=dict(bits=4, damp_percent=0.1)) == read({FIELD: GPTQ})
    assert read({FIELD: dict(bits=4)}, quantize_config=dict(bits=4)) == read({FIELD: GPTQ})
    assert read({FIELD: GPTQ}, quantize_config=dict(bits=4, format="gptq_v2")) != read({FIELD: GPTQ})
    assert read({"compression_config": compressed()}) == read({FIELD: compressed()})


def test_a_config_that_its_library_saved_again_is_the_same(read):
    from compressed_tensors.quantization import QuantizationConfig
    from transformers import AwqConfig, GPTQConfig

    inputs = dict(num_bits=8, type="float", strategy="token", dynamic=True)
    weights = dict(num_bits=8, type="float", strategy="channel", observer="mse")
    for old in (
        compressed(weights=dict(INT4, actorder="weight"), quantization_status="frozen"),
        compressed("float-quantized", weights, dict(input_activations=inputs), quantization_status="frozen"),
    ):
        new = json.loads(QuantizationConfig(**old | {"quantization_status": "compressed"}).model_dump_json())
        new["config_groups"]["group_0"]["format"] = old["format"]
        new["config_groups"]["group_0"]["weights"]["observer"] = "minmax"
        assert read({FIELD: new}) == read({FIELD: old})
    assert read({FIELD: GPTQConfig(bits=4).to_dict()}) == read({FIELD: GPTQ})
    assert read({FIELD: AwqConfig().to_dict()}) == read({FIELD: dict(quant_method="awq")})


@pytest.mark.parametrize(
    "weights",
    [
        dict(num_bits=8),
        dict(num_bits=8, group_size=-1),
        dict(INT4, actorder="group", symmetric=False),
        dict(strategy="block", block_structure=[16, 32]),
    ],
)
def test_the_settings_that_are_kept_give_the_same_scheme(weights, read):
    given, layer = compressed(weights=weights), Layer(("up",), "linear", ("Linear",), in_block=True)
    assert rule_of(read({FIELD: given})[FIELD])(layer) == rule_of(given)(layer)


@pytest.mark.parametrize("settings", [FP8, dict(FP8, weight_block_size=None), GPTQ, compressed()])
def test_what_was_read_reads_as_itself(settings, read):
    config = read({"text_config": {FIELD: settings}})
    assert read(config) == config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(quant_method="hqq"), "quantized with hqq"),
        (dict(load_in_4bit=True), "quantized with bitsandbytes"),
        (dict(bits=4, group_size=128), "has no quant_method"),
        ("fp8", "'fp8', which is no config"),
        (dict(FP8, fmt="e5m2"), "fmt is 'e5m2'"),
        (dict(FP8, expert_dtype="fp4"), "expert_dtype is 'fp4'"),
        (dict(FP8, weight_block_size=[128, 0]), "weight_block_size is"),
        (dict(FP8, modules_to_not_convert="lm_head"), "modules_to_not_convert is 'lm_head'"),
        (dict(FP8, modules_to_not_convert=["a(b"]), "no regular expression"),
        (dict(FP8, rotation="hadamard"), "rotation is 'hadamard'"),
        (dict(GPTQ, bits=3), "bits is 3, .* it reads 4, 8"),
        (dict(quant_method="gptq"), "bits is missing"),
        (dict(GPTQ, checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (dict(GPTQ, is_marlin_format=True), "is_marlin_format is True"),
        (dict(GPTQ, dynamic={"mlp": {"bits": 2}}), "dynamic.bits is 2"),
        (dict(GPTQ, group_size=0), "group_size is 0"),
        (dict(quant_method="awq", version="gemv"), "version is 'gemv'"),
        (dict(quant_method="modelopt", quant_algo="W4A16_AWQ"), "quant_algo is 'W4A16_AWQ'"),
        (dict(quant_method="modelopt", quant_algo="NVFP4", pre_quant_scale=True), "pre_quant_scale is True"),
        (dict(quant_algo="MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "Q8_0"}}), "'a'.*'Q8_0'"),
        (compressed("marlin-24"), "format is 'marlin-24'"),
        (compressed(weights=dict(INT4, num_bits=2)), "group_0.weights.num_bits is 2"),
        (compressed(group=dict(output_activations={"num_bits": 8})), "output_activations is"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config is"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config is"),
    ],
)
def test_what_aotc_does_not_implement_is_refused_by_name(settings, message, read):
    with pytest.raises(aotc.BuildError, match=message):
        read({FIELD: settings})


@pytest.mark.parametrize(
    ("settings", "alone", "quantized"),
    [
        (dict(FP8, modules_to_not_convert=["m.1.mlp.gate"]), "m.1.mlp.gate", "m.1.mlp.gate_proj"),
        (dict(FP8, modules_to_not_convert=["m.1"]), "m.1.mlp.up", "m.11.mlp.up"),
        (dict(FP8, ignored_layers=["m.*.attn"]), "m.1.attn.q", "m.1.attn_q"),
        (compressed(ignore=["re:.*attn", "m.1"]), "m.1.attn.q", "m.1.mlp.up"),
        (dict(quant_algo="FP8", exclude_modules=["m.1.attn*"]), "m.1.attn.q", "mx1.attn.q"),
        (dict(GPTQ, dynamic={"-:.*attn": {}}), "m.1.attn.q", "m.1.mlp.up"),
    ],
)
def test_each_library_has_its_own_way_to_name_the_modules_it_leaves_alone(settings, alone, quantized, read):
    rule = rule_of(read({FIELD: settings})[FIELD])
    assert rule(Layer((alone,), "linear", ("Linear",), in_block=True)) is None
    assert not rule(Layer((quantized,), "linear", ("Linear",), in_block=True)).optional


def test_gptq_may_list_modules_that_it_left_alone(read):
    rule = rule_of(read({FIELD: dict(GPTQ, modules_to_not_convert=["attn.q"])})[FIELD])
    layers = [Layer((name,), "linear", ("Linear",), in_block=True) for name in ("m.1.attn.q", "m.1.mlp.up")]
    assert [rule(layer).optional for layer in layers] == [True, False]
