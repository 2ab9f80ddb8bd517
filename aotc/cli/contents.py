"""Sums up a program for `aotc inspect`: each distinct piece and cut once, with the modules it came from."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import TypedDict

from aotc.cache.checks import artifact_checks, rejected_pieces
from aotc.cache.manifest import Manifest
from aotc.ir.expr import render
from aotc.ir.plan import Call, Op, Program, Variant, walk

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class CodeFile(TypedDict):
    """A file of compiled code, and how it was checked."""

    file: str
    bytes: int
    check: dict[str, str]


class _ArtifactRow(CodeFile):
    sizes: dict[str, int]


class _KernelRow(CodeFile):
    kernel: str


class _PieceRow(TypedDict):
    piece: str
    ops: int
    calls: int
    modules: list[str]
    artifacts: list[_ArtifactRow]
    rejected: str | None


class _CutRow(TypedDict):
    op: str
    count: int
    reason: str
    modules: list[str]


class ProgramContents(TypedDict):
    """A program as `aotc inspect --json` prints it."""

    weights: int
    setup_steps: int
    variants: list[str]
    pieces: list[_PieceRow]
    cuts: list[_CutRow]
    kernels: list[_KernelRow]


def ranges(numbers: Iterable[int]) -> str:
    """Numbers with their runs joined, as in `0-3,7`."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def group_modules(names: Iterable[str]) -> list[str]:
    """Module names with those that differ only in their first index joined: `layers.{0-29}.mlp`."""
    groups: dict[tuple[str, str], set[int]] = {}
    for name in filter(None, names):
        if index := _INDEX.search(name):
            groups.setdefault((name[: index.start()], name[index.end() :]), set()).add(int(index[0]))
        else:
            groups.setdefault((name, ""), set())
    return [
        f"{head}{{{ranges(found)}}}{tail}" if len(found) > 1 else f"{head}{ranges(found)}{tail}"
        for (head, tail), found in groups.items()
    ]


def program_contents(manifest: Manifest, program: Program) -> ProgramContents:
    """Sums up a program. `calls` and `count` are those of the variant that has the most."""
    calls: dict[str, list[tuple[int, Call]]] = {}
    cuts: dict[tuple[str, str], list[tuple[int, Op]]] = {}
    for number, variant in enumerate(program.variants):
        for step in walk(variant.steps):
            if isinstance(step, Call):
                calls.setdefault(step.piece, []).append((number, step))
            elif isinstance(step, Op):
                cuts.setdefault((step.op, step.cut.text if step.cut else ""), []).append((number, step))
    files, checks, rejected = manifest.stored.files, artifact_checks(manifest), rejected_pieces(manifest)

    def about(file: str) -> CodeFile:
        return {"file": file, "bytes": files[file].size, "check": checks[file].record()}

    return {
        "weights": len(program.weights),
        "setup_steps": len(program.setup),
        "variants": [_contract(variant) for variant in program.variants],
        "pieces": [
            {
                "piece": name,
                "ops": len(program.pieces[name].steps),
                "calls": _most(uses),
                "modules": group_modules(module for _, call in uses for module in call.modules),
                "artifacts": [
                    {**about(artifact.file), "sizes": artifact.sizes}
                    for artifact in program.pieces[name].artifacts
                ],
                "rejected": rejected.get(name),
            }
            for name, uses in calls.items()
        ],
        "cuts": [
            {
                "op": op,
                "count": _most(uses),
                "reason": reason,
                "modules": group_modules(s.module for _, s in uses),
            }
            for (op, reason), uses in cuts.items()
        ],
        "kernels": [{"kernel": name, **about(kernel.file)} for name, kernel in program.kernels.items()],
    }


def _most(uses: Sequence[tuple[int, Call | Op]]) -> int:
    return max(len(list(group)) for _, group in itertools.groupby(uses, lambda use: use[0]))


def _contract(variant: Variant) -> str:
    inputs = ", ".join(
        f"{name} {kind.dtype}[{', '.join(map(render, kind.shape))}]" for name, kind in variant.inputs.items()
    )
    return f"{inputs} where {' and '.join(map(render, variant.guards))}" if variant.guards else inputs
