"""Builds a user's module or function."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from aotc.cache.manifest import Identity
from aotc.cache.source_digests import digest_sources
from aotc.compiler.build import TracedModel, TracedProgram, build_bundle
from aotc.compiler.passes.simplify import simplify
from aotc.compiler.trace.calls import Example, make_example
from aotc.compiler.trace.errors import TraceError
from aotc.compiler.trace.texts import as_digests
from aotc.errors import BuildError
from aotc.events import SILENT, BuildSettings, Outcome
from aotc.frontend.module.dimensions import with_listed_dims
from aotc.frontend.module.live_tensors import name_live_tensors, unsaved_tensors
from aotc.frontend.module.recording import Invocation
from aotc.frontend.module.search import Left, Part, Search
from aotc.frontend.traced_files import traced_modules
from aotc.ir.specs.programs import ModuleSpec
from aotc.ir.text_digest import text_digest
from aotc.modules.containers import describe, literal
from aotc.modules.signature import Signature, forward_of
from aotc.modules.subject import Subject
from aotc.platform.target import Target
from aotc.recipes.recipe import Recipe
from cache_store import Store


def build_module(
    subject: Subject, recipe: Recipe, target: Target, store: Store, settings: BuildSettings
) -> Outcome:
    """Builds the bundle of one module, recipe and target."""
    return build_bundle(lambda: _trace(subject, recipe, settings), recipe, target, store, settings)


def _trace(subject: Subject, recipe: Recipe, settings: BuildSettings) -> TracedModel:
    examples = [_example(subject, call) for call in subject.calls]
    search = Search(subject.root, subject.calls, examples, recipe, subject.device, settings.progress)
    search.run()
    if not search.parts:
        causes = "; ".join(_left_lines(search.left)[:3]) or "none of its marked parts was called"
        raise BuildError(
            f"no part of {subject.name} can be compiled: {causes}",
            "move the code that does not trace into a parent module, or mark what does with @aotc.compilable",
        )
    programs = {"forward" if p.places == [""] else f"part_{i}": p for i, p in enumerate(search.parts)}
    given = subject.description() | {
        "parts": {n: {"at": p.places, "facts": p.facts} for n, p in programs.items()}
    }
    code = [code for part in search.parts for export in part.variants.exports for code in export.code]
    identity = Identity("module", subject.name, given, {}, digest_sources(traced_modules(code)))
    search.left = [replace(each, reason=_without_keys(each.reason)) for each in search.left]
    share = _compiled_share(subject.root, search.parts)
    for line in _left_lines(search.left) if settings.progress is SILENT else ():
        settings.progress.warn(line)  # The command line prints them, as notes.
    notes = [f"{share:.1%} of the parameters are compiled", *_left_lines(search.left)]
    notes += [
        f"{part.places[0] or subject.name} runs in Python, with a warning, at sizes not built: "
        + _without_keys(gap)
        for part in search.parts
        for gap in sorted(part.variants.gaps)
    ]
    left = [{"place": each.place, "where": _short(each.where), "reason": each.reason} for each in search.left]
    report = {"notes": notes, "compiled_share": share, "left_in_python": left}
    traced = {name: _program(part) for name, part in programs.items()}
    if "forward" in traced:
        report["unsaved"] = unsaved_tensors(traced["forward"].graphs, subject.root)
    return TracedModel(identity, "module", [traced], report)


def _example(subject: Subject, call: Invocation) -> Example | TraceError:
    try:
        example = make_example(subject.signature, *call)
    except TraceError as error:
        return error
    return with_listed_dims(example, subject.dynamic)


def _program(part: Part) -> TracedProgram:
    for graph in part.variants.graphs:
        simplify(graph)
    paths = name_live_tensors(part.variants.graphs, part.target)
    signature = Signature.of(forward_of(part.target))
    defaults = {
        name: as_digests(describe(value, lambda item, _: literal(item)))
        for name, value in signature.defaults.items()
    }
    spec = ModuleSpec(signature.positional, defaults, bool(part.variants.gaps), paths)
    return TracedProgram(part.variants.graphs, spec)


def _compiled_share(root: object, parts: Sequence[Part]) -> float:
    if not isinstance(root, torch.nn.Module):
        return 1.0
    places = [place for part in parts for place in part.places if ":" not in place]
    compiled = {parameter for place in places for parameter in root.get_submodule(place).parameters()}
    total = sum(parameter.numel() for parameter in root.parameters())
    return sum(parameter.numel() for parameter in compiled) / total if total else 1.0


def _left_lines(left: Sequence[Left]) -> list[str]:
    """One line for each cause, however many layers it holds for."""
    places: dict[tuple[str, str], list[str]] = {}
    for each in left:
        places.setdefault((_short(each.where), each.reason), []).append(each.place)
    return [
        f"{first}{f' and {len(more)} more' if more else ''} left in Python: {where}: {reason}"
        for (where, reason), (first, *more) in places.items()
    ]


def _without_keys(reason: str) -> str:
    """`reason` with a digest for each key in an argument's path that is text, and not the name of a field."""
    return re.sub(
        r"\['([^']*)'\]", lambda m: m[0] if m[1].isidentifier() else f"[{text_digest(m[1])}]", reason
    )


def _short(where: str) -> str:
    """A manifest holds no path, so a place is a file's name and a line."""
    return Path(where).name
