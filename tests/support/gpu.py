"""Lets the GPU tests be compiled on one machine and run on another.

With AOTC_GPU_TEST_CACHE set to a folder, `pytest -m gpu` on a machine with no GPU builds each test's bundles
there, for sm_90, and skips the rest of the test. On the GPU the same command then finds them built.
"""

import os

import pytest

import aotc
from aotc.platform import host

SHARED_CACHE = os.environ.get("AOTC_GPU_TEST_CACHE")


def build_for_gpu(model, cache, *examples, **options):
    """Builds into the `gpu_cache` fixture's folder, from CPU tensors, and returns the bundle's key."""
    target = "cuda" if host.gpu() else "sm_90"
    (key,) = aotc.build(model, *examples, cache_dir=cache, target=target, **options).keys
    return key


def need_gpu():
    """Ends the test here on a machine that only builds."""
    if host.gpu() is None:
        pytest.skip("built, but needs a CUDA device to run")
