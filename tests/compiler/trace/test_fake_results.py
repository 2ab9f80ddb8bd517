"""A remembered result of an operator on fake tensors is the one that torch gives."""

import torch

from aotc.compat.private_torch import FakeTensorMode, is_fake
from aotc.compiler.trace.compat.fake_results import FakeResults


def results(x, whole):
    yield from (x + 1, whole + 1, whole + 1.0, whole + True, x.t() * 2, x.t().contiguous(), x.double())
    yield from (x[1:], x[1:][1:], x[:, :2], x.view(torch.int32), x[None].expand(2, -1, -1), x.detach())
    yield from (x.t().reshape(-1), x.reshape(-1), x.add_(1), torch.cat([x, x], dim=1), torch.cat([x, x]))
    yield from (x @ torch.ones(4, 2), x[torch.tensor([0, 1])], *x.chunk(2), *x.topk(2), x.cfloat().conj())


def described(x, whole):
    for each in results(x, whole):
        yield is_fake(each), each.dtype, each.device, each.shape, each.stride(), each.storage_offset()
        yield each.is_conj(), each is x, each.untyped_storage() is x.untyped_storage()


def test_a_call_that_is_made_again_gives_the_same_type_layout_and_memory():
    with FakeTensorMode(allow_non_fake_inputs=True):
        first, second, whole = torch.empty(3, 4), torch.empty(3, 4), torch.empty(3, dtype=torch.long)
    expected = list(described(first, whole))
    with FakeResults():
        assert list(described(first, whole)) == list(described(second, whole)) == expected
