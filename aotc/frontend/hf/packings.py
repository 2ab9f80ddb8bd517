"""Works out which of a model's weights its checkpoint has quantized, and in which scheme."""

import re
from dataclasses import replace

import torch
from transformers import PreTrainedModel
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS
from transformers.pytorch_utils import Conv1D

from aotc.errors import BuildError
from aotc.frontend.hf.compat import float32_patterns
from aotc.hf.quantized.config import FIELD, TEXT_ONLY, rule_of
from aotc.hf.quantized.fields import OTHER_CHECKPOINT
from aotc.hf.quantized.rules import Layer, perhaps
from aotc.ir.plan import Merge, Source, View, Weight, source_keys
from aotc.ir.specs.packing import Packing

_NUMBERED = re.compile(r"\.\d+\.")
# Gates and the like, with far fewer outputs than inputs. Libraries skip them, and not all say so.
_NARROW = 128


class Packings:
    """The quantization of a model that `instantiate` made from a config with one."""

    def __init__(self, model: PreTrainedModel) -> None:
        settings = getattr(model.config, FIELD)
        if settings["quant_method"] == "awq" and model.config.model_type in AWQ_SCALES_MAPPINGS:
            raise BuildError(
                "AWQ also scales this model's activation (act.scales), which aotc does not implement",
                OTHER_CHECKPOINT,
            )
        self._model, self._rule, self._text_only = model, rule_of(settings), TEXT_ONLY in settings
        self._head, self._text = model.get_output_embeddings(), set(model.get_decoder().modules())

    def packed(self, weight: Weight) -> Weight:
        """`weight` with its packing, if it has one."""
        path, _, attribute = weight.name.rpartition(".")
        module, rank = self._model.get_submodule(path), len(weight.type.shape)
        is_experts = rank == 3 and getattr(getattr(module, "down_proj", None), "ndim", 0) == 3
        if not weight.sources or not (is_experts or (rank == 2 and attribute == "weight")):
            return weight
        transposed = _are_transposed(module) if is_experts else isinstance(module, Conv1D)
        sources = (*weight.sources, *_by_expert(weight, module, transposed)) if is_experts else weight.sources
        layer = self._layer(weight.name, module, is_experts)
        schemes = [self._rule(replace(layer, names=names)) for names in _names(path, sources)]
        if not any(schemes):
            return self._as_its_embedding(weight) if weight.tied and module is self._head else weight
        schemes = schemes[:1] if len(set(schemes)) == 1 else schemes
        if not is_experts and not self._is_certain(weight, module, transposed):
            schemes = [scheme and perhaps(scheme) for scheme in schemes]
        return replace(weight, sources=sources, packing=Packing(tuple(schemes), transposed))

    def _as_its_embedding(self, head: Weight) -> Weight:
        """A head that the config leaves alone, and that a load may have to read from its embedding."""
        table = self._model.get_input_embeddings()
        path = next(name for name, module in self._model.named_modules() if module is table)
        names = _names(path, tuple(each for each in head.tied if each not in head.sources) or head.tied)[0]
        scheme = self._rule(replace(self._layer(path, table, is_experts=False), names=names))
        return replace(head, packing=Packing((perhaps(scheme),))) if scheme else head

    def _layer(self, name: str, module: torch.nn.Module, is_experts: bool) -> Layer:
        classes = tuple(each.__name__ for each in type(module).__mro__)
        in_block = module in self._text and bool(_NUMBERED.search(name))
        if isinstance(module, torch.nn.Embedding):
            return Layer((), "embedding", classes, in_block)
        # Libraries take experts apart into linear layers, and a router may once have been one.
        classes += () if isinstance(module, Conv1D) else ("Linear",)
        if is_experts:
            return Layer((), "expert", classes, in_block)
        return Layer((), "head" if module is self._head else "linear", classes, in_block)

    def _is_certain(self, weight: Weight, module: torch.nn.Module, transposed: bool) -> bool:
        """Whether every library would have quantized this matrix, if its config says so."""
        if weight.tied or not isinstance(module, torch.nn.Linear | Conv1D):
            return False
        if any(
            re.search(each.replace("*", ".*"), weight.name)
            for each in float32_patterns(self._model, "float16")
        ):
            return False
        rows, columns = module.get_parameter("weight").shape
        outputs, inputs = (columns, rows) if transposed else (rows, columns)
        is_elsewhere = self._text_only and module not in self._text and module is not self._head
        return not is_elsewhere and (outputs >= _NARROW or outputs * 16 > inputs)


def _are_transposed(experts: torch.nn.Module) -> bool:
    """Whether a layer of experts keeps each matrix as `[in, out]`."""
    if hasattr(experts, "is_transposed"):
        return bool(experts.is_transposed)
    _, rows, columns = experts.get_parameter("down_proj").shape
    return hasattr(experts, "gate_up_proj") and experts.get_parameter("gate_up_proj").shape[1:] == (
        columns,
        2 * rows,
    )


def _by_expert(weight: Weight, experts: torch.nn.Module, transposed: bool) -> list[Source]:
    """Where a library has put the linear layers that it made of experts which transformers saves stacked."""
    if any(len(source_keys(each)) > 1 for each in weight.sources):
        return []
    count, rows, columns = experts.get_parameter(weight.name.rpartition(".")[2]).shape
    found: list[Source] = []
    for key in dict.fromkeys(source_keys(each)[0] for each in weight.sources):
        path, _, name = key.rpartition(".")
        if name == "weight" or not getattr(experts, "is_concatenated", True):
            continue
        stacks = tuple(
            Merge("stack", 0, tuple(f"{path}.{expert}.{part}.weight" for expert in range(count)))
            for part in (("gate_proj", "up_proj") if name == "gate_up_proj" else (name,))
        )
        whole = Merge("cat", 1, stacks) if len(stacks) > 1 else stacks[0]
        found.append(View("permute", (0, 2, 1), whole, (count, columns, rows)) if transposed else whole)
    return found


def _names(path: str, sources: tuple[Source, ...]) -> list[tuple[str, ...]]:
    """For each tensor that a weight is made of, the names that its module may be listed under."""
    spellings = [[key.rpartition(".")[0] for key in source_keys(each)] for each in sources]
    most = max(map(len, spellings))
    shared = (path, *[names[0] for names in spellings if len(names) == 1])
    parts = zip(*[names for names in spellings if len(names) == most], strict=True)
    return [tuple(dict.fromkeys((*names, *shared))) for names in parts]
