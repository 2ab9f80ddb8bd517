"""What aotc adds to the store's transfers, which know nothing of models."""

from aotc.cache.lookup import is_for_model
from aotc.cache.manifest import parse_manifest
from aotc.errors import CacheMiss, Error
from aotc.hf.files import open_model
from aotc.modules.factory import Factory, as_factory
from cache_store import StoredBundle
from cache_store.pull import Choose


def model_chooser(model: str) -> Choose:
    """A filter for `pull` that keeps the bundles of `model`, and raises CacheMiss if there are none."""
    named = as_factory(model) or open_model(model)

    def is_wanted(bundle: StoredBundle) -> bool:
        if isinstance(named, Factory):
            # A module goes by the name that it was built under, so none of its code has to be here or run.
            return model_and_target(bundle)[0] == named.name
        return is_for_model(bundle, named)

    def choose(bundles: list[StoredBundle]) -> list[StoredBundle]:
        if chosen := list(filter(is_wanted, bundles)):
            return chosen
        count = "1 bundle" if len(bundles) == 1 else f"{len(bundles)} bundles"
        raise CacheMiss(
            f"the remote holds {count}, and none is for {named.name}",
            "check the model and the URL, or build that model and push its bundle",
        )

    return choose


def model_and_target(bundle: StoredBundle) -> tuple[str, str]:
    """The names of a bundle's model and target."""
    try:
        manifest = parse_manifest(bundle)
    except Error:  # another release's bundles can be shipped all the same
        return "?", "?"
    return manifest.identity.name, manifest.target.name
