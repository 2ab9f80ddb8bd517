"""`record`: watch real calls, build what was called, and replay the calls against eager."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from aotc.api.building import Build, BuildResult, build
from aotc.api.recorder import Recorder
from aotc.api.subjects import Live, live_model, refuse_options_for_names
from aotc.api.verify.replay import replay_calls
from aotc.cache.location import open_store
from aotc.cache.lookup import build_query, look_up
from aotc.cache.manifest import Manifest
from aotc.cache.merging import calls_of, merge_bundles
from aotc.cache.query import list_builds, local_hardware, store_errors
from aotc.errors import BuildError, Error, UsageError
from aotc.events import SILENT, BuildSettings, Outcome, Progress
from aotc.frontend.module.coverage import Coverage, share_line
from aotc.frontend.module.recording import UnrepeatableCall
from aotc.frontend.module.recording import record as run_again
from aotc.modules.subject import find_place, recorded_subject
from aotc.modules.watch import Watch
from aotc.platform.target import Target
from aotc.recipes.recipe import Recipe
from cache_store import Store, prune


@dataclass
class Recording:
    """What `with aotc.record(...) as recording` gives. It has its `result` once the block has ended."""

    result: BuildResult | None = None


@contextlib.contextmanager
def record(model: object, **options: Any) -> Iterator[Recording]:
    """Watches the calls to a module, or to any object that holds modules, and builds them on leaving.

    `options` are those of `build`. The bundle also serves what earlier recordings with those options did.
    Each distinct call is then replayed against eager. This raises if one is refused, falls back or differs.
    """
    recorder, recording = Recorder(model), Recording()
    if named := sorted({"model", "example_inputs"} & options.keys()):
        raise UsageError(f"record takes no {named[0]}", "make the calls inside the `with` block")
    # A mistake should show before the calls have taken their time.
    keywords = inspect.signature(build).parameters
    choices = {name: value for name, value in options.items() if name not in keywords}
    for each in list_builds({"model": recorder.name, **choices}, options.get("recipe")):
        refuse_options_for_names(each)
    with recorder:
        yield recording
    recording.result = build_recorded(recorder, **{"progress": Printer(), **options})
    for built in recording.result.builds:
        print("\n".join(summary(built)), flush=True)


def build_recorded(
    recorder: Recorder,
    *,
    replay: bool = True,
    dynamic: object = None,
    progress: Progress = SILENT,
    **options: Any,
) -> BuildResult:
    """Builds a recorder's calls, with `build`'s options. A bundle that fails the `replay` is not kept."""
    if not recorder.calls:
        raise UsageError(
            f"no forward of {recorder.name} or of its modules was called, so there is nothing to build",
            f"{next(iter(recorder.methods))} calls none, and only a forward can be compiled. If it calls a "
            "module that is not registered as a child, record a list of both"
            if recorder.methods
            else "call it inside the `with` block, in this process",
        )
    store = open_store(options.get("cache_dir"))

    def attempt() -> BuildResult:
        subject = recorded_subject(recorder.root, recorder.calls, dynamic, dict(recorder.methods))
        live = _Recorded(subject.name, "", recorder.model, subject)
        with recorder.rewound():
            result = build(live, progress=progress, **options)
            if not options.get("dry_run"):
                result = _with_builds(result, [live.gathered(each, store) for each in result.builds])
            if replay:
                checked = [_checked(live, store, each, recorder, progress) for each in result.builds]
                result = replace(result, builds=checked)
        return result

    try:
        return attempt()
    except UnrepeatableCall:
        # What a first call set up once for all, as an import does, is not set up again after a rewind.
        recorder.take_present_state()
        return attempt()


def _with_builds(result: BuildResult, builds: list[Build]) -> BuildResult:
    manifests = [each.outcome.manifest for each in builds if each.outcome.manifest]
    keys, digests = [each.key for each in manifests], [each.digest for each in manifests]
    return replace(result, builds=builds, keys=keys, digests=digests)


@dataclass(frozen=True, eq=False)
class _Recorded(Live):
    """A model whose build keeps the programs that the cache has for its other calls."""

    def build(self, recipe: Recipe, target: Target, store: Store, settings: BuildSettings) -> Outcome:
        found = self._bundles(recipe, target, store)
        return _merged(store, super().build(recipe, target, store, settings), found)

    def gathered(self, built: Build, store: Store) -> Build:
        """`built`, with the calls of any bundle that another process made at the same time as it."""
        if not built.present:
            return built
        with self.pristine(), store_errors(BuildError):
            found = self._bundles(built.recipe, built.target, store)
            return replace(built, outcome=_merged(store, built.outcome, found))

    def _bundles(self, recipe: Recipe, target: Target, store: Store) -> list[Manifest]:
        anything = replace(self, subject=replace(self.subject, calls=[]))
        return look_up(store, anything.refine(build_query(self.identity(), recipe, target))).matches


def _merged(store: Store, outcome: Outcome, found: list[Manifest]) -> Outcome:
    """`outcome`, with a bundle that also serves the calls of those that were `found` before it."""
    if (latest := outcome.manifest) is None:
        return outcome
    served, earlier = set(calls_of(latest)), []
    for manifest in found:
        if not served.issuperset(calls_of(manifest)) and not store.verify(manifest.key):
            served.update(calls_of(manifest))
            earlier.append(manifest)
    if not earlier:
        return outcome
    merged = merge_bundles(store, latest, earlier)
    if latest.key not in [manifest.key for manifest in found]:
        prune.remove(store, [latest.key])
    return replace(outcome, manifest=merged, notes=merged.notes)


def _checked(live: Live, store: Store, built: Build, recorder: Recorder, progress: Progress) -> Build:
    """`built`, once it has been replayed, with notes on that."""
    manifest, notes = built.outcome.manifest, list(built.outcome.notes)
    if manifest is None:
        return built
    if built.present:
        notes[0] = share_line(_compiled_share(live, manifest))
    device = live.subject.device
    if not any(hardware.runs(built.target) for hardware in local_hardware(device)):
        notes.append(
            f"no call was replayed, since the model is on {device} here, and the code is for {built.target}"
        )
    else:
        progress.stage(f"replaying the calls of {live.name}")
        rivals = list(_rivals(live, store, manifest))
        try:
            notes += replay_calls(live, store, manifest)
            recorder.rewind()
        except Error:
            if not built.present:
                with store_errors(BuildError):
                    prune.remove(store, [manifest.key])
            raise
        if more := recorder.passed_over:
            notes.append(f"{more} more were not replayed, and differ only in sizes, numbers or strings")
        for line in rivals:
            progress.warn(line)
    return replace(built, outcome=replace(built.outcome, notes=tuple(notes)))


def _compiled_share(live: Live, manifest: Manifest) -> float:
    """The share of these calls' work, since the bundle's own note is of the calls that it was built from."""
    places = {place for part in manifest.identity.parts.values() for place in part.at}
    places -= set(manifest.identity.given["in_python"])
    compiled = {find_place(live.subject.root, place, Watch()) for place in places}
    with live.pristine():
        return Coverage.of(run_again(live.subject), compiled, live.subject.methods).compiled


def _rivals(live: Live, store: Store, manifest: Manifest) -> Iterator[str]:
    """Says which calls a plain `attach` would not serve, as their bundles were built in other ways."""
    with live.pristine():
        query = live_model(live.model).query({}, live.subject.device, 1, None, None)
        matches = look_up(store, query).matches
    for each in matches[1:]:
        is_ours = manifest.key in (each.key, matches[0].key)
        if is_ours and not calls_of(each).keys() <= calls_of(matches[0]).keys():
            yield (
                f"attach takes bundle {matches[0].key[:12]}, which lacks calls that {each.key[:12]} was "
                "built for with other options or versions; record all the calls with the same options"
            )


def summary(built: Build) -> list[str]:
    """What a build made, as lines for the user."""
    manifest = built.outcome.manifest
    state = "is up to date" if built.present else "is built" if manifest else "would be built"
    lines = [f"aotc: {built.model} {state} for {built.target}"]
    lines += [f"  key     {manifest.key}", f"  digest  {manifest.digest}"] if manifest else []
    return lines + [f"  {note}" for note in built.outcome.notes]


class Printer:
    """A build may take minutes, and says on stderr where it has got to."""

    def stage(self, text: str) -> None:
        print(f"aotc: {text}", file=sys.stderr, flush=True)

    def advance(self, done: int, total: int, text: str) -> None:
        if done == total or done * 10 // total > (done - 1) * 10 // total:
            self.stage(f"[{done}/{total}] {text}")

    def warn(self, text: str) -> None:
        SILENT.warn(text)
