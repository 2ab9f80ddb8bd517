"""Says which bundle a load would take, or why none matches, and loads nothing."""

from collections.abc import Mapping
from dataclasses import dataclass

from aotc.api.subjects import Pretrained, model_to_load
from aotc.cache.lookup import Lookup, look_up
from aotc.cache.manifest import Manifest
from aotc.cache.miss import build_command, failure, rebuild_command
from aotc.cache.query import find_bundle, load_query, local_hardware, one_build
from aotc.errors import Error
from aotc.platform import host
from aotc.platform.world import world_size
from aotc.recipes.options import Options
from cache_store import Store


@dataclass(frozen=True)
class Explanation:
    """A lookup, and the error that a load would raise. `rebuild` is a command, for an unchecked bundle."""

    lookup: Lookup
    error: Error | None
    rebuild: str | None

    @property
    def taken(self) -> Manifest | None:
        """The bundle that the load would take."""
        return None if self.error else self.lookup.matches[0]


def find_pretrained(
    store: Store,
    options: Mapping[str, object],
    recipe: str | None,
    device: str | None,
    key: str | None,
    digest: str | None,
    ranks: int = 1,
) -> tuple[Pretrained, Manifest]:
    """The Hugging Face model that `options` name, and its bundle for their `tp` and `pp`, else `ranks`."""
    wanted = one_build(options, recipe)
    model = Pretrained.open(wanted["model"])
    return model, find_bundle(store, model.query(wanted, device, ranks, key, digest), model.spec, recipe)


def explain_load(
    store: Store,
    options: Options,
    recipe: str | None,
    device: str | None,
    key: str | None,
    digest: str | None,
) -> Explanation:
    """What a load with these build options would find: on their target if they name one, or else here."""
    model = model_to_load(options["model"])
    hardware = (host.resolve_target(options["target"]),) if "target" in options else local_hardware(device)
    query = model.refine(load_query(model.identity(), options, hardware, world_size(), key, digest))
    lookup = look_up(store, query)
    if error := failure(store, lookup, build_command(store, lookup, model.spec, recipe)):
        return Explanation(lookup, error, None)
    best = lookup.matches[0]
    # A gate must not pass a bundle that the load would go on to refuse.
    if damage := store.verify(best.key):
        return Explanation(lookup, Error(damage[0].message, damage[0].hint), None)
    rebuild = None if best.checked else rebuild_command(store, best, model.spec, recipe)
    return Explanation(lookup, None, rebuild)
