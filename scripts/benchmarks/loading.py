"""Times a load and its first token from a checkpoint's file, unquantized and in each format that is named.

The checkpoints are random, and are written one at a time, so each is in the page cache. Every load has a new
process, and the import of torch is not timed. The model's checkpoint must have one tensor for each weight.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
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
print(loaded - started, time.perf_counter() - started)
"""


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


def measure(format: str, arguments: argparse.Namespace, folder: Path) -> tuple[str, ...]:
    """A row of the table, for a checkpoint that this writes to `folder`."""
    save_config(arguments.model, format, folder)
    cache = arguments.cache_dir or folder / "cache"
    options = {"model": str(folder), "cache_dir": str(cache)}
    options |= {} if arguments.level is None else {"level": arguments.level}
    if not arguments.no_build:
        aotc.build(target=arguments.device, **options)
    options |= {"device": arguments.device, "kv_cache_bytes": 1 << 28}
    store = cache_store.Store(cache)
    manifest = find_bundle(
        store, Pretrained.open(folder).query({}, arguments.device, 1, None, None), str(folder)
    )
    path = folder / "model.safetensors"
    write_checkpoint(path, dict(tensors_of(read_program(store, manifest, 0, "backbone"), arguments.device)))
    command = [sys.executable, "-c", _LOAD, json.dumps(options)]
    times = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()[-2:]
    return format or "bfloat16", f"{path.stat().st_size / 1e9:.1f}", *[f"{float(each):.2f}" for each in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--stored-as", default="awq,fp8-dynamic,nvfp4", help=f"of {', '.join(QUANTIZED)}")
    parser.add_argument("-O", dest="level", type=int, help="as for aotc build")
    parser.add_argument("--cache-dir", type=Path, help="build here, and not in a new folder")
    parser.add_argument("--no-build", action="store_true", help="use the bundles that are in --cache-dir")
    arguments, rows = parser.parse_args(), []
    for format in ["", *arguments.stored_as.split(",")]:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(format, arguments, Path(folder)))
        print(*rows[-1], file=sys.stderr, flush=True)
    print_table("Start", ("checkpoint", "GB", "s to load", "s to the first token"), rows)


if __name__ == "__main__":
    main()
