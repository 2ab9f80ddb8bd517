"""Builds a Hugging Face model from its config: picks its family, traces it and hands it to the compiler."""

from typing import Any

from aotc.bundle.errors import BuildError
from aotc.bundle.events import BuildOptions, Outcome
from aotc.bundle.manifest import Identity
from aotc.bundle.recipe import Recipe
from aotc.bundle.source import ModelFiles
from aotc.bundle.sources import digest_sources
from aotc.bundle.target import Target
from aotc.compiler.build import TracedModel, build_bundle
from aotc.models.traced_files import traced_modules
from cache_store import Store


def build_pretrained(
    files: ModelFiles, recipe: Recipe, target: Target, store: Store, options: BuildOptions
) -> Outcome:
    """Builds the bundle of one model, recipe and target."""
    return build_bundle(lambda: _trace(files, recipe, options), recipe, target, store, options)


def _trace(files: ModelFiles, recipe: Recipe, options: BuildOptions) -> TracedModel:
    options.progress.stage(f"tracing {files.name}")
    # Imported here so that the compile workers start while transformers loads.
    from aotc.models.decoder import trace_decoder
    from aotc.models.weightless import read_config

    config, saved = read_config(files)
    task = recipe.task or _task(config)
    try:
        if task != "generate":
            raise BuildError("only plain decoders are built from a config")
        traced = trace_decoder(config, recipe)
    except BuildError as error:
        raise BuildError(
            f"{files.name} ({config.model_type}) cannot be served: {error.message}",
            error.hint or "load it with transformers, then use aotc.build(model, ...) and aotc.attach(model)",
        ) from error
    identity = Identity(
        "transformers", files.name, files.config, saved, digest_sources(traced_modules(traced.code))
    )
    return TracedModel(identity, task, traced.ranks, {"notes": traced.notes})


def _task(config: Any) -> str:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as decoders

    architectures = config.architectures or [decoders.get(config.model_type)]
    return "generate" if architectures[0] in decoders.values() else "other"
