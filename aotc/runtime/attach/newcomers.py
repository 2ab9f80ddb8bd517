"""Notices a module that is put into a model after `attach`, where no compiled code's facts would."""

import time
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch

from aotc.modules.holders import Holder, held_ids, is_trivial, owners_in, places_in, root_of
from aotc.runtime.attach.stand_in import StandIn

# Looking takes at most this share of the time.
_SHARE = 0.001


class Newcomers:
    """Watches the objects that hold a model's modules, and the modules above those that are `compiled`."""

    def __init__(self, model: object, compiled: Collection[Any]) -> None:
        self._model, self._compiled = model, weakref.WeakSet(compiled)
        self._known = weakref.WeakSet(places_in(root_of(model)).values())
        self.due = 0.0
        self.take()

    def has_changed(self) -> bool:
        """Whether any of those holds other modules. It is worth asking again once the clock is past `due`."""
        started = time.monotonic()
        has_changed = self._read() != self._stamp
        self.due = started + (time.monotonic() - started) / _SHARE
        return has_changed

    def take(self) -> list[str]:
        """The places of the outermost modules that are new since this was last asked, and not attached."""
        root = root_of(self._model)
        found = dict(self._descend(root)) if isinstance(root, torch.nn.Module) else {}
        new = [place for place, module in found.items() if module not in self._known and _runs_unseen(module)]
        self._known.update(found.values())
        self._owners = owners_in(self._model)
        self._parents = [weakref.ref(m) for m in found.values() if m not in self._compiled]
        self._stamp = self._read()
        return [place for place in new if not any(place.startswith(f"{outer}.") for outer in new)]

    def _descend(self, root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
        inside: tuple[str, ...] = ()
        for path, each in root.named_modules():
            if not path.startswith(inside) and not isinstance(each, Holder):
                inside += (path and f"{path}.",) if each in self._compiled else ()
                yield path, each

    def _read(self) -> list[int]:
        parents = [parent for each in self._parents if (parent := each()) is not None]
        children = [id(child) for parent in parents for child in list(parent.children())]
        # A new module may have the id of one that has been freed, and then fewer are known.
        return [len(self._known), *held_ids(self._owners), *children]


def _runs_unseen(module: torch.nn.Module) -> bool:
    inner = places_in(module).values()
    is_attached = any(isinstance(vars(each).get("forward"), StandIn) for each in inner)
    return not is_attached and not all(map(is_trivial, inner))
