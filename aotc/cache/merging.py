"""Makes one bundle of the programs of several that were built for one module."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aotc.cache.manifest import Manifest, publish_bundle, read_program
from aotc.ir.plan import Program
from aotc.platform.packages import numbers
from cache_store import Store, open_writer


def calls_of(manifest: Manifest) -> dict[str, Any]:
    """What a module's bundle records of each call that it was built for, by its text."""
    return {str(call): call for call in manifest.identity.given.get("asked", {}).get("calls", ())}


def merge_bundles(store: Store, latest: Manifest, earlier: Sequence[Manifest]) -> Manifest:
    """Publishes a bundle that serves the calls of all these, which have one recipe and target."""
    manifests = [latest, *earlier]
    parts: dict[str, dict[str, Any]] = {}
    programs: dict[str, Program] = {}
    for manifest in manifests:
        for name, part in manifest.identity.parts.items():
            program = read_program(store, manifest, 0, name)
            same = (n for n in parts if parts[n]["facts"] == part.facts and programs[n] == program)
            name = next(same, name if manifest is latest else f"part_{len(parts)}")
            places = dict.fromkeys([*parts.get(name, {}).get("at", ()), *part.at])
            parts[name], programs[name] = {"at": list(places), "facts": part.facts}, program
    calls = {text: call for manifest in manifests for text, call in calls_of(manifest).items()}
    given = latest.identity.given | {
        "asked": latest.identity.given["asked"] | {"calls": [calls[text] for text in sorted(calls)]},
        "parts": parts,
        "in_python": sorted({place for each in manifests for place in each.identity.given["in_python"]}),
    }
    sources = {name: digest for each in manifests for name, digest in each.identity.sources.items()}
    needs = sorted(
        (pair for each in manifests for pair in each.requires.items()), key=lambda p: numbers(p[1])
    )
    report = latest.report | {
        section: {name: entry for each in manifests for name, entry in each.report[section].items()}
        for section in ("checks", "rejected")
    }
    keys = " and ".join(each.key[:12] for each in earlier)
    report["notes"] = [*latest.notes, f"it also serves the calls that {keys} was built for"]
    identity = replace(latest.identity, given=given, sources=sources)
    with open_writer(store) as writer:
        return publish_bundle(
            writer, identity, latest.recipe, latest.target, latest.task, [programs], dict(needs), report
        )
