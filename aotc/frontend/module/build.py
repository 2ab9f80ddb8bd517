"""Builds a user's module or function."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from aotc.cache.manifest import Identity
from aotc.cache.source_digests import digest_sources
from aotc.compiler.build import TracedModel, TracedProgram, build_bundle
from aotc.compiler.operators import base_name
from aotc.compiler.partition.cuts import may_be_uncut, names_op
from aotc.compiler.passes.simplify import simplify
from aotc.compiler.trace.texts import as_digests, literals
from aotc.errors import BuildError, UsageError
from aotc.events import SILENT, BuildSettings, Outcome
from aotc.frontend.module.coverage import Coverage, Left, left_lines, share_line
from aotc.frontend.module.generating import is_in_generating
from aotc.frontend.module.live_tensors import name_live_tensors, unsaved_tensors
from aotc.frontend.module.search import Part, Search
from aotc.frontend.traced_files import traced_modules
from aotc.ir.specs.programs import ModuleSpec
from aotc.ir.text_digest import text_digest
from aotc.modules.containers import describe, literal
from aotc.modules.signature import Signature, forward_of
from aotc.modules.subject import Subject
from aotc.platform.target import Target
from aotc.recipes.options import nearest
from aotc.recipes.recipe import Recipe
from cache_store import Store


def build_module(
    subject: Subject, recipe: Recipe, target: Target, store: Store, settings: BuildSettings
) -> Outcome:
    """Builds the bundle of one module, recipe and target."""
    return build_bundle(lambda: _trace(subject, recipe, settings), recipe, target, store, settings)


def _trace(subject: Subject, recipe: Recipe, settings: BuildSettings) -> TracedModel:
    search = Search(subject, recipe, settings.progress)
    search.run()
    coverage = (
        Coverage(1.0, {})
        if search.is_whole
        else Coverage.of(search.recording, search.compiled, subject.methods)
    )
    left = _left(search, coverage)
    if not search.parts:
        causes = "; ".join(left_lines(left)[:3]) or "none of its marked parts was called"
        raise BuildError(
            f"no part of {subject.name} can be compiled: {causes}",
            "move the code that does not trace into a parent module, or mark what does with @aotc.compilable",
        )
    programs = {
        "forward" if part.places == [""] and not number else f"part_{number}": part
        for number, part in enumerate(search.parts)
    }
    given = subject.description() | {
        "parts": {n: {"at": p.places, "facts": p.facts} for n, p in programs.items()},
        "in_python": sorted(search.places[target] for target in search.left),
    }
    code = [code for part in search.parts for export in part.variants.exports for code in export.code]
    identity = Identity("module", subject.name, given, {}, digest_sources(traced_modules(code)))
    in_python = [getattr(inspect.unwrap(forward_of(target)), "__code__", None) for target in search.left]
    written = set(literals((*code, *in_python)))
    left = [replace(each, reason=_without_keys(each.reason, written)) for each in left]
    for line in left_lines([each for each in left if each.failed]) if settings.progress is SILENT else ():
        settings.progress.warn(line)  # The command line prints them, as notes.
    notes = [share_line(coverage.compiled), *left_lines(left)]
    pins = (note for part in search.parts for note in _size_notes(part, subject.name))
    notes += dict.fromkeys(_without_keys(note, written) for note in pins)
    listed = [{"place": e.place, "where": e.where, "reason": e.reason, "share": e.share} for e in left]
    report = {"notes": notes, "compiled_share": coverage.compiled, "left_in_python": listed}
    traced = {name: _program(part, subject.root) for name, part in programs.items()}
    _check_cuts(recipe, list(traced.values()))
    if "forward" in traced:
        report["unsaved"] = unsaved_tensors(traced["forward"].graphs, subject.root)
    return TracedModel(identity, "module", [traced], report)


def _size_notes(part: Part, root: str) -> list[str]:
    """What a part is pinned to, and why it runs in Python at some sizes."""
    name, variants = part.places[0] or root, part.variants
    notes = [f"{name} is pinned where {pins}" for pins in variants.pins]
    notes += [
        f"{name} runs in Python, with a warning, at sizes not built: {gap}" for gap in sorted(variants.gaps)
    ]
    return notes


def _left(search: Search, coverage: Coverage) -> list[Left]:
    """What did not trace, then whatever else does work in Python."""
    methods = {name: Left(name, "", "only a forward is compiled", False) for name in search.subject.methods}
    left = [
        replace(each, where=_short(each.where), share=coverage.in_python.get(part, 0.0))
        for part, each in (search.left | methods).items()
    ]
    return sorted((each for each in left if each.failed or each.share), key=lambda each: not each.failed)


def _check_cuts(recipe: Recipe, programs: Sequence[TracedProgram]) -> None:
    ops = {op.op: op for program in programs for graph in program.graphs for op in graph.ops()}
    for option, choices in (("cuts", ops), ("no_cuts", {n: op for n, op in ops.items() if may_be_uncut(op)})):
        for name in getattr(recipe, option):
            if not any(names_op(name, op) for op in choices.values()):
                known = sorted({base_name(op) for op in choices.values()})
                raise UsageError(
                    f"{option} names {name}, which would change nothing in the compiled parts",
                    nearest(name, known) if known else "leave it out",
                )


def _program(part: Part, root: object) -> TracedProgram:
    for graph in part.variants.graphs:
        simplify(graph)
    paths = name_live_tensors(part.variants.graphs, part.target)
    signature = Signature.of(forward_of(part.target))
    defaults = {
        name: as_digests(describe(value, lambda item, _: literal(item)))
        for name, value in signature.defaults.items()
    }
    generates = is_in_generating(root, part.target)
    spec = ModuleSpec(signature.positional, defaults, bool(part.variants.gaps), paths, generates)
    return TracedProgram(part.variants.graphs, spec)


def _without_keys(reason: str, written: set[str]) -> str:
    """`reason` with a digest for each key in an argument's path that is not `written` in the source."""
    return re.sub(
        r"""\[('|")(.*?)\1\]""", lambda m: m[0] if m[2] in written else f"[{text_digest(m[2])}]", reason
    )


def _short(where: str) -> str:
    """A manifest holds no path, so a place is a file's name and a line."""
    return Path(where).name
