"""A family is one row of the table and one file in each half."""

import json
from types import SimpleNamespace

import pytest
import torch

import aotc
from aotc import families
from aotc.runtime import loader
from tests.support.bundles import aotc_command
from tests.support.encoders import save_tiny
from tests.support.processes import run_without_compiler

ROW = ({"fill": ("FOR_MASKED_LM",)}, "tests.support.toy_family.frontend", "tests.support.toy_family.runtime")
IDS = [[5, 9, 4, 7]]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    eager = save_tiny(folder, "BertForMaskedLM")
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(families, "FAMILIES", (*families.FAMILIES, families.Family(*ROW)))
        aotc.build(folder, cache_dir=folder / "cache", level=0, target="cpu")
        logits = eager(torch.tensor(IDS)).logits
        flags = ("--model", folder, "--cache-dir", folder / "cache")
        yield SimpleNamespace(folder=folder, cache=folder / "cache", flags=flags, logits=logits)


def test_a_new_family_is_detected_built_and_loaded(toy):
    model = aotc.load(toy.folder, cache_dir=toy.cache, task="fill")
    torch.testing.assert_close(model(IDS).logits, toy.logits, atol=2e-4, rtol=2e-4)


def test_a_new_family_is_run_and_verified_by_the_commands(toy):
    result = aotc_command("run", *toy.flags, "--prompt", "5 9 4 7", "--json")
    assert json.loads(result.stdout) == {"token_ids": toy.logits[0].argmax(1).tolist()}
    result = aotc_command("verify", "--against-eager", "--json", *toy.flags)
    assert [each["eager"]["result"] for each in json.loads(result.stdout)["bundles"]] == ["agrees"]


def test_options_that_its_row_does_not_list_are_refused(toy):
    with pytest.raises(aotc.BuildError, match="lora_rank is for decoders"):
        aotc.build(toy.folder, cache_dir=toy.cache, level=0, lora_rank=4)
    with pytest.raises(aotc.UsageError, match="max_model_len is for decoders"):
        aotc.load(toy.folder, cache_dir=toy.cache, max_model_len=8)


def test_a_load_imports_only_its_own_family(toy):
    code = """
        from aotc import families
        families.FAMILIES += (families.Family(*given["row"]),)
        aotc.load(given["model"], cache_dir=given["cache"])
        result = [family.runtime for family in families.FAMILIES if family.runtime in sys.modules]
    """
    assert run_without_compiler(code, {"row": ROW, "model": toy.folder, "cache": toy.cache}) == [ROW[2]]


def test_a_bundle_of_a_family_that_is_not_known_is_refused(toy, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", families.FAMILIES[:-1])
    with pytest.raises(aotc.Error, match="does not know the task 'fill'"):
        aotc.load(toy.folder, cache_dir=toy.cache)


def test_a_folder_of_weights_is_opened_once(toy, monkeypatch):
    opened, open_model = [], loader.open_model
    monkeypatch.setattr(loader, "open_model", lambda name: opened.append(name) or open_model(name))
    aotc.load(toy.folder, cache_dir=toy.cache, weights=toy.folder)
    assert opened == [toy.folder]
