"""A served checkpoint that is written over gives the old weights' result, or an error that names the file."""

import os
import re
import shutil

import pytest

import aotc
from aotc.runtime.weights import huge_pages
from tests.support.passes import answers, assert_as_eager, build, save_model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("mapped")
    save_model(root / "other", "llama", seed=1, num_hidden_layers=1)
    build(root / "other", root / "cache")
    return root


@pytest.fixture
def serve(root, tmp_path, monkeypatch):
    def serve(huge_bytes=0):
        monkeypatch.setattr(huge_pages, "_spare_bytes", lambda: huge_bytes)
        eager = save_model(tmp_path / "a model", "llama", num_hidden_layers=1)
        model = aotc.load(tmp_path / "a model", cache_dir=root / "cache", device="cpu")
        return model, eager, tmp_path / "a model" / "model.safetensors"

    return serve


@pytest.mark.parametrize("huge_bytes", [0, 1 << 30])
@pytest.mark.parametrize("cut", [False, True])
def test_writing_into_the_file_is_an_error_that_names_it(serve, root, cut, huge_bytes):
    model, _, path = serve(huge_bytes)
    path.write_bytes(b"" if cut else (root / "other" / "model.safetensors").read_bytes())
    for call in (model.warmup, lambda: answers(model)):
        with pytest.raises(aotc.Error, match=f"{re.escape(str(path))} was written to"):
            call()


def test_a_file_that_is_replaced_or_removed_changes_nothing(serve, root):
    model, eager, path = serve()
    os.replace(shutil.copy(root / "other" / "model.safetensors", path.with_name("new")), path)
    assert_as_eager(answers(model), eager)
    path.unlink()
    assert_as_eager(answers(model), eager)


def test_weights_that_were_copied_since_need_their_file_no_more(serve):
    model, eager, path = serve(1 << 30)
    model.warmup()
    path.write_bytes(b"")
    assert_as_eager(answers(model), eager)
