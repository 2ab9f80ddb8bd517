"""`aotc explain`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import click

from aotc.api.subjects import name_model
from aotc.cache.lookup import Difference, Lookup, look_up
from aotc.cache.manifest import Manifest
from aotc.cache.miss import build_command, failure, rebuild_command, show
from aotc.cache.query import list_builds, load_request, local_hardware
from aotc.cli.common import common_options, print_json
from aotc.cli.options import choice_options, describe_recipe, models_option, pin_options, targets_option
from aotc.cli.text import plural, printable, table
from aotc.errors import CacheMiss, Error
from aotc.hf.config import ABSENT
from aotc.platform import host
from aotc.platform.world import world_size
from cache_store import Store

_NEAR_SHOWN = 5


@dataclass(frozen=True)
class _Answer:
    lookup: Lookup
    error: Error | None
    rebuild: str | None  # the command that replaces an unchecked bundle

    @property
    def taken(self) -> Manifest | None:
        return None if self.error else self.lookup.matches[0]


@click.command()
@models_option
@targets_option("Answer for this hardware, not this machine.")
@choice_options
@pin_options
@common_options
def explain(
    store: Store,
    as_json: bool,
    recipe: str | None,
    device: str | None,
    key: str | None,
    digest: str | None,
    **flags: Any,
) -> None:
    """Show which bundle a load would take, or why none serves.

    Exits 1 on a miss. Given several models or targets, or a recipe that lists them, it checks each.
    """
    answers = []
    for choices in list_builds(flags, recipe):
        model = name_model(choices["model"], may_be_absent=True)
        hardware = (
            (host.resolve_target(choices["target"]),) if "target" in choices else local_hardware(device)
        )
        request = model.refine(load_request(model.identity(), choices, hardware, world_size(), key, digest))
        lookup = look_up(store, request)
        error = failure(store, lookup, build_command(store, lookup, model.spec, recipe))
        # A gate must not pass a bundle that the load would go on to refuse.
        if error is None and (damage := store.verify(lookup.matches[0].key)):
            error = Error(damage[0].message, damage[0].hint)
        unchecked = error is None and not lookup.matches[0].checked
        rebuild = rebuild_command(store, lookup.matches[0], model.spec, recipe) if unchecked else None
        answers.append(_Answer(lookup, error, rebuild))
    errors = [answer.error for answer in answers if answer.error]
    if as_json:
        keys = [answer.taken.key for answer in answers if answer.taken]
        lookups = list(map(_record, answers))
        print_json({"cache_dir": str(store.root), "hit": not errors, "keys": keys, "lookups": lookups})
    else:
        click.echo("\n\n".join("\n".join(_lines(answer)) for answer in answers))
    if errors:
        count = f"{len(errors)} of {len(answers)} lookups failed; the first: " if len(answers) > 1 else ""
        raise CacheMiss(count + errors[0].message, errors[0].hint)


def _record(answer: _Answer) -> dict[str, Any]:
    request, taken = answer.lookup.request, answer.taken
    return {
        "model": request.identity.name,
        "hardware": [target.name for target in request.hardware],
        "ranks": request.ranks,
        "hit": taken is not None,
        "key": taken.key if taken else None,
        "digest": taken.digest if taken else None,
        "checked": taken.checked if taken else None,
        "error": answer.error.message if answer.error else None,
        "hint": answer.error.hint if answer.error else answer.rebuild,
        "matches": [match.key for match in answer.lookup.matches],
        "refused": [
            {"key": manifest.key, "differences": list(map(_difference, found))}
            for manifest, found in answer.lookup.refused
        ],
    }


def _difference(difference: Difference) -> dict[str, Any]:
    return {name: value for name, value in vars(difference).items() if value is not ABSENT}


def _lines(answer: _Answer) -> Iterator[str]:
    lookup, request = answer.lookup, answer.lookup.request
    place = f"{' or '.join(map(str, request.hardware))}, {plural(request.ranks, 'rank')}"
    yield printable(f"{'Hit' if answer.taken else 'Miss'}: {request.identity.name} on {place}")
    for match in lookup.matches[:_NEAR_SHOWN]:
        yield _title("takes" if match is answer.taken else "could take", match)
        if match is answer.taken:
            yield f"    digest {match.digest}"
        if match is answer.taken and answer.rebuild:
            yield "    unchecked: an older aotc built it, and did not compare its artifacts with their steps"
            yield printable(f"    hint: to build it again, run {answer.rebuild}")
    if answer.taken:
        return
    for manifest, found in lookup.refused[:_NEAR_SHOWN]:
        yield _title("refuses", manifest)
        rows = [(each.field, show(each.built), show(each.wanted)) for each in found]
        yield table(("FIELD", "BUILT", "HERE"), rows, indent="    ")
    if len(lookup.refused) > _NEAR_SHOWN:
        yield f"  and {len(lookup.refused) - _NEAR_SHOWN} more, which --json lists"
    yield from (printable(f"  cannot read: {error.message}") for error in lookup.unreadable)


def _title(verb: str, manifest: Manifest) -> str:
    what = f"{manifest.identity.name} for {manifest.target} ({describe_recipe(manifest.recipe)})"
    return printable(f"  {verb} {manifest.key[:12]}: {what}")
