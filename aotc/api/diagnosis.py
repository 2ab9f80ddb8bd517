"""Finds what would stop a build or a load on this machine, and the fix for each."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rich.filesize import decimal

from aotc.cache.manifest import scan_manifests
from aotc.compiler.backend import toolchain
from aotc.errors import Error
from aotc.platform import host
from aotc.platform.executable import in_memory
from aotc.platform.packages import numbers, package_version, torch_build
from aotc.platform.target import Target
from cache_store import Store

TESTED_TORCH = ("2.11", "2.13", "2.16")
_LEAST_FREE_BYTES = 500_000_000


@dataclass(frozen=True)
class Finding:
    """Something wrong, its fix, and what it `stops`: loading and building, building only, or nothing."""

    problem: str
    fix: str
    stops: Literal["load", "build"] | None


def diagnose(store: Store, targets: list[Target]) -> list[Finding]:
    """All that is wrong with this machine, for a build for `targets` or a load from `store`."""
    return [*_torch_findings(), *_memory_findings(), *_build_findings(targets), *_cache_findings(store)]


def free_bytes(store: Store) -> int:
    """The free space on the disk that holds the cache, or would."""
    return shutil.disk_usage(_nearest_existing(store)).free


def _torch_findings() -> Iterator[Finding]:
    version = torch_build().version
    # In another process, since a broken install may crash rather than raise.
    result = subprocess.run([sys.executable, "-c", "import torch"], capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
        yield Finding(f"torch cannot be imported ({cause})", "pip install --force-reinstall torch", "load")
    if numbers(version)[:2] not in map(numbers, TESTED_TORCH):
        problem = f"aotc is tested with torch {', '.join(TESTED_TORCH)}, not with {version}"
        yield Finding(problem, f"pip install 'torch=={TESTED_TORCH[-1]}.*'  # if anything fails", None)
    if host.gpus() and not torch_build().cuda:
        yield Finding(f"there is a GPU, but torch {version} cannot use it", "install torch for CUDA", None)


def _memory_findings() -> Iterator[Finding]:
    """A load runs artifacts from memory, so what matters is whether this process may."""
    if sys.platform != "linux":
        return
    try:
        with in_memory(b"probe"):
            pass
    except Error as error:
        yield Finding(error.message, error.hint or "build with -O0", "load")


def _build_findings(targets: list[Target]) -> Iterator[Finding]:
    if package_version("transformers") is None:
        yield Finding("transformers is not installed", "pip install transformers", "build")
    for problem, fix in dict.fromkeys(found for target in targets for found in toolchain.problems(target)):
        yield Finding(problem, fix, "build")


def _cache_findings(store: Store) -> Iterator[Finding]:
    folder, elsewhere = _nearest_existing(store), "choose another with --cache-dir or AOTC_CACHE_DIR"
    if not os.path.isdir(folder):
        yield Finding(f"{folder} is not a folder", elsewhere, "load")
        return
    if folder == str(store.root):
        if not os.access(folder, os.R_OK | os.X_OK):
            yield Finding(f"this user cannot read {folder}", f"chmod -R a+rX {shlex.quote(folder)}", "load")
            return
        if os.stat(folder).st_mode & 0o002:
            problem = f"anyone can write to {folder}, and so run code in whatever loads from it"
            yield Finding(problem, f"chmod -R o-w {shlex.quote(folder)}", None)
    if not os.access(folder, os.W_OK | os.X_OK):
        yield Finding(f"this user cannot write to {folder}", elsewhere, "build")
    elif (free := free_bytes(store)) < _LEAST_FREE_BYTES:
        yield Finding(
            f"only {decimal(free)} is free at {folder}",
            f"{store.command('cache', 'prune')}  # or {elsewhere}",
            None,
        )
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        problem = f"{folder} is on a noexec mount, which does not stop aotc from running its code from memory"
        yield Finding(problem, "none is needed, if you trust whoever can write to that folder", None)
    _, unreadable = scan_manifests(store)
    yield from (Finding(error.message, error.hint or store.command("verify"), None) for error in unreadable)


def _nearest_existing(store: Store) -> str:
    return str(next(path for path in (store.root, *store.root.parents) if os.path.exists(path)))
