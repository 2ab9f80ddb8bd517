"""Starts to read a checkpoint from its disk before torch is imported, in the order in which a load needs it.

It only warms the page cache. The load reads the same files as it otherwise would, and reports their faults.
"""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from aotc.cache.manifest import Manifest, rank_programs, read_program
from aotc.errors import Error
from aotc.hf.files import MAX_FILE_BYTES, ModelFiles, open_model
from aotc.hf.hub import HubRepo
from aotc.ir.plan import Program, Weight, source_keys, tensors_read
from aotc.platform import host, page_cache
from aotc.platform.page_cache import Extent
from aotc.platform.world import world_rank, world_size
from cache_store import Store

_DAMAGED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


class _Stored(NamedTuple):
    """Where a tensor lies, and its first dimension."""

    extent: Extent
    rows: int


def reading_ahead(
    find: Callable[[], Manifest], store: Store, files: ModelFiles, weights: object
) -> contextlib.AbstractContextManager[None]:
    """Reads this rank's weights while the block runs, if they are for a GPU and are not in memory yet.

    A CPU runs on the mapped file, and may never touch much of it.
    """
    with contextlib.suppress(Error, OSError):
        if (manifest := find()).target.device == "cpu":
            return contextlib.nullcontext()
        paths = _local_checkpoint(files, weights)
        if not all(map(page_cache.is_cached, paths)):
            rank = world_rank()
            programs = [read_program(store, manifest, rank, name) for name in rank_programs(manifest, rank)]
            # More would evict what was read first, before it is used. The ranks may all be on this machine.
            room = host.available_memory() * 2 // 3 // world_size()
            return page_cache.reading(list(_first(needed_extents(programs, paths), room)))
    return contextlib.nullcontext()


def needed_extents(programs: Iterable[Program], paths: Sequence[Path]) -> list[Extent]:
    """The parts of these safetensors files that the programs read."""
    stored = {name: tensor for path in paths for name, tensor in _tensors_in(path)}
    by_module: dict[str, list[Extent]] = defaultdict(list)
    for name, tensor in stored.items():
        by_module[_module_of(name)].append(tensor.extent)
    extents: list[Extent] = []
    for program in programs:
        for name in dict.fromkeys(
            [*(n for step in program.setup for n in tensors_read(step)), *program.weights]
        ):
            if weight := program.weights.get(name):
                extents += _extents_of(weight, stored, by_module)
    return list(dict.fromkeys(extents))


def _extents_of(
    weight: Weight, stored: Mapping[str, _Stored], by_module: Mapping[str, list[Extent]]
) -> Iterator[Extent]:
    for source in (*weight.sources, *weight.tied):
        for key in source_keys(source):
            if weight.packing:
                # The codes, scales and zero points have names of their own, in the same module.
                yield from by_module.get(_module_of(key), ())
            elif key in stored:
                (path, start, stop), rows = stored[key]
                # A slice of the columns has bytes on nearly every page.
                for _, first, end in [each for each in weight.slices if each[0] == 0 and source == key][:1]:
                    start, stop = (start + (stop - start) * row // rows for row in (first, end))
                yield Extent(path, start, stop)


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _tensors_in(path: Path) -> Iterator[tuple[str, _Stored]]:
    """safetensors' own reader does not say where a tensor lies."""
    with open(path, "rb") as file, contextlib.suppress(*_DAMAGED):
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        header = json.loads(file.read(min(length, MAX_FILE_BYTES)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, stop = (min(8 + length + max(int(offset), 0), size) for offset in entry["data_offsets"])
            yield name, _Stored(Extent(path, start, stop), max([*map(int, entry["shape"][:1]), 1]))


def _first(extents: Iterable[Extent], room: int) -> Iterator[Extent]:
    for path, start, stop in extents:
        if room > 0 and start < stop:
            yield Extent(path, start, min(stop, start + room))
            room -= stop - start


def _local_checkpoint(files: ModelFiles, weights: object) -> list[Path]:
    """The files that a load with these `weights` reads, if they are here already. Nothing is fetched."""
    if isinstance(weights, str | os.PathLike) and weights != "random":
        if Path(weights).is_file():
            return [Path(weights)]
        files = open_model(weights)
    elif weights is not None:
        return []
    if not isinstance(files.place, HubRepo):
        return files.checkpoint()
    config = files.place.cached("config.json")
    return open_model(config.parent).checkpoint() if config else []
