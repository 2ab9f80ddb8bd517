import weakref

import torch

from aotc.runtime.huge_pages import HugePages


def test_copies_are_equal_aligned_and_apart_across_chunks():
    pages = HugePages()
    sources = [torch.randn(rows, 1027).bfloat16().t() for rows in (3, 101, 9000, 9001, 17_000, 77)]
    copies = [pages.copy(source, torch.float32) for source in sources]
    pages.promote()
    for source, copy in zip(sources, copies, strict=True):
        assert torch.equal(copy, source.float()) and copy.is_contiguous() and copy.data_ptr() % 64 == 0


def test_memory_lasts_exactly_as_long_as_its_tensors():
    pages = HugePages()
    copy, chunk = pages.copy(torch.ones(1 << 18), torch.float32), weakref.ref(pages._chunks[0])
    del pages
    assert chunk() is not None and copy.sum() == 1 << 18
    del copy
    assert chunk() is None


def test_joined_rows_equal_a_cat():
    parts = [torch.randn(rows, 300).bfloat16() for rows in (500, 1, 70)]
    assert torch.equal(HugePages().join(parts, torch.float32), torch.cat(parts).float())
