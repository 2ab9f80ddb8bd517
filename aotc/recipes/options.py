"""Checks a build's options, which come alike from flags, keywords and recipes, and fills in the defaults."""

import difflib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from aotc.errors import UsageError
from aotc.families import task_heads
from aotc.platform.target import Target, target_name
from aotc.recipes.recipe import Recipe
from aotc.recipes.weight_formats import FORMATS

# Checked values by name. An option that nobody gave is left out.
Options: TypeAlias = dict[str, Any]

MAX_BUILDS = 10_000
MAX_RANKS = 1024
MAX_BATCH_SIZE = 65_536
MAX_BATCH_SIZES = 256
MAX_LORA_RANK = 4096

# Several values of one of these mean a build for each. The first varies slowest.
AXES = ("model", "target", "dtype", "quantize", "tp", "pp")

ATTENTION_BACKENDS = ("paged", "sdpa")

_DTYPES = {
    "float32": "float32", "fp32": "float32", "bfloat16": "bfloat16", "bf16": "bfloat16",
    "float16": "float16", "fp16": "float16",
}  # fmt: skip
_SPELLINGS = {"models": "model", "targets": "target", "dtypes": "dtype", "batch_size": "batch_sizes"}


def nearest(text: str, valid: Iterable[str]) -> str:
    """A hint that names the nearest valid word, and all of them."""
    words = list(valid)
    guess = "".join(f"did you mean {word}? " for word in difflib.get_close_matches(text[:100], words, n=1))
    return f"{guess}choose from {', '.join(words)}"


def option_name(text: str, extra: tuple[str, ...] = ()) -> str:
    """The name of an option, or one of `extra`, however it was typed."""
    name = re.sub(r"[-\s]+", "_", text.strip().lstrip("-").lower())
    name = _SPELLINGS.get(name, name)
    if name not in _PARSERS and name not in extra:
        raise UsageError(f"{text!r:.80} is not one of a build's options", nearest(name, [*_PARSERS, *extra]))
    return name


def parse_option(name: str, value: object) -> Any:
    """The checked value of one option. For one of `AXES`, a tuple of values."""
    if name not in AXES:
        return _PARSERS[name](name, value)
    # A folder's name may hold a comma or a space.
    values = [value] if name == "model" and isinstance(value, str | os.PathLike) else _items(value)
    if not values:
        raise UsageError(f"{name} is empty", "give a value, or leave it out")
    return tuple(dict.fromkeys(_PARSERS[name](name, item) for item in values))


def parse_options(given: Mapping[str, Any]) -> Options:
    """The checked options among keywords or flags, where None means that none was given."""
    named = {option_name(name): value for name, value in given.items() if value is not None}
    return {name: parse_option(name, value) for name, value in named.items()}


def expand(groups: Iterable[Options]) -> list[Options]:
    """Each distinct build that the groups list, with one value for each of `AXES`."""
    builds = list(itertools.islice(itertools.chain.from_iterable(map(_product, groups)), MAX_BUILDS + 1))
    if len(builds) > MAX_BUILDS:
        raise UsageError(f"that is more than the limit of {MAX_BUILDS:,} builds", "split the recipe")
    return list({frozenset(build.items()): build for build in builds}.values())


def take_shard(builds: list[Options], shard: str | tuple[int, int]) -> list[Options]:
    """Part `I` of `N`, for `--shard`. Neighbours stay together, as they tend to share artifacts."""
    text = shard if isinstance(shard, str) else "/".join(map(str, _items(shard)))
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"{text!r} is not a shard", "write I/N with I from 1 to N, as in --shard 1/4")
    index, count = int(match[1]) - 1, int(match[2])
    return [build for position, build in enumerate(builds) if position * count // len(builds) == index]


def resolve_recipe(options: Options, target: Target, config: Mapping[str, Any]) -> Recipe:
    """The recipe of one build, with this target's and this model's defaults."""
    defaults: Options = {"dtype": "float32", "batch_sizes": (1,)}
    if target.device == "cuda":
        defaults = {"dtype": _config_dtype(config), "batch_sizes": (1, 2, 4, 8)}
    given = {name: value for name, value in options.items() if name not in ("model", "target")}
    recipe = Recipe(**{**defaults, **given})
    for one, other in (("cuts", "no_cuts"), ("compilable", "eager")):
        if both := sorted({*getattr(recipe, one)} & {*getattr(recipe, other)}):
            raise UsageError(f"{both[0]} is in both {one} and {other}", "take it out of one")
    if recipe.ranks > MAX_RANKS:
        raise UsageError(f"tp times pp is {recipe.ranks}, past the limit of {MAX_RANKS}", "lower one of them")
    return recipe


def whole_number(name: str, value: object, least: int, most: int) -> int:
    """`value`, a number or its digits, if it is in this range."""
    text = "" if isinstance(value, bool) else str(value).strip()
    if re.fullmatch(r"0[0-9]{2}|[0-9]+\.[0-9]{3}", text):  # As in 1,024, which is not 1 and 24.
        raise UsageError(f"{name} cannot be {value!r:.80}", "write numbers with no thousands separator")
    if not re.fullmatch(r"\+?[0-9]{1,12}(\.0*)?", text) or not least <= int(float(text)) <= most:
        raise UsageError(f"{name} cannot be {value!r:.80}", f"give a whole number from {least} to {most}")
    return int(float(text))


def _product(group: Options) -> Iterable[Options]:
    axes = [name for name in AXES if name in group]
    for values in itertools.product(*(group[name] for name in axes)):
        yield {**group, **dict(zip(axes, values, strict=True))}


def _config_dtype(config: Mapping[str, Any]) -> str:
    for part in (config, config.get("text_config")):
        if isinstance(part, Mapping) and (name := part.get("dtype") or part.get("torch_dtype")):
            return _DTYPES.get(str(name).removeprefix("torch."), "float32")
    # gpt-oss names none, and transformers then runs its quantized checkpoint in bfloat16.
    return "bfloat16" if config.get("quantization_config") else "float32"


def _items(value: object) -> list[Any]:
    if isinstance(value, str):
        return re.findall(r"[^\s,]+", value.strip().removeprefix("[").removesuffix("]"))
    return list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]


def _number(least: int, most: int) -> Callable[[str, Any], int]:
    return lambda name, value: whole_number(name, value, least, most)


def _one_of(values: Mapping[str, Any]) -> Callable[[str, Any], Any]:
    def parse(name: str, value: object) -> Any:
        text = str(value).strip().lower().removeprefix("torch.")
        if text not in values:
            raise UsageError(f"{name} cannot be {value!r:.80}", nearest(text, values))
        return values[text]

    return parse


def _weight_format(name: str, value: object) -> str | None:
    return _one_of({**{each: each for each in FORMATS}, "none": None})(name, value)


def _model(name: str, value: object) -> Any:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    # No path holds a NUL, or a surrogate other than those that stand for raw bytes.
    if not text.strip() or re.search(r"[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise UsageError(f"{name} cannot be {value!r:.80}", "name a folder, or a hub model as org/name")
    return value


def _attention(name: str, value: Any) -> str:
    # Any other word is left as typed, for a backend that the user registers before loading.
    word = _word(name, value)
    return word if word in ATTENTION_BACKENDS else value.strip()


def _word(name: str, value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z][\w.-]{0,63}", value.strip(), re.ASCII):
        raise UsageError(f"{name} cannot be {value!r:.80}", "give one word")
    return value.strip().lower()


def _task(name: str, value: object) -> str:
    if (word := _word(name, value).replace("_", "-")) not in task_heads():
        raise UsageError(f"there is no task {word!r}", nearest(word, task_heads()))
    return word


def _level(name: str, value: object) -> int:
    return whole_number(
        name, re.sub(r"^-?[Oo]", "", value.strip()) if isinstance(value, str) else value, 0, 3
    )


def _batch_sizes(name: str, value: object) -> tuple[int, ...]:
    parts = [part for item in _items(value) for part in (_items(item) if isinstance(item, str) else [item])]
    sizes = {whole_number("a batch size", part, 1, MAX_BATCH_SIZE) for part in parts}
    if not 1 <= len(sizes) <= MAX_BATCH_SIZES:
        raise UsageError(
            f"{name} lists {len(sizes)} sizes", f"list from 1 to {MAX_BATCH_SIZES}, as in 1,2,4,8"
        )
    return tuple(sorted(sizes))


def _names(name: str, value: object) -> tuple[str, ...]:
    for item in (items := _items(value)):
        if not isinstance(item, str) or not re.fullmatch(r"\w[\w.:]*", item):
            raise UsageError(f"{name} cannot hold {item!r:.80}", "list names, such as aten.sort or MyBlock")
    return tuple(sorted(set(items)))


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "model": _model,
    "target": lambda name, value: target_name(str(value)),
    "dtype": _one_of(_DTYPES),
    "tp": _number(1, MAX_RANKS),
    "pp": _number(1, MAX_RANKS),
    "batch_sizes": _batch_sizes,
    "level": _level,
    "task": _task,
    "attention": _attention,
    "quantize": _weight_format,
    "lora_rank": _number(0, MAX_LORA_RANK),
    "cuts": _names,
    "no_cuts": _names,
    "compilable": _names,
    "eager": _names,
}
