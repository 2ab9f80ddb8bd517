"""What a bundle says about itself, the key that follows from it, and how it is published and read."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, get_args, get_origin

from aotc.cache import format_1
from aotc.cache.compiler_digest import build_versions
from aotc.errors import CacheMiss, CorruptArtifact, Error
from aotc.hf.config import significant
from aotc.ir import codec
from aotc.ir.plan import Program
from aotc.platform.target import Target
from aotc.recipes.recipe import Recipe
from cache_store import NewerFormat, Store, StoredBundle, StoreError, Writer

# The form of a manifest's contents and of plans. A reader refuses one that it does not know.
PLAN_FORMAT = 2
REPAIR = "run the same aotc build again to repair it, or copy the cache again"
_LONGEST_VERSION = 256


@dataclass(frozen=True)
class Identity:
    """What was built. `name` is for display, and is no part of the key.

    For a transformers model, `given` and `saved` are its config as it came and as transformers saves it
    again. For a module, `given` is a description that must be equal. `sources` maps each traced Python
    module to the digest of its file. `tokenizer` is the digest of the tokenizer's files, if there were any.
    """

    kind: Literal["transformers", "module"]
    name: str
    given: dict[str, Any]
    saved: dict[str, Any]
    sources: dict[str, str]
    tokenizer: str = ""

    def recorded(self) -> "Identity":
        """This identity as a manifest holds it: plain JSON, less the config fields that do not matter."""
        if self.kind == "transformers":
            return replace(self, given=significant(self.given), saved=significant(self.saved))
        return replace(self, given=json.loads(json.dumps(self.given)))


@dataclass(frozen=True)
class Manifest:
    """A stored bundle with its contents checked and typed.

    `requires` holds the least version of each system library that its artifacts load with. `attachments`
    maps the name of each JSON document that belongs to no program to its object.
    """

    stored: StoredBundle
    identity: Identity
    recipe: Recipe
    target: Target
    versions: dict[str, str]
    requires: dict[str, str]
    task: str
    programs: tuple[str, ...]
    report: dict[str, Any]
    attachments: dict[str, str]

    @property
    def key(self) -> str:
        """The hash of what went into the build."""
        return self.stored.key

    @property
    def digest(self) -> str:
        """The hash of the manifest, and through it of every byte of the bundle: what a caller pins."""
        return self.stored.digest

    @property
    def artifacts(self) -> list[str]:
        """The bundle's compiled files."""
        return [name for name in self.stored.files if name.endswith(".so")]

    @property
    def notes(self) -> tuple[str, ...]:
        """What the build wanted its user to know."""
        return tuple(map(str, self.report.get("notes", ())))

    @property
    def checked(self) -> bool:
        """Whether the build ran each artifact beside its steps, which release 0.2.0 did not."""
        return "checks" in self.report


def bundle_key(identity: Identity, recipe: Recipe, target: Target, versions: dict[str, str]) -> str:
    """The key of the bundle with these inputs."""
    inputs = {
        "format": PLAN_FORMAT,
        "kind": identity.kind,
        "given": identity.recorded().given,
        "sources": identity.sources,
        "tokenizer": identity.tokenizer,
        "recipe": asdict(recipe),
        "target": target.name,
        "versions": versions,
    }
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def program_files(program: Program) -> Iterator[str]:
    """The objects that a program needs: artifacts, kernels and constants."""
    for piece in program.pieces.values():
        yield from (artifact.file for artifact in piece.artifacts)
    yield from (kernel.file for kernel in program.kernels.values())
    if program.constants:
        yield program.constants


def publish_bundle(
    writer: Writer,
    identity: Identity,
    recipe: Recipe,
    target: Target,
    task: str,
    ranks: list[dict[str, Program]],
    requires: dict[str, str],
    report: dict[str, Any],
    attachments: Mapping[str, bytes] | None = None,
) -> Manifest:
    """Makes a bundle of each rank's programs, whose objects `writer` already holds."""
    versions = build_versions(identity.kind, target)
    attached = {name: writer.add_object(data, ".json") for name, data in (attachments or {}).items()}
    meta = {
        "format": PLAN_FORMAT,
        "identity": asdict(identity.recorded()),
        "recipe": asdict(recipe),
        "target": target.name,
        "versions": versions,
        "requires": requires,
        "task": task,
        "programs": list(dict.fromkeys(name for programs in ranks for name in programs)),
        "report": report,
        "attachments": attached,
    }
    documents = {
        _document(rank, name): codec.dumps(program)
        for rank, programs in enumerate(ranks)
        for name, program in programs.items()
    }
    objects = {file for programs in ranks for program in programs.values() for file in program_files(program)}
    objects.update(attached.values())
    key = bundle_key(identity, recipe, target, versions)
    return parse_manifest(writer.publish(key, json.loads(json.dumps(meta)), documents, sorted(objects)))


def parse_manifest(stored: StoredBundle) -> Manifest:
    """The typed view of a stored bundle."""
    meta, subject = stored.meta, f"the manifest of bundle {stored.key[:12]}"
    if meta.get("format") not in (1, PLAN_FORMAT):
        raise CacheMiss(
            f"{subject} has plan format {meta.get('format')!r}, and this aotc reads up to {PLAN_FORMAT}",
            "use the release of aotc that built it, or build again with this one",
        )
    try:
        return Manifest(
            stored=stored,
            identity=_identity(**meta["identity"]),
            recipe=_recipe(meta["recipe"]),
            target=Target(_typed(meta["target"], str)),
            versions=_strings(meta["versions"]),
            requires=_strings(meta["requires"]),
            task=_typed(meta["task"], str),
            programs=tuple(_typed(name, str) for name in _typed(meta["programs"], list)),
            report=_report(meta["report"]),
            attachments=_strings(meta.get("attachments", {})),
        )
    except (KeyError, TypeError) as error:
        raise CorruptArtifact(f"{subject} cannot be read: {error}", "remove that bundle") from error


def read_manifest(store: Store, key: str) -> Manifest:
    """The manifest of the bundle with this full key."""
    try:
        return _parse_stored(store, store.read(key))
    except StoreError as error:
        raise _unreadable(error) from error


def scan_manifests(store: Store) -> tuple[list[Manifest], list[Error]]:
    """Every readable manifest, and for each other one a CorruptArtifact or, if too new, a CacheMiss."""
    bundles, damaged = store.scan()
    manifests, unreadable = [], [_unreadable(error) for error in damaged]
    for stored in bundles:
        try:
            manifests.append(_parse_stored(store, stored))
        except Error as error:
            unreadable.append(error)
    return manifests, unreadable


def rank_programs(manifest: Manifest, rank: int) -> list[str]:
    """The names of the programs that a rank has."""
    return [name for name in manifest.programs if _path(manifest, rank, name) in manifest.stored.files]


def read_program(store: Store, manifest: Manifest, rank: int, name: str) -> Program:
    """One program of one rank, once its digest is checked."""
    path = _path(manifest, rank, name)
    if path not in manifest.stored.files:
        raise CorruptArtifact(f"bundle {manifest.key[:12]} has no program {name!r} for rank {rank}", REPAIR)
    try:
        data = store.read_file(manifest.stored, path)
    except StoreError as error:
        raise _unreadable(error) from error
    is_old = manifest.stored.meta["format"] == 1
    program = codec.loads(format_1.upgrade_program(data, path) if is_old else data, Program, path)
    for file in program_files(program):
        if file not in manifest.stored.files:
            raise CorruptArtifact(f"{path} needs {file}, which its manifest does not list", REPAIR)
    return program


def read_attachment(store: Store, manifest: Manifest, name: str) -> bytes:
    """One of a bundle's attachments, once its digest is checked."""
    file = manifest.attachments.get(name)
    if file is None or file not in manifest.stored.files:
        raise CorruptArtifact(f"bundle {manifest.key[:12]} lacks its attachment {name!r}", REPAIR)
    try:
        return store.read_file(manifest.stored, file)
    except StoreError as error:
        raise _unreadable(error) from error


def _parse_stored(store: Store, stored: StoredBundle) -> Manifest:
    try:
        return parse_manifest(stored)
    except CorruptArtifact as error:
        raise CorruptArtifact(error.message, store.command("cache", "rm", stored.key[:12])) from error


def _unreadable(error: StoreError) -> Error:
    return (CacheMiss if isinstance(error, NewerFormat) else CorruptArtifact)(error.message, error.hint)


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} has the wrong type")
    return value


def _strings(value: Any) -> dict[str, str]:
    """Versions or digests, by name."""
    for item in _typed(value, dict).values():
        if len(_typed(item, str)) > _LONGEST_VERSION:
            raise TypeError(f"{item!r:.40} is too long")
    return value


def _identity(kind: Any, name: Any, given: Any, saved: Any, sources: Any, tokenizer: Any = "") -> Identity:
    configs = _typed(given, dict), _typed(saved, dict)
    identity = Identity(kind, _typed(name, str), *configs, _strings(sources), _typed(tokenizer, str))
    if kind == "module":
        _typed(_typed(given.get("asked", {}), dict).get("calls", []), list)
        for part in _typed(given.get("parts", {}), dict).values():
            _typed(_typed(part, dict)["facts"], dict)
            for place in _typed(part["at"], list):
                _typed(place, str)
    return identity


def _report(value: Any) -> dict[str, Any]:
    _typed(_typed(value, dict).get("notes", []), list)
    return value


def _recipe(record: Any) -> Recipe:
    values: dict[str, Any] = {}
    for field in fields(Recipe):
        value = record[field.name]
        if get_origin(field.type) is tuple:
            values[field.name] = tuple(_typed(item, get_args(field.type)[0]) for item in _typed(value, list))
        else:
            values[field.name] = _typed(value, field.type)
    return Recipe(**values)


def _document(rank: int, name: str) -> str:
    return f"rank_{rank}/{name}.json"


def _path(manifest: Manifest, rank: int, name: str) -> str:
    return f"bundles/{manifest.key}/{_document(rank, name)}"
