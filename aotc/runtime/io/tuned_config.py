"""Checks that the config beside other weights describes the model that a bundle computes."""

import json
from typing import Any

from aotc.cache.manifest import Manifest
from aotc.cache.remote_sources import has_remote_code
from aotc.errors import UsageError
from aotc.families import family_of
from aotc.hf.as_folder import as_folder
from aotc.hf.config import ABSENT, ConfigChange, changes, is_for_generation, significant
from aotc.hf.files import ModelFiles
from aotc.hf.quantized.config import FIELD, method_of, with_quantization
from aotc.runtime.io.processors import processor_class


def check_same_model(manifest: Manifest, files: ModelFiles, tuned: ModelFiles) -> None:
    """Raises if the config of `tuned` contradicts that of `files`, for which the bundle was built."""
    if not tuned.find("config.json"):
        return

    def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> list[ConfigChange]:
        return [change for change in changes(ours, theirs) if not _is_harmless(change.field, manifest)]

    def contradiction(name: str, built: object, wanted: object) -> UsageError:
        return UsageError(
            f"the config.json of {tuned.spec} has {name} = {wanted!r:.80}, "
            f"and the bundle of {files.name} was built with {built!r:.80}",
            "build that model, and load it by its own name",
        )

    def gaps(ours: dict[str, Any], theirs: dict[str, Any]) -> list[ConfigChange]:
        """The fields that only one of the two has, once it is known that they agree on the others."""
        found = differences(ours, theirs)
        for name, built, wanted in found:
            if ABSENT not in (built, wanted):
                raise contradiction(name, built, wanted)
        return found

    given, theirs = (significant(with_quantization(each.config, each)) for each in (files, tuned))
    saved = manifest.identity.saved
    if method_of(given) != method_of(theirs):
        raise UsageError(
            f"{tuned.spec} is {_form(theirs)}, "
            f"and the bundle of {files.name} is for weights that are {_form(given)}",
            "build that model, and load it by its own name",
        )
    for name, built, wanted in changes(given.get(FIELD), theirs.get(FIELD), FIELD):
        raise contradiction(name, built, wanted)
    adds = any(built is ABSENT and wanted is not None for _, built, wanted in gaps(saved | given, theirs))
    lacks = all(
        any(wanted is ABSENT for _, _, wanted in differences(form, theirs)) for form in (given, saved)
    )
    # Only transformers knows a field's default, or that `rope_scaling` is another name of `rope_parameters`.
    if (adds or lacks) and not has_remote_code(manifest):
        gaps(saved, significant(with_quantization(_as_saved(tuned), tuned)))


def _form(config: dict[str, Any]) -> str:
    return f"quantized with {method}" if (method := method_of(config)) else "not quantized"


def _as_saved(tuned: ModelFiles) -> dict[str, Any]:
    auto_config = processor_class("auto.configuration_auto.AutoConfig")
    with as_folder(tuned, ()) as folder:
        try:
            return json.loads(auto_config.from_pretrained(folder, trust_remote_code=False).to_json_string())
        except Exception as error:  # transformers raises whatever a config's class does
            cause = " ".join(str(error).split())[:200]
            raise UsageError(
                f"transformers cannot read the config.json of {tuned.spec}: {cause}",
                "mend it, or take it away to use the settings of the model that was built",
            ) from error


def _is_harmless(path: str, manifest: Manifest) -> bool:
    """Whether a fine-tune may change this field of its config and still compute as its base does."""
    field = path.rpartition(".")[2]
    is_for_training = field == "problem_type" or field.endswith(
        ("dropout", "dropout_prob", "dropout_rate", "pdrop")
    )
    # A checkpoint may have been saved with another head, and a decoder is given no padding.
    is_unused = field == "architectures" or (field == "pad_token_id" and not family_of(manifest.task).padded)
    return is_for_training or is_unused or is_for_generation(path, manifest.identity.saved)
