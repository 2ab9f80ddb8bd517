"""Times a load and its first token from a checkpoint's file, unquantized and in each format that is named.

The checkpoints are random, and are written one at a time, so each is in the page cache. Every load has a new
process, and the import of torch is not timed. The model's checkpoint must have one tensor for each weight.

`--cold` also evicts the file, and times a process from its start. Its limit is the longer of two that can
overlap: a process that imports torch and starts the device, and 16 threads that read the file.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from harness import QUANTIZED, print_table, save_config

import aotc
import cache_store
from aotc.api.subjects import Pretrained
from aotc.cache.manifest import read_program
from aotc.cache.query import find_bundle
from aotc.ir.plan import Program
from aotc.ir.specs.packing import Scheme
from aotc.ops.dispatch import dtype_name
from aotc.runtime.weights.packed.matrices import part_names, random_matrices

_DTYPES = {
    "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float8_e4m3fn": "F8_E4M3", "int8": "I8",
    "uint8": "U8", "int32": "I32", "int64": "I64",
}  # fmt: skip
_LOAD = """
import json, sys, time, torch
started = time.perf_counter()
import aotc
model = aotc.load(**json.loads(sys.argv[1]))
loaded = time.perf_counter()
model.generate([1, 2, 3], 1, temperature=0)
first = time.perf_counter()
model.warmup()
print(loaded - started, first - started, time.perf_counter() - first)
"""
_FIRST_TOKEN = """
import json, sys, aotc
print(aotc.load(**json.loads(sys.argv[1])).generate([1, 2, 3], 1, temperature=0), flush=True)
"""
_START_TORCH = "import sys, torch; print(torch.ones(1, device=sys.argv[1]).item(), flush=True)"
_READERS, _READ_BYTES = 16, 32 << 20


@functools.cache
def plain(shape: tuple[int, ...]) -> torch.Tensor:
    """One random row, repeated."""
    row = torch.randn(shape[-1]) * 0.02 + (len(shape) == 1)
    return row.bfloat16().expand(shape).contiguous()


@functools.cache
def packed(scheme: Scheme, shape: tuple[int, ...], device: str) -> dict[str, torch.Tensor]:
    """The parts of a random matrix by their fields of `scheme`, as a file holds them."""
    (matrix,) = random_matrices("", scheme, shape, torch.Generator(device))
    return {
        role: (tensor.T if getattr(scheme, role).lies == "transposed" else tensor).contiguous().cpu()
        for role, tensor in matrix.tensors.items()
    }


def tensors_of(program: Program, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    """A checkpoint for `program`, in which weights of one shape are the same tensor."""
    for weight in [weight for weight in program.weights.values() if not weight.stored]:
        key = weight.sources[0]
        if not isinstance(key, str):
            raise SystemExit(f"a checkpoint has {weight.name} in several tensors, or rearranged")
        if weight.packing and weight.packing.is_certain:
            (scheme,) = weight.packing.schemes
            parts = packed(scheme, weight.type.shape, device).items()
            yield from ((part_names(key, getattr(scheme, role))[0], tensor) for role, tensor in parts)
        elif not weight.tied or key == min(weight.tied, key=str):
            yield key, plain(weight.type.shape)


def write_checkpoint(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    """safetensors' own writer refuses a tensor that has several names."""
    ordered, header, start = sorted(tensors.items(), key=lambda pair: -pair[1].itemsize), {}, 0
    for name, tensor in ordered:
        span = [start, start + tensor.nbytes]
        header[name] = dict(dtype=_DTYPES[dtype_name(tensor.dtype)], shape=tensor.shape, data_offsets=span)
        start = span[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 64)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            file.write(tensor.flatten().view(torch.uint8).numpy())


def evict(path: Path) -> None:
    """Leaves this one file on its disk only."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_to_read(path: Path) -> float:
    """How long threads take to read the file, which is evicted first."""

    def read(first: int) -> None:
        buffer = bytearray(_READ_BYTES)
        with path.open("rb", buffering=0) as file:
            for at in range(first * _READ_BYTES, path.stat().st_size, _READERS * _READ_BYTES):
                os.preadv(file.fileno(), [buffer], at)

    evict(path)
    started = time.perf_counter()
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(read, range(_READERS)))
    return time.perf_counter() - started


def seconds_to_print(program: str, argument: str) -> float:
    """From the start of a Python process to its first line."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", program, argument], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        taken = time.perf_counter() - started
    if process.returncode:
        raise SystemExit(process.returncode)
    return taken


def cold_start(path: Path, options: dict[str, object]) -> tuple[float, float, float, float]:
    """Seconds to a first token from the disk, to start torch and to read the file, and their ratio."""
    limits = seconds_to_print(_START_TORCH, str(options["device"])), seconds_to_read(path)
    evict(path)
    taken = seconds_to_print(_FIRST_TOKEN, json.dumps(options))
    return taken, *limits, taken / max(limits)


def measure(format: str, arguments: argparse.Namespace, folder: Path) -> tuple[str, ...]:
    """A row of the table, for a checkpoint that this writes to `folder`."""
    save_config(arguments.model, format, folder)
    cache = arguments.cache_dir or folder / "cache"
    options = {"model": str(folder), "cache_dir": str(cache)}
    options |= {} if arguments.level is None else {"level": arguments.level}
    if not arguments.no_build:
        aotc.build(target=arguments.device, **options)
    options |= {"device": arguments.device, "kv_cache_bytes": arguments.kv_cache_bytes}
    store = cache_store.Store(cache)
    manifest = find_bundle(
        store, Pretrained.open(folder).query({}, arguments.device, 1, None, None), str(folder)
    )
    path = folder / "model.safetensors"
    write_checkpoint(path, dict(tensors_of(read_program(store, manifest, 0, "backbone"), arguments.device)))
    command = [sys.executable, "-c", _LOAD, json.dumps(options)]
    times = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()[-3:]
    times += cold_start(path, options) if arguments.cold else ()
    return format or "bfloat16", f"{path.stat().st_size / 1e9:.1f}", *[f"{float(each):.2f}" for each in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--stored-as", default="awq,fp8-dynamic,nvfp4", help=f"of {', '.join(QUANTIZED)}")
    parser.add_argument("-O", dest="level", type=int, help="as for aotc build")
    parser.add_argument("--cache-dir", type=Path, help="build here, and not in a new folder")
    parser.add_argument("--no-build", action="store_true", help="use the bundles that are in --cache-dir")
    parser.add_argument("--cold", action="store_true", help="also time a start with the file on disk only")
    parser.add_argument("--kv-cache-bytes", type=int, help="a small store has fewer batch sizes to warm up")
    arguments, rows = parser.parse_args(), []
    for format in ["", *filter(None, arguments.stored_as.split(","))]:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(format, arguments, Path(folder)))
        print(*rows[-1], file=sys.stderr, flush=True)
    header = ["checkpoint", "GB", "s to load", "s to the first token", "s for warmup()"]
    cold = ["s from the disk", "s to start torch", "s to read the file", "times the longer"]
    print_table("Start", [*header, *(cold if arguments.cold else ())], rows)


if __name__ == "__main__":
    main()
