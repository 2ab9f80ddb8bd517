"""The table of vision architectures."""

import pkgutil
from typing import TYPE_CHECKING

from aotc.errors import Error
from aotc.ir import codec
from aotc.ir.specs.stored import StoredSpec
from aotc.vision.architecture import VisionArchitecture

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Each architecture's class, under the name that bundles store. A name never changes.
ARCHITECTURES = {
    "tiles": "aotc.vision.idefics3:Idefics3",
    "windows": "aotc.vision.qwen_vl:QwenVL",
    "qwen3_vl": "aotc.vision.qwen3_vl:Qwen3VL",
    "llava": "aotc.vision.squares:Llava",
    "gemma3": "aotc.vision.squares:Gemma3",
    "pixtral": "aotc.vision.pixtral:Pixtral",
    "gemma4": "aotc.vision.gemma4:Gemma4",
}


def architectures() -> dict[str, type[VisionArchitecture]]:
    """Imports every architecture."""
    return {kind: pkgutil.resolve_name(path) for kind, path in ARCHITECTURES.items()}


def find_architecture(config: "PreTrainedConfig") -> VisionArchitecture | None:
    """The architecture of the model with this config, if aotc can compile its tower."""
    return next((cls.of(config) for cls in architectures().values() if cls.serves(config)), None)


def store_architecture(architecture: VisionArchitecture) -> StoredSpec:
    """An architecture's name and settings, as a bundle holds them."""
    kinds = {cls: kind for kind, cls in architectures().items()}
    return codec.store_spec(kinds[type(architecture)], architecture)


def read_architecture(stored: StoredSpec) -> VisionArchitecture:
    """What `store_architecture` was given. No other architecture is imported."""
    if stored.kind not in ARCHITECTURES:
        raise Error(f"this aotc does not know the vision architecture {stored.kind!r:.80}", "upgrade aotc")
    return codec.read_spec(stored, pkgutil.resolve_name(ARCHITECTURES[stored.kind]))
