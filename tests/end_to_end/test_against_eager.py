"""`aotc verify --against-eager`, for each family and with a fault planted."""

import hashlib
import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import aotc
from aotc.checker import bundle as checker
from aotc.ir import codec
from aotc.ir.plan import Program
from aotc.runtime.execute import artifacts
from aotc.runtime.io.text import Tokenizer
from aotc.runtime.tasks.decoder.model import Decoder
from aotc.runtime.tasks.encoder.model import Encoder
from aotc.runtime.tasks.seq2seq.steps import Stepper
from tests.support import decoders, encoders, vision_language
from tests.support.bundles import aotc_command

MODULE = """
    import torch

    def make():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), (torch.randn(2, 4),)
"""


def verify(*words):
    result = aotc_command("verify", "--against-eager", "--json", *words)
    return result, [bundle["eager"] for bundle in json.loads(result.stdout)["bundles"]]


@pytest.mark.parametrize(
    ("support", "kind"),
    [
        (decoders, "mixtral"),
        (encoders, "RobertaForMaskedLM"),
        (vision_language, "qwen2_5_vl"),
        (vision_language, "idefics3"),
    ],
)
def test_a_bundle_agrees_on_its_checkpoint_and_on_random_weights(support, kind, tmp_path):
    support.save_tiny(tmp_path / "model", kind)
    aotc.build(tmp_path / "model", level=0)
    for words in [(), ("--model", tmp_path / "model")]:
        result, (verdict,) = verify(*words)
        assert (result.exit_code, verdict["result"]) == (0, "agrees"), verdict
        assert verdict["distance"] < 1e-4


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """The flags that verify a decoder with a tokenizer, a chat template and generation settings."""
    folder = tmp_path_factory.mktemp("chat")
    decoders.save_tiny(folder, "llama")
    encoders.save_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("w7 {{ messages[0].content }} w9")
    settings = {"do_sample": True, "temperature": 3.0, "suppress_tokens": list(range(80)), "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    aotc.build(folder, level=0, cache_dir=folder / "cache")
    return "--model", folder, "--cache-dir", folder / "cache"


def test_text_is_compared_under_the_models_settings(chat):
    result, (verdict,) = verify(*chat)
    assert (result.exit_code, verdict["result"]) == (0, "agrees"), verdict
    assert "on text and token ids" in verdict["detail"]


@pytest.mark.parametrize(
    "settings",
    [{"stop_strings": ["w5"], "penalty_alpha": 0.6, "top_k": 4, "num_beams": 2}, {}],
    ids=["refused", "no end token"],
)
def test_settings_that_say_nothing_of_the_bundle_are_no_difference(settings, chat, tmp_path):
    folder = shutil.copytree(chat[1], tmp_path / "model", ignore=shutil.ignore_patterns("cache"))
    settings = {**settings, "sequence_bias": [[[2], 100.0]]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    result, (verdict,) = verify("--model", folder, *chat[2:])
    assert (result.exit_code, verdict["result"]) == (0, "agrees"), verdict


def test_an_adapter_beside_the_weights_is_skipped_without_peft(chat, tmp_path, monkeypatch):
    folder = shutil.copytree(chat[1], tmp_path / "model", ignore=shutil.ignore_patterns("cache"))
    (folder / "adapter_config.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "peft", None)
    _, (verdict,) = verify("--model", folder, *chat[2:])
    assert (verdict["result"], verdict["hint"]) == ("skipped", "pip install peft")


@pytest.mark.parametrize(
    ("cls", "method", "fault", "message"),
    [
        (Tokenizer, "encode", lambda ids: ids[1:], "as the token ids of 'Name three rivers.',"),
        (Tokenizer, "encode_chat", lambda ids: ids[:-1], "in the chat template, and transformers gives"),
        (Tokenizer, "decode", lambda text: f"{text} ", "as the text of the ids"),
        (Decoder, "generate", lambda ids: [*ids[:2], 5, *ids[3:]], "token 3 of the answer"),
        (Decoder, "generate", lambda ids: [*ids, 90], "token 7 of the answer"),
        (Decoder, "generate", lambda ids: ids[:-1], "token 6 of the answer"),
    ],
)
def test_a_fault_in_text_or_tokens_is_named(cls, method, fault, message, chat, monkeypatch):
    plain = getattr(cls, method)
    monkeypatch.setattr(cls, method, lambda *args, **options: fault(plain(*args, **options)))
    result, (verdict,) = verify(*chat)
    assert (result.exit_code, verdict["result"]) == (1, "differs")
    assert message in verdict["detail"]


def test_a_classifier_is_compared_on_text(tmp_path, monkeypatch):
    encoders.save_tiny(tmp_path, "BertForSequenceClassification")
    encoders.save_tokenizer(tmp_path)
    aotc.build(tmp_path, level=0)
    assert verify("--model", tmp_path)[0].exit_code == 0
    plain = Encoder.classify
    monkeypatch.setattr(Encoder, "classify", lambda self, text: plain(self, "w9 w8"))
    assert "the result of classify(" in verify("--model", tmp_path)[0].stderr


@pytest.mark.parametrize("ranks", ["tp", "pp"])
def test_the_function_starts_the_ranks_of_a_bundle_and_prints_nothing(ranks, tmp_path, capfd):
    decoders.save_tiny(tmp_path / "model", "llama")
    aotc.build(tmp_path / "model", level=0, **{ranks: 2})
    capfd.readouterr()
    state = torch.get_rng_state()
    result = aotc.verify(against_eager=True)
    assert result.ok, result.error
    (bundle,) = result.bundles
    assert bundle.eager.result == "agrees" and bundle.eager.distance < 1e-4
    assert capfd.readouterr() == ("", "") and torch.equal(torch.get_rng_state(), state)


def test_a_fault_in_a_cut_is_not_blamed_on_a_piece(tmp_path, monkeypatch):
    encoders.save_tiny(tmp_path / "model", "T5ForConditionalGeneration")
    encoders.save_tokenizer(tmp_path / "model")
    aotc.build(tmp_path / "model", level=0)
    assert verify("--model", tmp_path / "model")[0].exit_code == 0
    monkeypatch.setattr(Stepper, "_history", lambda self, new, length, slot: new.repeat(1, 1, length, 1))
    result, _ = verify("--model", tmp_path / "model")
    assert result.exit_code == 1
    assert "logits" in result.stderr and "every piece agrees" in result.stderr


@pytest.mark.compiled
def test_the_first_piece_that_differs_is_named(tmp_path, monkeypatch):
    encoders.save_tiny(tmp_path / "model", "ViTForImageClassification")
    aotc.build(tmp_path / "model", level=1)
    assert verify()[0].exit_code == 0
    opened, plain = [], artifacts.open_artifact

    def open_faulty(path, device):
        run = plain(path, device)
        opened.append(hashlib.sha256(Path(path).read_bytes()).hexdigest())
        return run if len(opened) == 1 else lambda tensors: [each * 1.01 for each in run(tensors)]

    monkeypatch.setattr(artifacts, "open_artifact", open_faulty)
    result, (verdict,) = verify()
    assert (result.exit_code, verdict["result"]) == (1, "differs")
    assert "the first piece that differs" in result.stderr and opened[1] in result.stderr


@pytest.mark.compiled
def test_artifacts_are_checked_even_with_no_eager_model(tmp_path, monkeypatch):
    (tmp_path / "checked_net.py").write_text(textwrap.dedent(MODULE))
    aotc.build(f"{tmp_path / 'checked_net.py'}:make", level=1)
    _, (verdict,) = verify()
    assert verdict["result"] == "skipped" and "its artifacts agree with their steps" in verdict["detail"]
    plain = checker.read_program

    def with_other_steps(*args):
        text = codec.dumps(plain(*args)).replace(b"aten.tanh.default", b"aten.sigmoid.default")
        return codec.loads(text, Program)

    monkeypatch.setattr(checker, "read_program", with_other_steps)
    result, (verdict,) = verify()
    assert (result.exit_code, verdict["result"]) == (1, "differs")
    assert "differs from its steps" in result.stderr


def test_a_module_needs_its_source_and_a_comparison_of_nothing_fails(tmp_path):
    (tmp_path / "verified_net.py").write_text(textwrap.dedent(MODULE))
    spec = f"{tmp_path / 'verified_net.py'}:make"
    aotc.build(spec, level=0)
    result, (verdict,) = verify()
    assert (result.exit_code, verdict["result"]) == (1, "skipped")
    assert "--model file.py:func" in result.stderr
    assert verify("--model", spec)[0].exit_code == 0
