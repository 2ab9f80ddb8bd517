# mypy: ignore-errors
"""Starts the ranks of a command on this machine with torch's launcher, and is each rank's entry point.

The job goes out, and the first error comes back, through the ranks' own rendezvous store. So no prompt
passes through a command line, nothing is written to disk, and a failure is reported once.
"""

import json
import logging
import os
import signal
import socket
import sys
import traceback
import warnings
from typing import Any

from aotc.cli.common import describe_failure, show_warning
from aotc.errors import Error, UsageError
from aotc.platform import host
from aotc.platform.parent import child_variables, end_with_parent

_LOOPBACK = "127.0.0.1"
_JOB, _FAILURE = "aotc/job", "aotc/failure"
RANK_COMMAND = ("-m", "aotc.api.launch")


def launch(ranks: int, job: dict[str, Any], verbose: bool, command: str = "run") -> None:
    """Does the `job` of `run` or `verify` on each rank, and raises the error of the first that fails."""
    from torch.distributed import TCPStore
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
    from torch.distributed.elastic.multiprocessing.api import SignalException

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    # Left to open its own socket, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    store.set(_JOB, json.dumps({"job": job, "verbose": verbose, "command": command}))
    # `python -m` puts the working folder on the path, which the `aotc` script does not.
    flags = () if {"", os.getcwd()} & set(sys.path) else ("-P",)
    processes = start_processes(
        name="aotc",
        entrypoint=sys.executable,
        args={rank: (*flags, *RANK_COMMAND) for rank in range(ranks)},
        envs={rank: _environment(rank, ranks, port) for rank in range(ranks)},
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
    )
    try:
        failures = processes.wait(period=0.05).failures
    except SignalException as error:
        raise KeyboardInterrupt from error
    finally:
        processes.close()
    if failures:
        reported = json.loads(store.get(_FAILURE)) if store.check([_FAILURE]) else None
        raise _cause({rank: failure.exitcode for rank, failure in failures.items()}, reported)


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


def _cause(codes: dict[int, int], reported: dict[str, Any] | None) -> Error:
    # The others see only a closed connection when a rank is killed. SIGTERM is the launcher's own.
    for rank, code in codes.items():
        if code < 0 and code != -signal.SIGTERM:
            hint = (
                "check that the machine has memory for every rank"
                if code == -signal.SIGKILL
                else "run the command again with PYTHONFAULTHANDLER=1 set, to see where it stopped"
            )
            return Error(f"rank {rank} was killed by signal {-code} ({signal.strsignal(-code)})", hint)
    if reported:
        return (UsageError if reported["usage"] else Error)(reported["message"], reported["hint"])
    rank = max(codes, key=codes.__getitem__)
    return Error(f"rank {rank} stopped with status {codes[rank]}", "run the command again with -v")


def serve_rank() -> None:
    """Takes the job from the launcher's store and does this rank's part."""
    end_with_parent()
    from torch.distributed import TCPStore

    from aotc.api.verify.judge import verify_rank
    from aotc.cli.run import run_rank

    store = TCPStore(_LOOPBACK, int(os.environ["MASTER_PORT"]))
    order = json.loads(store.get(_JOB))
    warnings.showwarning = show_warning if os.environ["RANK"] == "0" else lambda *_, **__: None
    try:
        work: Any = verify_rank if order["command"] == "verify" else run_rank
        work(**order["job"])
    except Exception as error:
        if order["verbose"]:
            traceback.print_exc()
        message, hint = describe_failure(error)
        failure = {"message": message, "hint": hint, "usage": isinstance(error, UsageError)}
        store.compare_set(_FAILURE, "", json.dumps(failure))
        # Not sys.exit: tearing down a process group can wait for ranks that are waiting for this one.
        os._exit(1)


if __name__ == "__main__":
    serve_rank()
