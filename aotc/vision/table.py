"""The table of vision architectures."""

import pkgutil

from aotc.errors import BuildError, Error
from aotc.ir import codec
from aotc.ir.specs.stored import StoredSpec
from aotc.vision.architecture import VisionArchitecture

# Each architecture's class, under the name that bundles store. A name never changes.
ARCHITECTURES = {
    "tiles": "aotc.vision.idefics3:Idefics3",
    "windows": "aotc.vision.qwen_vl:QwenVL",
}


def architectures() -> dict[str, type[VisionArchitecture]]:
    """Imports every architecture."""
    return {kind: pkgutil.resolve_name(path) for kind, path in ARCHITECTURES.items()}


def architecture_class(model_type: str) -> type[VisionArchitecture]:
    """The architecture of the models whose config has this `model_type`."""
    by_type = {name: cls for cls in architectures().values() for name in cls.processors}
    if model_type not in by_type:
        raise BuildError(f"aotc knows how {', '.join(by_type)} lay out their images, and no other model")
    return by_type[model_type]


def store_architecture(architecture: VisionArchitecture) -> StoredSpec:
    """An architecture's name and settings, as a bundle holds them."""
    kinds = {cls: kind for kind, cls in architectures().items()}
    return codec.store_spec(kinds[type(architecture)], architecture)


def read_architecture(stored: StoredSpec) -> VisionArchitecture:
    """What `store_architecture` was given. No other architecture is imported."""
    if stored.kind not in ARCHITECTURES:
        raise Error(f"this aotc does not know the vision architecture {stored.kind!r:.80}", "upgrade aotc")
    return codec.read_spec(stored, pkgutil.resolve_name(ARCHITECTURES[stored.kind]))
