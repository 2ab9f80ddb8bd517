"""Puts compiled programs in the place of the forwards of a live module."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from aotc.errors import CacheMiss
from aotc.modules.holders import is_trivial, places_in, root_of
from aotc.modules.subject import find_place
from aotc.modules.watch import ABSENT, Watch
from aotc.runtime.attach.forward import Forward, Miss
from aotc.runtime.attach.function_module import FunctionModule
from aotc.runtime.attach.live import LiveProgram
from aotc.runtime.attach.newcomers import Newcomers
from aotc.runtime.attach.stand_in import STEPPED_ASIDE, detached, installed, stand_ins
from aotc.runtime.rank import Rank
from aotc.runtime.stats import Stats


class Demand(Protocol):
    """Finds or builds code for the calls that miss."""

    def look(self, miss: Miss) -> bool:
        """Whether another bundle has now been attached."""

    def renew(self) -> None:
        """Is called when the model holds modules that it did not, and has the next call look again."""

    def note(self, miss: Miss, wanted: Any) -> Any:
        """Gives what is `wanted` of a build, with this call, which has not yet run. It starts as `None`."""

    def build(self, wanted: Any) -> None:
        """Is called once the outermost call has its result, if something is wanted."""


# These step aside for each build, and another thread may ask for their stats meanwhile.
ON_DEMAND: "weakref.WeakSet[Attachment]" = weakref.WeakSet()


class Attachment:
    """What is attached to one model: a module, an object that holds modules, or a marked function.

    With no `rank`, nothing matched, and every call falls back for the reason `miss`. With `strict`, a call
    that cannot be served raises.
    """

    def __init__(self, model: Any, stats: Stats, *, strict: bool, demand: Demand | None = None) -> None:
        self.model, self.stats, self.strict, self.demand = model, stats, strict, demand
        self.rank: Rank | None = None
        self.miss = CacheMiss("no bundle is looked up while aotc is recording or building")
        # What is served only while the model runs: marked functions, and the modules that a function calls.
        self.functions: dict[Any, Callable[..., Any]] = {}
        self.relayed: list[torch.nn.Module] = []
        # By the id of each target. A module that is taken out of the model is not kept in memory.
        self._forwards = weakref.WeakValueDictionary[int, Forward]()
        self.newcomers: Newcomers | None = None
        if demand:
            ON_DEMAND.add(self)

    def serve(self, rank: Rank | None) -> None:
        """Makes calls go to this bundle's programs, in the place of whatever is attached."""
        root = root_of(self.model)
        borrows = isinstance(root, FunctionModule)
        with detached(self.model):
            places = {target: place for place, target in places_in(root).items()}
            programs: dict[Any, list[LiveProgram]] = {}
            for name, part in rank.manifest.identity.parts.items() if rank else ():
                assert rank is not None
                rank.check_operators(name)
                for place in part.at:
                    target = find_place(root, place, Watch())
                    programs.setdefault(target, []).append(LiveProgram(rank, name, target, place, part.facts))
                    places.setdefault(target, place)
            in_python = _in_python(root, rank, programs) if rank else set()
            # A caller may hold a forward, so each stays the same object from one bundle to the next.
            found = {
                target: self._forwards.get(id(target)) or Forward(self, root, target, place)
                for target, place in places.items()
                if target is root or target in programs or not is_trivial(target)
            }
        self.rank = rank
        self._forwards.update({id(target): forward for target, forward in found.items()})
        for target, forward in found.items():
            forward.take(programs.get(target, []), target in in_python)
        self.functions = {
            t: f for t, f in found.items() if t is not root and (borrows or inspect.isfunction(t))
        }
        self.relayed = [t for t in self.functions if isinstance(t, torch.nn.Module) and root in in_python]
        for other in [] if borrows else stand_ins(self.model):
            if getattr(other, "attachment", None) is not self:
                other.remove()
        for target, forward in found.items():
            # A wrapper that has since been put around the forward stays there.
            if (
                target not in self.functions
                and vars(forward.owner).get("forward", ABSENT) is forward.displaced
            ):
                forward.is_released = False
                forward.install()
        # A function's modules are gathered again whenever they change.
        self.newcomers = None if borrows else Newcomers(self.model, programs.keys() - in_python)

    def notice_newcomers(self) -> None:
        """Serves each module that has been put into the model, or else says that it runs in Python."""
        if self.newcomers is None or STEPPED_ASIDE.get() or not self.newcomers.has_changed():
            return
        for place in self.newcomers.take():
            if self.demand:
                return self.demand.renew()
            self.stats.fell_back(
                f"{place} was put in after attach, so no call of it is counted; attach again"
            )


def _in_python(root: Any, rank: Rank, programs: dict[Any, list[LiveProgram]]) -> set[Any]:
    """The modules that the build saw run in Python. If it did not list them, all that no program covers."""
    if (listed := rank.manifest.identity.given.get("in_python")) is not None:
        return {find_place(root, str(place), Watch()) for place in listed}
    covered = {inner for target in programs for inner in places_in(target).values()}
    return set(places_in(root).values()) - covered


def forwards(model: object) -> list[Forward]:
    """What is attached to `model`, or to any module that it holds, even inside another library's wrapper."""
    return [each for each in installed(model) if isinstance(each, Forward)]


def attachments(model: object) -> list[Attachment]:
    """The attachment of `model` itself, or else those of its modules."""
    if not (found := forwards(model)):
        return [each for each in ON_DEMAND if each.model is model]
    return list(dict.fromkeys(f.attachment for f in [f for f in found if f.owner is model] or found))
