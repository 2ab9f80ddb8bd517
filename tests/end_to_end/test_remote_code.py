"""Hugging Face models that come with code of their own, which runs only on the caller's word."""

import json
import shutil

import pytest
import torch
import transformers

import aotc
from tests.support.bundles import aotc_command
from tests.support.decoders import PROMPTS, greedy, save_tiny
from tests.support.hub import mock_hub
from tests.support.processes import run_without_compiler

# Each file leaves a mark when it runs.
MARK = "import os, pathlib\npathlib.Path(os.environ['OWN_CODE_MARK']).touch()\n"
CODE = {
    "configuration_odd.py": """
from transformers import LlamaConfig

class OddConfig(LlamaConfig):
    model_type = "odd"
""",
    "bend.py": """
def bend(hidden):
    return (hidden * 3.0).sin()
""",
    "modeling_odd.py": """
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast

from .bend import bend
from .configuration_odd import OddConfig

class OddForCausalLM(LlamaForCausalLM):
    config_class = OddConfig

    def forward(self, input_ids=None, logits_to_keep=0, **options):
        output = self.model(input_ids=input_ids, **options)
        rows = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(bend(output.last_hidden_state[:, rows]))
        return CausalLMOutputWithPast(logits=logits, past_key_values=output.past_key_values)
""",
}
DECODER = {"AutoModelForCausalLM": "modeling_odd.OddForCausalLM"}
OWN = {"model_type": "odd", "auto_map": {"AutoConfig": "configuration_odd.OddConfig", **DECODER}}


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.fixture
def mark(tmp_path, monkeypatch):
    monkeypatch.setenv("OWN_CODE_MARK", str(tmp_path / "mark"))
    # Where transformers copies the code to import it, in this process and in those that it starts.
    modules = tmp_path.parent / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    monkeypatch.setenv("HF_MODULES_CACHE", str(modules))
    return tmp_path / "mark"


@pytest.fixture
def folder(tmp_path, mark):
    folder = tmp_path / "odd"
    save_tiny(folder, "llama", num_hidden_layers=1)
    change_config(folder, architectures=["OddForCausalLM"], **OWN)
    for name, text in CODE.items():
        # Unlike any other test's, or Python would not run it again.
        (folder / name).write_text(f"# {tmp_path.name}\n{MARK}{text}")
    return folder


def eager(folder, trusted=True):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trusted).eval()


def assert_equals_eager(model, expected):
    ids = torch.tensor(PROMPTS[:1])
    torch.testing.assert_close(model(ids).logits, expected(ids).logits, atol=1e-4, rtol=1e-4)


def test_without_the_flag_no_code_runs_whatever_the_models_files_say(folder, mark):
    change_config(folder, trust_remote_code=True, trusted=True)
    result = aotc_command("build", "--model", folder, "-O0")
    error, hint = result.stderr.splitlines()[-2:]
    assert result.exit_code == 1 and "needs its own code" in error and "--trust-remote-code" in hint
    (folder / "recipe.yaml").write_text("model: .\nlevel: 0\ntrust_remote_code: true\n")
    result = aotc_command("build", "--recipe", folder / "recipe.yaml")
    assert result.exit_code == 2 and "line 3" in result.stderr
    with pytest.raises(aotc.UsageError, match="trust_remote_code cannot be 'false'"):
        aotc.build(folder, level=0, trust_remote_code="false")
    assert not mark.exists()


def test_a_load_equals_eager_with_no_transformers_and_runs_none_of_the_code(folder, mark, tmp_path):
    assert aotc_command("build", "--model", folder, "-O0", "--trust-remote-code").exit_code == 0
    expected = eager(folder)
    mark.unlink()
    code = """
        model = aotc.load(given["folder"])
        logits = model(torch.tensor(given["ids"])).logits
        result = logits.tolist(), model.generate(given["ids"], 6, ignore_eos=True)
    """
    logits, tokens = run_without_compiler(code, {"folder": folder, "ids": PROMPTS[:1]})
    assert not mark.exists()
    torch.testing.assert_close(
        torch.tensor(logits), expected(torch.tensor(PROMPTS[:1])).logits, atol=1e-4, rtol=1e-4
    )
    assert tokens == [greedy(expected, PROMPTS[0], 6)]
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.py"))
    assert_equals_eager(aotc.load(bare), expected)


def test_an_edit_to_any_code_file_is_a_miss_that_names_it_and_a_move_is_not(folder, tmp_path):
    (key,) = aotc.build(folder, level=0, trust_remote_code=True).keys
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert aotc.build(moved, level=0, trust_remote_code=True).builds[0].present
    assert aotc.build(moved, level=0, trust_remote_code=True, cache_dir=tmp_path / "other").keys == [key]
    for name in CODE:
        (moved / name).write_text((folder / name).read_text() + "SCALE = 2\n")
        for command in (["explain"], ["run", "--prompt", "hi"], ["bench", "--trust-remote-code"]):
            result = aotc_command(*command, "--model", moved)
            assert result.exit_code == 1 and f"source of ./{name}" in result.stderr
        shutil.copy(folder / name, moved)
    (folder / "bend.py").write_text((folder / "bend.py").read_text().replace("3.0", "0.5"))
    with pytest.raises(aotc.CacheMiss, match=r"source of \./bend\.py"):
        aotc.load(folder)
    assert aotc.build(folder, level=0, trust_remote_code=True).keys != [key]
    assert_equals_eager(aotc.load(folder), eager(folder))


def test_verify_and_bench_run_the_code_only_on_the_flag(folder, mark, tmp_path):
    aotc.build(folder, level=0, trust_remote_code=True)
    mark.unlink()
    verify = ("verify", "--against-eager", "--model", folder)
    bench = ("bench", "--model", folder, "--peer", "eager", "--rounds", 1, "--prompt-tokens", 4)
    bench += ("--max-new-tokens", 2, "--json")
    for command in (verify[:2], verify, bench):
        result = aotc_command(*command)
        assert result.exit_code and "--trust-remote-code" in result.stderr.splitlines()[-1]
    assert not mark.exists()
    result = aotc_command(*verify, "--trust-remote-code")
    assert result.exit_code == 0 and "agrees with eager" in result.stdout, result.output
    result = aotc_command(*bench, "--trust-remote-code")
    assert list(json.loads(result.stdout)["tokens_per_second"]) == ["aotc", "eager"] and mark.exists()


def test_a_known_model_type_is_transformers_own_until_its_code_is_trusted(folder, mark):
    change_config(folder, model_type="llama", auto_map=DECODER)
    model_file = folder / "modeling_odd.py"
    model_file.write_text(model_file.read_text().replace("config_class = OddConfig", ""))
    (plain,) = aotc.build(folder, level=0).builds
    assert "--trust-remote-code" in plain.outcome.manifest.notes[-1]
    assert aotc_command("verify", "--against-eager", "--model", folder, "--trust-remote-code").exit_code == 0
    assert_equals_eager(aotc.load(folder), eager(folder, trusted=False))
    assert not mark.exists()
    assert not aotc.build(folder, level=0, trust_remote_code=True).builds[0].present
    assert_equals_eager(aotc.load(folder), eager(folder))
    assert aotc.build(folder, level=0).keys == [plain.outcome.manifest.key]


def test_code_comes_from_the_hub_only_on_the_flag_and_may_be_another_repositorys(folder, mark, monkeypatch):
    expected = shutil.copytree(folder, folder.with_name("expected"))
    change_config(
        folder, auto_map={**OWN["auto_map"], "AutoModelForCausalLM": "org/code--modeling_odd.OddForCausalLM"}
    )
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    code = {name: files[name] for name in CODE}
    del files["modeling_odd.py"], files["bend.py"]
    with mock_hub({"org/odd": files, "org/code": code}, folder.with_name("hub"), monkeypatch) as hub:
        with pytest.raises(aotc.BuildError, match="needs its own code"):
            aotc.build("org/odd", level=0)
        configs = {"config.json", "hf_quant_config.json", "quant_config.json", "quantize_config.json"}
        assert {name for _, name in hub.requests} == configs and not mark.exists()
        (built,) = aotc.build("org/odd", level=0, trust_remote_code=True).builds
        assert {"./configuration_odd.py", "org/code/bend.py"} < set(built.outcome.manifest.identity.sources)
        assert_equals_eager(aotc.load("org/odd"), eager(expected))


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("absent.Model", "has no absent.py"),
        ("../odd/modeling_odd.OddForCausalLM", "the auto_map of"),
        ("modeling_odd.Absent", "cannot be imported: AttributeError"),
        ("bend.bend", "is not a PreTrainedModel"),
        (None, "only a decoder's"),
    ],
)
def test_code_that_cannot_be_used_is_named(folder, reference, cause):
    change_config(folder, auto_map={"AutoModelForCausalLM": reference} if reference else {"AutoModel": "a.B"})
    with pytest.raises(aotc.Error, match=cause) as caught:
        aotc.build(folder, level=0, trust_remote_code=True)
    assert caught.value.hint
