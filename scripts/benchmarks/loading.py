"""Times a load and its first token from a checkpoint's file, unquantized and in each format that is named.

The checkpoints are random, and are written one at a time, so each is in the page cache. Every load has a new
process, and the import of torch is not timed. The model's checkpoint must have one tensor for each weight.

`--cold` also evicts the file, and times a process from its start, as `aotc bench --limits` does.
"""

import argparse
import functools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import QUANTIZED, print_table, save_config

import aotc
import cache_store
from aotc.api.subjects import Pretrained
from aotc.bench.starts import cold_start, warm_start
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
    written: set[object] = set()
    for weight in [weight for weight in program.weights.values() if not weight.stored]:
        key = weight.sources[0]
        if not isinstance(key, str):
            raise SystemExit(f"a checkpoint has {weight.name} in several tensors, or rearranged")
        if weight.packing and weight.packing.is_certain:
            (scheme,) = weight.packing.schemes
            parts = packed(scheme, weight.type.shape, device).items()
            yield from ((part_names(key, getattr(scheme, role))[0], tensor) for role, tensor in parts)
        elif written.isdisjoint(weight.tied):
            written.add(key)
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
    options |= {"device": arguments.device, "kv_cache_bytes": arguments.kv_cache_bytes}
    store = cache_store.Store(cache)
    manifest = find_bundle(
        store, Pretrained.open(folder).query({}, arguments.device, 1, None, None), str(folder)
    )
    path = folder / "model.safetensors"
    write_checkpoint(path, dict(tensors_of(read_program(store, manifest, 0, "backbone"), arguments.device)))
    warm = warm_start(options, 1)
    times = [warm.load, warm.first_token, warm.warmup]
    if arguments.cold:
        cold = cold_start(options, [path], 1)
        times += [*cold, cold.first_token / cold.limit]
    return format or "bfloat16", f"{path.stat().st_size / 1e9:.1f}", *[f"{each:.2f}" for each in times]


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
