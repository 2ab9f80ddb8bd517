"""Compares a bundle's results with the eager model's, and each of its artifacts with its steps."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import torch

from aotc import api
from aotc.api.subjects import Live, name_model
from aotc.api.verify.compare_pieces import Comparison, audit, distance, tolerance_for
from aotc.api.verify.compare_text import check_tokenizer, prompt_distance
from aotc.cache.location import open_store
from aotc.cache.manifest import Manifest, read_manifest
from aotc.errors import Error, UsageError
from aotc.families import family_of
from aotc.frontend.families.family import frontend_of
from aotc.frontend.families.samples import ModelPair, SampleInputs, SamplePrompt
from aotc.hf.auto_tokenizer import make_tokenizer, quiet
from aotc.hf.files import ModelFiles, open_model
from aotc.hf.quantized.config import FIELD, method_of
from aotc.hf.tokenizer_record import has_tokenizer
from aotc.modules.containers import map_tensors
from aotc.quant.format import find_format

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# How much further it may be from code that rounds its activations, as its checkpoint asks.
_FP8_ACTIVATIONS = 0.1


class Agreement(TypedDict):
    """The largest distance from the eager model's results, and what was compared. A rank sends it as JSON."""

    distance: float
    random_weights: bool
    on_text: bool


def compare(cache_dir: str, key: str, model: str | None, trusted: bool) -> Agreement:
    """Runs this rank's part of a bundle beside the eager model. Raises if a result or a piece differs.

    With no `model`, the eager model is made from the config in the manifest, with random weights.
    If `trusted`, it is made by the model's remote code.
    """
    manifest = read_manifest(open_store(cache_dir), key)
    tolerance = tolerance_for(manifest.recipe.dtype, manifest.target.device)
    with audit() as pieces, torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if manifest.identity.kind == "module":
            distances = _module_distances(manifest, cache_dir, model)
        else:
            distances = _pretrained_distances(manifest, cache_dir, model, trusted)
        what, worst = max(distances, key=lambda pair: pair[1])
    limits = {False: tolerance, True: tolerance + _FP8_ACTIVATIONS}
    if faulty := next((each for each in pieces if each.distance > limits[each.may_round]), None):
        raise Error(_blame(faulty), "build with --dump DIR to see its code, or with -O0 to do without it")
    quantize = manifest.recipe.quantize
    tolerance = limits[any(each.may_round for each in pieces)]
    if worst > tolerance + (find_format(quantize).tolerance if quantize else 0):
        raise Error(
            f"{what} differs from the eager model's by {worst:.2g}, but every piece agrees with its steps",
            "build with -O0 and --dtype float32 to tell rounding from a fault in the trace or a cut",
        )
    if model is None or manifest.identity.kind == "module":
        return Agreement(distance=worst, random_weights=model is None, on_text=False)
    files = open_model(model)
    return Agreement(distance=worst, random_weights=not _has_weights(files), on_text=_has_text(files))


def _has_weights(files: ModelFiles) -> bool:
    return not isinstance(files.place, Path) or any(files.place.glob("*.safetensors*"))


def _has_text(files: ModelFiles) -> bool:
    return _has_weights(files) and has_tokenizer(files)


def _blame(faulty: Comparison) -> str:
    span = " to ".join(dict.fromkeys((*faulty.modules[:1], *faulty.modules[-1:])))
    return (
        f"the first piece that differs is {faulty.piece[:8]} of {faulty.program}{span and f' ({span})'}: "
        f"{faulty.file} is {faulty.distance:.2g} from the result of torch's own kernels"
    )


def _pretrained_distances(
    manifest: Manifest, cache_dir: str, name: str | None, trusted: bool
) -> Iterator[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as folder, quiet(), _no_progress_bars():
        if name is None:
            (Path(folder) / "config.json").write_text(json.dumps(manifest.report["config"]))
        files = open_model(name or folder, trusted)
        is_saved = _has_weights(files)
        # Samples may start alike, and each must be computed whole.
        is_decoder = "prefix_caching" in family_of(manifest.task).options
        load = partial(
            api.load, name or folder, cache_dir=cache_dir, key=manifest.key, prefix_caching=not is_decoder
        )
        if method_of(manifest.identity.given):
            model = load(weights=None if is_saved else "random")
            eager = _widened_model(files, manifest, is_saved, model.device)
        else:
            eager = _eager_model(files, manifest.task, is_saved)
            model = load(weights=None if is_saved else _saved(eager, Path(folder) / "weights"))
        eager.to(model.device)
        pair = ModelPair(model, eager, make_tokenizer(files) if _has_text(files) else None, files)
        check_tokenizer(pair)
        for sample in frontend_of(manifest.task).samples(pair):
            if isinstance(sample, SampleInputs):
                yield from _output_distances(pair, sample)
            elif isinstance(sample, SamplePrompt):
                yield prompt_distance(pair, sample)
            else:
                yield sample.what, distance(sample.actual, sample.expected)


def _output_distances(pair: ModelPair, sample: SampleInputs) -> Iterator[tuple[str, float]]:
    tensors = {name: tensor.to(pair.loaded.device) for name, tensor in sample.tensors.items()}
    actual, expected = pair.loaded(**tensors), pair.eager(**tensors)
    shape = list(next(iter(tensors.values())).shape)
    for name in actual:
        if name in expected:
            yield f"{name} for a call of shape {shape}", distance(actual[name], expected[name])


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    from transformers import logging

    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            logging.enable_progress_bar()


def _model_class(files: ModelFiles, task: str) -> "tuple[type[PreTrainedModel], PreTrainedConfig]":
    import transformers

    from aotc.frontend.hf.remote_classes import remote_classes
    from aotc.frontend.hf.tasks import class_name
    from aotc.frontend.hf.weightless import read_config

    remote = remote_classes(files)
    config, _ = read_config(files, remote.config if remote else None)
    return remote.model if remote else getattr(transformers, class_name(config, task)), config


def _eager_model(files: ModelFiles, task: str, is_saved: bool) -> "PreTrainedModel":
    import transformers

    cls, config = _model_class(files, task)
    vars(config).pop(FIELD, None)
    # A decoder's other attention functions leave out logit caps and sinks.
    options: dict[str, object] = {"attn_implementation": "eager", "dtype": torch.float32}
    # The grouped kernel for experts takes only some widths.
    options["experts_implementation"] = "eager"
    if not is_saved:
        return cls._from_config(config, **options).eval()
    if settings := files.json("generation_config.json"):
        options["generation_config"] = transformers.GenerationConfig.from_dict(settings)
    folder = files.checkpoint()[0].parent
    return cls.from_pretrained(
        folder, config=config, use_safetensors=True, trust_remote_code=False, **options
    ).eval()


def _widened_model(
    files: ModelFiles, manifest: Manifest, is_saved: bool, device: torch.device
) -> "PreTrainedModel":
    """The eager model of a quantized checkpoint, which transformers may not be able to read here."""
    import transformers

    from aotc.api.verify.widened import fill_widened
    from aotc.frontend.hf.weightless import instantiate
    from aotc.runtime.weights.checkpoint import Checkpoint

    eager = _eager_model(files, manifest.task, is_saved=False)
    # Random weights depend on their dtype.
    weightless = instantiate(
        *_model_class(files, manifest.task), "float32" if is_saved else manifest.recipe.dtype
    )
    checkpoint = Checkpoint.from_files(files.checkpoint(), files.spec) if is_saved else None
    fill_widened(eager, weightless, checkpoint, device)
    if settings := files.json("generation_config.json"):
        eager.generation_config = transformers.GenerationConfig.from_dict(settings)
    if adapter := files.find("adapter_config.json"):
        eager.load_adapter(str(adapter.parent))
    return eager


def _saved(eager: "PreTrainedModel", folder: Path) -> Path:
    eager.save_pretrained(folder)
    return folder


def _module_distances(manifest: Manifest, cache_dir: str, name: str | None) -> Iterator[tuple[str, float]]:
    module = name_model(name) if name else None
    if not isinstance(module, Live):
        raise UsageError(f"{manifest.identity.name} is a module of your own", "pass --model file.py:func")
    # Copies, because a forward may change its arguments and its buffers.
    calls = [(call.args, call.kwargs) for call in module.subject.calls]
    eager, eager_calls = copy.deepcopy((module.model, calls))
    model = api.load(module.model, cache_dir=cache_dir, key=manifest.key)
    for number, (args, kwargs) in enumerate(calls):
        eager_args, eager_kwargs = eager_calls[number]
        actual, expected = _tensors(model(*args, **kwargs)), _tensors(eager(*eager_args, **eager_kwargs))
        worst = max(map(distance, actual, expected), default=0) if len(actual) == len(expected) else torch.inf
        yield f"the result of example call {number + 1}", worst


def _tensors(value: object) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(value, found.append)
    return found
