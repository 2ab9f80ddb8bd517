import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch

from aotc.compiler.backend.jobs import PieceJob
from aotc.compiler.backend.pool import Pool, is_cached
from aotc.compiler.backend.toolchain import torch_folder
from aotc.errors import BuildError
from aotc.events import BuildSettings
from aotc.ir.expr import evaluate
from aotc.ir.plan import Piece, Sym, TensorType
from aotc.platform import host
from aotc.platform.packages import numbers
from aotc.platform.target import Target
from aotc.runtime.execute.artifacts import open_artifact
from cache_store import Store, open_writer
from tests.support.pieces import encoder, layer, op, random_inputs, run_eagerly

pytestmark = pytest.mark.compiled

V3 = Target("x86-64-v3")
TARGET = V3 if host.cpu().runs(V3) else host.cpu()
HIDDEN, INNER = 136, 200
# Its table has 40 rows, fewer than the usual example size, and a slice of it assumes that `n` fits.
POSITIONS = Piece(
    {"x": TensorType(("n", 4), "float32"), "table": TensorType((40, 4), "float32")},
    (op("slice.Tensor", "rows", "%table", 0, 0, Sym("n")), op("add.Tensor", "sum", "%x", "%rows")),
    ("sum",),
)
# It writes every third column of a transposed tensor, as RoPE with interleaved axes does.
INTERLEAVED = Piece(
    {"x": TensorType((8, "n"), "float32"), "new": TensorType(("n", 2), "float32")},
    (
        op("transpose.int", "rows", "%x", 0, 1),
        op("slice_scatter.default", "all", "%rows", "%new", -1, 1, 6, 3),
    ),
    ("all",),
)
# A linear layer reads a part of each row's tokens, which is contiguous only if there is one row.
PART = Piece(
    {
        "x": TensorType(("n", ("add", "m", 3), 4), "float32"),
        "first": TensorType(("m",), "float32"),
        "weight": TensorType((6, 4), "float32"),
        "bias": TensorType((6,), "float32"),
    },
    (
        op("slice.Tensor", "part", "%x", 1, 0, Sym("m")),
        op("linear.default", "y", "%part", "%weight", "%bias"),
    ),
    ("y",),
)
JOBS = {
    "part": PieceJob(PART, {}, "part"),
    "dynamic": PieceJob(layer(HIDDEN, INNER), {}, "layers.0 to ../norm, dynamic"),
    "one row": PieceJob(layer(HIDDEN, INNER), {"n": 1, "m": 1}, "one row"),
    "encoder": PieceJob(encoder(), {}, "encoder"),
    "interleaved": PieceJob(INTERLEAVED, {}, "interleaved"),
    "positions": PieceJob(POSITIONS, {}, "positions"),
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """One worker, started from a hostile folder and environment, and what it built."""
    folder = tmp_path_factory.mktemp("native") / "mon café's"
    folder.mkdir()
    (folder / "torch.py").write_text("raise SystemExit('the working folder is on the path')")
    store, dump = Store(folder / "cache"), folder / "dump"
    with open_writer(store) as writer, Pool(TARGET, 2, writer, BuildSettings(jobs=1, dump=dump)) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setenv("ATEN_CPU_CAPABILITY", "default")
            patch.setenv("TORCHINDUCTOR_CPP_MIN_CHUNK_SIZE", "1000000000")
            *built, again = pool.compile([*JOBS.values(), JOBS["positions"]])
        assert again == built[-1]
        built = dict(zip(JOBS, built, strict=True))
        paths = {name: store.root / item.file for name, item in built.items()}
        yield SimpleNamespace(store=store, pool=pool, dump=dump, built=built, paths=paths)


def check(build, name, sizes):
    piece, run = JOBS[name].piece, open_artifact(build.paths[name], torch.device("cpu"))
    inputs = random_inputs(piece, sizes)
    assert all(evaluate(guard, sizes) for guard in build.built[name].guards)
    results = run(list(inputs))
    torch.testing.assert_close(results, run_eagerly(piece, sizes, inputs))
    assert all(result.is_contiguous() for result in results)
    storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    assert not storages & {result.untyped_storage().data_ptr() for result in results}


@pytest.mark.parametrize("n", [1, 5])
def test_a_write_to_a_slice_assumes_nothing_of_the_number_of_rows(build, n):
    check(build, "interleaved", {"n": n})


@pytest.mark.parametrize(("n", "m"), [(1, 1), (5, 1), (1, 3), (2, 2), (133, 17)])
@pytest.mark.parametrize("name", ["dynamic", "encoder", "part"])
def test_dynamic_code_matches_eager_at_every_size(build, name, n, m):
    check(build, name, {"n": n, "m": m})


@pytest.mark.parametrize("threads", [1, 3, 20])
def test_one_row_code_matches_eager_with_any_number_of_threads(build, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(build, "one row", {"n": 1, "m": 1})
    finally:
        torch.set_num_threads(before)


def test_an_assumption_about_a_size_comes_back_as_a_guard(build):
    for n in (1, 40):
        check(build, "positions", {"n": n})
    assert not all(evaluate(guard, {"n": 41}) for guard in build.built["positions"].guards)


@pytest.mark.skipif(TARGET != V3, reason="needs an x86 CPU with AVX2")
def test_linears_are_our_kernel_between_vector_loops_with_no_fixed_thread_count(build):
    code = (build.dump / "one-row.cpp").read_text()
    assert "mm_out" not in code and "num_threads(" not in code
    assert len(re.findall(r"CHECK\(aoti_torch_cpu_wide_linear\(", code)) == 2
    assert "Vectorized<float>::loadu" in code


def test_an_index_out_of_range_raises_and_the_next_call_works(build):
    piece, run = JOBS["dynamic"].piece, open_artifact(build.paths["dynamic"], torch.device("cpu"))
    *inputs, at = random_inputs(piece, {"n": 9, "m": 50})
    with pytest.raises(RuntimeError):
        run([*inputs, at + 9])
    torch.testing.assert_close(run([*inputs, at]), run_eagerly(piece, {"n": 9, "m": 50}, [*inputs, at]))


def test_artifacts_and_their_copies_load_side_by_side(build, tmp_path):
    copy = shutil.copy(build.paths["positions"], tmp_path)
    paths = [build.paths["positions"], build.paths["dynamic"], build.paths["positions"], copy]
    first, other, *same = [open_artifact(path, torch.device("cpu")) for path in paths]
    del first
    x, table = random_inputs(POSITIONS, {"n": 3})
    for run in same:
        torch.testing.assert_close(run([x, table]), [x + table[:3]])
    assert len(other(random_inputs(JOBS["dynamic"].piece, {"n": 2, "m": 1}))) == 5


@pytest.mark.skipif(TARGET != V3, reason="needs an x86 CPU with AVX2")
def test_v3_code_uses_avx2_and_no_avx512(build):
    for name in ("dynamic", "one row"):
        listing = subprocess.check_output(["objdump", "-d", "--insn-width=16", build.paths[name]], text=True)
        assert "%ymm" in listing
        assert not re.search(r":\t62 ", listing)  # the EVEX prefix
        assert not re.search(r"%zmm|%k[0-7]", listing)


def test_artifacts_hold_no_path_of_this_machine(build):
    data = build.paths["dynamic"].read_bytes()
    for text in (str(torch_folder()), "aotc-headers", "worker-", "café"):
        assert text.encode() not in data


def test_requirements_are_the_newest_versions_that_the_loader_checks(build):
    listing = subprocess.check_output(["objdump", "-p", build.paths["dynamic"]], text=True)
    for library, prefix in (("glibc", "GLIBC"), ("libstdc++", "GLIBCXX")):
        newest = max(re.findall(rf"{prefix}_([\d.]+)", listing), key=numbers)
        assert build.built["dynamic"].requires[library] == newest


def test_dumps_are_named_by_label_and_stay_in_their_folder(build):
    assert (build.dump / "layers.0-to-..-norm-dynamic.cpp").is_file()


def test_another_build_reuses_artifacts_and_starts_no_worker(build, monkeypatch):
    assert all(is_cached(job, TARGET, 1, build.store) for job in JOBS.values())
    assert not is_cached(PieceJob(POSITIONS, {"n": 2}, "other"), TARGET, 1, build.store)
    monkeypatch.setattr("aotc.compiler.backend.pool.ForkServer", None)
    with open_writer(build.store) as writer, Pool(TARGET, 1, writer, BuildSettings()) as pool:
        found = pool.compile(list(JOBS.values()))
    for old, new in zip(build.built.values(), found, strict=True):
        assert (old.reused, new.reused) == (False, True)
        assert (old.file, old.guards, old.requires) == (new.file, new.guards, new.requires)


def test_a_lost_object_is_compiled_again_to_the_same_bytes(build):
    build.paths["one row"].unlink()
    [again] = build.pool.compile([JOBS["one row"]])
    assert not again.reused and again.file == build.built["one row"].file


def test_a_failure_names_the_job_and_the_cause(build):
    wrong = Piece(POSITIONS.inputs, (op("view.default", "odd", "%table", (7, 7)),), ("odd",))
    with pytest.raises(BuildError, match=r"(?s)layers\.3 did not compile.*invalid for input of size 160"):
        build.pool.compile([PieceJob(wrong, {}, "layers.3")])
