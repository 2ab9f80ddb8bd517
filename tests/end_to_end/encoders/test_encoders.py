"""Encoders of text and images, built from a config and compared with transformers."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

import aotc
from tests.support.bundles import aotc_command
from tests.support.encoders import (
    ENCODERS,
    VOCAB,
    assert_same_outputs,
    save_tiny,
    save_tokenizer,
    tiny_inputs,
)
from tests.support.processes import run_without_compiler

pytestmark = pytest.mark.filterwarnings("error::aotc.FallbackWarning")
TEXTS = ["w5 w9", "w7 w8 w9 w10 w11 w12", "w3"]


def build_and_load(folder, **options):
    aotc.build(folder, level=0, **options)
    return aotc.load(folder)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """A compiled BERT's folder, its cache and the eager model."""
    root = tmp_path_factory.mktemp("bert")
    eager = save_tiny(root / "model", "BertModel")
    save_tokenizer(root / "model")
    aotc.build(root / "model", level=1, cache_dir=root / "cache")
    return root / "model", root / "cache", eager


@pytest.mark.parametrize(("task", "name"), [(task, name) for task in ENCODERS for name in ENCODERS[task]])
def test_outputs_equal_transformers_at_every_batch_size_and_length(task, name, tmp_path):
    eager = save_tiny(tmp_path / "model", name)
    model = build_and_load(tmp_path / "model")
    assert model.manifest.task == task
    for batch, length in [(1, 1), (1, 6), (2, 1), (4, 9), (2, model.max_length or 50)]:
        assert_same_outputs(model, eager, tiny_inputs(eager, batch, length))
    if model.max_length:
        with pytest.raises(aotc.InputMismatch, match=f"limit of {model.max_length}"):
            model(**tiny_inputs(eager, 1, model.max_length + 1))


@pytest.mark.compiled
def test_compiled_code_serves_with_or_without_the_optional_inputs(bert):
    folder, cache, eager = bert
    model = aotc.load(folder, cache_dir=cache)
    for batch, length in [(1, 1), (1, 40), (5, 9)]:
        inputs = tiny_inputs(eager, batch, length)
        for left_out in [(), ("attention_mask",), ("token_type_ids",), ("attention_mask", "token_type_ids")]:
            assert_same_outputs(model, eager, {k: v for k, v in inputs.items() if k not in left_out})
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    expected = eager(ids.flip(1), mask.flip(1))[0]
    torch.testing.assert_close(model(ids.flip(1).int(), mask.flip(1).bool())[0], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model(ids.tolist())[0], eager(ids)[0], atol=1e-4, rtol=0)


@pytest.mark.compiled
def test_inputs_may_have_any_layout_and_autocast_is_refused(bert):
    folder, cache, eager = bert
    model, inputs = aotc.load(folder, cache_dir=cache), tiny_inputs(eager, 4)
    for view in (lambda t: t.t().contiguous().t(), lambda t: t[1:, ::2], lambda t: t[1:2].expand(3, -1)):
        assert_same_outputs(model, eager, {name: view(tensor) for name, tensor in inputs.items()})
    with torch.autocast("cpu"), pytest.raises(aotc.InputMismatch, match="autocast"):
        model(**inputs)


@pytest.mark.compiled
def test_text_is_embedded_with_no_compiler_and_no_transformers(bert):
    folder, cache, eager = bert
    code = 'result = aotc.load(given["model"], cache_dir=given["cache"]).embed("w5 w9").tolist()'
    vector = run_without_compiler(code, {"model": folder, "cache": cache})
    expected = eager(torch.tensor([[1, 5, 9, 2]]))[0][0].mean(0)
    torch.testing.assert_close(torch.tensor(vector), expected, atol=1e-4, rtol=0)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"input_ids": [[1, VOCAB]]}, f"input_ids holds {VOCAB}"),
        ({"input_ids": [[-1]]}, "input_ids holds -1"),
        ({"input_ids": [[1]], "token_type_ids": [[2]]}, "token_type_ids holds 2"),
        ({"input_ids": [[1] * 41]}, "41 tokens, past the model's limit of 40"),
        ({"input_ids": torch.zeros(0, 3, dtype=torch.long)}, r"shape \[0, 3\]"),
        ({"input_ids": [1, 2]}, r"takes \[batch, length\]"),
        ({"input_ids": [[1, 2], [3]]}, "not an array"),
        ({"input_ids": torch.ones(1, 2)}, "dtype float32"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "attention_mask has shape"),
        ({"input_ids": [[1]], "output_hidden_states": True}, "output_hidden_states"),
        ({}, "input_ids is missing"),
    ],
)
def test_bad_input_is_an_error_and_the_next_call_works(bert, inputs, cause):
    folder, cache, eager = bert
    model = aotc.load(folder, cache_dir=cache)
    with pytest.raises(aotc.InputMismatch, match=cause):
        model(**inputs)
    assert_same_outputs(model, eager, tiny_inputs(eager, 2))


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda hidden: hidden.mean(0)),
        ({"pooling_mode": "lasttoken"}, lambda hidden: hidden[-1]),
        (
            {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True},
            lambda hidden: torch.cat([hidden[0], hidden.amax(0)]),
        ),
    ],
)
def test_embed_truncates_pools_and_normalises_as_the_files_say(bert, tmp_path, pooling, pool):
    _, cache, eager = bert
    folder = shutil.copytree(bert[0], tmp_path / "model")
    (folder / "1_Pooling").mkdir()
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    files = {
        "modules.json": [{"type": f"sentence_transformers.models.{t}", "path": path} for t, path in modules],
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": 6},
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents), encoding="utf-8-sig")
    rows = [[1, 5, 9, 2], [1, 7, 8, 9, 10, 2], [1, 3, 2]]
    expected = torch.nn.functional.normalize(
        torch.stack([pool(eager(torch.tensor([r]))[0][0]) for r in rows])
    )
    vectors = aotc.load(folder, cache_dir=cache).embed(TEXTS * 12)
    torch.testing.assert_close(vectors, expected.repeat(12, 1), atol=1e-5, rtol=0)
    result = aotc_command("run", "--model", folder, "--cache-dir", cache, "--prompt", TEXTS[1], "--json")
    assert json.loads(result.stdout)["embedding"] == pytest.approx(expected[1].tolist(), abs=1e-5)


@pytest.mark.compiled
def test_embed_adds_the_default_prompt_and_runs_a_dense_module(bert, tmp_path):
    _, cache, eager = bert
    folder, dense = shutil.copytree(bert[0], tmp_path / "model"), torch.nn.Linear(32, 3)
    files = {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path}
            for kind, path in [("Transformer", ""), ("Pooling", "pool"), ("Dense", "dense")]
        ],
        "pool/config.json": {"pooling_mode": "mean", "include_prompt": False},
        "dense/config.json": {"in_features": 32, "out_features": 3, "activation_function": "torch.nn.Tanh"},
        "config_sentence_transformers.json": {"prompts": {"query": "w7 "}, "default_prompt_name": "query"},
    }
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))
    safetensors.torch.save_file(dense.state_dict(prefix="linear."), folder / "dense/model.safetensors")
    expected = dense(eager(torch.tensor([[1, 7, 5, 9, 2]]))[0][0, 2:].mean(0)).tanh()
    torch.testing.assert_close(aotc.load(folder, cache_dir=cache).embed("w5 w9"), expected, atol=1e-5, rtol=0)


@pytest.mark.compiled
def test_a_checkpoint_without_a_pooler_serves_the_other_outputs(bert):
    folder, cache, eager = bert
    weights = {name: tensor for name, tensor in eager.state_dict().items() if "pooler" not in name}
    output = aotc.load(folder, cache_dir=cache, weights=weights)(**tiny_inputs(eager, 2))
    assert list(output) == ["last_hidden_state"]
    torch.testing.assert_close(output[0], eager(**tiny_inputs(eager, 2))[0], atol=1e-4, rtol=0)


def test_a_reranker_scores_pairs_with_their_token_types(tmp_path):
    eager = save_tiny(tmp_path / "model", "BertForSequenceClassification", num_labels=1)
    save_tokenizer(tmp_path / "model")
    model = build_and_load(tmp_path / "model")
    expected = eager(
        torch.tensor([[1, 5, 9, 2, 3, 2]]), token_type_ids=torch.tensor([[0, 0, 0, 0, 1, 1]])
    ).logits[0]
    torch.testing.assert_close(
        model.classify([tuple(TEXTS[:2]), ("w5 w9", "w3")])[1], expected, atol=1e-4, rtol=0
    )
    result = aotc_command("run", "--model", tmp_path / "model", "--prompt", "w5 w9", "--pair", "w3")
    assert result.stdout == f"{expected.sigmoid().item():.4f}  LABEL_0\n"
    refused = aotc_command("run", "--model", tmp_path / "model", "--prompt", "w5", "--chat")
    assert (refused.exit_code, "does not take --chat" in refused.stderr) == (2, True)


def test_images_are_classified_at_the_size_that_the_preprocessor_gives(tmp_path):
    folder = tmp_path / "model"
    eager = save_tiny(folder, "ResNetForImageClassification", id2label={0: "cat", 1: "[b]dog"})
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 40})
    processor.save_pretrained(folder)
    build_and_load(folder)
    photo = Image.effect_noise((70, 50), 60).convert("LA")
    photo.save(tmp_path / "a photo.png")
    expected = eager(**processor(photo.convert("RGB"), return_tensors="pt")).logits[0]
    result = json.loads(
        aotc_command("run", "--model", folder, "--image", tmp_path / "a photo.png", "--json").stdout
    )
    assert result["logits"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert result["labels"][0]["label"] == eager.config.id2label[expected.argmax().item()]
    assert (
        "cannot read the image"
        in aotc_command("run", "--model", folder, "--image", folder / "config.json").stderr
    )

    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 48}).save_pretrained(folder)
    with pytest.raises(aotc.CacheMiss, match="preprocessor_size"):
        aotc.load(folder)


def test_a_config_that_names_no_class_is_hit_by_the_model_saved_from_it(tmp_path):
    eager = save_tiny(tmp_path / "model", "BertForSequenceClassification")
    eager.config.architectures = None
    eager.config.save_pretrained(tmp_path / "config")
    aotc.build(tmp_path / "config", level=0, task="classify")
    assert_same_outputs(aotc.load(tmp_path / "model"), eager, tiny_inputs(eager, 2))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tp": 2}, "tp is for decoders"),
        ({"task": "seq2seq"}, "no class"),
        ({"task": "embd"}, "no task 'embd'"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused_at_build(tmp_path, options, cause):
    save_tiny(tmp_path / "model", "BertModel")
    with pytest.raises(aotc.Error, match=cause):
        aotc.build(tmp_path / "model", level=0, **options)


def test_a_windowed_model_with_a_million_positions_builds_with_no_mask_of_that_size(tmp_path):
    window = dict(use_sliding_window=True, sliding_window=4, layer_types=["sliding_attention"])
    folder, positions = tmp_path / "model", 1 << 20
    eager = save_tiny(folder, "Qwen3Model", num_hidden_layers=1, max_position_embeddings=positions, **window)
    model = build_and_load(folder)
    assert model.max_length == positions
    assert_same_outputs(model, eager, tiny_inputs(eager, 2))
