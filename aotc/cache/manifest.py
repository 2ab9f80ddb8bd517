"""What a bundle says about itself, the key that follows from it, and how it is published and read."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from aotc.cache import format_1
from aotc.cache.compiler_digest import build_versions
from aotc.errors import CacheMiss, CorruptArtifact, Error
from aotc.hf.config import significant
from aotc.ir import codec
from aotc.ir.plan import Program
from aotc.platform.target import Target
from aotc.recipes.recipe import Recipe
from cache_store import NewerFormat, Store, StoredBundle, StoreError, Writer

# The form of a manifest's contents and of plans. A reader refuses a later one, and upgrades an earlier one.
PLAN_FORMAT = 2
REPAIR = "run the same aotc build again to repair it, or copy the cache again"
_NEWER = "use the release of aotc that built it, or build again with this one"
_LONGEST_VERSION = 256


@dataclass(frozen=True)
class CompiledPart:
    """The places in a module that one program serves, and what each fact that its trace read was."""

    at: tuple[str, ...]
    facts: dict[str, Any]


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

    @property
    def parts(self) -> dict[str, CompiledPart]:
        """What a module was compiled as, by the name of each program."""
        parts = self.given.get("parts", {}) if self.kind == "module" else {}
        return {name: codec.from_fields(CompiledPart, part) for name, part in parts.items()}

    @property
    def example_calls(self) -> int:
        """How many calls a module was built for."""
        return len(self.given.get("asked", {}).get("calls", ())) if self.kind == "module" else 0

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
    attachments: dict[str, str] = field(default_factory=dict)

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
        """Whether the build recorded a check of each artifact against its steps."""
        return "checks" in self.report


def bundle_key(identity: Identity, recipe: Recipe, target: Target, versions: dict[str, str]) -> str:
    """The key of the bundle with these inputs."""
    inputs = {
        "format": PLAN_FORMAT,
        "identity": codec.set_fields(replace(identity.recorded(), name="", saved={})),
        "recipe": codec.set_fields(recipe),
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
        "identity": codec.set_fields(identity.recorded()),
        "recipe": codec.set_fields(recipe),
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
    meta, subject = dict(stored.meta), f"the manifest of bundle {stored.key[:12]}"
    version = meta.pop("format", None)
    if version not in (1, PLAN_FORMAT):
        raise CacheMiss(
            f"{subject} has plan format {version!r}, and this aotc reads up to {PLAN_FORMAT}", _NEWER
        )
    try:
        return _as_manifest(stored, format_1.upgrade_manifest(meta) if version == 1 else meta)
    except codec.UnknownField as error:
        raise CacheMiss(f"{subject} needs a later aotc: {error}", _NEWER) from error
    except (KeyError, TypeError, AttributeError) as error:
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
    if manifest.stored.meta["format"] == 1:
        data = format_1.upgrade_program(data, path)
    program = codec.loads(data, Program, path)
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


def _as_manifest(stored: StoredBundle, meta: dict[str, Any]) -> Manifest:
    identity = codec.from_fields(Identity, meta["identity"])
    records = {
        "stored": stored,
        "identity": identity,
        "recipe": codec.from_fields(Recipe, meta["recipe"]),
        "target": codec.from_fields(Target, {"name": meta["target"]}),
    }
    manifest = codec.from_fields(Manifest, meta | records)
    # These two are worked out from free-form JSON. Reading them here raises if that has the wrong form.
    _ = identity.parts, identity.example_calls
    if not isinstance(manifest.report.get("notes", []), list):
        raise TypeError("its notes are not a list")
    for texts in (manifest.versions, manifest.requires, manifest.attachments, identity.sources):
        if any(len(text) > _LONGEST_VERSION for text in texts.values()):
            raise TypeError("a version or a digest is too long")
    return manifest


def _document(rank: int, name: str) -> str:
    return f"rank_{rank}/{name}.json"


def _path(manifest: Manifest, rank: int, name: str) -> str:
    return f"bundles/{manifest.key}/{_document(rank, name)}"
