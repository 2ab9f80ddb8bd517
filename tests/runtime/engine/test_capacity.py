"""How one budget is divided between pages and the states of mixers."""

from types import SimpleNamespace

import pytest

from aotc.runtime.engine.capacity import slot_count, store_pages

MB, PAGE = 1 << 20, 64


def divide(budget, token_bytes, sequence_bytes, max_length, kv_cache_bytes=None):
    """The tokens that the pages hold, and the slots."""
    backbone = SimpleNamespace(
        device=SimpleNamespace(max_sequences=512, spare_bytes=lambda: budget),
        page_size=PAGE,
        token_bytes=token_bytes,
        sequence_bytes=sequence_bytes,
        has_states=bool(sequence_bytes),
    )
    pages = store_pages(backbone, None, max_length, kv_cache_bytes)
    return pages * PAGE, slot_count(backbone, None, pages)


@pytest.mark.parametrize(
    ("budget", "token_bytes", "sequence_bytes", "max_length", "expected"),
    [
        (100 * MB, 1024, 0, 4096, (100 * 1024, 512)),  # pages alone
        (100 * MB, 0, MB, 4096, (512 * 1024, 100)),  # states alone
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
