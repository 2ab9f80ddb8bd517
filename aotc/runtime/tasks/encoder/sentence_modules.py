"""Runs the sentence-transformers modules that follow a transformer: pooling, and steps on the vector."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.nn import functional

from aotc.errors import UsageError
from aotc.hf.files import ModelFiles
from aotc.ir.plan import TensorType, Weight
from aotc.runtime.weights.checkpoint import Checkpoint
from aotc.runtime.weights.reading import plain_weight

VectorFunction: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
BY_HAND = (
    "call the model on its tokenizer's output and finish the result yourself, or use sentence-transformers"
)
# Each pooling mode and its flag in older files, in the order in which their results are joined.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


class Settings:
    """One of the JSON files that sentence-transformers saves, or an object within it."""

    def __init__(self, values: object, where: str) -> None:
        if not isinstance(values, dict):
            raise UsageError(f"{where} is missing or not an object", "copy the model again")
        self.values: dict[str, Any] = values
        self.where = where

    @classmethod
    def read(cls, files: ModelFiles, name: str, needed: bool = False) -> "Settings":
        """The settings in the model's file of this name. One that is not `needed` may be absent."""
        found = files.json(name)
        return cls({} if found is None and not needed else found, f"{name} of {files.name}")

    def within(self, name: str) -> "Settings":
        """The settings in the object `name`."""
        return Settings(self.values.get(name) or {}, f"{name} in {self.where}")

    def size(self, name: str) -> int | None:
        """A setting that is a count, if it is set."""
        value = self.values.get(name)
        if value is not None and (type(value) is not int or value < 1):
            raise UsageError(f"{self.where} sets {name} to {value!r:.80}", "give a whole number from 1 up")
        return value

    def allow(self, names: Collection[str], only: Mapping[str, object] | None = None) -> None:
        """Refuses whatever is set but `names`, and the names in `only` unless they have the value there."""
        for name, value in self.values.items():
            if name not in names and value not in (None, {}, (only or {}).get(name)):
                raise self.refusal(name)

    def refusal(self, name: str) -> UsageError:
        """The error for a setting that aotc does not follow."""
        return UsageError(
            f"{self.where} sets {name} to {self.values[name]!r:.120}, which aotc does not follow", BY_HAND
        )

    def activation(self, name: str) -> VectorFunction | None:
        """The activation that a setting names, if it is set: one of torch.nn's that has no weights."""
        path = self.values.get(name)
        if path is None:
            return None
        kind = str(path).rpartition(".")[2]
        known = {*torch.nn.modules.activation.__all__, "Identity"} - {
            "MultiheadAttention",
            "PReLU",
            "Threshold",
        }
        if not str(path).startswith("torch.") or kind not in known:
            raise self.refusal(name)
        return getattr(torch.nn, kind)().eval()


@dataclass(frozen=True)
class Pooling:
    """Makes one vector of a text's hidden states, with each of `modes` in turn."""

    modes: tuple[str, ...]
    include_prompt: bool = True

    @classmethod
    def read(cls, files: ModelFiles, folder: str) -> "Pooling":
        """The module that was saved in `folder`."""
        settings = Settings.read(files, f"{folder}/config.json", needed=True)
        sizes = ("embedding_dimension", "word_embedding_dimension")
        settings.allow({"pooling_mode", "include_prompt", *sizes, *_FLAGS.values()})
        flagged = [mode for mode, flag in _FLAGS.items() if settings.values.get(flag)]
        named = settings.values.get("pooling_mode") or flagged or "mean"
        modes = tuple(named) if isinstance(named, list) else (named,)
        if not all(isinstance(mode, str) and mode in _FLAGS for mode in modes):
            raise settings.refusal("pooling_mode")
        return cls(modes, bool(settings.values.get("include_prompt", True)))

    def __call__(self, hidden: torch.Tensor, mask: torch.Tensor | None, prompt_length: int) -> torch.Tensor:
        """A vector for each row of a batch that is padded on the right."""
        weights = torch.ones(hidden.shape[:2]) if mask is None else mask
        weights = weights.to(hidden.device, torch.float32, copy=True)
        if not self.include_prompt:
            weights[:, :prompt_length] = 0
        return torch.cat([_pool(mode, hidden.float(), weights[..., None]) for mode in self.modes], 1)


def _pool(mode: str, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    places = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)[:, None]
    if mode == "cls":
        return hidden.take_along_dim(mask.argmax(1, keepdim=True), 1)[:, 0]
    if mode == "lasttoken":
        return (hidden * mask).take_along_dim((mask * places).argmax(1, keepdim=True), 1)[:, 0]
    if mode == "max":
        return hidden.masked_fill(mask == 0, -torch.inf).amax(1)
    weights = mask * places if mode == "weightedmean" else mask
    total = weights.sum(1).clamp(min=1e-9)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _dense(files: ModelFiles, folder: str, device: torch.device) -> VectorFunction:
    settings = Settings.read(files, f"{folder}/config.json", needed=True)
    settings.allow(
        {"in_features", "out_features", "bias", "activation_function", "use_residual"}, _ON_THE_VECTOR
    )
    activation = settings.activation("activation_function") or torch.tanh
    read = _reader(files, folder, device)
    rows, columns = settings.size("out_features") or 0, settings.size("in_features") or 0
    weight = read("linear.weight", rows, columns)
    bias = read("linear.bias", rows) if settings.values.get("bias", True) else None
    has_residual = settings.values.get("use_residual")
    projection = read("residual.weight", rows, columns) if has_residual and rows != columns else None

    def dense(vectors: torch.Tensor) -> torch.Tensor:
        result = activation(functional.linear(vectors, weight, bias))
        if not has_residual:
            return result
        return result + (vectors if projection is None else functional.linear(vectors, projection))

    return dense


def _layer_norm(files: ModelFiles, folder: str, device: torch.device) -> VectorFunction:
    settings = Settings.read(files, f"{folder}/config.json", needed=True)
    settings.allow({"dimension"})
    read, size = _reader(files, folder, device), settings.size("dimension") or 0
    weight, bias = read("norm.weight", size), read("norm.bias", size)
    return lambda vectors: functional.layer_norm(vectors, (size,), weight, bias)


def _normalize(files: ModelFiles, folder: str, device: torch.device) -> VectorFunction:
    if folder:  # In the model's own folder, config.json is the transformer's.
        Settings.read(files, f"{folder}/config.json").allow((), _ON_THE_VECTOR)
    return functional.normalize


def _dropout(files: ModelFiles, folder: str, device: torch.device) -> VectorFunction:
    return lambda vectors: vectors


def _reader(files: ModelFiles, folder: str, device: torch.device) -> Callable[..., torch.Tensor]:
    """Reads a tensor of a module's, given its name and its sizes."""
    path = files.find(f"{folder}/model.safetensors")
    if path is None:
        raise UsageError(
            f"{folder} of {files.name} has no model.safetensors, and aotc does not read pickles",
            "load the model with sentence-transformers and call save_pretrained, which writes safetensors",
        )
    checkpoint = Checkpoint.from_files([path], str(path))

    def tensor(key: str, *sizes: int) -> torch.Tensor:
        weight = Weight(key, TensorType(sizes, "float32"), (key,))
        return plain_weight(checkpoint, weight, {}).to(device, torch.float32, copy=True)

    return tensor


# What reads each module that may follow the pooling, from the folder in which it was saved.
VECTOR_MODULES = {"Dense": _dense, "LayerNorm": _layer_norm, "Normalize": _normalize, "Dropout": _dropout}
