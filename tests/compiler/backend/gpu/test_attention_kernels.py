from dataclasses import replace

import numpy as np
import pytest

from aotc.layers.attention import triton_backend
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.triton_backend import kernel
from tests.support.interpreted_kernels import interpreted_kernels
from tests.support.kernel_steps import check_steps

pytest.importorskip("triton")

BASE = AttentionSpec(heads=2, kv_heads=1, head_dim=16, value_dim=16, dtype="float32", scale=0.25)
SITES = {
    "grouped": replace(BASE, heads=4, kv_heads=2),
    "half": replace(BASE, dtype="float16", head_dim=80, value_dim=96, scale=0.11),
    "wide": replace(BASE, heads=1, head_dim=256, value_dim=256, scale=0.06),
    "window": replace(BASE, window=70, head_dim=6, value_dim=10),
    "window of one": replace(BASE, heads=1, window=1),
    "chunk": replace(BASE, chunk=48),
    "softcap and sinks": replace(BASE, softcap=1.5, sinks=True, window=20),
    "large group": replace(BASE, heads=18, sinks=True),
}


@pytest.mark.parametrize("name", SITES)
def test_interpreted_kernels_equal_plain_attention(name, monkeypatch):
    # Three sequences get a block each, and one alone is split three ways.
    monkeypatch.setattr(triton_backend, "_BLOCKS_TO_FILL", 3 * SITES[name].kv_heads)
    check_steps(SITES[name], interpreted_kernels([SITES[name]]), "cpu")


def test_a_context_shorter_than_its_splits_leaves_the_rest_empty():
    check_steps(BASE, interpreted_kernels([BASE]), "cpu", [(1, [(0, 1)])] * 2, [np.array([1])])


def test_one_batch_may_have_contexts_that_are_split_and_others_that_are_not():
    steps = [(0, [(0, 130), (1, 63)]), *[(2, [(0, 1), (1, 1)])] * 3]
    check_steps(BASE, interpreted_kernels([BASE]), "cpu", steps, [np.arange(1, 4), np.array([5, 4])])


def test_a_kernel_is_named_by_every_field_of_its_site():
    assert len({kernel("decode", site).name for site in SITES.values()}) == len(SITES)
    assert (
        kernel("decode", replace(BASE, softcap=50)).name == kernel("decode", replace(BASE, softcap=50.0)).name
    )
