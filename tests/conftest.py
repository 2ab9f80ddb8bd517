import os

import pytest

from aotc.bundle import host

# Test processes run side by side, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    if host.gpu() is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def no_default_cache(tmp_path, monkeypatch):
    """Keeps every test away from the user's own cache."""
    monkeypatch.setenv("AOTC_CACHE_DIR", str(tmp_path / "default-cache"))
