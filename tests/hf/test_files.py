import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

from aotc import Error
from aotc.hf.file_groups import NAMED_TEMPLATE, TOKENIZER, VOCABULARIES
from aotc.hf.files import open_model
from cache_store import Store
from tests.support.bundles import CONFIG, aotc_command, model_folder, publish
from tests.support.hub import mock_hub, point_at, set_offline

CONFIG_ONLY = {"config.json": json.dumps(CONFIG).encode()}
REPOS = {
    "org/tiny": {**CONFIG_ONLY, "model.safetensors": b"weights"},
    "org/old": {**CONFIG_ONLY, "pytorch_model.bin": b"pickle"},
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(REPOS, tmp_path / "hub", monkeypatch) as server:
        yield server


@pytest.fixture
def cut_network(monkeypatch):
    with socket.socket() as refuser:  # Bound but not listening.
        refuser.bind(("127.0.0.1", 0))

        def cut():
            endpoint = os.environ["HF_ENDPOINT"]
            point_at(monkeypatch, refuser.getsockname()[1])
            monkeypatch.setenv("HF_ENDPOINT", endpoint)

        yield cut


def test_a_build_asks_only_for_the_config_and_the_tokenizer_to_look_up(hub, tmp_path):
    publish(Store(tmp_path / "cache"))
    result = aotc_command(
        "build", "--model", "org/tiny", "--target", "cpu", "--cache-dir", tmp_path / "cache"
    )
    assert "Up to date" in result.stdout
    configs = {"config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json"}
    assert {name for _, name in hub.requests} == {*configs, *TOKENIZER, *VOCABULARIES, NAMED_TEMPLATE}


def test_the_hub_is_asked_once_for_what_a_model_has_and_lacks(hub):
    for _ in range(2):
        hub.requests.clear()
        files = open_model("org/tiny")
        assert (files.config, files.json("generation_config.json")) == (CONFIG, None)
        assert [path.read_bytes() for path in files.checkpoint()] == [b"weights"]
    assert hub.requests == []


def test_a_mirrors_bare_404_is_a_missing_file_whichever_file_came_first(hub):
    files = open_model("org/tiny")
    assert files.find("model.safetensors").read_bytes() == b"weights"
    assert files.json("generation_config.json") is None


@pytest.mark.filterwarnings("error")
def test_a_filled_hub_cache_needs_no_network(hub, cut_network):
    files = open_model("org/tiny")
    assert files.config and files.find("chat_template.jinja") is None
    weights = files.checkpoint()
    cut_network()
    files = open_model("org/tiny")
    assert (files.config, files.find("chat_template.jinja"), files.checkpoint()) == (CONFIG, None, weights)


def test_one_listing_tells_of_every_file_that_a_model_lacks_even_offline(hub, monkeypatch):
    hub.lists = True
    files = open_model("org/tiny")
    assert files.config and [files.find(name) for name in ("a.json", "b.json")] == [None, None]
    assert ("HEAD", "b.json") not in hub.requests
    set_offline(monkeypatch)
    assert open_model("org/tiny").find("c.json") is None
    with pytest.raises(Error, match=r"lacks model\.safetensors of org/tiny, and HF_HUB_OFFLINE"):
        open_model("org/tiny").find("model.safetensors")


def test_offline_a_file_that_was_never_asked_for_is_not_absent(hub, monkeypatch):
    assert open_model("org/tiny").config and open_model("org/tiny").checkpoint()
    set_offline(monkeypatch)
    with pytest.raises(Error, match=r"(?s)lacks modules\.json.*may or may not.*hf download org/tiny"):
        open_model("org/tiny").find("modules.json")


def test_offline_with_a_read_only_hub_cache_and_no_home_writes_nothing_and_imports_no_client(hub, tmp_path):
    hub.lists = True
    files = open_model("org/tiny")
    assert files.config and files.checkpoint() and not files.find("other.json")
    before = {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")}
    for path in filter(Path.is_dir, before):
        path.chmod(0o555)
    code = (
        "import sys; from aotc.hf.files import open_model; files = open_model('org/tiny');"
        "print(files.config['model_type'], files.find('absent.json'), files.checkpoint()[0].name,"
        "'huggingface_hub.utils' in sys.modules)"
    )
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(
        [sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.split() == ["llama", "None", "model.safetensors", "False"], result.stderr
    assert {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize(
    ("name", "cause", "hint"),
    [
        ("org/tyni", "neither a folder here nor a model", "spelling"),
        ("org/gated", "gated", "HF_TOKEN"),
        ("org/bad-token", "refused this machine's token", "HF_TOKEN"),
        ("org/disabled", "this resource is disabled", "HF_TOKEN"),
        ("org/tiny@v9", "no revision 'v9'", "hf download org/tiny --revision v9"),
        ("org/old", "only .bin weights", "save_pretrained"),
        ("../no/such folder", "neither a folder here", "config.json"),
    ],
)
def test_hub_trouble_gets_one_sentence_and_a_hint(hub, name, cause, hint):
    with pytest.raises(Error) as caught:
        files = open_model(name)
        assert files.config and files.checkpoint()
    assert cause in caught.value.message and "\n" not in caught.value.message
    assert hint in caught.value.hint
    assert ("GET", "pytorch_model.bin") not in hub.requests


def test_a_model_that_is_not_cached_says_why_the_hub_was_no_help(hub, cut_network, monkeypatch):
    cut_network()
    result = aotc_command("build", "--model", "org/tiny")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 2)
    assert "the hub cannot be reached" in result.stderr
    set_offline(monkeypatch)
    assert "HF_HUB_OFFLINE is set" in aotc_command("build", "--model", "org/tiny").stderr


def test_a_cached_commit_that_the_hub_has_dropped_is_named_and_marks_no_file_absent(
    hub, tmp_path, monkeypatch
):
    assert open_model("org/tiny").config
    monkeypatch.setattr("tests.support.hub.COMMIT", "b" * 40)
    with pytest.raises(Error, match=r"(?s)no revision 'aaaa.*hf download"):
        open_model("org/tiny").checkpoint()
    assert not list(tmp_path.rglob(".no_exist"))


def test_a_wrong_endpoint_hides_no_file_from_a_later_load_or_from_transformers(hub, tmp_path, monkeypatch):
    assert open_model("org/tiny").config
    with monkeypatch.context() as patch, mock_hub({}, tmp_path / "hub", patch) as wrong:
        wrong.answer = 404, {}
        assert open_model("org/tiny").find("model.safetensors") is None
    assert try_to_load_from_cache("org/tiny", "model.safetensors", tmp_path / "hub") is None
    assert [path.read_bytes() for path in open_model("org/tiny").checkpoint()] == [b"weights"]


def test_what_the_hub_itself_says_is_absent_is_marked_as_huggingface_hub_marks_it(hub, tmp_path):
    assert open_model("org/tiny").config
    hub.answer = 404, {"X-Error-Code": "EntryNotFound"}
    assert open_model("org/tiny").find("tokenizer.json") is None
    assert try_to_load_from_cache("org/tiny", "tokenizer.json", tmp_path / "hub") is _CACHED_NO_EXIST


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_does_not_pass_for_a_model_without_the_file(hub, status):
    assert open_model("org/tiny").checkpoint()
    hub.answer = status, {}
    with pytest.raises(Error, match=rf"lacks generation_config\.json.*{status}"):
        open_model("org/tiny").json("generation_config.json")


def test_a_network_that_fails_after_the_weights_came_is_told(hub, cut_network):
    files = open_model("org/tiny")
    assert files.config and files.checkpoint()
    cut_network()
    with pytest.raises(Error, match=r"lacks generation_config\.json.*cannot be reached"):
        files.json("generation_config.json")


def test_a_folder_lists_the_shards_that_its_index_names(tmp_path):
    index = {"weight_map": {"a": "2.safetensors", "b": "1.safetensors", "c": "1.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("1.safetensors", "stale.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(Error, match=r"has no 2\.safetensors"):
        open_model(tmp_path).checkpoint()
    (tmp_path / "2.safetensors").touch()
    assert [path.name for path in open_model(tmp_path).checkpoint()] == ["1.safetensors", "2.safetensors"]


def test_an_index_cannot_name_a_file_outside_the_model(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(Error, match="not a file of the model"):
        open_model(tmp_path).checkpoint()


def test_a_folder_may_be_named_by_its_config(tmp_path):
    folder = model_folder(tmp_path / "tiny")
    for name in (folder / "config.json", f"{folder}{os.sep}"):
        assert (open_model(name).name, open_model(name).config) == ("tiny", CONFIG)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\r\n"a": 1,\r\n"b" 2}', "line 3"),
        ("", "line 1"),
        ("[1]", "not a model's config"),
        ('{"a":' * 40 + "1" + "}" * 40, "limit of 32"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=["syntax", "empty", "list", "deep", "deeper"],
)
def test_a_broken_config_is_named(tmp_path, text, words):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(Error, match=rf"config\.json.*{words}"):
        assert open_model(tmp_path).config


def test_a_config_in_a_legacy_encoding_is_named_with_its_line(tmp_path):
    (tmp_path / "config.json").write_bytes('{\n"name": "café"}'.encode("cp1252"))
    with pytest.raises(Error, match=r"config\.json, line 2: this is not UTF-8 text"):
        assert open_model(tmp_path).config
