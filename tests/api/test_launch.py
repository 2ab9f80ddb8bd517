"""tests/cli/test_run.py covers ranks that share the cores, die, or outlive their launcher."""

import signal
import warnings
from pathlib import Path

import pytest

import aotc
from aotc.api.launch import launch


def warn_then_miss(reason):
    warnings.warn(reason, aotc.FallbackWarning, stacklevel=1)
    raise aotc.CacheMiss("no bundle", "build one")


def test_a_ranks_warning_and_error_reach_the_caller_as_they_were_raised(monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    handlers = list(map(signal.getsignal, signal.Signals))
    with pytest.warns(aotc.FallbackWarning, match="^eager here$"), pytest.raises(aotc.CacheMiss) as caught:
        launch(1, warn_then_miss, reason="eager here")
    assert (caught.value.message, caught.value.hint) == ("no bundle", "build one")
    assert "in warn_then_miss" in caught.value.__notes__[0]
    assert list(map(signal.getsignal, signal.Signals)) == handlers
    assert capfd.readouterr() == ("", "")
