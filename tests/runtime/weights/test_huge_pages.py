import weakref

import pytest
import torch

from aotc.runtime.weights import huge_pages
from aotc.runtime.weights.huge_pages import HugePages


@pytest.fixture(autouse=True)
def setting(tmp_path, monkeypatch):
    path = tmp_path / "enabled"
    path.write_text("always [madvise] never")
    monkeypatch.setattr(huge_pages, "_SETTING", path)
    return path


def moved(weights, before):
    return {name for name in weights if weights[name] is not before[name]}


def test_copies_are_equal_aligned_and_apart_across_chunks():
    before = {str(rows): torch.randn(rows, 1027).bfloat16() for rows in (3, 101, 20_000, 20_001, 35_000, 77)}
    weights = dict(before)
    HugePages(weights, set(weights) - {"77"}).move(everything=True)
    assert moved(weights, before) == {"3", "101", "20000", "20001", "35000"}
    for name, copy in weights.items():
        assert torch.equal(copy, before[name]) and copy.dtype == torch.bfloat16 and copy.data_ptr() % 64 == 0


def test_each_step_moves_a_share_until_nothing_is_left():
    before = {str(number): torch.full((1 << 15,), number) for number in range(96)}
    weights = dict(before)
    pages, counts = HugePages(weights, weights), []
    for _ in range(33):
        pages.move()
        counts.append(len(moved(weights, before)))
    assert 0 < counts[0] <= 4 and counts[-2:] == [96, 96]


def test_tied_weights_share_one_copy():
    original = torch.ones(1 << 18)
    weights = {"embedding": original, "head": original}
    HugePages(weights, weights).move(everything=True)
    assert weights["embedding"] is weights["head"] is not original


def test_the_original_is_let_go():
    weights = {"w": torch.ones(1 << 18)}
    original, pages = weakref.ref(weights["w"]), HugePages(weights, weights)
    pages.move()
    del pages
    assert original() is None and weights["w"].sum() == 1 << 18


def test_a_weight_moved_in_inference_mode_can_be_changed_outside_it():
    weights = {name: torch.ones(1 << 18) for name in "ab"}
    pages = HugePages(weights, weights)
    with torch.inference_mode():
        pages.move()
    pages.move()
    assert [int(weight.add_(1).sum()) for weight in weights.values()] == [1 << 19] * 2


@pytest.mark.parametrize(
    ("available", "limit", "moves"), [(2048, None, True), (2047, None, False), (9999, 2_000_000, False)]
)
def test_weights_move_only_if_they_take_half_of_the_memory_left(
    available, limit, moves, tmp_path, monkeypatch
):
    (tmp_path / "meminfo").write_text(f"MemFree:  1 kB\nMemAvailable:    {available} kB\n")
    monkeypatch.setattr(huge_pages.host, "_MEMORY", tmp_path / "meminfo")
    monkeypatch.setattr(huge_pages.host.cgroups, "memory_left", lambda: limit)
    before = {"w": torch.ones(1 << 18)}
    weights = dict(before)
    HugePages(weights, weights).move()
    assert bool(moved(weights, before)) == moves


def test_nothing_is_copied_where_there_are_no_huge_pages(setting):
    before = {"w": torch.ones(1 << 18)}
    for change in (lambda: setting.write_text("always madvise [never]"), setting.unlink):
        change()
        weights = dict(before)
        HugePages(weights, weights).move(everything=True)
        assert not moved(weights, before)
