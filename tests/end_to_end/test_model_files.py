"""Which of a model's files a load reads, and when: beside other weights, after a change, and offline."""

import contextlib
import json
import shlex
import shutil
import warnings

import pytest
import safetensors.torch
import torch
import transformers

import aotc
from tests.support import decoders, encoders
from tests.support.bundles import aotc_command
from tests.support.hub import mock_hub, set_offline
from tests.support.processes import run_without_compiler

PROMPT = [1, 5, 9, 2]
MODULES = [
    {"type": f"sentence_transformers.models.{kind}", "path": path}
    for kind, path in [("Transformer", ""), ("Pooling", "pool"), ("Normalize", "norm")]
]


def write(folder, name, contents):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(contents))


def swap_words(folder):
    """Makes `w5` token 9, and `w9` token 5."""
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {"w5": 9, "w9": 5}
    write(folder, "tokenizer.json", saved)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A decoder and an embedding model, each built with its tokenizer."""
    root = tmp_path_factory.mktemp("files")
    decoders.save_tiny(root / "llama", "llama", num_hidden_layers=1, eos_token_id=None)
    encoders.save_tiny(root / "bert", "BertForMaskedLM")
    write(root / "bert", "modules.json", MODULES)
    write(root / "bert", "pool/config.json", {"pooling_mode": "cls"})
    for name in ("llama", "bert"):
        encoders.save_tokenizer(root / name)
        aotc.build(root / name, level=0, cache_dir=root / "cache")
    return root


@pytest.fixture
def tuned(root, tmp_path):
    return shutil.copytree(root / "llama", tmp_path / "tuned")


def sentence_vector(folder):
    hidden = transformers.AutoModel.from_pretrained(folder)(torch.tensor([PROMPT])).last_hidden_state
    return torch.nn.functional.normalize(hidden[0, 0], dim=0)


def test_the_tokenizer_that_the_build_had_needs_no_transformers(root, tuned):
    code = 'result = aotc.load(given["model"], cache_dir=given["cache"]).encode("w5 w9")'
    assert run_without_compiler(code, {"model": tuned, "cache": root / "cache"}) == PROMPT


@pytest.mark.parametrize("had", ["none", "another"])
def test_a_tokenizer_that_the_build_did_not_have_is_told_of_with_the_build_that_records_it(
    tuned, tmp_path, had
):
    first = shutil.copytree(tuned, tmp_path / "first", ignore=shutil.ignore_patterns("tokenizer*"))
    if had == "another":
        encoders.save_tokenizer(first)
        swap_words(first)
    options = {"cache_dir": tmp_path / "a cache", "level": 0}
    (old,) = aotc.build(first, **options).keys
    with pytest.warns(UserWarning, match="no record of the tokenizer of tuned") as caught:
        assert aotc.load(tuned, **options).encode("w5 w9") == PROMPT

    command = shlex.split(str(caught[0].message).partition("run: ")[2])
    assert "Built tuned" in aotc_command(*command[1:]).output
    model = aotc.load(tuned, **options)
    assert model.manifest.key != old and "tokenizer" in model.manifest.attachments
    with warnings.catch_warnings(action="error"):
        assert model.encode("w5 w9") == PROMPT
    assert all(each.present for each in aotc.build([first, tuned], **options).builds)
    assert aotc.load(first, **options).manifest.key == old


def test_other_weights_bring_their_tokenizer_and_settings(root, tuned):
    eager = transformers.AutoModelForCausalLM.from_pretrained(tuned)
    first = eager(torch.tensor([PROMPT])).logits[0, -1].argmax().item()
    swap_words(tuned)
    write(tuned, "generation_config.json", {"eos_token_id": first})
    model = aotc.load(root / "llama", cache_dir=root / "cache", weights=tuned)
    assert (model.encode("w5 w9"), model.generate(PROMPT, 4)) == ([1, 9, 5, 2], [first])

    # With no generation config, transformers reads the config beside the weights, and no other model's.
    (tuned / "generation_config.json").unlink()
    write(tuned, "config.json", json.loads((tuned / "config.json").read_text()) | {"eos_token_id": first})
    assert aotc.load(root / "llama", cache_dir=root / "cache", weights=tuned).generate(PROMPT, 4) == [first]


def test_the_models_own_files_stand_in_for_what_other_weights_come_without(root, tmp_path):
    shutil.copy(root / "bert" / "model.safetensors", tmp_path)
    vector = aotc.load(root / "bert", cache_dir=root / "cache", weights=tmp_path).embed("w5 w9")
    torch.testing.assert_close(vector, sentence_vector(root / "bert"))


def test_another_tokenizer_does_not_take_the_models_chat_template(root, tuned, tmp_path):
    base = shutil.copytree(tuned, tmp_path / "base")
    (base / "chat_template.jinja").write_text("w7")
    with pytest.raises(aotc.Error, match="tuned has no chat template"):
        aotc.load(base, cache_dir=root / "cache", weights=tuned).encode("w5", chat=True)


def test_other_weights_whose_config_computes_otherwise_are_refused(root, tuned):
    config = json.loads((tuned / "config.json").read_text())
    write(tuned, "config.json", config | {"pad_token_id": 7, "attention_dropout": 0.3})
    aotc.load(root / "llama", cache_dir=root / "cache", weights=tuned)
    write(tuned, "config.json", config | {"rms_norm_eps": 0.25})
    with pytest.raises(aotc.Error, match=r"rms_norm_eps = 0\.25"):
        aotc.load(root / "llama", cache_dir=root / "cache", weights=tuned)


@pytest.mark.parametrize(
    ("spelling", "refused"),
    [
        ({"rope_theta": 10000.0}, None),
        ({"rope_theta": 500.0}, "rope_theta = 500"),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, "rope_type = 'linear'"),
        ({"rope_theta": 10000.0, "num_key_value_heads": ...}, "num_key_value_heads = "),
    ],
)
def test_a_config_in_an_older_spelling_is_compared_as_transformers_reads_it(root, tuned, spelling, refused):
    config = json.loads((tuned / "config.json").read_text()) | {"rope_parameters": ...} | spelling
    write(tuned, "config.json", {name: value for name, value in config.items() if value is not ...})
    with pytest.raises(aotc.Error, match=refused) if refused else contextlib.nullcontext():
        aotc.load(root / "llama", cache_dir=root / "cache", weights=tuned)


def test_generation_settings_in_config_json_need_no_other_bundle(root, tuned, tmp_path):
    (tuned / "generation_config.json").unlink()
    config = json.loads((tuned / "config.json").read_text())
    write(tuned, "config.json", config | {"max_length": 7, "no_repeat_ngram_size": 1})
    expected = transformers.AutoModelForCausalLM.from_pretrained(tuned).generate(torch.tensor([PROMPT]))
    base = shutil.copytree(tuned, tmp_path / "base")
    write(base, "config.json", config | {"max_length": 9})
    for name, weights in ((tuned, None), (base, tuned)):
        model = aotc.load(name, cache_dir=root / "cache", weights=weights)
        assert model.generate(PROMPT) == expected[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("template", [None, "w7 {{ messages[0].content }}"], ids=["recorded", "not recorded"])
def test_a_tokenizer_that_is_replaced_after_the_load_is_not_used(root, tuned, template):
    if template:
        (tuned / "chat_template.jinja").write_text(template)
    model = aotc.load(tuned, cache_dir=root / "cache")
    swap_words(tuned)
    (tuned / "chat_template.jinja").write_text("w8")
    assert model.encode("w5 w9") == PROMPT
    assert not template or model.encode("w5", chat=True) == [7, 5]


def test_an_encoder_needs_none_of_its_files_after_the_load(root, tmp_path):
    folder = shutil.copytree(root / "bert", tmp_path / "model")
    logits = transformers.AutoModelForMaskedLM.from_pretrained(root / "bert")(torch.tensor([PROMPT])).logits
    model = aotc.load(folder, cache_dir=root / "cache")
    shutil.rmtree(folder)
    torch.testing.assert_close(model.embed("w5 w9"), sentence_vector(root / "bert"))
    torch.testing.assert_close(model([PROMPT]).logits, logits)


@pytest.mark.parametrize("lists", [False, True], ids=["asked file by file", "listed"])
def test_one_load_fetches_all_that_an_offline_one_needs(root, tmp_path, monkeypatch, lists):
    paths = filter(lambda path: path.is_file(), (root / "bert").rglob("*"))
    repos = {"org/bert": {str(path.relative_to(root / "bert")): path.read_bytes() for path in paths}}
    state = safetensors.torch.load_file(root / "bert" / "model.safetensors")
    with mock_hub(repos, tmp_path / "hub", monkeypatch) as hub:
        hub.lists = lists
        aotc.build("org/bert", level=0, cache_dir=tmp_path / "cache")
        assert "model.safetensors" not in {name for _, name in hub.requests}
        set_offline(monkeypatch)
        with pytest.raises(aotc.Error, match=r"lacks modules\.json of org/bert"):
            aotc.load("org/bert", cache_dir=tmp_path / "cache", weights=state)
        set_offline(monkeypatch, False)
        aotc.load("org/bert", cache_dir=tmp_path / "cache")
        set_offline(monkeypatch)
        vector = aotc.load("org/bert", cache_dir=tmp_path / "cache").embed("w5 w9")
    torch.testing.assert_close(vector, sentence_vector(root / "bert"))
