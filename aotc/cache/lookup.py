"""Compares what a caller wants with the manifests in a cache, and takes the best bundle that serves."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from aotc.cache.compiler_digest import build_versions, compiler_digest
from aotc.cache.manifest import Identity, Manifest, parse_manifest, read_manifest, scan_manifests
from aotc.cache.source_digests import changed_sources, model_sources
from aotc.errors import Error
from aotc.hf.config import ABSENT, changes, config_changes, significant
from aotc.hf.files import ModelFiles
from aotc.hf.image_size import config_with_image_size
from aotc.platform import host
from aotc.platform.packages import numbers, torch_build
from aotc.platform.target import Target
from aotc.recipes.options import Choices
from aotc.recipes.recipe import Recipe
from cache_store import Store, StoredBundle

# A load that leaves one of these open will not guess between bundles that differ in it.
_CHANGES_RESULTS = ("dtype", "task")


@dataclass(frozen=True)
class Difference:
    """One reason why a bundle does not serve: a field, the bundle's value and the value that is wanted."""

    field: str
    built: Any
    wanted: Any


@dataclass(frozen=True)
class Query:
    """What a load or a build needs of a bundle.

    `identity` is in its recorded form. `hardware` is what the code must run on, the preferred device first.
    A `building` request accepts only what building now would make. `key` is a key or its prefix. `compare`
    says how a live module, or a pretrained model's own code, differs from what a bundle was traced from.
    `tokenizer` gives the digest of the model's tokenizer files, which it may have to fetch.
    """

    identity: Identity
    hardware: tuple[Target, ...]
    ranks: int = 1
    choices: Choices = field(default_factory=dict)
    building: bool = False
    key: str | None = None
    digest: str | None = None
    compare: Callable[[Identity], Iterable[Difference]] | None = None
    tokenizer: Callable[[], str] = lambda: ""


@dataclass(frozen=True)
class Lookup:
    """The bundles that serve a request, best first; the near ones that do not; and those not readable."""

    request: Query
    matches: list[Manifest]
    refused: list[tuple[Manifest, list[Difference]]]
    unreadable: list[Error]

    def undecided(self) -> dict[str, list[Any]]:
        """The choices, with their values, that the caller must make for the result to be certain."""
        rivals = [match for match in self.matches if match.target.device == self.matches[0].target.device]
        values = {name: {_built(match, name) for match in rivals} for name in _CHANGES_RESULTS}
        return {name: sorted(found, key=str) for name, found in values.items() if len(found) > 1}


def pretrained_identity(files: ModelFiles) -> Identity:
    """What is known of a Hugging Face model without transformers."""
    return Identity("transformers", files.name, significant(config_with_image_size(files)), {}, {})


def build_request(identity: Identity, recipe: Recipe, target: Target) -> Query:
    """The request of a build that is about to start."""
    return Query(identity, (target,), recipe.ranks, asdict(recipe), building=True)


def is_for_model(stored: StoredBundle, files: ModelFiles) -> bool:
    """Whether a bundle was built for this model, whatever its recipe and target."""
    wanted = pretrained_identity(files)
    try:
        return not any(_model_differences(parse_manifest(stored).identity, wanted))
    except Error:
        return False


def differences(manifest: Manifest, request: Query) -> list[Difference]:
    """Every reason why this bundle does not serve this request. None means that it does."""
    found = [
        *_model_differences(manifest.identity, request.identity, request.compare),
        *_choice_differences(manifest, request),
        *(_build_differences if request.building else _machine_differences)(manifest, request),
    ]
    if request.digest not in (None, manifest.digest):
        found.append(Difference("digest", manifest.digest, request.digest))
    # Sources are read from disk, so only for a bundle that would serve but for them.
    return found or [*_source_differences(manifest, request), *_tokenizer_differences(manifest, request)]


def look_up(store: Store, request: Query) -> Lookup:
    """Reads each manifest once, and nothing else of the cache."""
    if request.key is None:
        manifests, unreadable = scan_manifests(store)
    else:
        manifests, unreadable = [read_manifest(store, store.resolve(request.key))], []
    matches, refused = [], []
    for manifest in manifests:
        if request.key is None and not _related(manifest.identity, request.identity):
            continue
        if found := differences(manifest, request):
            refused.append((manifest, found))
        else:
            matches.append(manifest)
    source = _preferred_source(matches)
    tokenizer = request.tokenizer() if len({match.identity.tokenizer for match in matches}) > 1 else ""
    # Keys come sorted and the sorts are stable, so the lowest key wins a tie.
    matches.sort(key=lambda match: _merit(match, request, source, tokenizer), reverse=True)
    refused.sort(key=lambda near: _distance(near[0], near[1], request))
    return Lookup(request, matches, refused, unreadable)


def _related(built: Identity, wanted: Identity) -> bool:
    if built.kind != wanted.kind:
        return False
    field = "class" if wanted.kind == "module" else "model_type"
    same_type = field in wanted.given and built.given.get(field) == wanted.given[field]
    return same_type or built.name == wanted.name or built.given == wanted.given


def _built(manifest: Manifest, choice: str) -> Any:
    return manifest.task if choice == "task" else getattr(manifest.recipe, choice)


def _model_differences(built: Identity, wanted: Identity, compare: Any = None) -> Iterator[Difference]:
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


def _choice_differences(manifest: Manifest, request: Query) -> Iterator[Difference]:
    recipe = manifest.recipe
    if "tp" not in request.choices and recipe.ranks != request.ranks:
        yield Difference("ranks", recipe.ranks, request.ranks)
    # Quantizing changes a model's answers, so it takes the choice, or the bundle's own key or digest.
    if recipe.quantize and "quantize" not in request.choices and not (request.key or request.digest):
        yield Difference("quantize", recipe.quantize, None)
    for name, wanted in request.choices.items():
        built = getattr(recipe, name) if request.building else _built(manifest, name)
        # Attention is bound at load, and room for an adapter holds any smaller one.
        serves = name == "attention" or (name == "lora_rank" and built >= wanted)
        if built != wanted and (request.building or not serves):
            yield Difference(name, built, wanted)


def _build_differences(manifest: Manifest, request: Query) -> Iterator[Difference]:
    (target,) = request.hardware
    if manifest.target != target:
        yield Difference("target", manifest.target.name, target.name)
    versions = build_versions(request.identity.kind, target)
    yield from (Difference(*change) for change in changes(manifest.versions, versions))


def _machine_differences(manifest: Manifest, request: Query) -> Iterator[Difference]:
    if not any(hardware.runs(manifest.target) for hardware in request.hardware):
        yield Difference("target", manifest.target.name, " or ".join(map(str, request.hardware)))
    for name, version in (("torch", torch_build().version), ("cuda", torch_build().cuda)):
        if manifest.versions.get(name) != version:
            yield Difference(name, manifest.versions.get(name), version)
    for name, least in manifest.requires.items():
        present = host.library(name)
        if present is None or numbers(present) < numbers(least):
            yield Difference(name, least, present)


def _source_differences(manifest: Manifest, request: Query) -> Iterator[Difference]:
    # A transformers model is its config: a load needs no transformers, of any version.
    if request.building or manifest.identity.kind == "module":
        for name, digest in changed_sources(manifest.identity.sources).items():
            if digest or request.building:
                built = manifest.identity.sources[name][:12]
                yield Difference(f"source of {name}", built, digest[:12] if digest else ABSENT)


def _tokenizer_differences(manifest: Manifest, request: Query) -> Iterator[Difference]:
    # A load works with any tokenizer, but starts fast only with the one that its bundle has a record of.
    if request.building and (wanted := request.tokenizer()) not in ("", manifest.identity.tokenizer):
        yield Difference("tokenizer", manifest.identity.tokenizer or ABSENT, wanted)


def _preferred_source(matches: list[Manifest]) -> str:
    """This aotc's own source. Digesting it takes milliseconds, so that is left out if there is no choice."""
    recorded = {match.versions["aotc_source"] for match in matches if "aotc_source" in match.versions}
    return compiler_digest() if len(recorded) > 1 else min(recorded, default="")


def _merit(manifest: Manifest, request: Query, source: str, tokenizer: str) -> tuple[Any, ...]:
    recipe = manifest.recipe
    return (
        bool(model_sources(manifest.identity.sources)),
        manifest.target.device == request.hardware[0].device,
        manifest.checked,
        numbers(manifest.versions.get("aotc", "")),
        manifest.versions.get("aotc_source") == source,
        numbers(manifest.versions.get("transformers", "")),
        manifest.target.name,  # Those that match are one GPU, or x86 levels, which sort by name.
        manifest.identity.example_calls,
        recipe.level,
        len(recipe.batch_sizes),
        -recipe.lora_rank,
        recipe.attention == request.choices.get("attention"),
        manifest.identity.tokenizer == tokenizer,
        manifest.identity.given == request.identity.given,
    )


def _distance(manifest: Manifest, found: list[Difference], request: Query) -> tuple[Any, ...]:
    in_config = sum(difference.field.startswith("config.") for difference in found)
    return in_config, manifest.identity.name != request.identity.name, len(found)
