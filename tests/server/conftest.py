import warnings
from types import SimpleNamespace

import pytest

import aotc
from tests.support.servers import save_chat_model, serving

pytest.importorskip("openai")


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """A chat model with a bundle, and transformers' model and tokenizer for it."""
    root = tmp_path_factory.mktemp("served")
    eager, tokenizer = save_chat_model(root / "model")
    aotc.build(root / "model", level=0, cache_dir=root / "cache")
    flags = ["--model", root / "model", "--cache-dir", root / "cache", "--served-model-name", "tiny"]
    return SimpleNamespace(root=root, eager=eager, tokenizer=tokenizer, flags=flags)


@pytest.fixture(scope="package")
def server(tiny):
    admitted = ["--allowed-host", "llm.example.com", "--allowed-origin", "https://chat.example.com/"]
    profiled = {"PYTHONPROFILEIMPORTTIME": "1"}
    with serving(*tiny.flags, *admitted, "--max-queue", 40, key="open-sesame", env=profiled) as server:
        yield server


@pytest.fixture(scope="package")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(autouse=True)
def text_completions_are_still_wanted():
    """OpenAI's client warns at each call of that route."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)
