"""Rewrites an exported program as a `Graph` of plan steps."""

import enum
import operator
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.multiprocessing.reductions import StorageWeakRef

from aotc.compat.private_torch import OpOverload, is_fake, schema_of
from aotc.compiler.cut_kinds import DATA_SIZE
from aotc.compiler.graph import Graph
from aotc.compiler.operators import mutated, named_arguments
from aotc.compiler.symbolic import example_value, from_sympy, number_expr
from aotc.compiler.trace.compat.size_questions import Answers, conditions
from aotc.compiler.trace.errors import TraceError
from aotc.errors import BuildError
from aotc.ir.expr import FUNCTIONS, Expr, symbols
from aotc.ir.plan import (
    Arg,
    Const,
    Op,
    Ref,
    Return,
    Sym,
    TensorType,
    Weight,
    leaves,
    symbols_read,
    tensors_read,
)
from aotc.modules.containers import literal
from aotc.modules.layouts import memory_order
from aotc.modules.values import tensor_digest
from aotc.ops.dispatch import dtype_name
from aotc.ops.library import BRANCH, SCALAR

_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)
_NOTES = {"_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size"}
_CLONE = "aten.clone.default"
# `torch.tensor([...])` in a forward copies a constant, though its fake result shares the constant's memory.
_RENAMED = {"aten.lift_fresh_copy.default": _CLONE}
_GIVE_FLOATS = {"float", "truediv", "sqrt", "exp", "log"}
_SIZE = "aten.sym_size.int"
# How Dynamo may name a child of a module that has a `__getattr__` of its own, as those of diffusers do.
_SUBMODULE = re.compile(r"__dict__\['_modules'\]\['(\w+)'\]")


def convert(
    program: torch.export.ExportedProgram,
    names: Sequence[str],
    device: torch.device,
    prefix: str,
    numbers: Collection[str] = (),
    answers: Answers | None = None,
) -> Graph:
    """The graph of `program`, whose inputs get these names and whose result is a tuple of its outputs.

    `device` is the one that stands for the target. `prefix` is dropped from module and weight names. The
    inputs that are `numbers` are tensors only for the trace. `answers` give the graph's conditions.
    """
    try:
        return _Converter(device, prefix).run(program, names, numbers, answers or {})
    except TraceError:
        raise
    except BuildError as error:
        raise TraceError(error.message) from error


class _Converter:
    def __init__(self, device: torch.device, prefix: str) -> None:
        self._device, self._prefix = device, prefix
        self._graph = Graph({}, {}, [], {}, {})
        self._symbols: dict[sympy.Basic, str] = {}
        self._sizes: set[str] = set()
        self._memory: dict[str, StorageWeakRef] = {}
        self._shape_env: ShapeEnv | None = None
        self._scalars = 0
        self._sides = ""
        self._either_type: set[str] = set()
        self._floats: set[str] = set()

    def run(
        self,
        program: torch.export.ExportedProgram,
        names: Sequence[str],
        numbers: Collection[str],
        answers: Answers,
    ) -> Graph:
        graph, unused = self._graph, iter(names)
        state = program.state_dict | program.constants
        placeholders = program.graph.find_nodes(op="placeholder")
        operands = []
        for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                name = next(unused)
                operands.append(Sym(name) if name in numbers else self._input(name, node.meta["val"]))
            else:
                operands.append(self._weight(spec, node.meta["val"], state[spec.target]))
        self._sizes = set(self._symbols.values())
        graph.steps.append(Return(self._inline(program.graph_module, operands)))
        graph.guards = self._guards()
        if self._shape_env:
            sizes = {symbol: name for symbol, name in self._symbols.items() if name in self._sizes}
            graph.conditions = conditions(answers, self._shape_env, sizes)
        return graph

    def _input(self, name: str, value: torch.Tensor) -> Ref:
        for size in value.shape:
            if isinstance(size, torch.SymInt):
                self._shape_env = size.node.shape_env
                if size.node.expr.is_Symbol:
                    self._symbols.setdefault(size.node.expr, f"s{len(self._symbols)}")
        self._graph.arguments[name] = Ref(name)
        self._graph.inputs[name] = self._declare(name, value)
        return Ref(name)

    def _weight(self, spec: InputSpec, fake: torch.Tensor, value: object) -> Ref:
        assert spec.target is not None
        if not isinstance(value, torch.Tensor):
            raise TraceError(f"{spec.target} is a {type(value).__name__}, which a plan cannot hold")
        name = spec.target.removeprefix(self._prefix)
        if spec.kind == InputKind.CONSTANT_TENSOR and not spec.target.startswith(self._prefix):
            if is_fake(value):
                raise TraceError("it reads a NumPy array, whose values a trace loses")
            # Export numbers these afresh in each trace, and several traces make one program.
            name = f"constant-{dtype_name(value.dtype)}{list(value.shape)}-{tensor_digest(value)}"
        saved = spec.kind == InputKind.PARAMETER or (spec.kind == InputKind.BUFFER and spec.persistent)
        stored = spec.kind != InputKind.PARAMETER
        if stored and value.dtype in (torch.complex32, torch.complex128):
            raise TraceError(f"{spec.target} is {dtype_name(value.dtype)}, which safetensors cannot store")
        whole = self._declare(f"@{name}", fake)
        self._graph.weights[f"@{name}"] = Weight(name, whole, (name,) if saved else (), stored=stored)
        if stored:
            self._graph.constants[name] = value
        return Ref(f"@{name}")

    def _guards(self) -> tuple[Expr, ...]:
        if self._shape_env is None:
            return ()
        guards: list[Expr] = []
        for symbol, name in self._symbols.items():
            if name in self._sizes:
                bounds = self._shape_env.var_to_range[symbol]
                guards.append(("ge", name, int(bounds.lower)))
                if bounds.upper < 2**62:
                    guards.append(("le", name, int(bounds.upper)))
        for guard in self._shape_env.guards:
            guards.append(from_sympy(self._shape_env.simplify(guard.expr), self._symbols))
        return tuple(guard for guard in dict.fromkeys(guards) if guard is not True)

    def _inline(self, module: torch.fx.GraphModule, operands: Sequence[Any]) -> Any:
        values: dict[torch.fx.Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder"), operands, strict=True)
        )
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op != "placeholder":
                args, kwargs = self._arg(node.args, values), self._arg(node.kwargs, values)
                if node.op == "output":
                    return args[0]
                values[node] = self._call(node, args, kwargs)
        raise AssertionError("an fx graph ends with its output")

    def _arg(self, value: object, values: dict[torch.fx.Node, Any]) -> Any:
        if isinstance(value, torch.fx.Node):
            return values[value]
        if isinstance(value, tuple | list):
            return tuple(self._arg(item, values) for item in value)
        if isinstance(value, dict):
            return {key: self._arg(item, values) for key, item in value.items()}
        if isinstance(value, torch.device):
            return Const("device", "host" if self._on_host(value) else "target")
        try:
            return literal(value.value if isinstance(value, enum.Enum) else value)
        except TypeError as error:
            raise TraceError(f"an operator is given a {type(value).__name__}") from error

    def _call(self, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        target, value = node.target, node.meta.get("val")
        name = getattr(target, "__name__", str(target))
        if target is operator.getitem:
            return args[0][args[1]]
        if name == "wrap_with_set_grad_enabled":
            return self._inline(args[1], args[2:])
        if name == "wrap_with_autocast" and not args[2]:
            return self._inline(args[4], args[5:])
        if isinstance(target, OpOverload):
            if name.partition(".")[0] in _NOTES:
                return None
            if name == "detach_.default":
                return args[0]
            if str(target) == SCALAR:
                return self._python_arithmetic(*args)
            if args and isinstance(args[0], Sym) and name in ("item.default", "_local_scalar_dense.default"):
                self._name_scalar(value, str(args[0].expr))
                return args[0]
            if name == "contiguous.default" and node.args[0].target is torch.ops.aten.alias.default:
                # `Questions.contiguous` put the alias there.
                args = (Ref(self._graph.bases[args[0].name]), *args[1:])
            if str(target) == _SIZE:
                return _scalar(self._graph.shape(args[0])[args[1]])
            if str(target) == "aten.sym_numel.default":
                return _scalar(self._expr(value))
            return self._op(node, args, kwargs)
        if isinstance(value, _SCALARS):
            return self._arithmetic(name, args, value)
        what = "turns autocast on" if name == "wrap_with_autocast" else f"calls {name}, which is no operator"
        raise TraceError(f"it {what}")

    def _arithmetic(self, name: str, args: Any, value: Any) -> Arg:
        parts = [arg.expr if isinstance(arg, Sym) else arg for arg in args]
        function = {"trunc": "int"}.get(name) or name.strip("_").removeprefix("sym_").replace("ite", "if")
        # Values read from data keep Python's own order of operations, which sympy would change.
        plain = function in FUNCTIONS and all(isinstance(arg, bool | int | float | Sym) for arg in args)
        if plain and not self._sizes.issuperset(symbols(*parts)):
            return Sym((function, *parts))
        return _scalar(self._expr(value))

    def _python_arithmetic(self, function: str, dtype: Const, mixed: bool, *operands: Arg) -> Sym:
        """A step for one of the operations that `python_arithmetic` kept from sympy."""
        expr = (function, *[number_expr(operand) for operand in operands if operand is not None])
        name = self._new_scalar(None)
        if mixed or (
            dtype.name == "float64" and function not in _GIVE_FLOATS and self._either_type & {*symbols(expr)}
        ):
            self._either_type.add(name)
        self._graph.steps.append(Op(SCALAR, (Sym(expr),), (name,)))
        return Sym(name)

    def _op(self, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        value = node.meta.get("val")
        stack = node.meta.get("nn_module_stack", {}).values()
        paths = [_SUBMODULE.sub(r"\1", path) + "." for path, _ in stack]
        inside = [path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)]
        module = inside[-1].rstrip(".") if inside else ""
        unpack = isinstance(value, tuple | list)
        results = list(value) if unpack else [] if value is None else [value]
        out: list[str | None] = []
        reads_of_sizes: list[Op] = []
        for result in results:
            if isinstance(result, torch.Tensor):
                # Paths agree on names up to a branch, and share none after it.
                # Weights are not counted, since each path reads its own.
                tensor = f"t{len(self._memory) - len(self._graph.weights)}{self._sides}"
                out.append(tensor)
                reads_of_sizes += self._read_new_sizes(tensor, result, module)
                self._declare(tensor, result)
            else:
                out.append(None if result is None else self._new_scalar(result))
        cut = DATA_SIZE if reads_of_sizes else None
        op = Op(
            _RENAMED.get(str(node.target), str(node.target)), args, tuple(out), kwargs, unpack, module, cut
        )
        for name in filter(None, out):
            operands = [*mutated(op), *tensors_read(op)] if op.op != _CLONE and name in self._memory else []
            if base := next((n for n in operands if self._memory[n] == self._memory[name]), None):
                self._graph.bases[name] = base
        if self._either_type.intersection(symbols_read(op)):
            self._check_either_type(op)
        if op.op == BRANCH:
            self._sides += "y" if args[1] else "n"
        if op.op.startswith("aten.squeeze"):
            self._check_squeeze(op)
        self._graph.steps += [self._with_stated_dtype(op, node.target), *reads_of_sizes]
        handles = tuple(name and (Ref(name) if name in self._memory else Sym(name)) for name in out)
        return handles if unpack else handles[0] if handles else None

    def _with_stated_dtype(self, op: Op, target: OpOverload) -> Op:
        """`op`, made not to rely on a default dtype that the compiler's processes will not have."""
        default, types = dtype_name(torch.get_default_dtype()), self._graph.types
        if default == "float32" or not any(n in types and types[n].dtype == default for n in op.out):
            return op
        stated = Const("dtype", default)
        if stated in (*op.args, *op.kwargs.values()) or default in [types[n].dtype for n in tensors_read(op)]:
            return op
        if not any(p.name == "dtype" and p.kwarg_only for p in schema_of(target).arguments):
            raise TraceError(f"the dtype of its {op.op} follows torch's default, which is {default}")
        return replace(op, kwargs={**op.kwargs, "dtype": stated})

    def _check_either_type(self, op: Op) -> None:
        is_float = any("float" in self._graph.types[name].dtype for name in tensors_read(op))
        if not is_float and not named_arguments(op).get("dtype"):
            raise TraceError(f"it gives {op.op} a number that is an int for some data and a float for other")

    def _check_squeeze(self, op: Op) -> None:
        shape, dims = self._graph.shape(op.args[0]), named_arguments(op).get("dim")
        chosen = (
            shape if dims is None else [shape[dim] for dim in leaves(dims) if shape and isinstance(dim, int)]
        )
        if not self._sizes.issuperset(symbols(*chosen)):
            raise TraceError("it squeezes a dimension whose size depends on data, so its rank does too")

    def _read_new_sizes(self, name: str, tensor: torch.Tensor, module: str) -> list[Op]:
        steps: list[Op] = []
        for dim, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and not self._is_known(size):
                self._symbols[size.node.expr] = scalar = self._new_scalar(None)
                steps.append(Op(_SIZE, (Ref(name), dim), (scalar,), module=module))
        return steps

    def _is_known(self, size: torch.SymInt) -> bool:
        """Whether a size follows from known ints. Compiled code cannot work one out from a float."""
        is_named = size.node.expr.free_symbols <= self._symbols.keys()
        return is_named and self._floats.isdisjoint(symbols(self._expr(size)))

    def _new_scalar(self, value: object) -> str:
        name = f"u{self._scalars}"
        self._scalars += 1
        self._name_scalar(value, name)
        return name

    def _name_scalar(self, value: object, name: str) -> None:
        if hasattr(value, "node") and value.node.expr.free_symbols - self._symbols.keys():
            self._symbols[value.node.expr] = name
        if isinstance(value, torch.SymFloat):
            self._floats.add(name)

    def _declare(self, name: str, tensor: torch.Tensor) -> TensorType:
        if tensor.layout != torch.strided:
            raise TraceError(f"it uses a tensor with the layout {tensor.layout}")
        shape = tuple(self._expr(size) for size in tensor.shape)
        self._graph.types[name] = TensorType(shape, dtype_name(tensor.dtype), self._on_host(tensor.device))
        if order := memory_order([*map(example_value, tensor.shape)], [*map(example_value, tensor.stride())]):
            self._graph.orders[name] = order
        self._memory[name] = StorageWeakRef(tensor.untyped_storage())
        return self._graph.types[name]

    def _expr(self, value: Any) -> Expr:
        return from_sympy(value.node.expr, self._symbols) if hasattr(value, "node") else value

    def _on_host(self, device: torch.device) -> bool:
        return device.type != self._device.type


def _scalar(expr: Expr) -> Arg:
    return Sym(expr) if isinstance(expr, str | tuple) else expr
