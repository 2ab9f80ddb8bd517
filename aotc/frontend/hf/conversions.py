"""Records what transformers' renamings and conversions make of the checkpoints that a model may have.

A build has no checkpoint, so it guesses layouts by running the conversions backwards, as saving does. It then
loads each layout on meta tensors, as `from_pretrained` would. Only what that gives is recorded, so a bad
guess cannot lead to a wrong weight.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)

from aotc.errors import BuildError
from aotc.frontend.hf.compat import as_saved
from aotc.frontend.hf.rearranging import Rearranging
from aotc.ir.plan import Source

# The tensors of a checkpoint, without their values.
_Layout: TypeAlias = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Conversions:
    """By the model's name for each weight, where it may come from, or why that could not be recorded."""

    sources: dict[str, list[Source]] = field(default_factory=lambda: defaultdict(list))
    failures: dict[str, str] = field(default_factory=dict)


def record_conversions(model: PreTrainedModel) -> Conversions:
    """Each weight's sources, starting with the one that `save_pretrained` writes."""
    loader, prefix = _Loader(model), f"{model.base_model_prefix}."
    legacy = [each.reverse_transform() for each in get_checkpoint_conversion_mapping("legacy")]
    for number, transforms in enumerate(_ways_to_save(model)):
        try:
            layout = as_saved(model, loader.state, transforms)
        except Exception as error:  # an operation may have no reverse, or none under another name
            if number > 0:
                continue
            raise BuildError(
                f"transformers cannot reverse its checkpoint's conversions: {error!r:.200}"
            ) from error
        plain = loader.load(layout)
        if number == 0:
            failures = dict(loader.found.failures)
        old = {rename_source_key(key, legacy, [])[0]: tensor for key, tensor in plain.items()}
        others = [loader.load(each) for each in (old, *_transposed(plain))]
        if model.base_model_prefix:
            for each in (layout, *others):
                loader.load({key.removeprefix(prefix): tensor for key, tensor in each.items()})
            # A model with a head has this prefix already, and need not list each expert a third time.
            for each in (layout if model.base_model is model else plain, *others):
                loader.load({prefix + key: tensor for key, tensor in each.items()})
    return Conversions(loader.found.sources, failures)


def _ways_to_save(model: PreTrainedModel) -> list[tuple[WeightTransform, ...]]:
    """The sets of transforms that a checkpoint may need, from those of `save_pretrained` to none."""
    every = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [each for each in every if isinstance(each, WeightRenaming)]
    prefixes = [each for each in every if isinstance(each, PrefixChange)]
    ways = [
        way
        for chosen in (every, renamings, prefixes)
        for way in (tuple(each for each in chosen if each not in prefixes), tuple(chosen))
    ]
    return list(dict.fromkeys(ways))


def _transposed(layout: _Layout) -> Iterator[_Layout]:
    """Some conversions transpose only a tensor that does not fit, and so do nothing when they save."""
    for one, other in itertools.combinations(range(3), 2):
        yield {key: tensor.transpose(one, other) for key, tensor in layout.items() if tensor.dim() > other}


class _Loader:
    """Does to one layout after another what `from_pretrained` does to a checkpoint."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.state = {name: _blank(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
        self.found = Conversions()
        self._model, self._transforms = model, get_model_conversion_mapping(model)
        self._seen: set[tuple[str, torch.Size]] = set()

    def load(self, layout: _Layout) -> _Layout:
        """Records the tensors that no earlier layout had, and returns those that are used as they are."""
        new = {key: tensor for key, tensor in layout.items() if (key, tensor.shape) not in self._seen}
        self._seen.update((key, tensor.shape) for key, tensor in new.items())
        plain: _Layout = {}
        for name, source, shape in self._results(new):
            if name in self.state and shape == self.state[name].shape:
                self.found.sources[name].append(source)
                if isinstance(source, str):
                    plain[source] = new[source]
        return plain

    def _results(self, layout: _Layout) -> Iterator[tuple[str, Source, torch.Size]]:
        # A copy, since a renaming may remember the keys that it has met.
        transforms, prefix = copy.deepcopy(self._transforms), self._model.base_model_prefix
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for key in sorted(layout, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, self.state)
            if name not in self.state and key in self.state:
                name, pattern = rename_source_key(key, [], [], prefix, self.state)
            if pattern is None:
                yield name, key, layout[key].shape
            elif name in self.state:
                groups[name].append((key, pattern))
        for name, group in groups.items():
            converter, inputs = copy.deepcopy(by_pattern[group[0][1]]), {}
            for key, pattern in group:
                inputs[tensor := _blank(layout[key])] = key
                converter.add_tensor(name, key, pattern, tensor)
            yield from self._converted(name, converter, inputs)

    def _converted(
        self, name: str, converter: WeightConverter, inputs: dict[torch.Tensor, str]
    ) -> list[tuple[str, Source, torch.Size]]:
        try:
            with Rearranging(inputs) as recording:
                results = converter.convert(name, model=self._model, config=self._model.config)
            tensors = {key: each[0] if isinstance(each, list) else each for key, each in results.items()}
            return [(key, recording.sources[tensor], tensor.shape) for key, tensor in tensors.items()]
        except Exception as error:  # an operation can raise anything, as it does for a bad guess
            operations = " and ".join(type(each).__name__ for each in converter.operations)
            for target in converter.target_patterns:
                self.found.failures[name.replace(converter.target_patterns[0], target)] = (
                    f"{operations}, which aotc cannot record: {error!s:.200}"
                )
            return []


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
