"""`aotc verify`."""

from dataclasses import asdict

import click

from aotc.api.verify import bundles
from aotc.cli import completion
from aotc.cli.common import common_options, print_json
from aotc.cli.options import trust_option
from aotc.cli.text import plural, printable
from cache_store import Store


@click.command()
@click.argument("prefixes", metavar="[KEY]...", nargs=-1, shell_complete=completion.keys)
@click.option("--against-eager", is_flag=True, help="Also run each bundle beside the eager model.")
@click.option(
    "--model",
    metavar="X",
    shell_complete=completion.files,
    help="The checkpoint or file.py:func to compare with. "
    "Default: the bundle's model if its weights are downloaded, else random weights.",
)
@trust_option
@common_options
def verify(
    store: Store,
    as_json: bool,
    prefixes: tuple[str, ...],
    against_eager: bool,
    model: str | None,
    trust_remote_code: bool,
) -> None:
    """Check every byte of the cache against its digest and, if asked, results against the eager model."""
    result = bundles.verify(
        prefixes,
        against_eager=against_eager,
        model=model,
        trust_remote_code=trust_remote_code,
        cache_dir=store.root,
    )
    if as_json:
        records = list(map(_record, result.bundles))
        print_json({"cache_dir": str(store.root), "ok": result.ok, "bundles": records})
    else:
        for bundle in result.bundles:
            click.echo(f"{bundle.key[:12]}  {_state(bundle)}")
            for line in [bundle.eager.detail] if bundle.eager else bundle.problems:
                click.echo(f"  {printable(line)}")
        click.echo(printable(f"Checked {plural(len(result.bundles), 'bundle')} in {store.root}"))
    if result.error:
        raise result.error


def _state(bundle: bundles.VerifiedBundle) -> str:
    if bundle.problems:
        return "TOO NEW" if bundle.too_new else "DAMAGED"
    return "ok" if bundle.ok else "DIFFERS"


def _record(bundle: bundles.VerifiedBundle) -> dict[str, object]:
    record: dict[str, object] = {"key": bundle.key, "ok": bundle.ok, "problems": bundle.problems}
    return record | {"eager": asdict(bundle.eager)} if bundle.eager else record
