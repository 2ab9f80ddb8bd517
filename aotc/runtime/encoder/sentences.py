"""Makes one vector of a text's hidden states, as the model's sentence-transformers files say."""

from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import torch
from torch.nn import functional

from aotc.bundle.errors import UsageError
from aotc.bundle.plan import TensorType, Weight
from aotc.bundle.source import ModelFiles
from aotc.runtime.checkpoint import Checkpoint
from aotc.runtime.text import Tokenizer
from aotc.runtime.weights import checkpoint_reader

# Each pooling mode and its flag in older files, in the order in which their results are joined.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {"Identity": torch.clone, "Tanh": torch.tanh, "ReLU": torch.relu, "GELU": functional.gelu}
_BY_HAND = "call the model, and pool its last_hidden_state yourself"


class Sentences:
    """The steps before and after the transformer. With no modules.json, it is the mean of the tokens."""

    def __init__(self, files: ModelFiles, tokenizer: Tokenizer, device: torch.device) -> None:
        self._files, self._device = files, device
        settings = self._json("sentence_bert_config.json")
        self.max_length: int | None = settings.get("max_seq_length")
        self._lower = bool(settings.get("do_lower_case"))
        model = self._json("config_sentence_transformers.json")
        self._prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name"), "")
        is_causal = any(str(name).endswith("ForCausalLM") for name in files.config.get("architectures") or ())
        self._modes, self._skipped = ["lasttoken" if is_causal else "mean"], 0
        self._after: list[Callable[[torch.Tensor], torch.Tensor]] = []
        for kind, folder in self._modules():
            if kind == "Pooling":
                self._read_pooling(f"{folder}/config.json", tokenizer)
            elif kind == "Dense":
                self._after.append(self._dense(folder))
            elif kind == "Normalize":
                self._after.append(functional.normalize)
            elif kind != "Transformer":
                raise UsageError(f"{files.name} has a {kind} module, which embed does not run", _BY_HAND)

    def prepare(self, text: str) -> str:
        """`text` as the tokenizer should get it."""
        text = (self._prompt + text).strip()
        return text.lower() if self._lower else text

    def pool(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """A vector for each row of a batch that is padded on the right."""
        weights = mask.to(hidden.device, torch.float32, copy=True)
        weights[:, : self._skipped] = 0
        vectors = torch.cat([_pool(mode, hidden.float(), weights[..., None]) for mode in self._modes], 1)
        for step in self._after:
            vectors = step(vectors)
        return vectors

    def _modules(self) -> list[tuple[str, str]]:
        modules = self._files.json("modules.json") or []
        if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
            raise UsageError(f"the modules.json of {self._files.name} is not a list of modules", _BY_HAND)
        found = [(str(each.get("type")).rpartition(".")[2], str(each.get("path", ""))) for each in modules]
        for _, folder in found:
            if folder.startswith("/") or ".." in PurePosixPath(folder).parts:
                raise UsageError(
                    f"the modules.json of {self._files.name} names {folder!r}, which is outside the model",
                    "copy the model again",
                )
        return [(kind, folder or ".") for kind, folder in found]

    def _json(self, name: str, needed: bool = False) -> dict[str, Any]:
        found = self._files.json(name)
        if not isinstance(found, dict) and (needed or found is not None):
            raise UsageError(
                f"{name} of {self._files.name} is missing or not an object", "copy the model again"
            )
        return found or {}

    def _read_pooling(self, name: str, tokenizer: Tokenizer) -> None:
        config = self._json(name, needed=True)
        modes = config.get("pooling_mode") or [mode for mode, flag in _FLAGS.items() if config.get(flag)]
        self._modes = modes if isinstance(modes, list) else [modes]
        if not self._modes or not all(isinstance(mode, str) and mode in _FLAGS for mode in self._modes):
            raise UsageError(f"{name} of {self._files.name} names no pooling mode that aotc knows", _BY_HAND)
        if self._prompt and not config.get("include_prompt", True):
            self._skipped = len(tokenizer.encode(self.prepare(""))) - 1

    def _dense(self, folder: str) -> Callable[[torch.Tensor], torch.Tensor]:
        config = self._json(f"{folder}/config.json", needed=True)
        name = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        path = self._files.find(f"{folder}/model.safetensors")
        if name not in _ACTIVATIONS or path is None:
            problem = "has no model.safetensors" if path is None else f"uses {name}, which embed does not run"
            raise UsageError(f"{folder} of {self._files.name} {problem}", _BY_HAND)
        read = checkpoint_reader(Checkpoint.from_files([path], str(path)), {})

        def tensor(key: str, *sizes: str) -> torch.Tensor:
            type = TensorType(tuple(config.get(size, 0) for size in sizes), "float32")
            return read(Weight(key, type, (key,))).to(self._device, torch.float32)

        weight = tensor("linear.weight", "out_features", "in_features")
        bias = tensor("linear.bias", "out_features") if config.get("bias", True) else None
        return lambda vectors: _ACTIVATIONS[name](functional.linear(vectors, weight, bias))


def _pool(mode: str, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    places = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)[:, None]
    if mode == "cls":
        return hidden[:, 0]
    if mode == "lasttoken":
        return hidden.take_along_dim((mask * places).argmax(1, keepdim=True), 1)[:, 0]
    if mode == "max":
        return hidden.masked_fill(mask == 0, -1e9).amax(1)
    weights = mask * places if mode == "weightedmean" else mask
    total = weights.sum(1).clamp(min=1e-9)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
