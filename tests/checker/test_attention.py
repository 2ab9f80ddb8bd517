"""The check of attention kernels, with Triton's interpreter standing in for a GPU."""

import pkgutil

import pytest
import torch

from aotc.compiler.check.trials import Wrong
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.triton_backend import kernel
from tests.support.interpreted_kernels import interpreted_kernels

pytest.importorskip("triton")

SITE = AttentionSpec(heads=1, kv_heads=1, head_dim=16, value_dim=16, dtype="float16", scale=0.25, sinks=True)


def check(role, change=lambda code, tensors: code(tensors)):
    source = kernel(role, SITE)
    code = interpreted_kernels([SITE])[source.name]
    pkgutil.resolve_name(source.check)(SITE, lambda tensors: change(code, tensors), torch.device("cpu"))


@pytest.mark.parametrize(("role", "steps"), [("prefill", 4), ("split_decode", 3)])
def test_a_right_kernel_passes(role, steps):
    calls = []
    check(role, lambda code, tensors: calls.append(tensors) or code(tensors))
    assert len(calls) == steps


def test_a_kernel_that_ignores_the_sinks_fails():
    with pytest.raises(Wrong, match="its result is wrong"):
        check("prefill", lambda code, tensors: code([*tensors[:-1], tensors[-1] - 99]))


def test_a_kernel_that_stores_no_keys_fails():
    with pytest.raises(Wrong, match="the key store is wrong"):
        check("prefill", lambda code, tensors: code([*tensors[:3], tensors[3].clone(), *tensors[4:]]))
