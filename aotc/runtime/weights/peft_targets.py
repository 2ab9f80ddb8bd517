"""Works out which of a model's modules an adapter's config names, as peft does when it loads the adapter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from aotc.errors import Error
from aotc.ir.specs.adapters import Adaptable

_ALL_LINEAR = "all-linear"
_SAVE_AGAIN = "mend it, or save the adapter again with save_pretrained"
# peft shortens the names in a list this long, after which layers_to_transform holds for some of them.
_LONG_LIST = 20


@dataclass(frozen=True)
class Targets:
    """The modules that an adapter applies to, and the setting that leaves each `unclear` one in doubt."""

    chosen: frozenset[str]
    unclear: Mapping[str, str]


def find_targets(
    config: Mapping[str, object], path: Path, modules: Mapping[str, Adaptable], has_experts: bool
) -> Targets:
    """What the config at `path` makes of `modules`."""
    targets, excluded = _names(config, "target_modules", path), _names(config, "exclude_modules", path)
    if not targets:
        raise Error(f"{path} has no target_modules", _SAVE_AGAIN)
    layers = _Layers(config, path)
    if isinstance(targets, str) and config.get("layers_pattern") is not None:
        raise Error(f"{path} has a layers_pattern, so its target_modules must be a list", _SAVE_AGAIN)
    left = [name for name in modules if not (excluded and _matches(excluded, name))]
    if isinstance(targets, str) and targets.lower() != _ALL_LINEAR:
        chosen = {name for name in left if _matches(targets, name)}
        # In most mixtures of experts, peft widens a pattern to every module of the same last name.
        widened = {_last(name) for name in chosen if has_experts}
        unclear = {name: "target_modules" for name in left if _last(name) in widened and name not in chosen}
        unclear |= {name: "layers_to_transform" for name in chosen if has_experts and not layers.hold(name)}
        return Targets(frozenset(chosen), unclear)
    listed = _inner_linears(modules) if isinstance(targets, str) else targets
    chosen = {name for name in left if name in listed or (_matches(listed, name) and layers.hold(name))}
    is_shortened = isinstance(targets, str) or len(set(listed)) >= _LONG_LIST
    outside = [name for name in chosen if is_shortened and "." in name and not layers.hold(name)]
    return Targets(frozenset(chosen), dict.fromkeys(outside, "layers_to_transform"))


class _Layers:
    """`layers_to_transform`, and the `layers_pattern` that finds a layer's number in a module's name."""

    def __init__(self, config: Mapping[str, object], path: Path) -> None:
        given, lists = config.get("layers_to_transform"), _names(config, "layers_pattern", path)
        self._numbers = given if isinstance(given, list) else [] if given is None else [given]
        if not all(isinstance(number, int) for number in self._numbers):
            raise Error(f"layers_to_transform in {path} is {given!r:.40}, not layers' numbers", _SAVE_AGAIN)
        if lists and given is None:
            raise Error(f"{path} has a layers_pattern and no layers_to_transform", _SAVE_AGAIN)
        lists = [lists] if lists and isinstance(lists, str) else lists
        starts = [rf"(?:.*?\.)??{each}" for each in lists] or [r".*?\.[^.]*"]
        self._patterns = [_compiled(rf"{each}\.(?P<layer>\d+)\.", "layers_pattern", path) for each in starts]

    def hold(self, module: str) -> bool:
        """Whether `module` is in one of the layers, or no layers are named."""
        match = next(filter(None, (pattern.match(module) for pattern in self._patterns)), None)
        number = match and match["layer"]
        return not self._numbers or (number is not None and int(number) in self._numbers)


def _names(config: Mapping[str, object], setting: str, path: Path) -> str | list[str]:
    value = config.get(setting) or []
    if isinstance(value, str):
        return _compiled(value, setting, path).pattern
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise Error(f"{setting} in {path} is {value!r:.40}, not a pattern or a list of names", _SAVE_AGAIN)
    return value


def _compiled(pattern: str, setting: str, path: Path) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise Error(f"{setting} in {path} is not valid: {error}", _SAVE_AGAIN) from error


def _matches(names: str | list[str], module: str) -> bool:
    """Whether a pattern matches all of `module`, or a list has its last parts."""
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in names)


def _inner_linears(modules: Mapping[str, Adaptable]) -> list[str]:
    """Every linear layer but the head, which is in no numbered layer and has an output for each token."""
    tables = {module.inputs for module in modules.values() if module.embedding}
    return [
        name
        for name, module in modules.items()
        if not module.embedding and (module.outputs not in tables or re.search(r"\.\d+\.", name))
    ]


def _last(module: str) -> str:
    return module.rpartition(".")[2]
