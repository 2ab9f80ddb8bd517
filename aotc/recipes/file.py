"""Reads a recipe: a YAML file of options, for one build or many."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from aotc.errors import UsageError
from aotc.platform.paths import PathLike
from aotc.platform.textfile import read_text
from aotc.recipes.options import Options, nearest, option_name, parse_option

MAX_BYTES = 256 << 10
MAX_DEPTH = 8
MAX_VALUES = 50_000  # With each alias counted as all that it stands for.
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_DEFAULT = object()  # What null stands for, until it has overridden what a build inherits.
# Left blank, these mean none. Any other blank is likelier to be a template's variable that was not set.
_MAY_BE_BLANK = ("task", "attention", "quantize", "cuts", "no_cuts", "compilable", "eager")


def shipped_recipes() -> dict[str, Path]:
    """The recipes that come with aotc, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def find_recipe(name: PathLike) -> Path:
    """The file of this name, else the shipped recipe."""
    path, shipped = Path(os.path.expanduser(name)), shipped_recipes()
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    spelling = os.fspath(name).strip().lower().replace("_", "-").removesuffix(".yaml")
    if spelling not in shipped:
        raise UsageError(f"{name} is neither a file nor a shipped recipe", nearest(spelling, shipped))
    return shipped[spelling]


def read_recipe(name: PathLike) -> list[Options]:
    """The groups of options in a recipe: one, or one for each entry of its `builds`."""
    path = find_recipe(name)
    text = _plain_spacing(read_text(path, MAX_BYTES, UsageError))
    try:
        _check_size(path, text)
        # Nodes, not values: they keep their lines and repeated keys, and no tag in them is ever acted on.
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise _syntax_error(path, text, error) from error
    if root is None:
        raise UsageError(f"{path} is empty", "write an option on each line, as in `batch_sizes: [1, 8]`")
    if isinstance(root, yaml.SequenceNode):
        groups = _builds(path, root)
    else:
        shared = _options(path, root, extra=("builds",))
        groups = [{**shared, **build} for build in shared.pop("builds", [{}])]
    return [{name: value for name, value in group.items() if value is not _DEFAULT} for group in groups]


def _plain_spacing(text: str) -> str:
    """With one kind of line end, and without the no-break spaces that a copy from a web page leaves."""
    text = re.sub(r"\r\n?", "\n", text)
    return re.sub(r"(?m)(^|[:,-])[ \xa0]+", lambda found: found[0].replace("\xa0", " "), text)


@contextlib.contextmanager
def _located(path: Path, place: object) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise _error(path, place, error.message, error.hint) from None


def _error(path: Path, place: Any, message: str, hint: str | None) -> UsageError:
    return UsageError(f"{path}, line {place.start_mark.line + 1}: {message}", hint)


def _syntax_error(path: Path, text: str, error: object) -> UsageError:
    lines = text.split("\n")
    mark = getattr(error, "problem_mark", None)
    line = min(mark.line, len(lines) - 1) if mark else text[: getattr(error, "position", 0)].count("\n")
    if "\t" in lines[line]:
        return UsageError(f"{path}, line {line + 1}: YAML does not allow a tab here", "use spaces")
    problem = getattr(error, "problem", None) or getattr(error, "reason", "")
    hint = "write each option as `name: value`, and check brackets, quotes and indents"
    return UsageError(f"{path}, line {line + 1}: this is not valid YAML ({problem})", hint)


def _events(text: str) -> Iterator[Any]:
    loader = yaml.SafeLoader(text)
    try:
        while loader.check_event():
            yield loader.get_event()
    except (ValueError, OverflowError) as error:  # PyYAML lets these out, as for "\UFFFFFFFF".
        raise yaml.MarkedYAMLError(problem="a number is too large", problem_mark=loader.get_mark()) from error


def _check_size(path: Path, text: str) -> None:
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = 0
    for event in _events(text):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # An alias inside what it stands for would never end.
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 16  # One string may hold a whole list.
            total += sizes[event.anchor]
        if len(opened) > MAX_DEPTH or total > MAX_VALUES:
            limit = f"{MAX_VALUES:,} values" if total > MAX_VALUES else f"{MAX_DEPTH} levels"
            raise _error(path, event, f"the recipe is past the limit of {limit}", "split or flatten it")


def _builds(path: Path, node: yaml.Node) -> list[Options]:
    if not isinstance(node, yaml.SequenceNode) or not node.value:
        raise _error(path, node, "a list of builds was expected", "begin each build with `- model: NAME`")
    return [_options(path, item) for item in node.value]


def _options(path: Path, node: yaml.Node, extra: tuple[str, ...] = (), depth: int = 0) -> Options:
    if not isinstance(node, yaml.MappingNode):
        raise _error(path, node, "options were expected", "write each as `name: value`, with the space")
    if depth > MAX_DEPTH:
        raise _error(path, node, f"merges are past the limit of {MAX_DEPTH} levels", "flatten the recipe")
    merged: Options = {}
    options: Options = {}
    lines: dict[str, int] = {}
    for key, value in node.value:
        if key.tag == _MERGE:
            for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = {**_options(path, base, depth=depth + 1), **merged}
            continue
        with _located(path, key):
            name = option_name(_scalar(key), extra)
        if name in lines:
            raise _error(path, key, f"{name} was already given on line {lines[name]}", "keep one of them")
        lines[name] = key.start_mark.line + 1
        if name == "builds":
            options[name] = _builds(path, value)
        elif value.tag != _NULL and value.value != "None":
            options[name] = _value(path, name, value)
        elif value.value or name in _MAY_BE_BLANK:
            options[name] = _DEFAULT
        else:
            raise _error(path, key, f"{name} has no value", "give one, or leave the line out")
    return {**merged, **options}


def _value(path: Path, name: str, node: yaml.Node) -> Any:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for item in items:  # One at a time first, so that an error has the item's own line.
        with _located(path, item):
            parse_option(name, _scalar(item))
    texts = [_beside(path, item.value) if name == "model" else item.value for item in items]
    with _located(path, node):
        return parse_option(name, texts if isinstance(node, yaml.SequenceNode) else texts[0])


def _scalar(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise UsageError("a plain value was expected", "write `name: value` or `name: [a, b]`")
    return node.value


def _beside(recipe: Path, model: str) -> str:
    """A model's folder is looked for beside the recipe first, so that the working folder does not matter."""
    return str(recipe.parent / model) if os.path.isdir(recipe.parent / model) else model
