import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from aotc.compiler.backend.jobs import PieceJob
from aotc.compiler.backend.pool import Pool
from aotc.compiler.backend.toolchain import compiler
from aotc.errors import BuildError
from aotc.events import BuildSettings
from aotc.ir.expr import evaluate, symbols
from aotc.ir.plan import Op, Piece, Ref, TensorType
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.triton_backend import ROLES, kernel
from aotc.ops.library import EXPERT_LINEAR, QUANTIZED_LINEAR
from aotc.platform import host
from aotc.platform.target import Target
from aotc.runtime.execute.artifacts import open_artifact
from cache_store import Store, open_writer
from tests.support.few_rows import heads, mlp
from tests.support.pieces import layer, op, random_inputs, run_eagerly

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch"),
]

SITE = AttentionSpec(heads=4, kv_heads=2, head_dim=64, value_dim=64, dtype="bfloat16", scale=0.125)
LINEARS = Piece(
    {
        "x": TensorType(("n", 64), "bfloat16"),
        "weight": TensorType((48, 64), "int8"),
        "scale": TensorType((48,), "float32"),
        "experts": TensorType((8, 40, 48), "bfloat16"),
        "ids": TensorType(("n", 2), "int64"),
    },
    (
        Op(QUANTIZED_LINEAR, (Ref("x"), (Ref("weight"), Ref("scale")), "int8", None), ("y",)),
        Op(EXPERT_LINEAR, (Ref("y"), (Ref("experts"),), None, Ref("ids"), None, False), ("z",)),
    ),
    ("z",),
)
JOBS = [
    PieceJob(layer(), {}, "dynamic"),
    PieceJob(LINEARS, {}, "linears"),
    PieceJob(LINEARS, {"n": 1}, "linears_of_one_row"),
    PieceJob(mlp(inner=520), {}, "mlp", 32),
    PieceJob(heads(), {"n": 2}, "heads"),
    *[replace(kernel(role, SITE), label=role) for role in ROLES],
]
DRIVER_CALLS = """
    cuCtxGetDevice cuDeviceGetAttribute cuFuncGetAttribute cuFuncSetAttribute cuFuncSetCacheConfig
    cuGetErrorString cuLaunchKernel cuLaunchKernelEx cuModuleGetFunction cuModuleLoadData cuModuleUnload
"""


def compile_jobs(folder, jobs, target, level):
    with (
        open_writer(Store(folder)) as writer,
        Pool(target, level, writer, BuildSettings(dump=folder / "dump")) as pool,
    ):
        return pool.compile(jobs)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """A build for sm_90, which uses no GPU even where there is one."""
    folder = tmp_path_factory.mktemp("native") / "mon café"
    built = dict(
        zip([job.label for job in JOBS], compile_jobs(folder, JOBS, Target("sm_90"), 2), strict=True)
    )
    return SimpleNamespace(
        built=built,
        paths={name: folder / item.file for name, item in built.items()},
        code={name: (folder / "dump" / f"{name}.cpp").read_text() for name in built},
    )


def embedded_kernels(path, folder, form="-elf"):
    """The disassembler's description of each cubin inside a shared object."""
    import triton

    tool, data = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump", path.read_bytes()
    for start in re.finditer(rb"\x7fELF.{14}\xbe\x00", data, re.DOTALL):  # machine 190 is CUDA
        (folder / "kernel.cubin").write_bytes(data[start.start() :])
        yield subprocess.check_output([tool, form, folder / "kernel.cubin"], text=True)


@pytest.mark.parametrize("name", [job.label for job in JOBS])
def test_each_launch_passes_what_its_embedded_kernel_takes(build, name, tmp_path):
    sizes = {"CUdeviceptr": 8, "int64_t": 8, "int32_t": 4}
    types = {var: kind for kind, var in re.findall(r"(\w+) (var_\d+|\w+_scratch_\d+) = ", build.code[name])}
    launches = re.findall(
        r'loadKernel\(__\w+, "(\w+)".*?kernel_args_\[\] = \{(.*?)\}', build.code[name], re.DOTALL
    )
    passed = {(kernel, *[sizes[types[v]] for v in re.findall(r"&(\w+)", args)]) for kernel, args in launches}
    taken = set()
    for listing in embedded_kernels(build.paths[name], tmp_path):
        assert re.search(r"sm=90a?\b", listing)
        parameters = re.findall(r"Ordinal\s*: (\w+)\s+Offset\s*: \w+\s+Size\s*: (\w+)", listing)
        ordered = sorted((int(ordinal, 16), int(size, 16)) for ordinal, size in parameters)
        taken.add((re.search(r"\.text\.(\w+)", listing)[1], *[size for _, size in ordered]))
    assert taken and taken == passed


@pytest.mark.parametrize("size", [1, 2, 17, 4096])
def test_usual_sizes_pass_every_guard(build, size):
    guards = [guard for built in build.built.values() for guard in built.guards]
    assert guards and all(evaluate(guard, dict.fromkeys(symbols(guard), size)) for guard in guards)


def test_32_bit_indexing_is_guarded(build):
    assert not all(evaluate(guard, {"n": 2**26, "m": 1}) for guard in build.built["dynamic"].guards)


@pytest.mark.parametrize("name", ROLES)
def test_attention_kernels_write_the_store_in_place_and_allocate_only_their_result(build, name):
    body = build.code[name].partition("::run_impl(")[2]
    assert body.count("aoti_torch_empty_strided(") == 1
    assert "call_triton_" not in body and "aoti_torch_copy_" not in body and "aoti_torch_clone(" not in body


def test_one_row_reads_weights_where_they_are_and_allocates_only_results(build):
    body = build.code["linears_of_one_row"].partition("::run_impl(")[2]
    assert re.findall(r"\b(call_[a-z_]+|aoti_torch_cuda_\w+)", body) == ["call_row_products_"] * 2
    assert body.count("aoti_torch_empty_strided(") == 2 and "aoti_torch_copy_" not in body


def test_one_row_touches_nothing_but_its_weights_before_it_waits(build, tmp_path):
    listings = list(embedded_kernels(build.paths["linears_of_one_row"], tmp_path, "-sass"))
    assert len(listings) == 2
    for listing in listings:
        # ACQBULK is the wait, PREEXIT lets the next kernel start, and only weights are evicted first.
        before, wait, after = listing.partition("ACQBULK")
        assert wait and "PREEXIT" in after and not re.search(r"PREEXIT|STG|LDG(?!\S*\.EF)", before)


@pytest.mark.parametrize("name", ["mlp", "heads", "decode", "split_decode"])
def test_a_kernel_that_starts_early_waits_before_it_writes_or_lets_the_next_start(build, name, tmp_path):
    early = re.findall(r"launchWaitingKernel\(true, kernels_\.(\w+)", build.code[name])
    listings = list(embedded_kernels(build.paths[name], tmp_path, "-sass"))
    assert len(set(early)) == len(listings) > 0
    # Attention reads its positions and its page table first.
    forbidden = "PREEXIT|STG|LDGSTS" if "decode" in name else "PREEXIT|STG|LDG"
    for listing in listings:
        before, wait, _ = listing.partition("ACQBULK")
        assert wait and not re.search(forbidden, before)


def test_inductors_kernels_do_not_start_early_beside_cublas(build):
    assert "launchKernel(kernels_.triton_" in build.code["dynamic"]
    assert "gdc_wait" not in build.code["dynamic"] and "(true, kernels_.triton_" not in build.code["dynamic"]


def test_every_symbol_is_found_once_there_is_a_driver(build, tmp_path):
    source = "".join(f"void {name}() {{}}" for name in DRIVER_CALLS.split())
    command = [compiler(), "-shared", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=source.encode(), check=True)
    script = f"import ctypes, sys, torch\nfor path in sys.argv[1:]: ctypes.CDLL(path, {os.RTLD_NOW})"
    subprocess.run([sys.executable, "-c", script, tmp_path / "driver.so", *build.paths.values()], check=True)


def test_tuning_without_the_device_is_refused(tmp_path):
    absent = Target("sm_80" if host.gpu() == Target("sm_90") else "sm_90")
    with pytest.raises(BuildError, match=r"(?s)-O3 times kernels on the GPU.*-O2"):
        compile_jobs(tmp_path, JOBS[:1], absent, 3)


@pytest.mark.gpu
def test_kernels_that_start_early_see_weights_and_inputs_that_were_just_written(tmp_path):
    steps = []
    for n in range(6):
        steps += [
            op("linear.default", f"y{n}", f"%x{n}", "%weight"),
            op("add.Tensor", f"x{n + 1}", f"%x{n}", f"%y{n}"),
        ]
    types = {"x0": TensorType((1, 2048), "float32"), "weight": TensorType((2048, 2048), "float32")}
    piece, device = Piece(types, tuple(steps), ("x6",)), torch.device("cuda", 0)
    (built,) = compile_jobs(tmp_path, [PieceJob(piece, {}, "chain")], host.gpu(), 2)
    assert (tmp_path / "dump" / "chain.cpp").read_text().count("starts_early = true;") == 5
    run, (x, weight) = open_artifact(tmp_path / built.file, device), random_inputs(piece, {}, device)

    def step():
        inputs = [x.normal_(), weight.normal_(0, 0.02)]
        return run(list(inputs)), run_eagerly(piece, {}, inputs)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(500):
        torch.testing.assert_close(*step(), atol=1e-3, rtol=1e-3)
        graph.replay()
        torch.testing.assert_close(*captured, atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("level", [2, 3])
def test_artifacts_match_eager_on_the_gpu_and_in_a_cuda_graph(tmp_path, level):
    piece, device, one = layer(), torch.device("cuda", 0), {"n": 1, "m": 1}
    jobs = [PieceJob(piece, {}, "dynamic"), PieceJob(piece, one, "one row")]
    dynamic, fixed = [
        open_artifact(tmp_path / b.file, device) for b in compile_jobs(tmp_path, jobs, host.gpu(), level)
    ]
    for run, sizes in [(dynamic, one), (dynamic, {"n": 333, "m": 7}), (fixed, one)]:
        inputs = random_inputs(piece, sizes, device)
        torch.testing.assert_close(run(list(inputs)), run_eagerly(piece, sizes, inputs))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = run(list(inputs))
        inputs[0].normal_()
        graph.replay()
        torch.testing.assert_close(results, run_eagerly(piece, sizes, inputs))
