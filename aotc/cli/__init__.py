"""The `aotc` command. Each subcommand is imported only when it is needed, and none imports torch to start."""

import importlib

import click

from aotc.version import __version__

_COMMANDS = {
    "build": "build:build",
    "inspect": "inspect:inspect",
    "run": "run:run",
    "serve": "serve:serve",
    "explain": "explain:explain",
    "verify": "verify:verify",
    "cache": "cache:cache",
    "export": "ship:export",
    "import": "ship:import_",
    "push": "ship:push",
    "pull": "ship:pull",
    "doctor": "doctor:doctor",
    "bench": "bench:bench",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name].split(":")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)


@click.group("aotc", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="aotc")
def main() -> None:
    """Compile PyTorch models ahead of time, and run them from the cache with no compiler.

    A bundle is the compiled code for one model and one kind of hardware.
    """
