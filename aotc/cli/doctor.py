"""`aotc doctor`."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

import click

from aotc.cache.manifest import scan_manifests
from aotc.cli.common import common_options, print_json
from aotc.cli.options import targets_option
from aotc.cli.text import plural, printable, size, table
from aotc.compiler.backend import toolchain
from aotc.errors import Error
from aotc.platform import host
from aotc.platform.executable import in_memory
from aotc.platform.packages import numbers, package_version, torch_build
from aotc.platform.target import Target
from aotc.recipes.options import parse_choice
from aotc.version import __version__
from cache_store import Store

TESTED_TORCH = ("2.11", "2.13", "2.16")
_LEAST_FREE_BYTES = 500_000_000


@dataclass(frozen=True)
class Finding:
    """Something wrong, its fix, and what it `stops`: loading and building, building only, or nothing."""

    problem: str
    fix: str
    stops: Literal["load", "build"] | None


@click.command()
@targets_option("Check builds for this target.")
@common_options
def doctor(store: Store, as_json: bool, target: str | None) -> None:
    """Check whether this machine can build, and whether it can load.

    Exits 1 unless it can do both.
    """
    targets = [host.resolve_target(name) for name in (parse_choice("target", target) if target else [None])]
    facts = _facts(store)
    findings = [*_torch_findings(), *_memory_findings(), *_build_findings(targets), *_cache_findings(store)]
    can_load = not any(finding.stops == "load" for finding in findings)
    blocking = [finding for finding in findings if finding.stops]
    if as_json:
        verdict = {"can_build": not blocking, "can_load": can_load, "targets": list(map(str, targets))}
        print_json({**verdict, **facts, "findings": list(map(asdict, findings))})
    else:
        click.echo(
            table((), [(name.replace("_", " "), value or "none") for name, value in facts.items()]) + "\n"
        )
        for finding in findings:
            click.echo(printable(f"{'problem' if finding.stops else 'warning'}: {finding.problem}"))
            click.echo(printable(f"    fix: {finding.fix}"))
        click.echo(f"Can build for {', '.join(map(str, targets))}: {'no' if blocking else 'yes'}")
        click.echo(f"Can load: {'yes' if can_load else 'no'}")
    if blocking:
        sys.exit(1)


def _facts(store: Store) -> dict[str, str | None]:
    compiler = toolchain.compiler()
    return {
        "aotc": __version__,
        "python": sys.version.split()[0],
        "torch": torch_build().version,
        "cuda": torch_build().cuda,
        "triton": package_version("triton"),
        "transformers": package_version("transformers"),
        "compiler": compiler and f"{compiler} {toolchain.compiler_version(compiler) or '(does not run)'}",
        "cpu": f"{host.cpu()}, {plural(host.cores(), 'core')}",
        "memory": size(host.memory()),
        "gpu": ", ".join(map(str, host.gpus())) or None,
        "glibc": host.library("glibc"),
        "libstdc++": host.library("libstdc++"),
        "cache_dir": str(store.root),
        "free_space": size(shutil.disk_usage(_nearest_existing(store)).free),
    }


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
    elif (free := shutil.disk_usage(folder).free) < _LEAST_FREE_BYTES:
        yield Finding(
            f"only {size(free)} is free at {folder}",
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
