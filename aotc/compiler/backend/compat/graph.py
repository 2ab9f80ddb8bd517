"""Rebuilds a piece or a kernel's launcher as an fx graph on fake tensors, and reads back its size guards."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.multiprocessing.reductions import StorageWeakRef

from aotc.compiler.backend.compat.any_size import STAND_INS, contiguous
from aotc.compiler.interpret import run_steps
from aotc.compiler.symbolic import from_sympy
from aotc.ir.expr import FUNCTIONS, Expr, evaluate, symbols
from aotc.ir.plan import Op, Piece, TensorType
from aotc.ops.dispatch import find_dtype, find_op

# Python's own forms of these would turn a symbol into its example value.
_SYMBOLIC_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **FUNCTIONS,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "not": torch.sym_not,
    "if": torch.sym_ite,
    "int": torch.sym_int,
    "float": torch.sym_float,
    **{name: getattr(torch, f"_sym_{name}") for name in ("sqrt", "log2", "sin", "cos", "tan", "tanh")},
}


@dataclass(frozen=True)
class Traced:
    """A graph, its fake inputs, and the plan's expression for each of torch's size symbols.

    `tensors` has a fake one for each name in a piece. One that `is_one_row` has fixed sizes, and GPU
    linears of one row. In one that `overlaps`, it pays to start every GPU kernel early.
    """

    module: torch.fx.GraphModule
    inputs: list[torch.Tensor]
    shape_env: ShapeEnv
    names: dict[sympy.Symbol, Expr]
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    is_one_row: bool = False
    overlaps: bool = False


def trace_piece(
    piece: Piece,
    sizes: Mapping[str, int],
    examples: Mapping[str, int],
    device: torch.device,
    replacements: Mapping[str, Callable[..., Any]],
) -> Traced:
    """Traces `piece` with `sizes` fixed and other symbols free. `replacements` stand in for operators."""
    shape_env = ShapeEnv(duck_shape=False, specialize_zero_one=False)
    values: dict[str, int | torch.SymInt] = dict(sizes)
    names: dict[sympy.Symbol, Expr] = {}
    for name, example in examples.items():
        source = ConstantSource(f"size_{len(names)}")
        symbol = shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
        shape_env.constrain_symbol_range(symbol, 1, math.inf)
        values[name] = shape_env.create_symintnode(symbol, hint=example, source=source)
        names[symbol] = name

    made: dict[str, torch.Tensor] = {}

    def operators(step: Op) -> Callable[..., Any]:
        return replacements.get(step.op) or STAND_INS.get(step.op) or find_op(step.op)

    def run(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        made.update(zip(piece.inputs, tensors, strict=True))
        outputs = run_steps(piece, sizes, tensors, device, operators, _SYMBOLIC_FUNCTIONS, made.__setitem__)
        held = {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}
        return tuple(
            output.clone(memory_format=torch.contiguous_format)
            if StorageWeakRef(output.untyped_storage()) in held
            else contiguous(output)
            for output in outputs
        )

    with FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True):
        inputs = _empty_inputs(piece.inputs, values, device)
    module = make_fx(run, tracing_mode="symbolic")(*inputs)
    return Traced(_with_flat_inputs(module), inputs, shape_env, names, made)


def trace_launcher(
    launcher: torch.nn.Module,
    types: Mapping[str, TensorType],
    examples: Mapping[str, int],
    device: torch.device,
) -> Traced:
    """Traces a module that launches Triton kernels, which only Dynamo can see."""
    with FakeTensorMode():
        arguments = tuple(_empty_inputs(types, examples, device))
    dynamic: Any = torch.export.ShapesCollection()  # which the annotation of `export` leaves out
    for argument, tensor in zip(arguments, types.values(), strict=True):
        dynamic[argument] = {
            d: torch.export.Dim.DYNAMIC for d, size in enumerate(tensor.shape) if symbols(size)
        }
    program = torch.export.export(launcher, arguments, dynamic_shapes=dynamic, strict=True)
    module = _with_flat_inputs(program.module(check_guards=False))
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    shape_env, names = inputs[0].fake_mode.shape_env, {}
    for fake, tensor in zip(inputs, types.values(), strict=True):
        for traced, size in zip(fake.shape, tensor.shape, strict=True):
            if isinstance(traced, torch.SymInt):
                names[traced.node._expr] = size
                shape_env.constrain_symbol_range(traced.node._expr, 1, math.inf)
    return Traced(module, inputs, shape_env, names)


def guards_of(traced: Traced) -> tuple[Expr, ...]:
    """All that tracing and Inductor have assumed of the symbols, beyond that each is at least 1."""
    shape_env = traced.shape_env
    facts = [guard.expr for guard in shape_env.guards]
    facts += [check.expr for checks in shape_env.deferred_runtime_asserts.values() for check in checks]
    for symbol in traced.names:
        bounds = shape_env.var_to_range[symbol]
        if bounds.lower > 1:
            facts.append(sympy.Ge(symbol, bounds.lower))
        if isinstance(bounds.upper, sympy.Integer):
            facts.append(sympy.Le(symbol, bounds.upper))
        if symbol in shape_env.replacements:
            facts.append(sympy.Eq(symbol, shape_env.replacements[symbol]))
    # A fact about a size that depends on data is checked by the generated code itself.
    known = [fact for fact in facts if not any(map(shape_env.is_unbacked_symint, fact.free_symbols))]
    guards = [from_sympy(fact, traced.names) for fact in known]
    return tuple(dict.fromkeys(guard for guard in guards if guard is not True))


def _empty_inputs(
    types: Mapping[str, TensorType], values: Mapping[str, int | torch.SymInt], device: torch.device
) -> list[torch.Tensor]:
    return [
        torch.empty(
            [evaluate(size, values, _SYMBOLIC_FUNCTIONS) for size in tensor.shape],
            dtype=find_dtype(tensor.dtype),
            device="cpu" if tensor.host else device,
        )
        for tensor in types.values()
    ]


def _with_flat_inputs(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """`module` as a plain function of its placeholders, with no packing of arguments or results."""
    module.graph.set_codegen(torch.fx.CodeGen())
    module.recompile()
    return module
