"""`aotc verify --against-eager`, for each family and with a fault planted."""

import json
import textwrap

import pytest

import aotc
from aotc.runtime import artifacts
from aotc.runtime.seq2seq.steps import Stepper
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
        (decoders, "llama"),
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


def test_a_sharded_bundle_is_compared_on_its_ranks(tmp_path):
    decoders.save_tiny(tmp_path / "model", "llama")
    aotc.build(tmp_path / "model", level=0, tp=2)
    result, (verdict,) = verify()
    assert (result.exit_code, verdict["result"]) == (0, "agrees"), verdict


def test_a_fault_in_a_cut_is_not_blamed_on_a_piece(tmp_path, monkeypatch):
    encoders.save_tiny(tmp_path / "model", "T5ForConditionalGeneration")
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
        opened.append(path)
        return run if len(opened) == 1 else lambda tensors: [each * 1.01 for each in run(tensors)]

    monkeypatch.setattr(artifacts, "open_artifact", open_faulty)
    result, (verdict,) = verify()
    assert (result.exit_code, verdict["result"]) == (1, "differs")
    assert "the first piece that differs" in result.stderr and opened[1].name in result.stderr


def test_a_module_needs_its_source_and_a_comparison_of_nothing_fails(tmp_path):
    (tmp_path / "verified_net.py").write_text(textwrap.dedent(MODULE))
    spec = f"{tmp_path / 'verified_net.py'}:make"
    aotc.build(spec, level=0)
    result, (verdict,) = verify()
    assert (result.exit_code, verdict["result"]) == (1, "skipped")
    assert "--model file.py:func" in result.stderr
    assert verify("--model", spec)[0].exit_code == 0
