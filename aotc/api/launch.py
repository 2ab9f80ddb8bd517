"""Calls a function on several ranks of this machine with torch's launcher, and is each rank's entry point.

The call goes out, and its result, warnings and first error come back, through the ranks' rendezvous store.
So no prompt passes through a command line, nothing is written to disk, and a failure is reported once.
"""

import contextlib
import json
import logging
import os
import pkgutil
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from aotc import errors
from aotc.api.failures import as_error
from aotc.errors import Error, FallbackWarning
from aotc.platform import host
from aotc.platform.parent import child_variables, end_with_parent

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_P = ParamSpec("_P")
_T = TypeVar("_T")

_LOOPBACK = "127.0.0.1"
_CALL, _RESULT, _FAILURE, _WARNING = "aotc/call", "aotc/result", "aotc/failure", "aotc/warning"
_POLL_SECONDS = 0.05
RANK_COMMAND = ("-m", "aotc.api.launch")


@contextlib.contextmanager
def _borrowing_process() -> Iterator[None]:
    """Silences torch's launcher, and puts back the signal handlers that it replaces for good."""
    logger = logging.getLogger("torch.distributed.elastic")
    level, handlers = logger.level, {number: signal.getsignal(number) for number in signal.Signals}
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
        for number, handler in handlers.items():
            # None is a handler that was not set from Python, and cannot be.
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@_borrowing_process()
def launch(ranks: int, function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Calls a module's `function` on each rank. Gives rank 0's result, or raises the first rank's error.

    The arguments and the result travel as JSON. Rank 0's warnings are raised again in this process.
    """
    from torch.distributed import TCPStore
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
    from torch.distributed.elastic.multiprocessing.api import SignalException

    # Left to open a socket itself, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    name = f"{function.__module__}:{function.__name__}"
    store.set(_CALL, json.dumps({"function": name, "args": args, "kwargs": kwargs}))
    # `python -m` puts the working folder on the path, which the `aotc` script does not.
    flags = () if {"", os.getcwd()} & set(sys.path) else ("-P",)
    processes = start_processes(
        name="aotc",
        entrypoint=sys.executable,
        args={rank: (*flags, *RANK_COMMAND) for rank in range(ranks)},
        envs={rank: _environment(rank, ranks, port) for rank in range(ranks)},
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
    )
    ended, relayed = None, 0
    try:
        while ended is None:
            ended = processes.wait(timeout=_POLL_SECONDS, period=_POLL_SECONDS)
            while store.check([f"{_WARNING}/{relayed}"]):
                message, is_fallback = json.loads(store.get(f"{_WARNING}/{relayed}"))
                warnings.warn(message, FallbackWarning if is_fallback else UserWarning, stacklevel=1)
                relayed += 1
    except SignalException as error:
        raise KeyboardInterrupt from error
    finally:
        processes.close()
    if ended.failures:
        raise _cause({rank: failure.exitcode for rank, failure in ended.failures.items()}, store)
    return json.loads(store.get(_RESULT))


def _environment(rank: int, ranks: int, port: int) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": max(1, host.cores() // ranks),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # The store's client warns when it cannot look up the name of 127.0.0.1.
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    group = {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
    }
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    return {name: str(value) for name, value in {**unset, **group, **child_variables()}.items()}


def _cause(codes: dict[int, int], store: "TCPStore") -> Error:
    # The others see only a closed connection when a rank is killed. SIGTERM comes from the launcher.
    for rank, code in codes.items():
        if code < 0 and code != -signal.SIGTERM:
            hint = (
                "check that the machine has memory for every rank"
                if code == -signal.SIGKILL
                else "run the command again with PYTHONFAULTHANDLER=1 set, to see where it stopped"
            )
            return Error(f"rank {rank} was killed by signal {-code} ({signal.strsignal(-code)})", hint)
    if store.check([_FAILURE]):
        failure = json.loads(store.get(_FAILURE))
        error = getattr(errors, failure["class"], Error)(failure["message"], failure["hint"])
        error.add_note(failure["traceback"])
        return error
    rank = max(codes, key=codes.__getitem__)
    return Error(f"rank {rank} stopped with status {codes[rank]}", "run the command again with -v")


def serve_rank() -> None:
    """Takes the call from the launcher's store, and makes it on this rank."""
    end_with_parent()
    from torch.distributed import TCPStore

    store, rank = TCPStore(_LOOPBACK, int(os.environ["MASTER_PORT"])), int(os.environ["RANK"])
    call = json.loads(store.get(_CALL))
    warnings.showwarning = partial(_send_warning, store) if rank == 0 else lambda *_, **__: None
    try:
        result = pkgutil.resolve_name(call["function"])(*call["args"], **call["kwargs"])
        if rank == 0:
            store.compare_set(_RESULT, "", json.dumps(result))
    except Exception as cause:
        error = as_error(cause)
        failure = {"class": type(error).__name__, "message": error.message, "hint": error.hint}
        failure["traceback"] = f"On rank {rank}:\n{traceback.format_exc()}"
        store.compare_set(_FAILURE, "", json.dumps(failure))
        # Not sys.exit: tearing down a process group can wait for ranks that are waiting for this one.
        os._exit(1)


def _send_warning(store: "TCPStore", message: Warning | str, *_: object, **__: object) -> None:
    number = store.add(_WARNING, 1) - 1
    # Unlike `set`, this waits for the store's answer, so the process cannot end before the store has it.
    store.compare_set(
        f"{_WARNING}/{number}", "", json.dumps([str(message), isinstance(message, FallbackWarning)])
    )


if __name__ == "__main__":
    serve_rank()
