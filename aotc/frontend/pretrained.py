"""Builds a Hugging Face model from its config: picks its family, traces it and hands it to the compiler."""

from dataclasses import asdict

from aotc.cache.manifest import Identity
from aotc.cache.source_digests import digest_sources
from aotc.compiler.build import TracedModel, build_bundle
from aotc.compiler.passes.repack import widened_weights
from aotc.errors import BuildError
from aotc.events import BuildSettings, Outcome
from aotc.families import CAUSAL_LM, family_of, task_of
from aotc.frontend.families.family import FamilyTrace, ModelSource, frontend_of
from aotc.frontend.hf.config_faults import naming_lines
from aotc.frontend.traced_files import traced_modules
from aotc.hf.auto_tokenizer import record_tokenizer
from aotc.hf.files import ModelFiles
from aotc.hf.identity import whole_config
from aotc.hf.quantized.config import method_of
from aotc.hf.remote_code import FLAG, offers_code
from aotc.hf.tokenizer_record import ATTACHMENT, tokenizer_digest
from aotc.platform.target import Target
from aotc.recipes.recipe import Recipe
from cache_store import Store

_PROVENANCE = ("_name_or_path", "transformers_version")


def build_pretrained(
    files: ModelFiles, recipe: Recipe, target: Target, store: Store, settings: BuildSettings
) -> Outcome:
    """Builds the bundle of one model, recipe and target."""
    return build_bundle(lambda: _trace(files, recipe, settings), recipe, target, store, settings)


def _trace(files: ModelFiles, recipe: Recipe, settings: BuildSettings) -> TracedModel:
    given = whole_config(files)
    if recipe.quantize and (method := method_of(given)):
        raise BuildError(
            f"{files.name} is quantized already, with {method}, and cannot take --quantize",
            "leave it out, or build the model's unquantized checkpoint",
        )
    settings.progress.stage(f"tracing {files.name}")
    # Imported here so that the compile workers start while transformers loads.
    from aotc.frontend.hf.remote_classes import ATTACH_INSTEAD, remote_classes
    from aotc.frontend.hf.tasks import class_name, detect_task
    from aotc.frontend.hf.weightless import read_config

    remote = remote_classes(files)
    config, saved = read_config(files, remote.config if remote else None)
    try:
        task = recipe.task or (task_of(CAUSAL_LM) if remote else detect_task(config))
        # Saving a model names its class in the config, so a checkpoint of this very model finds the bundle.
        saved["architectures"] = saved.get("architectures") or [
            remote.model.__name__ if remote else class_name(config, task)
        ]
        if remote and task != task_of(CAUSAL_LM):
            raise BuildError(f"its own code is built only to generate, not for {task}", "leave out --task")
        if refused := family_of(task).refused(asdict(recipe)):
            name = class_name(config, task)
            raise BuildError(f"{refused[0]} is for decoders, and {name} is not one", "leave it out")
        with naming_lines(files):
            source = ModelSource(config, files, task, remote.model if remote else None)
            traced = frontend_of(task).trace(source, recipe)
    except BuildError as error:
        raise BuildError(
            f"{files.name} ({config.model_type}) cannot be served: {error.message}",
            error.hint or ATTACH_INSTEAD,
        ) from error
    saved |= {name: value for name, value in given.items() if name not in files.config}
    # transformers imports the files of remote code from copies, under names that hold its folder's name.
    modules = [name for name in traced_modules(traced.code) if not name.startswith("transformers_modules.")]
    sources = digest_sources(modules) | (remote.sources if remote else {})
    tokenizer = "" if settings.dry_run else tokenizer_digest(files)
    identity = Identity("transformers", files.name, given, saved, dict(sorted(sources.items())), tokenizer)
    notes = [*traced.notes, *_widening(traced)]
    if offers_code(files) and not remote:
        notes = [*notes, f"this is transformers' {config.model_type}; the model's own code needs {FLAG}"]
    # What `aotc verify` makes an eager model from, when the model's files are not at hand.
    config_record = {name: value for name, value in saved.items() if name not in _PROVENANCE}
    record = record_tokenizer(files) if tokenizer else None
    report = {"notes": notes, "config": config_record}
    return TracedModel(identity, task, traced.ranks, report, {ATTACHMENT: record} if record else {})


def _widening(traced: FamilyTrace) -> list[str]:
    """A note on the quantized weights that will not stay packed, if there are any."""
    graphs = [graph for rank in traced.ranks for program in rank.values() for graph in program.graphs]
    names = list(dict.fromkeys(name for graph in graphs for name in widened_weights(graph)))
    return [f"a load widens {len(names)} of the quantized weights, such as {name}" for name in names[:1]]
