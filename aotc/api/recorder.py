"""Watches the real calls of a model, and keeps a copy of a few of each kind."""

import contextlib
import functools
import inspect
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from aotc.errors import UsageError
from aotc.frontend.module.snapshot import Snapshot
from aotc.frontend.module.work import CountingWork
from aotc.ir.text_digest import text_digest
from aotc.modules.calls import Call, Modes, copied, leaves
from aotc.modules.holders import places_in
from aotc.modules.subject import checked_root, kind_of
from aotc.modules.values import is_numpy
from aotc.runtime.attach.stand_in import ENTRIES, StandIn, detached, keeping_stand_ins, stand_ins

# How many calls of one form are kept whatever their sizes. After those, one is kept for each scale of size.
MOST_ALIKE = 12
# A trace serves only the strings that it was given, so more calls are kept if their strings differ.
MOST_TEXTS = 64
# A call counts once more for each so many elements, as in a long KV cache.
_LARGE = 1 << 24
_SCALARS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class _Kind:
    """Calls of one `form` differ only in sizes, numbers and strings. `outline` has those too.

    `settings` is a hash of the modules' own numbers, flags and strings.
    """

    form: Hashable
    scale: Hashable
    outline: str
    settings: int
    size: int
    texts: int


@dataclass(eq=False)
class _Kept:
    call: Call
    state: Snapshot
    reached: set[str]


class Recorder:
    """Inside `with`, the model runs its own Python, and each outermost call of a forward is noted.

    `methods` has the work that the modules' other methods did meanwhile, in the thread of the `with`.
    `passed_over` counts the calls that differ from all that were kept, if only in sizes, numbers or strings.
    """

    def __init__(self, model: object) -> None:
        self.model, self.root = model, checked_root(model)
        self.name = kind_of(self.root)
        self.methods: Counter[str] = Counter()
        self.passed_over = 0
        self._targets = places_in(self.root)
        self._places = {id(module): place for place, module in getattr(self.root, "named_modules", list)()}
        self._kept: list[_Kept] = []
        self._by_outline: dict[Hashable, _Kept] = {}
        self._by_scale: dict[Hashable, _Kept] = {}
        self._forms: Counter[Hashable] = Counter()
        self._texts: dict[Hashable, set[int]] = defaultdict(set)
        self._reached: dict[str, set[str]] = {}
        self._firsts: dict[str, Call] = {}
        self._counting = CountingWork(self._note_work)
        self._lock, self._thread, self._exits = threading.Lock(), threading.local(), contextlib.ExitStack()

    def __enter__(self) -> "Recorder":
        if any(isinstance(each, _Tap) for each in stand_ins(self.model)):
            raise UsageError(f"{self.name} is being recorded already", "use one aotc.record at a time for it")
        with contextlib.ExitStack() as stack:
            stack.enter_context(detached(self.model))
            for place, target in self._targets.items():
                tap = _Tap(self, place, self.model if target is self.root else target, target)
                tap.install()
                stack.callback(tap.remove)
            stack.enter_context(self._counting)
            self._exits = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @property
    def calls(self) -> list[Call]:
        """The calls that were kept."""
        with self._lock:
            return [
                replace(each.call, digest=text_digest(f"{each.call.digest} {sorted(each.reached)}"))
                for each in self._kept
            ]

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Rewinds, and on leaving undoes that and the rewinding of any call."""
        if self._kept[-1].call.is_shared:
            yield
            return
        present = Snapshot(
            [thing for each in self._kept for thing in each.state.objects], self._kept[-1].state
        )
        try:
            self.rewind()
            yield
        finally:
            _restore(self.root, present)

    def rewind(self) -> None:
        """Puts each module as its first call found it, which is how a new process will have it."""
        for call in reversed(self._firsts.values()):
            call.rewind()

    def take_present_state(self) -> None:
        """Makes every call start from the modules as they are now."""
        if self._kept[-1].call.is_shared:
            return
        present = Snapshot([self._targets[place] for place in self._firsts])
        for each in self._kept:
            each.state, each.call.rewind = present, functools.partial(_restore, self.root, present)

    def has_changed(self) -> bool:
        """Whether any module is no longer as a call found it."""
        return any(each.state.has_changed(ENTRIES) for each in self._kept)

    def share(self) -> None:
        """Leaves the modules to other threads from now on. The calls must have changed nothing in them."""
        for each in self._kept:
            each.call.rewind, each.call.is_shared = lambda: None, True

    def forget(self) -> None:
        """Frees the copies at once, and lets go of the weights' memory."""
        for table in (self._kept, self._by_outline, self._by_scale, self._firsts):
            table.clear()

    def holds(self, module: object) -> bool:
        """Whether this is the model or one of its modules."""
        return module is self.model or id(module) in self._places

    def add(self, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Notes a call of one of the model's modules, and does not run it."""
        with self._noting("" if module is self.model else self._places[id(module)], args, kwargs):
            pass

    def run(self, tap: "_Tap", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a call that a tap got."""
        if (reached := getattr(self._thread, "reached", None)) is not None:
            reached.add(f"{tap.place} {_shallow_form(args, kwargs)}")
            return tap.eager()(*args, **kwargs)
        with self._counting.paused(), self._noting(tap.place, args, kwargs) as results:
            results.append(tap.eager()(*args, **kwargs))
        return results[0]

    @contextlib.contextmanager
    def _noting(self, place: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[list[Any]]:
        """Notes a call, unless it raises. A forward may change its arguments, so they are copied before."""
        reached = self._thread.reached = set[str]()
        try:
            target, modes, results = self._targets[place], Modes.now(), list[Any]()
            kind = _kind(place, target, modes, args, kwargs)
            shared = [self.model, *self._targets.values(), *getattr(target, "parameters", list)()]
            copies = copied([*args, *kwargs.values()], shared)
            keywords = dict(zip(kwargs, copies[len(args) :], strict=True))
            call = Call(tuple(copies[: len(args)]), keywords, place, modes, 0, kind.outline)
            state = None if self._like(kind) else self._snapshot(target)
            yield results
            with self._lock:
                kept = self._like(kind)
                # Data may lead a call to other modules, or to call them otherwise, as with no mask.
                if kept is None or not reached <= self._reached[place]:
                    kept = self._keep(kind, call, state or (kept or self._kept[-1]).state, reached)
                self.passed_over += kept.call.digest != kind.outline
                kept.call.count += 1
            if modes.grad:
                _watch_for_backward(results, kept.call, [*shared, *args, *kwargs.values()])
        finally:
            self._thread.reached = None

    def _like(self, kind: _Kind) -> _Kept | None:
        """The call that stands for calls of this kind, if one does."""
        if exact := self._by_outline.get((kind.outline, kind.settings)):
            return exact
        texts = self._texts[kind.form]
        is_news = self._forms[kind.form] < MOST_ALIKE or (kind.texts not in texts and len(texts) < MOST_TEXTS)
        return None if is_news else self._by_scale.get(kind.scale)

    def _keep(self, kind: _Kind, call: Call, state: Snapshot, reached: set[str]) -> _Kept:
        kept = _Kept(call, state, reached)
        call.rewind = functools.partial(_restore, self.root, state)
        self._kept.append(kept)
        self._forms[kind.form] += 1 + kind.size // _LARGE
        self._by_outline[kind.outline, kind.settings] = self._by_scale[kind.scale] = kept
        self._texts[kind.form].add(kind.texts)
        self._firsts.setdefault(call.place, call)
        self._reached.setdefault(call.place, set()).update(reached)
        return kept

    def _snapshot(self, target: object) -> Snapshot:
        with self._lock:
            earlier = (
                each.state for each in reversed(self._kept) if self._targets[each.call.place] is target
            )
            return Snapshot([target], next(earlier, None))

    def _note_work(self, work: int) -> None:
        """Counts work outside any forward against the outermost method of a module that is running."""
        if getattr(self._thread, "reached", None) is not None:
            return
        # Not this frame, which would then hold itself, and so its callers' tensors.
        for frame, _ in list(traceback.walk_stack(inspect.currentframe()))[:0:-1]:
            code, name = frame.f_code, frame.f_code.co_name
            module = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
            # A decorator's wrapper has a `self` too.
            if id(module) in self._places and hasattr(type(module), name):
                is_call = code is getattr(torch.nn.Module.__call__, "__code__", None)
                # Hooks are a part of the model's work, and `to` or `load_state_dict` is not.
                if is_call or not hasattr(torch.nn.Module, name) or name in ("forward", "__call__"):
                    place = self._places[id(module)] or self.name
                    self.methods[f"{place}.{'__call__' if is_call else name}"] += work
                return


class _Tap(StandIn):
    def __init__(self, recorder: Recorder, place: str, owner: Any, target: Any) -> None:
        super().__init__(owner, target)
        self._recorder, self.place = recorder, place

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._recorder.run(self, args, kwargs)


def _restore(root: object, state: Snapshot) -> None:
    with keeping_stand_ins(root):
        state.restore()


def _kind(place: str, target: Any, modes: Modes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Kind:
    form, outline, ones, size = set[Hashable](), list[object](), set[Hashable](), 0
    for name, value in (*enumerate(args), *sorted(kwargs.items())):
        for path, leaf in leaves(value, str(name)):
            if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
                strides = leaf.stride() if leaf.layout == torch.strided else None
                form.add((name, leaf.dtype, leaf.device, leaf.dim(), leaf.requires_grad))
                outline.append((path, leaf.dtype, leaf.device.type, leaf.shape, strides, leaf.requires_grad))
                ones |= {(name, dim, length) for dim, length in enumerate(leaf.shape) if length < 2}
                size += leaf.numel()
            else:
                form.add((name, leaf if isinstance(leaf, bool | type) else type(leaf)))
                shown = leaf if isinstance(leaf, (*_SCALARS, type)) else type(leaf)
                outline.append((path, shown, *([leaf.dtype, leaf.shape] if is_numpy(leaf) else [])))
    modules = target.modules() if isinstance(target, torch.nn.Module) else ()
    settings = hash(tuple(repr(v) for m in modules for v in list(vars(m).values()) if type(v) in _SCALARS))
    texts = hash(tuple(leaf for _, leaf in leaves((args, kwargs)) if isinstance(leaf, str)))
    whole = (place, modes, frozenset(form))
    scale = (whole, frozenset(ones), size.bit_length())
    return _Kind(whole, scale, text_digest(repr((place, modes, outline))), settings, size, texts)


def _shallow_form(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[object]:
    def form(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.dim()
        return value if isinstance(value, bool) else type(value).__name__

    return [*map(form, args), *[(name, form(value)) for name, value in kwargs.items()]]


def _watch_for_backward(results: list[Any], call: Call, given: list[object]) -> None:
    def note(_: object) -> None:
        call.differentiated = True

    old = set(map(id, given))
    for _, leaf in leaves(results):
        if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None and id(leaf) not in old:
            leaf.register_hook(note)
