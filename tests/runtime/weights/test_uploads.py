import pytest
import torch

from aotc.runtime.weights import uploads

SOURCES = {
    "whole": lambda x: x,
    "columns": lambda x: x[:, :, 3:20],
    "transposed": lambda x: x.mT,
    "flat": lambda x: x.flatten(),
}


@pytest.mark.parametrize("view", SOURCES)
@pytest.mark.parametrize("most", [16, 1000, 1 << 20])
def test_parts_fit_a_buffer_and_cover_the_tensor(view, most):
    source = SOURCES[view](torch.randn(5, 7, 33))
    target = torch.full(source.shape, torch.nan, dtype=torch.float16)
    for part, place in uploads.parts(source, target, most):
        assert place.is_contiguous() and place.nbytes <= most
        place.copy_(part)
    assert torch.equal(target, source.half())


@pytest.mark.gpu
@pytest.mark.parametrize("view", SOURCES)
def test_buffers_are_not_filled_again_while_the_gpu_is_behind(view, monkeypatch):
    monkeypatch.setattr(uploads, "_BUFFER_BYTES", 1 << 16)
    source, copies = SOURCES[view](torch.randn(8, 4096, 33)), uploads.Uploads()
    torch.cuda._sleep(200_000_000)
    placed = copies.place(source, torch.device("cuda", 0), torch.bfloat16, copy=False)
    copies.finish()
    assert torch.equal(placed.cpu(), source.bfloat16())
