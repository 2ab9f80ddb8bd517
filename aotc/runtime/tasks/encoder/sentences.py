"""Reads a model's sentence-transformers files. Each setting in them is followed, or refused by name."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from aotc.errors import InputMismatch, UsageError
from aotc.hf.files import ModelFiles, is_inside
from aotc.runtime.tasks.encoder.sentence_modules import (
    BY_HAND,
    VECTOR_MODULES,
    Pooling,
    Settings,
    VectorFunction,
)

# Early releases named the transformer's settings after its architecture.
_ARCHITECTURES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_MODEL_SETTINGS = "config_sentence_transformers.json"


@dataclass(frozen=True)
class Sentences:
    """The steps before and after the transformer, for an embedding model or a cross-encoder."""

    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pooling: Pooling | None = None
    steps: tuple[VectorFunction, ...] = ()
    dimensions: int | None = None
    activation: VectorFunction | None = None

    def prompt(self, prompt: str | None, name: str | None) -> str:
        """What goes before each text: `prompt`, else the model's prompt of this name, else its default."""
        if prompt is not None and (name is not None or not isinstance(prompt, str)):
            raise InputMismatch("prompt must be a string, with no prompt_name", "pass one of the two")
        if name is not None and (not isinstance(name, str) or name not in self.prompts):
            raise InputMismatch(
                f"this model has no prompt named {name!r}",
                f"choose from {', '.join(self.prompts)}" if self.prompts else "pass the text as prompt",
            )
        if prompt is not None:
            return prompt
        return self.default_prompt if name is None else self.prompts[name]

    def pool(self, hidden: torch.Tensor, mask: torch.Tensor | None, prompt_length: int = 0) -> torch.Tensor:
        """A vector for each row of a batch that is padded on the right."""
        assert self.pooling is not None
        vectors = self.pooling(hidden, mask, prompt_length)
        for step in self.steps:
            vectors = step(vectors)
        return vectors[:, : self.dimensions]


class _ModuleEntry(NamedTuple):
    kind: str
    folder: str


def read_embedder(files: ModelFiles, takes_images: bool, device: torch.device) -> Sentences:
    """The steps of `embed`. With no modules.json, text is pooled as sentence-transformers would."""
    modules = _modules(files)
    if not modules:
        names = files.config.get("architectures") or [""]
        is_causal = str(names[0]).endswith("ForCausalLM") and files.config.get("is_causal", True)
        return Sentences(pooling=None if takes_images else Pooling(("lasttoken" if is_causal else "mean",)))
    model = Settings.read(files, _MODEL_SETTINGS)
    if model.values.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        raise model.refusal("model_type")
    _check_order(files, modules, ("Transformer", "Pooling"), tuple(VECTOR_MODULES))
    transformer = _transformer_settings(files)
    _check_transformer(transformer, "feature-extraction", "token_embeddings")
    _check_modality(transformer, takes_images, "last_hidden_state")
    return replace(
        _before_transformer(transformer, model),
        pooling=Pooling.read(files, modules[1].folder),
        steps=tuple(VECTOR_MODULES[kind](files, folder, device) for kind, folder in modules[2:]),
        dimensions=model.size("truncate_dim"),
    )


def read_cross_encoder(files: ModelFiles, takes_images: bool, dtype: str) -> Sentences:
    """The steps of `classify`. Earlier releases kept a cross-encoder's activation in config.json."""
    config = Settings(files.config, f"config.json of {files.name}")
    sentences, activation = Sentences(), None
    modules = _modules(files)
    model = Settings.read(files, _MODEL_SETTINGS) if modules else None
    if model and model.values.get("model_type") == "CrossEncoder":
        _check_order(files, modules, ("Transformer",), ())
        if model.values.get("keep_in_fp32_modules") and dtype != "float32":
            raise UsageError(model.refusal("keep_in_fp32_modules").message, "build it with --dtype float32")
        transformer = _transformer_settings(files)
        _check_transformer(transformer, "sequence-classification", "scores")
        _check_modality(transformer, takes_images, "logits")
        sentences, activation = _before_transformer(transformer, model), model.activation("activation_fn")
    activation = (
        activation
        or config.within("sentence_transformers").activation("activation_fn")
        or config.activation("sbert_ce_default_activation_function")
    )
    return replace(sentences, activation=activation)


def _modules(files: ModelFiles) -> list[_ModuleEntry]:
    listed = files.json("modules.json") or []
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise UsageError(f"modules.json of {files.name} is not a list of modules", "copy the model again")
    modules = []
    for each in listed:
        kind, folder = str(each.get("type")), each.get("path", "")
        if not is_inside(folder):
            raise UsageError(
                f"modules.json of {files.name} names {folder!r}, which is outside the model",
                "copy the model again",
            )
        # Another package's class keeps its whole name, as it may do something else under a familiar one.
        is_theirs = kind.startswith("sentence_transformers.")
        modules.append(_ModuleEntry(kind.rpartition(".")[2] if is_theirs else kind, folder))
    return modules


def _check_order(
    files: ModelFiles, modules: list[_ModuleEntry], first: tuple[str, ...], later: tuple[str, ...]
) -> None:
    for place, module in enumerate(modules):
        if module.kind not in (first[place : place + 1] or later):
            raise UsageError(
                f"module {place} in modules.json of {files.name} is a {module.kind}, "
                "which aotc does not run there",
                BY_HAND,
            )
    if len(modules) < len(first):
        raise UsageError(f"modules.json of {files.name} has no {first[len(modules)]} module", BY_HAND)
    if modules[0].folder not in ("", "."):
        raise UsageError(
            f"modules.json of {files.name} takes its transformer from {modules[0].folder}, not from the top",
            "load the model with sentence-transformers and call save_pretrained, which moves it there",
        )


def _transformer_settings(files: ModelFiles) -> Settings:
    for architecture in _ARCHITECTURES:
        settings = Settings.read(files, f"sentence_{architecture}_config.json")
        if settings.values:
            break
    return settings


def _check_transformer(settings: Settings, task: str, result: str) -> None:
    # Each of these has an older name and a newer one, and holds arguments for one of transformers' classes.
    arguments = {
        **dict.fromkeys(("tokenizer_args", "processor_kwargs"), ("trust_remote_code", "model_max_length")),
        **dict.fromkeys(
            ("model_args", "model_kwargs", "config_args", "config_kwargs"), ("trust_remote_code",)
        ),
    }
    # unpad_inputs only picks a kernel.
    followed = {"max_seq_length", "do_lower_case", "modality_config", "unpad_inputs", *arguments}
    settings.allow(followed, {"transformer_task": task, "module_output_name": result})
    for name, allowed in arguments.items():
        settings.within(name).allow(allowed)


def _check_modality(settings: Settings, takes_images: bool, output: str) -> None:
    """A model with the modality `message` has even plain text put in its chat template."""
    plain = {"method": "forward", "method_output_name": output}
    settings.within("modality_config").allow((), {"image" if takes_images else "text": plain})


def _before_transformer(transformer: Settings, model: Settings) -> Sentences:
    prompts = {name: text or "" for name, text in model.within("prompts").values.items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise model.refusal("prompts")
    if model.values.get("model_type") != "CrossEncoder":
        prompts = {"query": "", "document": ""} | prompts
    default = model.values.get("default_prompt_name")
    if default is not None and default not in list(prompts):
        raise UsageError(
            f"{model.where} sets default_prompt_name to {default!r:.80}, which is none of its prompts",
            "correct it, or copy the model again",
        )
    return Sentences(
        max_length=transformer.within("tokenizer_args").size("model_max_length")
        or transformer.within("processor_kwargs").size("model_max_length")
        or transformer.size("max_seq_length"),
        lower_case=bool(transformer.values.get("do_lower_case")),
        prompts=prompts,
        default_prompt="" if default is None else prompts[default],
    )
