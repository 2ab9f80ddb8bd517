"""Ties a child process to the one that started it, so that `kill -9` of that one leaves nothing running."""

import ctypes
import os
import signal
import sys

_VARIABLE = "AOTC_PARENT_PID"
_SET_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG


def child_variables() -> dict[str, str]:
    """What a child that calls `end_with_parent` needs in its environment."""
    return {_VARIABLE: str(os.getpid())}


def end_with_parent() -> None:
    """Has Linux kill this process when the thread that started it ends, whatever it is doing then."""
    parent = os.environ.pop(_VARIABLE, None)
    if parent is None or sys.platform != "linux":
        return
    ctypes.CDLL(None).prctl(_SET_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    # The parent may have died while Python was starting.
    if os.getppid() != int(parent):
        os._exit(1)
