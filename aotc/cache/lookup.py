"""Compares what a caller wants with the manifests in a cache, and takes the best bundle that serves."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

from aotc.cache.compiler_digest import build_versions, compiler_digest
from aotc.cache.manifest import Identity, Manifest, parse_manifest, read_manifest, scan_manifests
from aotc.cache.source_digests import changed_sources, model_sources
from aotc.errors import Error
from aotc.hf.config import ABSENT, changes, config_changes, significant
from aotc.hf.files import ModelFiles
from aotc.hf.identity import whole_config
from aotc.platform import host
from aotc.platform.packages import numbers, torch_build
from aotc.platform.target import Target
from aotc.recipes.options import Options
from aotc.recipes.recipe import Recipe
from cache_store import Store, StoredBundle

# A load that leaves one of these open will not guess between bundles that differ in it.
_CHANGES_RESULTS = ("dtype", "task")


@dataclass(frozen=True)
class Difference:
    """One reason why a bundle does not serve: a field, the bundle's value and the value that is wanted."""

    field: str
    built: object
    wanted: object


Compare: TypeAlias = Callable[[Identity], Iterable[Difference]]


@dataclass(frozen=True)
class Query:
    """What a load or a build needs of a bundle.

    `identity` is in its recorded form. `hardware` is what the code must run on, the preferred device first.
    A `building` query accepts only what building now would make. `key` is a key or its prefix. `compare`
    says how a live module, or a pretrained model's remote code, differs from what a bundle was traced from.
    `tokenizer` gives the digest of the model's tokenizer files, which it may have to fetch.
    """

    identity: Identity
    hardware: tuple[Target, ...]
    ranks: int = 1
    options: Options = field(default_factory=dict)
    building: bool = False
    key: str | None = None
    digest: str | None = None
    compare: Compare | None = None
    tokenizer: Callable[[], str] = lambda: ""


@dataclass(frozen=True)
class Lookup:
    """The bundles that serve a query, best first; the near ones that do not; and those not readable."""

    query: Query
    matches: list[Manifest]
    refused: list[tuple[Manifest, list[Difference]]]
    unreadable: list[Error]

    def undecided(self) -> dict[str, list[object]]:
        """The options, with their values, that the caller must give for the result to be certain."""
        rivals = [match for match in self.matches if match.target.device == self.matches[0].target.device]
        values = {name: {_built(match, name) for match in rivals} for name in _CHANGES_RESULTS}
        return {name: sorted(found, key=str) for name, found in values.items() if len(found) > 1}


def pretrained_identity(files: ModelFiles) -> Identity:
    """What is known of a Hugging Face model without transformers."""
    return Identity("transformers", files.name, significant(whole_config(files)), {}, {})


def build_query(identity: Identity, recipe: Recipe, target: Target) -> Query:
    """The query of a build that is about to start."""
    return Query(identity, (target,), recipe.ranks, asdict(recipe), building=True)


def is_for_model(stored: StoredBundle, files: ModelFiles) -> bool:
    """Whether a bundle was built for this model, whatever its recipe and target."""
    wanted = pretrained_identity(files)
    try:
        return not any(_model_differences(parse_manifest(stored).identity, wanted))
    except Error:
        return False


def differences(manifest: Manifest, query: Query) -> list[Difference]:
    """Every reason why this bundle does not serve this query. None means that it does."""
    found = [
        *_model_differences(manifest.identity, query.identity, query.compare),
        *_option_differences(manifest, query),
        *(_build_differences if query.building else _machine_differences)(manifest, query),
    ]
    if query.digest not in (None, manifest.digest):
        found.append(Difference("digest", manifest.digest, query.digest))
    # Sources are read from disk, so only for a bundle that would serve but for them.
    return found or [*_source_differences(manifest, query), *_tokenizer_differences(manifest, query)]


def look_up(store: Store, query: Query) -> Lookup:
    """Reads each manifest once, and nothing else of the cache."""
    if query.key is None:
        manifests, unreadable = scan_manifests(store)
    else:
        manifests, unreadable = [read_manifest(store, store.resolve(query.key))], []
    matches, refused = [], []
    for manifest in manifests:
        if query.key is None and not _related(manifest.identity, query.identity):
            continue
        if found := differences(manifest, query):
            refused.append((manifest, found))
        else:
            matches.append(manifest)
    source = _preferred_source(matches)
    tokenizer = query.tokenizer() if len({match.identity.tokenizer for match in matches}) > 1 else ""
    # Keys come sorted and the sorts are stable, so the lowest key wins a tie.
    matches.sort(key=lambda match: _merit(match, query, source, tokenizer), reverse=True)
    refused.sort(key=lambda near: _distance(near[0], near[1], query))
    return Lookup(query, matches, refused, unreadable)


def _related(built: Identity, wanted: Identity) -> bool:
    if built.kind != wanted.kind:
        return False
    field = "class" if wanted.kind == "module" else "model_type"
    same_type = field in wanted.given and built.given.get(field) == wanted.given[field]
    return same_type or built.name == wanted.name or built.given == wanted.given


def _built(manifest: Manifest, option: str) -> Any:
    return manifest.task if option == "task" else getattr(manifest.recipe, option)


def _model_differences(
    built: Identity, wanted: Identity, compare: Compare | None = None
) -> Iterator[Difference]:
    if built.kind != wanted.kind:
        yield Difference("kind", built.kind, wanted.kind)
    elif built.kind == "transformers":
        found = config_changes(built.given, built.saved, wanted.given)
        yield from (Difference(f"config.{name}", then, now) for name, then, now in found)
        if compare and not found:
            yield from compare(built)
    elif compare:
        yield from compare(built)
    else:
        yield from (Difference(*change) for change in changes(built.given, wanted.given))


def _option_differences(manifest: Manifest, query: Query) -> Iterator[Difference]:
    recipe = manifest.recipe
    if "tp" not in query.options and recipe.ranks != query.ranks:
        yield Difference("ranks", recipe.ranks, query.ranks)
    # Quantizing changes a model's answers, so it must be asked for: by the option, a key or a digest.
    if recipe.quantize and "quantize" not in query.options and not (query.key or query.digest):
        yield Difference("quantize", recipe.quantize, None)
    for name, wanted in query.options.items():
        built = getattr(recipe, name) if query.building else _built(manifest, name)
        # Attention is bound at load, and LoRA slots hold any adapter of a lower rank.
        serves = name == "attention" or (name == "lora_rank" and built >= wanted)
        if built != wanted and (query.building or not serves):
            yield Difference(name, built, wanted)


def _build_differences(manifest: Manifest, query: Query) -> Iterator[Difference]:
    (target,) = query.hardware
    if manifest.target != target:
        yield Difference("target", manifest.target.name, target.name)
    versions = build_versions(query.identity.kind, target)
    yield from (Difference(*change) for change in changes(manifest.versions, versions))


def _machine_differences(manifest: Manifest, query: Query) -> Iterator[Difference]:
    if not any(hardware.runs(manifest.target) for hardware in query.hardware):
        yield Difference("target", manifest.target.name, " or ".join(map(str, query.hardware)))
    for name, version in (("torch", torch_build().version), ("cuda", torch_build().cuda)):
        if manifest.versions.get(name) != version:
            yield Difference(name, manifest.versions.get(name), version)
    for name, least in manifest.requires.items():
        present = host.library(name)
        if present is None or numbers(present) < numbers(least):
            yield Difference(name, least, present)


def _source_differences(manifest: Manifest, query: Query) -> Iterator[Difference]:
    # A transformers model is its config: a load needs no transformers, of any version.
    if query.building or manifest.identity.kind == "module":
        for name, digest in changed_sources(manifest.identity.sources).items():
            if digest or query.building:
                built = manifest.identity.sources[name][:12]
                yield Difference(f"source of {name}", built, digest[:12] if digest else ABSENT)


def _tokenizer_differences(manifest: Manifest, query: Query) -> Iterator[Difference]:
    # A load works with any tokenizer, but starts fast only with the one that its bundle has a record of.
    if query.building and (wanted := query.tokenizer()) not in ("", manifest.identity.tokenizer):
        yield Difference("tokenizer", manifest.identity.tokenizer or ABSENT, wanted)


def _preferred_source(matches: list[Manifest]) -> str:
    """The digest of this aotc's source. It takes milliseconds, so only if the matches differ in theirs."""
    recorded = {match.versions["aotc_source"] for match in matches if "aotc_source" in match.versions}
    return compiler_digest() if len(recorded) > 1 else min(recorded, default="")


def _merit(
    manifest: Manifest, query: Query, source: str, tokenizer: str
) -> tuple[bool | int | str | tuple[int, ...], ...]:
    recipe = manifest.recipe
    return (
        bool(model_sources(manifest.identity.sources)),
        manifest.target.device == query.hardware[0].device,
        manifest.checked,
        numbers(manifest.versions.get("aotc", "")),
        manifest.versions.get("aotc_source") == source,
        numbers(manifest.versions.get("transformers", "")),
        manifest.target.name,  # Those that match are one GPU, or x86 levels, which sort by name.
        manifest.identity.example_calls,
        recipe.level,
        len(recipe.batch_sizes),
        -recipe.lora_rank,
        recipe.attention == query.options.get("attention"),
        manifest.identity.tokenizer == tokenizer,
        manifest.identity.given == query.identity.given,
    )


def _distance(
    manifest: Manifest, found: list[Difference], query: Query
) -> tuple[bool | int | str | tuple[int, ...], ...]:
    in_config = sum(difference.field.startswith("config.") for difference in found)
    return in_config, manifest.identity.name != query.identity.name, len(found)
