import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

from aotc.compiler.backend import pool as pool_module
from aotc.compiler.backend.cxx import compiler_for
from aotc.compiler.backend.jobs import PieceJob, action_key
from aotc.compiler.backend.pool import Pool
from aotc.errors import BuildError
from aotc.events import BuildSettings
from aotc.platform import host
from aotc.platform.target import Target
from cache_store import Store, open_writer
from tests.support.pieces import layer
from tests.support.processes import processes_in, wait_until

pytestmark = pytest.mark.compiled

TARGET = host.cpu()
JOBS = [PieceJob(layer(), {"n": n}, f"size {n}") for n in range(1, 7)]
PARENT = """
import signal, sys, time, pathlib
from aotc import events
from aotc.platform import host
from aotc.compiler.backend.pool import Pool
from cache_store import Store, open_writer
# A shell starts a background job with SIGINT ignored, and children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
with open_writer(Store(pathlib.Path(sys.argv[1]))) as writer:
    with Pool(host.cpu(), 2, writer, events.BuildSettings()) as pool:
        pool.warm()
        print("torch" in sys.modules, flush=True)
        time.sleep(600)
"""
# A sitecustomize under which the server's own first job passes, and a worker's sends it a signal.
WITHOUT_INDUCTOR = """
import os, signal, sys, types
stub = sys.modules["aotc.compiler.backend.generate"] = types.ModuleType("stub")
def Dying(number, server=os.getpid()):
    generate = lambda *args, **kwargs: os.getpid() == server or os.kill(os.getpid(), number)
    return lambda *args: types.SimpleNamespace(generate=generate)
"""


@pytest.fixture
def compiled(monkeypatch, tmp_path_factory):
    """Replaces workers with ones that answer at once, and lists the sizes that they were asked for."""
    sizes, scratch = [], tmp_path_factory.mktemp("instant")

    class InstantWorker:
        def __init__(self, start):
            self.file, (self.ready, self.signal) = scratch / str(id(self)), os.pipe()

        def fileno(self):
            return self.ready

        def send(self, request):
            sizes.append(request["job"]["sizes"]["n"])
            self.file.write_text(str(request["job"]["sizes"]))
            os.write(self.signal, b".")

        def receive(self):
            os.read(self.ready, 1)
            info = {"guards": [["ge", "m", 1]], "requires": {}}
            return {"file": str(self.file), "info": info, "verdict": {"how": "graph"}}

        def kill(self):
            pass

        def stop(self):
            os.close(self.ready)
            os.close(self.signal)

    monkeypatch.setattr(pool_module, "WorkerProcess", InstantWorker)
    monkeypatch.setattr(pool_module, "ForkServer", Mock())
    monkeypatch.setattr(pool_module, "can_run", lambda target: False)
    return sizes


def test_a_tuned_build_hands_its_workers_the_choices_of_the_bundles_in_the_cache(
    tmp_path, compiled, monkeypatch
):
    store, launches, sent = Store(tmp_path), {"kernel": {"XBLOCK": 64, "num_warps": 2, "num_stages": 1}}, []
    with open_writer(store) as writer:
        file = writer.add_object(b"code", ".so")
        writer.record_action("a" * 64, file, {"launches": launches})
        writer.publish("b" * 64, {}, {}, [file])
    worker, send = pool_module.WorkerProcess, pool_module.WorkerProcess.send
    monkeypatch.setattr(worker, "send", lambda self, request: sent.append(request) or send(self, request))
    monkeypatch.setattr(pool_module.toolchain, "problems", lambda target: [])
    for level in (2, 3):
        with open_writer(store) as writer, Pool(Target("sm_90"), level, writer, BuildSettings()) as pool:
            pool.compile(JOBS[:1])
    assert [request["launches"] for request in sent] == [None, launches]


def start_build(store, results):
    def build():
        with open_writer(store) as writer, Pool(TARGET, 2, writer, BuildSettings(jobs=2)) as pool:
            results.append(pool.compile(JOBS))

    thread = threading.Thread(target=build, daemon=True)
    thread.start()
    return thread


def test_builds_at_once_compile_each_artifact_once(compiled, tmp_path):
    results = []
    for thread in [start_build(Store(tmp_path), results) for _ in range(4)]:
        thread.join()
    assert sorted(compiled) == [1, 2, 3, 4, 5, 6]
    assert len(results) == 4 and sum(not built.reused for result in results for built in result) == 6
    for result in results:
        assert [(tmp_path / built.file).read_text() for built in result] == [str(job.sizes) for job in JOBS]
        assert result[0].guards == (("ge", "m", 1),)


def test_other_jobs_go_on_while_another_build_holds_one(compiled, tmp_path):
    store, results = Store(tmp_path), []
    with open_writer(store) as other, other.lock_action(action_key(JOBS[0], TARGET, 2)):
        thread = start_build(store, results)
        wait_until(lambda: len(compiled) == 5)
        assert 1 not in compiled
    thread.join()
    assert compiled[-1] == 1 and len(results[0]) == 6


@pytest.mark.parametrize(
    ("dying", "error"),
    [
        ("stub.Generator = Dying(signal.SIGSEGV)", "killed by signal 11"),
        ("stub.Generator = Dying(signal.SIGKILL)", "killed by signal 9"),
        ("print('no torch', file=sys.stderr); os._exit(3)", "exited with status 3\nno torch"),
    ],
    ids=["crashed", "killed", "before the fork"],
)
def test_a_dead_worker_is_an_error_that_names_the_job(monkeypatch, tmp_path, dying, error):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_INDUCTOR + dying)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with open_writer(Store(tmp_path / "cache")) as writer, Pool(TARGET, 2, writer, BuildSettings()) as pool:
        with pytest.raises(BuildError, match=f"size 1 did not compile.*{error}"):
            pool.compile(JOBS)
        with writer.lock_action(action_key(JOBS[0], TARGET, 2), blocking=False) as free:
            assert free


def test_a_torch_that_aotc_cannot_rewrite_is_named_with_the_fix(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import re\nfrom aotc.compiler.backend.compat import rewrites\n"
        "rewrites._DEVICE_PARSER = re.compile('(no such text)')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with (
        open_writer(Store(tmp_path / "cache")) as writer,
        Pool(TARGET, 2, writer, BuildSettings()) as pool,
        pytest.raises(BuildError, match=r"size 1 did not compile: torch \S+ .* parse_device_str") as caught,
    ):
        pool.compile(JOBS)
    assert caught.value.hint.startswith("install a tested torch")


@pytest.mark.parametrize("is_forked", [False, True])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent(tmp_path, how, is_forked, monkeypatch):
    if is_forked:
        (tmp_path / "sitecustomize.py").write_text(WITHOUT_INDUCTOR + "stub.Generator = Dying(0)")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command, root = [sys.executable, "-c", PARENT, tmp_path], Path(__file__).parents[3]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        try:
            assert parent.stdout.readline() == b"False\n", "the pool imported torch"
            assert processes_in(tmp_path)
            wait_until(lambda: not is_forked or any(tmp_path.glob("**/worker-*/worker-*/log")))
            parent.send_signal(how)
            wait_until(lambda: not processes_in(tmp_path))
        finally:
            parent.kill()


def test_with_no_compiler_warming_is_quiet_and_compiling_names_the_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with open_writer(Store(tmp_path)) as writer, Pool(TARGET, 2, writer, BuildSettings()) as pool:
        pool.warm()
        with pytest.raises(BuildError, match=r"(?s)no-such-compiler.*install g\+\+"):
            pool.compile(JOBS)


def test_a_compilers_error_is_cut_down_to_the_telling_lines(tmp_path):
    (tmp_path / "bad.cpp").write_text("int f() {\n  return missing;\n}\n")
    with pytest.raises(BuildError, match=r"bad\.cpp:2.*error.*missing") as caught:
        compiler_for(TARGET, []).run(["-c", "bad.cpp"], tmp_path)
    assert len(caught.value.message.splitlines()) == 2
