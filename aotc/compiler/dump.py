"""Writes plans and pieces as text that a person can read."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from aotc.ir.expr import render
from aotc.ir.plan import (
    Arg,
    Assumption,
    Branch,
    Call,
    Const,
    Op,
    Piece,
    Program,
    Ref,
    Step,
    Sym,
    TensorType,
    Tree,
)


def dump_program(folder: Path, title: str, program: Program) -> None:
    """Writes the steps of each of a program's variants."""
    lines = ["setup:", *_steps(program.setup, 1)] if program.setup else []
    for variant in program.variants:
        lines.append(f"variant({_signature(variant.inputs)}):")
        lines += [f"    require {render(guard)}" for guard in variant.guards]
        lines += [f"    assume {_assumption(each)}" for each in variant.assumptions]
        lines += _steps(variant.steps, 1)
    _write(folder, f"{title}.plan", lines)


def dump_piece(folder: Path, title: str, piece: Piece) -> None:
    """Writes a piece's graph."""
    lines = [f"piece({_signature(piece.inputs)}):", *_steps(piece.steps, 1)]
    _write(folder, f"{title}.graph", [*lines, f"    return {', '.join(piece.outputs)}"])


def _write(folder: Path, title: str, lines: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"[^\w.-]+", "_", title)[-200:]
    (folder / f"{name}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _signature(inputs: dict[str, TensorType]) -> str:
    return ", ".join(f"{name}: {t.dtype}[{', '.join(map(render, t.shape))}]" for name, t in inputs.items())


def _assumption(assumption: Assumption) -> str:
    parts = filter(None, (assumption.tensor, assumption.other, *map(str, assumption.order)))
    return f"{assumption.kind}({', '.join(parts)})"


def _steps(steps: Sequence[Step], depth: int) -> Iterator[str]:
    indent = "    " * depth
    for step in steps:
        if isinstance(step, Op):
            args = [*map(_arg, step.args), *[f"{name}={_arg(arg)}" for name, arg in step.kwargs.items()]]
            results = f"{', '.join(name or '_' for name in step.out)} = " if step.out else ""
            comment = f"  # {step.cut.text}" if step.cut else ""
            yield f"{indent}{results}{step.op}({', '.join(args)}){comment}"
        elif isinstance(step, Call):
            call = f"piece_{step.piece[:8]}({', '.join(step.args)})"
            yield f"{indent}{', '.join(step.out)} = {call}  # {', '.join(step.modules)}"
        elif isinstance(step, Branch):
            yield f"{indent}if {render(step.condition)}:"
            yield from _steps(step.then, depth + 1)
            yield f"{indent}else:"
            yield from _steps(step.otherwise, depth + 1)
        else:
            yield f"{indent}return {_arg(step.value)}"


def _arg(arg: Arg) -> str:
    if isinstance(arg, Ref | Const):
        return arg.name
    if isinstance(arg, Sym):
        return render(arg.expr)
    if isinstance(arg, Tree):
        return f"{arg.kind}({', '.join(map(_arg, arg.items))})"
    return f"[{', '.join(map(_arg, arg))}]" if isinstance(arg, tuple) else repr(arg)
