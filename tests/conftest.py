import os
from pathlib import Path

import pytest

from aotc.bundle import host
from tests.support.gpu import SHARED_CACHE

# Test processes run side by side, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    if host.gpu() is None:
        for item in items:
            if item.get_closest_marker("gpu") and not (SHARED_CACHE and "gpu_cache" in item.fixturenames):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def no_default_cache(tmp_path, monkeypatch):
    """Keeps every test away from the user's own cache."""
    monkeypatch.setenv("AOTC_CACHE_DIR", str(tmp_path / "default-cache"))


@pytest.fixture
def gpu_cache(tmp_path):
    """Where a GPU test builds: see tests/support/gpu.py."""
    return Path(SHARED_CACHE).absolute() if SHARED_CACHE else tmp_path / "cache"
