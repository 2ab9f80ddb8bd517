import os
from pathlib import Path

import pytest

from aotc.api import building
from aotc.compiler.backend import pool
from aotc.platform import host
from tests.support.gpu import SHARED_CACHE

# Test processes run side by side, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Many images set this, and then every process that the tests start compiles its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_modifyitems(items):
    if host.gpu() is None:
        for item in items:
            if item.get_closest_marker("gpu") and not (SHARED_CACHE and "gpu_cache" in item.fixturenames):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="session")
def share_the_cores():
    """Each compile worker takes seconds to start, and gains nothing on a core that another test is using."""
    share = max(host.cores() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "_DEFAULT_JOBS_LIMIT", min(share, building._DEFAULT_JOBS_LIMIT))
        yield


@pytest.fixture(autouse=True, scope="session")
def no_code_fails_its_check():
    """A build makes up for such code, so no result would show a false alarm, or a kernel gone wrong."""
    verdict_of = pool.verdict_of

    def passing(reply):
        verdict = verdict_of(reply)
        assert "wrong" not in verdict, verdict["wrong"]
        return verdict

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "verdict_of", passing)
        yield


@pytest.fixture(autouse=True)
def no_default_cache(tmp_path, monkeypatch):
    """Keeps every test away from the user's own cache."""
    monkeypatch.setenv("AOTC_CACHE_DIR", str(tmp_path / "default-cache"))


@pytest.fixture
def gpu_cache(tmp_path):
    """Where a GPU test builds: see tests/support/gpu.py."""
    return Path(SHARED_CACHE).absolute() if SHARED_CACHE else tmp_path / "cache"
