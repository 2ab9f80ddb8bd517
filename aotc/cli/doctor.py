"""`aotc doctor`."""

import sys
from dataclasses import asdict

import click

from aotc.api.diagnosis import diagnose, free_bytes
from aotc.cli.common import common_options, print_json
from aotc.cli.options import targets_option
from aotc.cli.text import plural, printable, size, table
from aotc.compiler.backend import toolchain
from aotc.platform import host
from aotc.platform.packages import package_version, torch_build
from aotc.recipes.options import parse_option
from aotc.version import __version__
from cache_store import Store


@click.command()
@targets_option("Check builds for this target.")
@common_options
def doctor(store: Store, as_json: bool, target: str | None) -> None:
    """Check whether this machine can build, and whether it can load.

    Exits with 1 unless it can do both.
    """
    targets = [host.resolve_target(name) for name in (parse_option("target", target) if target else [None])]
    facts = _facts(store)
    findings = diagnose(store, targets)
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
        "free_space": size(free_bytes(store)),
    }
