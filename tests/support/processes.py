"""Runs test code in new processes that have no compiler, alone or as the ranks of a group."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PRELUDE = "import json, sys, torch, aotc\ngiven = json.loads(sys.argv[1])\nresult = None\n"
_ENDING = """
banned = sorted({"torch._dynamo", "torch._inductor", "triton", "transformers"} & sys.modules.keys())
print(json.dumps({"result": result, "banned": banned}))
"""


def start(code, given, env=(), path=()):
    """Starts `code` with an empty PATH. It reads `given`, and leaves its answer in `result`."""
    search = os.pathsep.join(map(str, [*path, ROOT]))
    return subprocess.Popen(
        [sys.executable, "-c", _PRELUDE + textwrap.dedent(code) + _ENDING, json.dumps(given, default=str)],
        env={**os.environ, "PATH": "", "PYTHONPATH": search, **dict(env)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, allowed=()):
    """The result of a process, which must not have imported a tracer, a compiler or transformers."""
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err[-4000:]
    answer = json.loads(out.splitlines()[-1])
    assert set(answer["banned"]) <= set(allowed)
    return answer["result"]


def run_without_compiler(code, given=None, allowed=(), **options):
    return finish(start(code, given, **options), allowed)


def start_ranks(count, code, given):
    """Starts ranks with no launcher, which would hide a hang by killing the rest when one fails."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    shared["GLOO_SOCKET_IFNAME"] = shared["NCCL_SOCKET_IFNAME"] = "lo"
    return [start(code, given, shared | {"RANK": str(r), "LOCAL_RANK": str(r)}) for r in range(count)]


def run_ranks(count, code, given):
    """Each rank's result."""
    processes = start_ranks(count, code, given)
    try:
        return [finish(process) for process in processes]
    finally:
        for process in processes:
            process.kill()


def aotc_command(*args, env=(), **options):
    """Runs the command line as a user would."""
    return subprocess.run(
        [sys.executable, "-m", "aotc", *map(str, args)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **dict(env)},
        capture_output=True,
        text=True,
        **options,
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def processes_in(folder):
    """The live processes whose working folder is under `folder`."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            if os.readlink(link).startswith(str(folder)):
                found.append(int(link.parent.name))
        except OSError:
            continue
    return found
