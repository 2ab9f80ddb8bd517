"""The kinds of model that a caller can name, behind the few operations that builds and lookups need."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from aotc.cache.lookup import Difference, Query, pretrained_identity
from aotc.cache.manifest import Identity, Manifest
from aotc.cache.query import load_query, local_hardware
from aotc.cache.remote_sources import code_differences
from aotc.errors import BuildError, UsageError
from aotc.events import BuildSettings, Outcome
from aotc.families import family_of
from aotc.hf.files import ModelFiles, open_model
from aotc.hf.tokenizer_record import tokenizer_digest
from aotc.modules.factory import as_factory
from aotc.platform import host
from aotc.platform.paths import PathLike
from aotc.platform.target import Target
from aotc.recipes.options import Options, nearest, resolve_recipe
from aotc.recipes.recipe import Recipe
from cache_store import Store

if TYPE_CHECKING:
    from aotc.modules.subject import Subject


@dataclass(frozen=True, eq=False)
class Named(ABC):
    """`name` is for display. `spec` is what the user typed, for hints, and is empty for a live module."""

    name: str
    spec: str

    @abstractmethod
    def identity(self) -> Identity:
        """What is known of the model without a trace."""

    @abstractmethod
    def differences(self, built: Identity, building: bool) -> Iterable[Difference]:
        """How the model differs from what a bundle was traced from, in ways that only this kind can tell."""

    def refine(self, query: Query) -> Query:
        """`query`, with this kind's way of comparing a bundle with the model."""
        return replace(query, compare=partial(self.differences, building=query.building))

    def query(
        self, options: Options, device: object, world: int, key: str | None, digest: str | None
    ) -> Query:
        """What a load of this model needs on this machine."""
        hardware = local_hardware(device, options.get("target"))
        return self.refine(load_query(self.identity(), options, hardware, world, key, digest))

    def pristine(self) -> contextlib.AbstractContextManager[None]:
        """Puts the model as its author wrote it, for a lookup or a trace."""
        return contextlib.nullcontext()


@dataclass(frozen=True, eq=False)
class Pretrained(Named):
    """A Hugging Face model, known by its config."""

    files: ModelFiles

    @classmethod
    def open(cls, name: PathLike, trusted: bool = False) -> "Pretrained":
        """The model that a hub name or a folder names. Its remote code may run only if it is `trusted`."""
        if as_factory(name):
            raise UsageError(
                f"{name} is a module of your own, and this takes a Hugging Face model",
                "call it from Python, after aotc.load or aotc.attach",
            )
        files = open_model(name, trusted)
        return cls(files.name, files.spec, files)

    def identity(self) -> Identity:
        return pretrained_identity(self.files)

    def differences(self, built: Identity, building: bool) -> Iterable[Difference]:
        return code_differences(built, self.files, building)

    def refine(self, query: Query) -> Query:
        return replace(super().refine(query), tokenizer=cache(partial(tokenizer_digest, self.files)))

    def resolve(self, options: Options) -> tuple[Recipe, Target]:
        target = host.resolve_target(options.get("target"))
        return resolve_recipe(options, target, self.files.config), target

    def build(self, recipe: Recipe, target: Target, store: Store, settings: BuildSettings) -> Outcome:
        from aotc.frontend.pretrained import build_pretrained

        return build_pretrained(self.files, recipe, target, store, settings)


@dataclass(frozen=True, eq=False)
class Live(Named):
    """A live module, marked function or holder of modules. `model` is the object that the user has."""

    model: Any
    subject: "Subject"

    def identity(self) -> Identity:
        return self.subject.identity()

    def differences(self, built: Identity, building: bool) -> Iterable[Difference]:
        return self.subject.differences(built, building)

    def pristine(self) -> contextlib.AbstractContextManager[None]:
        from aotc.runtime.attach.stand_in import detached

        return detached(self.model)

    def resolve(self, options: Options) -> tuple[Recipe, Target]:
        target = host.resolve_target(options.get("target", self.subject.device.type))
        # The sizes of its examples get code of their own, so it needs no guess at batch sizes.
        recipe = resolve_recipe({"dtype": self.subject.dtype, "batch_sizes": (), **options}, target, {})
        if recipe.dtype != self.subject.dtype:
            raise UsageError(
                f"{self.name} is {self.subject.dtype}, and a module is built as it is, not as {recipe.dtype}",
                f"convert it and its examples with .to(torch.{recipe.dtype}) first",
            )
        refuse_options_for_names(asdict(recipe))
        self._check_marks(recipe)
        if (training := self.subject.training()) is not None:
            raise BuildError(f"{training or self.name} is in training mode", "call .eval() first")
        return recipe, target

    def _check_marks(self, recipe: Recipe) -> None:
        from aotc.modules.marks import class_names

        known = {name for module in self.subject.modules.values() for name in class_names(module)}
        for option in ("compilable", "eager"):
            if unknown := [name for name in getattr(recipe, option) if name not in known]:
                raise UsageError(
                    f"{option} names {unknown[0]}, and {self.name} holds no module of that class",
                    nearest(unknown[0], sorted(name for name in known if "." not in name) or ["nothing"]),
                )

    def build(self, recipe: Recipe, target: Target, store: Store, settings: BuildSettings) -> Outcome:
        from aotc.frontend.module.build import build_module

        return build_module(self.subject, recipe, target, store, settings)


@dataclass(frozen=True, eq=False)
class Absent(Named):
    """A module whose source is not on this machine, known only by the name that it was built under."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Absent":
        """The module of this bundle."""
        if manifest.identity.kind != "module":
            raise UsageError(
                f"bundle {manifest.key[:12]} is of a Hugging Face model, which a load must name",
                f"pass the model as well, such as {manifest.identity.name!r}",
            )
        return cls(manifest.identity.name, "")

    def identity(self) -> Identity:
        return Identity("module", self.name, {}, {}, {})

    def differences(self, built: Identity, building: bool) -> Iterable[Difference]:
        return [] if built.name == self.name else [Difference("name", built.name, self.name)]


Model: TypeAlias = Pretrained | Live


def refuse_options_for_names(options: Options) -> None:
    """Raises if an option is set that does nothing for a live module."""
    if refused := [*(["task"] if options.get("task") else []), *family_of("module").refused(options)]:
        raise UsageError(
            "tp, pp, task, attention, quantize and lora_rank are for Hugging Face models given by name",
            f"leave out {' and '.join(refused)}",
        )


def is_live(model: object) -> TypeGuard[Callable[..., object]]:
    """Whether `model` is an object to call, and not a name or a list of names."""
    return callable(model) and not isinstance(model, str | os.PathLike)


def live_model(
    model: object,
    examples: object = None,
    dynamic: object = None,
    spec: str = "",
    name: str = "",
) -> Live:
    """A module, a marked function or a holder of modules, with its example calls if it is to be built."""
    from aotc.modules.subject import make_subject

    subject = make_subject(model, examples, dynamic, name)
    return Live(subject.name, spec, model, subject)


def name_model(name: str, trusted: bool = False) -> Model:
    """The model that a hub name, a folder or `file.py:func` names."""
    factory = as_factory(name)
    if factory is None:
        return Pretrained.open(name, trusted)
    return live_model(*factory.call(), spec=factory.spec, name=factory.name)


def model_to_load(name: str) -> Model | Absent:
    """As `name_model`, but a load can do without the file of a `file.py:func`."""
    factory = as_factory(name)
    return Absent(factory.name, factory.spec) if factory and not factory.exists() else name_model(name)
