"""How one budget is divided between the pages of each reach and the states of mixers."""

from types import SimpleNamespace

import pytest

from aotc.layers.memory import WHOLE, Reach
from aotc.runtime.engine.capacity import StoreOptions, divide_budget

MB, GB, PAGE = 1 << 20, 1 << 30, 64
WINDOW = Reach(window=1024)


def capacity(budget, reach_bytes, sequence_bytes, max_length, **options):
    backbone = SimpleNamespace(
        device=SimpleNamespace(
            max_sequences=512, step_tokens=4096, spare_bytes=lambda: budget, free_bytes=lambda: budget
        ),
        page_size=PAGE,
        hidden_size=4096,
        vocab_size=1 << 17,
        image_embedder=None,
        reach_bytes=reach_bytes,
        sequence_bytes=sequence_bytes,
        has_states=bool(sequence_bytes),
    )
    return divide_budget(backbone, None, max_length, StoreOptions(**options))


def divide(budget, token_bytes, sequence_bytes, max_length, kv_cache_bytes=None):
    """The tokens that the pages hold, and the slots."""
    reach_bytes = {WHOLE: token_bytes} if token_bytes else {}
    found = capacity(budget, reach_bytes, sequence_bytes, max_length, kv_cache_bytes=kv_cache_bytes)
    return sum(found.pages.values()) * PAGE, found.slots


@pytest.mark.parametrize(
    ("budget", "token_bytes", "sequence_bytes", "max_length", "expected"),
    [
        (100 * MB, 1024, 0, 4096, (100 * 1024, 512)),  # pages alone
        (100 * MB, 0, MB, 4096, (0, 100)),  # states alone
        (100 * MB, 1024, 9 * MB, 4096, (10 * 1024, 10)),  # ten sequences of the usual length
        (100 * MB, 1024, 9 * MB, 28 * 1024, (28 * 1024, 8)),  # room for one full context
        (100 * MB, 1024, 10 * MB, 1 << 20, (50 * 1024, 5)),  # but no more than half for that
        (9000 * MB, 1024, 9 * MB, 4096, (512 * 1024, 512)),  # enough for a full batch
    ],
)
def test_states_and_pages_share_the_budget(budget, token_bytes, sequence_bytes, max_length, expected):
    assert divide(budget, token_bytes, sequence_bytes, max_length) == expected


@pytest.mark.parametrize(("given", "slots"), [(10, 90), (200, 25)])
def test_pages_get_what_a_caller_asks_and_states_what_is_left(given, slots):
    assert divide(100 * MB, 1024, MB, 4096, given * MB) == (given * 1024, slots)


@pytest.mark.parametrize(
    ("budget", "max_length", "whole", "windowed"),
    [
        (60 * MB, 1024, 10 * 1024, 10 * 1024),  # no sequence outgrows the window
        (70 * MB, 20 * 1024, 20 * 1024, 10 * 1024),  # one full context, and the rest for short sequences
        (100 * MB, 1 << 20, 50 * 1024 - 5 * 1088, 10 * 1024 + 1088),  # at most half for one sequence
    ],
)
def test_windowed_layers_get_fewer_pages_than_those_that_read_everything(budget, max_length, whole, windowed):
    found = capacity(budget, {WHOLE: 1024, WINDOW: 5 * 1024}, 0, max_length)
    assert found.pages == {WHOLE: whole // PAGE, WINDOW: windowed // PAGE}
    assert found.longest(max_length, PAGE) == min(max_length, whole)


def test_a_context_needs_only_a_window_and_a_page_of_each_windowed_layer():
    costs, length = {WHOLE: 1024, WINDOW: 5 * 1024}, 1 << 17
    needed = 1024 * length + 5 * 1024 * (1024 + PAGE)
    assert capacity(0, costs, 0, length, kv_cache_bytes=needed).longest(length, PAGE) == length
    assert capacity(0, {WINDOW: 1024}, 0, length, kv_cache_bytes=1024 * 1088).longest(length, PAGE) == length


def test_a_fraction_is_of_what_the_largest_steps_leave_free():
    (pages,) = capacity(64 * GB, {WHOLE: 1 << 17}, 0, 8192, kv_cache_fraction=0.5).pages.values()
    assert pages * PAGE << 17 == (64 - 5) * GB // 2
