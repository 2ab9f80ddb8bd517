"""Looks in the cache when a call finds no compiled code, and builds for the calls that the cache lacks."""

import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from aotc.api.attach_bundle import open_rank
from aotc.api.attach_settings import AttachSettings
from aotc.api.failures import as_error
from aotc.api.subjects import Live
from aotc.cache.manifest import Manifest
from aotc.compat.threads import has_company
from aotc.errors import BuildError, CacheMiss, CorruptArtifact, FallbackWarning, UsageError
from aotc.modules.calls import Call, leaves
from aotc.modules.holders import root_of
from aotc.modules.signature import Signature
from aotc.modules.subject import Subject, kind_of
from aotc.runtime.attach.attachment import Attachment
from aotc.runtime.attach.forward import Forward, Miss
from aotc.runtime.attach.function_module import FunctionModule
from aotc.runtime.attach.stand_in import STEPPED_ASIDE
from aotc.runtime.locks import Depth, new_lock
from aotc.runtime.stats import Stats
from cache_store import prune

if TYPE_CHECKING:
    from aotc.api.recorder import Recorder

MOST_BUILDS = 8
_MOST_REMEMBERED = 256
_KEPT_OPTIONS = ("level", "batch_sizes", "cuts", "no_cuts", "compilable", "eager")


def attach_on_demand(settings: AttachSettings, model: Any, stats: Stats | None = None) -> None:
    """Attaches `model` with no bundle. Its first call finds or builds one."""
    OnDemand(settings, model, stats or Stats()).attachment.serve(None)


class _Turns:
    """A trace patches torch, and a lookup takes stand-ins out, so a process does one of them at a time."""

    def __init__(self) -> None:
        self.lock, self.is_building = new_lock(Depth.MODEL), False

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with self.lock:
            self.is_building = True
            try:
                yield
            finally:
                self.is_building = False


_turns = cache(_Turns)


@dataclass
class _Wanted:
    """The calls that missed during one outermost call, when `bundle` was attached."""

    recorder: "Recorder"
    bundle: Manifest | None
    reasons: dict[Forward, str] = field(default_factory=dict)
    tensors: set[str] = field(default_factory=set)


class OnDemand:
    """What an attachment asks about each call that its bundle does not serve."""

    def __init__(self, settings: AttachSettings, model: Any, stats: Stats) -> None:
        self._settings, self._model, self._stats = settings, model, stats
        self._name = kind_of(root_of(model))
        self._builds: Counter[str] = Counter()
        # The lookups that found nothing, and the refusals that a build did not end.
        self._in_vain: set[tuple[object, ...]] = set()
        self._hopeless: set[tuple[str, str]] = set()
        self.attachment = Attachment(model, stats, strict=settings.policy == "error", demand=self)

    @property
    def _bundle(self) -> Manifest | None:
        return self.attachment.rank.manifest if self.attachment.rank else None

    def look(self, miss: Miss) -> bool:
        """Attaches another bundle, if the cache has a better one for the model as it is now."""
        forward, before = miss.forward, self.attachment.rank
        if STEPPED_ASIDE.get() or (_turns().is_building and not self.attachment.strict):
            return False
        # It is worth another look if the model has changed, or in place of a build.
        is_news = before and (isinstance(miss.error, CacheMiss) or self._may(miss))
        asked = (forward.name, is_news and miss.error.message, *_first_type(miss))
        if asked in self._in_vain:
            return False
        with _turns().lock:
            if self.attachment.rank is not before:
                return True
            if isinstance(self._model, FunctionModule) and self._model.gather():
                self.attachment.serve(None)
                self._in_vain.clear()
                return True
            live = self._live([Call(miss.args, miss.kwargs, forward.place)])
            try:
                manifest = self._settings.find(live, live.subject.device, dtype=live.subject.dtype)
                if before is None or manifest.key != before.manifest.key:
                    self._serve(live, manifest)
                    return True
            except (CacheMiss, CorruptArtifact) as error:
                if isinstance(error, CorruptArtifact) and self._settings.policy != "build":
                    raise
                self.attachment.miss = CacheMiss(error.message, error.hint)
            if len(self._in_vain) >= _MOST_REMEMBERED:
                self._in_vain.clear()
            self._in_vain.add(asked)
        return False

    def _serve(self, live: Live, manifest: Manifest) -> None:
        if self._settings.fullgraph and (left := manifest.identity.given.get("in_python")):
            causes = [note for note in manifest.notes if "left in Python" in note]
            cause = causes[0] if causes else f"{left[0] or self._name} is left in Python"
            raise BuildError(f"fullgraph=True, but {cause}", "change that code, or leave out fullgraph")
        self.attachment.serve(
            open_rank(live, self._settings.store, manifest, live.subject.device, self._stats)
        )
        self._in_vain.clear()
        self._hopeless.clear()

    def renew(self) -> None:
        """Attaches the modules that the model has now, with no bundle."""
        with _turns().lock:
            self.attachment.serve(None)
            self._in_vain.clear()

    def note(self, miss: Miss, wanted: _Wanted | None) -> _Wanted | None:
        """Adds a call that is about to run eagerly to those that are `wanted`, if it may be built for."""
        if STEPPED_ASIDE.get() or _turns().is_building or not self._may(miss):
            return wanted
        from aotc.api.recorder import Recorder

        forward = miss.forward
        if any(isinstance(leaf, Iterator) for _, leaf in leaves((miss.args, miss.kwargs))):
            self._stats.warn_once(f"a build would use up items of the iterator that {forward.name} is given")
            return wanted
        recorder = wanted.recorder if wanted else Recorder(self._model)
        if not recorder.holds(forward.owner):
            return wanted
        wanted = wanted or _Wanted(recorder, self._bundle)
        # A rewind would bring back a filter's memory as it is now.
        forward.layouts.settle()
        recorder.add(forward.owner, miss.args, miss.kwargs)
        wanted.reasons[forward] = miss.error.message
        if self._settings.dynamic is False:
            arguments = Signature.of(forward.__wrapped__).bind(miss.args, miss.kwargs)
            wanted.tensors |= {name for name, value in arguments.items() if _tensors(value)}
        return wanted

    def build(self, wanted: _Wanted) -> None:
        """Builds for these calls, which have had their results, and attaches the new bundle."""
        with _turns().building(), contextlib.ExitStack() as stack:
            stack.callback(wanted.recorder.forget)
            before = self._bundle
            # Another thread may have built since. If its bundle will not do, the next call finds that out.
            if before is not wanted.bundle or not any(map(self._has_builds_left, wanted.reasons)):
                return
            names = [forward.name for forward in wanted.reasons]
            # A rewind would lose what another thread does meanwhile, and show it an earlier state.
            if (is_shared := has_company()) and wanted.recorder.has_changed():
                self._put_off(names)
                return
            if is_shared:
                wanted.recorder.share()
            warnings.warn(f"aotc is compiling {self._name} at run time", FallbackWarning, stacklevel=4)
            try:
                manifest, is_new = self._build(wanted, before)
                if is_new and is_shared and wanted.recorder.has_changed():
                    # The trace may have read one value, and the bundle's facts another.
                    prune.remove(self._settings.store, [manifest.key])
                    self._put_off(names)
                    return
                if before and manifest.key == before.key:
                    self._hopeless |= {(forward.name, reason) for forward, reason in wanted.reasons.items()}
                else:
                    self._serve(self._live(wanted.recorder.calls), manifest)
                self._builds.update(names)
            except Exception as error:  # The call has its result, and the model goes on working.
                if self._settings.fullgraph or (isinstance(error, UsageError) and not before):
                    raise
                self._builds.update(dict.fromkeys(names, MOST_BUILDS))
                self._stats.warn_once(f"the build failed: {as_error(error)}")

    def _put_off(self, names: list[str]) -> None:
        """A later call may change nothing, as when the first one filled a cache."""
        self._builds.update(names)
        self._stats.warn_once(
            f"the state of {self._name} changed, and it is not built while other threads may be using that; "
            "if later calls change it too, make them inside aotc.record, or before any thread starts"
        )

    def _build(self, wanted: _Wanted, before: Manifest | None) -> tuple[Manifest, bool]:
        """The bundle for these calls, and whether it is new."""
        from aotc.api.recording import Printer, build_recorded, summary

        settings = self._settings
        # Only bundles with the same options are merged.
        recipe = asdict(before.recipe) if before else {}
        kept = {name: recipe[name] for name in _KEPT_OPTIONS if recipe.get(name, ()) != ()}
        listed = None if settings.dynamic is True else settings.dynamic
        with torch.inference_mode(False):
            (built,) = build_recorded(
                wanted.recorder,
                replay=False,
                dynamic=dict.fromkeys(wanted.tensors, ()) if listed is False else listed,
                progress=Printer(),
                cache_dir=settings.store.root,
                jobs=settings.jobs,
                **kept | settings.options,
            ).builds
        manifest = built.outcome.manifest
        assert manifest is not None
        print("\n".join(summary(built)), file=sys.stderr, flush=True)
        self._stats.count("builds")
        return manifest, not built.present

    def _may(self, miss: Miss) -> bool:
        """Whether a build may be made for this call."""
        forward = miss.forward
        if self._settings.policy != "build" or (forward.name, miss.error.message) in self._hopeless:
            return False
        return self._has_builds_left(forward)

    def _has_builds_left(self, forward: Forward) -> bool:
        # Each build leaves a program, so the limit holds across processes too.
        if len(forward.programs) >= MOST_BUILDS:
            self._stats.warn_once(f"{forward.name} has been built {MOST_BUILDS} times, which is the limit")
            return False
        return self._builds[forward.name] < MOST_BUILDS

    def _live(self, calls: list[Call]) -> Live:
        """The model with these calls, which say on what device and in what dtype it runs."""
        return Live(self._name, "", self._model, Subject(root_of(self._model), self._name, calls))


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _first_type(miss: Miss) -> tuple[object, ...]:
    """A cheap sign that the model has been moved or converted since a lookup."""
    target = miss.forward.target
    tensor = next(target.parameters(), None) if isinstance(target, torch.nn.Module) else None
    found = _tensors((miss.args, miss.kwargs))[:1] if tensor is None else [tensor]
    return tuple((each.device, each.dtype) for each in found)
