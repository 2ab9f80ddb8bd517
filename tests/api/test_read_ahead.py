"""Reading a checkpoint from its disk while torch is imported."""

import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from aotc.api import read_ahead
from aotc.hf.files import open_model
from aotc.ir.plan import Merge, Op, Program, Ref, TensorType, Weight
from aotc.ir.specs.packing import Packing
from aotc.platform import page_cache
from aotc.platform.page_cache import Extent
from aotc.platform.target import Target
from tests.support.processes import ROOT

NAMES = ["a.weight", "b.weight", "c.qweight", "c.scales", "e.0.weight", "e.1.weight", "tower.weight"]
TYPE = TensorType((4, 8), "uint8")
WEIGHTS = {
    "a": Weight("a", TYPE, ("model.a.weight", "a.weight"), slices=((1, 0, 4), (0, 1, 3))),
    "b": Weight("b", TYPE, ("b.weight",), slices=((1, 0, 4),)),
    "c": Weight("c", TYPE, ("c.weight",), packing=Packing(())),
    "e": Weight("e", TYPE, (Merge("stack", 0, ("e.0.weight", "e.1.weight")),)),
    "head": Weight("head", TYPE, ("head.weight",), tied=("head.weight", "b.weight")),
}
PROGRAM = Program((), weights=WEIGHTS, setup=(Op("aten.clone.default", (Ref("b"),), ("x",)),))


@pytest.fixture
def path(tmp_path):
    """Each tensor has 32 bytes, and every byte of them differs."""
    values = torch.arange(32 * len(NAMES), dtype=torch.uint8).view(-1, 4, 8)
    tensors = {name: each.clone() for name, each in zip(NAMES, values, strict=True)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


@pytest.fixture
def planned(path, monkeypatch):
    """Gives the bytes that a load would read ahead."""
    monkeypatch.setattr(read_ahead, "rank_programs", lambda *_: ["backbone"])
    monkeypatch.setattr(read_ahead, "read_program", lambda *_: PROGRAM)
    monkeypatch.setattr(page_cache, "is_cached", lambda path: False)
    monkeypatch.setattr(page_cache, "reading", lambda extents: extents)

    def planned(weights=None, target="sm_90"):
        manifest = SimpleNamespace(target=Target(target))
        found = read_ahead.reading_ahead(lambda: manifest, None, open_model(path.parent), weights)
        listed = found if isinstance(found, list) else []
        return [byte for each in listed for byte in each.path.read_bytes()[each.start : each.stop]]

    return planned


def test_only_this_ranks_rows_of_the_used_tensors_are_read_in_the_order_of_the_load(path, planned):
    expected = [*range(32, 64), *range(8, 24), *range(64, 192)]
    assert planned() == planned(path) == planned(str(path.parent)) == expected


def test_nothing_is_read_for_a_cpu_for_other_weights_or_from_the_page_cache(planned, monkeypatch):
    assert planned(target="x86-64-v3") == planned("random") == planned({}) == []
    monkeypatch.setattr(page_cache, "is_cached", lambda path: True)
    assert planned() == []


def test_no_more_is_read_than_the_ranks_can_keep_in_memory(planned, monkeypatch):
    monkeypatch.setattr(read_ahead.host, "available_memory", lambda: 120)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert planned() == [*range(32, 64), *range(8, 16)]


@pytest.mark.parametrize("header", [[], {"b.weight": 3}, {"b.weight": {"data_offsets": [0, 1e999]}}, None])
def test_a_damaged_file_is_left_for_the_load_to_report(path, planned, header):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text if header is not None else b"version https://git")
    assert planned() == []


def test_an_evicted_file_is_noticed_and_then_read_whole(tmp_path, monkeypatch):
    path, sent, sendfile = tmp_path / "weights", [], os.sendfile
    with path.open("wb") as file:
        file.write(os.urandom(4 << 20))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if page_cache.is_cached(path):
        pytest.skip("this file system keeps its files in memory")
    done = threading.Semaphore(0)

    def noted(*arguments):
        sent.append((arguments[2], count := sendfile(*arguments)))
        done.release()
        return count

    monkeypatch.setattr(os, "sendfile", noted)
    monkeypatch.setattr(page_cache, "_READ_BYTES", 3 << 20)
    with page_cache.reading([Extent(path, 100, 4 << 20), Extent(path, 0, 100)]):
        assert done.acquire(timeout=60) and done.acquire(timeout=60)
    assert sorted(sent) == [(0, 3 << 20), (3 << 20, 1 << 20)]
    # Another thread's turn with the GIL also counts as a wait.
    assert any(page_cache.is_cached(path) for _ in range(5))


@pytest.mark.filterwarnings("error")
def test_no_thread_outlives_an_error_or_complains_of_a_file(path, monkeypatch):
    monkeypatch.setattr(page_cache, "_READ_BYTES", 1)
    extents = [Extent(path.with_name("gone"), 0, 2), Extent(path, 0, 100_000)]
    with pytest.raises(KeyboardInterrupt), page_cache.reading(extents):
        raise KeyboardInterrupt
    assert "aotc-read-ahead" not in [thread.name for thread in threading.enumerate()]


def test_reading_starts_before_torch_is_imported(path):
    (path.parent / "config.json").write_text('{"model_type": "llama"}')
    code = """
import sys, aotc.api.loading as loading
loading.reading_ahead = lambda *_: sys.exit(f"torch is imported: {'torch' in sys.modules}")
loading.load(sys.argv[1])
"""
    done = subprocess.run([sys.executable, "-c", code, path.parent], cwd=ROOT, capture_output=True, text=True)
    assert done.stderr == "torch is imported: False\n"
