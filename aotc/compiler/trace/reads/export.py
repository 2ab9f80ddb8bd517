"""Exports a user's module so that the result holds none of its data, and says all that was read of it."""

import re
import types
from collections.abc import Sequence

import torch
from torch.export.graph_signature import InputKind

from aotc.compat.private_torch import is_fake
from aotc.compiler.trace.compat.records import Read, Reads
from aotc.compiler.trace.compat.watching import watching
from aotc.compiler.trace.dynamo import Export, export
from aotc.compiler.trace.errors import Refusal, TraceError
from aotc.compiler.trace.reads.fact_finder import FactFinder
from aotc.ir.text_digest import text_digest
from aotc.modules.values import CONTAINERS

# What an export calls the result of `torch.tensor([...])`, which is a part of the code.
_LITERAL = re.compile("lifted_tensor|_tensor_constant")


def export_watched(
    call: torch.nn.Module, tensors: Sequence[torch.Tensor], dynamic: Sequence[Sequence[int]]
) -> Export:
    """As `export`, of a module that calls `call.root`, with the facts that the trace depends on.

    The program takes each tensor that the trace reached as it takes a parameter. One that has no dotted name
    in `call.root` is named by its fact, such as `value(self.state.total)`.
    """
    with watching() as reads:
        try:
            result = export(call, tensors, dynamic)
        except TraceError as error:
            if not _adopt_parameters(call, reads):
                raise _without_text(error, reads) from error
            return export_watched(call, tensors, dynamic)
    # torch 2.16 does not fail on such a parameter, and makes a constant of it.
    if _adopt_parameters(call, reads):
        return export_watched(call, tensors, dynamic)
    if reads.refusals:
        raise Refusal(reads.refusals[0])
    facts = FactFinder(call.root, reads, result.code)
    result.facts = facts.found
    _take_tensors_live(result.program, facts.tensors)
    return result


def _adopt_parameters(call: torch.nn.Module, reads: Reads) -> bool:
    """Registers each parameter that was read and that no module holds, as an export needs. True if any."""
    known = set(call.parameters())
    before = len(known)
    for read in reads.reads:
        if isinstance(read.detail, torch.nn.Parameter) and read.detail not in known:
            call.register_parameter(f"adopted_{len(list(call.parameters(recurse=False)))}", read.detail)
            known.add(read.detail)
    return len(known) > before


def _without_text(error: TraceError, reads: Reads) -> TraceError:
    """`error` with digests for the strings that were read, since a bundle keeps its reason."""
    texts = {text for read in reads.reads if read.kind == "VALUE" for text in _texts(read)}
    reason = error.reason
    for text in sorted(texts, key=len, reverse=True):
        # A short one may as well be a word of the reason itself, unless it is quoted.
        edge = "" if len(text) > 7 else "'"
        for spelling in (text, repr(text)[1:-1]) if text else ():
            reason = reason.replace(f"{edge}{spelling}{edge}", f"<{text_digest(text)}>")
    return type(error)(reason, error.where, error.is_model_error)


def _texts(read: Read) -> list[str]:
    """The strings that Dynamo may quote of a value: itself, its items or its attributes."""
    value = read.detail
    is_code = read.source.name.endswith("__") or read.source.name.isidentifier()
    if is_code or isinstance(value, type | types.ModuleType | types.FunctionType):
        return []
    if isinstance(value, dict):
        parts = [] if "__builtins__" in dict.keys(value) else [*dict.keys(value), *dict.values(value)]
    elif isinstance(value, CONTAINERS):
        parts = list(value)
    else:
        parts = [value, *(vars(value).values() if type(value).__dictoffset__ else ())]
    # A key that is a name is one of a module's members, or one that the code spells.
    keys = dict.keys(value) if isinstance(value, dict) else ()
    return [part for part in parts if type(part) is str and not (part.isidentifier() and part in keys)]


def _take_tensors_live(program: torch.export.ExportedProgram, paths: dict[int, str]) -> None:
    state = program.state_dict | program.constants
    for spec in program.graph_signature.input_specs:
        tensor = state.get(spec.target)
        if id(tensor) in paths and not spec.target.startswith("root."):
            spec.target = f"root.value({paths[id(tensor)]})"
            program.constants[spec.target] = tensor
        if isinstance(tensor, torch.Tensor) and spec.target.startswith("root."):
            spec.kind = InputKind.PARAMETER
        elif is_fake(tensor):
            raise TraceError("it reads a NumPy array, whose values a trace loses")
        elif isinstance(tensor, torch.Tensor) and not _LITERAL.search(spec.target):
            raise TraceError("it reads a tensor that cannot be found again from the module")
