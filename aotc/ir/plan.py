"""The plan: what a program takes, the weights that it reads, and the steps that it runs.

The same steps describe a traced graph, the inside of a piece, the setup of weights and a whole program.
Tensors and scalars share one namespace: a `Ref` names a tensor, and a symbol in an `Expr` names a scalar.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, TypeVar

from aotc.errors import CorruptArtifact
from aotc.ir.expr import Expr, symbols
from aotc.ir.specs.kernels import StoredKernel
from aotc.ir.specs.packing import Packing
from aotc.ir.specs.programs import ProgramSpec

S = TypeVar("S", bound=ProgramSpec)


@dataclass(frozen=True)
class TensorType:
    """A tensor's shape and dtype. `host` marks one that stays on the CPU whatever the target."""

    shape: tuple[Expr, ...]
    dtype: str
    host: bool = False


@dataclass(frozen=True)
class Ref:
    """The tensor of this name: an input, a weight or an earlier step's result."""

    name: str


@dataclass(frozen=True)
class Sym:
    """A scalar that is worked out on each call."""

    expr: Expr


@dataclass(frozen=True)
class Const:
    """A constant that JSON has no form for. A device is `target` or `host`; a float is `inf` or `nan`.

    A `digest` stands for a string that a call must pass. A `text` is a string that a program returns, named
    by its digest, and taken from the call or from the live module. An `argument` is a container of the
    call's that it returns, named by the parameter and each position within, such as `state/0`. A `cache`
    stands for a KV cache that a call must pass, and `any` for an argument that is only handed on.
    """

    kind: Literal[
        "dtype", "device", "layout", "memory_format", "float", "complex", "digest", "text", "argument",
        "cache", "any",
    ]  # fmt: skip
    name: str


@dataclass(frozen=True)
class Tree:
    """A container among a program's arguments or results.

    `kind` is `tuple`, `list`, `dict`, or the `module:name` of a dataclass, named tuple or output class. Among
    the arguments, `mapping` stands for any mapping, and `sequence` for a tuple or a list.
    """

    kind: str
    items: tuple["Arg", ...]
    keys: tuple[str | int | Const, ...] = ()


Arg: TypeAlias = bool | int | float | str | Ref | Sym | Const | Tree | tuple[Any, ...] | None


@dataclass(frozen=True)
class Cut:
    """A kind of op that stays outside compiled code. `text` tells the user why.

    A `movable` cut may move past ops that it does not depend on, to share a gap between pieces with another.
    A `replayable` one does nothing on the host but launch kernels.
    """

    text: str
    movable: bool = False
    replayable: bool = False


@dataclass(frozen=True)
class Op:
    """Calls a torch operator, such as `aten.linear.default`.

    `out` names each result, with `None` for one that nothing uses. `unpack` says that the operator returns
    a sequence. `module` is where the op came from, and `cut` is its kind of cut, if it is one. A
    `replayable` step may be part of a CUDA graph: neither its sizes nor its work depend on the host, or
    it only makes a tensor of a host value, which becomes an input of the graph.
    """

    op: str
    args: tuple[Arg, ...]
    out: tuple[str | None, ...]
    kwargs: dict[str, Arg] = field(default_factory=dict)
    unpack: bool = False
    module: str = ""
    cut: Cut | None = None
    replayable: bool = False


@dataclass(frozen=True)
class Call:
    """Calls the piece with this hash on the named tensors."""

    piece: str
    args: tuple[str, ...]
    out: tuple[str, ...]
    modules: tuple[str, ...] = ()
    replayable: bool = False


@dataclass(frozen=True)
class Branch:
    """Goes on with one of two step lists. Like `Return`, it ends the list that it is in."""

    condition: Expr
    then: tuple["Step", ...]
    otherwise: tuple["Step", ...]


@dataclass(frozen=True)
class Return:
    """Ends a step list with its result."""

    value: Arg


Step: TypeAlias = Op | Call | Branch | Return


@dataclass(frozen=True)
class Artifact:
    """A piece as native code, for calls where the symbols have these `sizes` and every guard holds.

    It `widens` the float32 inputs at these places as it reads them, so they may come in 16 bits.
    """

    file: str
    sizes: dict[str, int] = field(default_factory=dict)
    guards: tuple[Expr, ...] = ()
    widens: tuple[int, ...] = ()


@dataclass(frozen=True)
class Piece:
    """The graph between cuts, with every name replaced by its position.

    Inputs and results are contiguous tensors, and no input is changed. Each symbol is, alone, a dimension
    of some input. `batch` lists the symbols that a batch size fixes. Artifacts are tried in order.
    `least` has the smallest value of each symbol that cannot be small, such as a number of samples of sound.

    Each of `fixed` gives sizes that get code of their own. `samples` are sizes that the model is known to
    take, where not just any will do: the dynamic code is made for the first, and checked at the others.
    """

    inputs: dict[str, TensorType]
    steps: tuple[Op, ...]
    outputs: tuple[str, ...]
    batch: tuple[str, ...] = ()
    artifacts: tuple[Artifact, ...] = ()
    least: dict[str, int] = field(default_factory=dict)
    fixed: tuple[dict[str, int], ...] = ()
    samples: tuple[dict[str, int], ...] = ()


@dataclass(frozen=True)
class Merge:
    """A weight that a checkpoint stores in parts, such as one tensor for each expert."""

    how: Literal["stack", "cat"]
    dim: int
    parts: tuple["Source", ...]


@dataclass(frozen=True)
class View:
    """The elements of `part`, which must have this `shape`, as a checkpoint's conversion rearranges them.

    `args` are a dimension, a start and a stop for `narrow`, the order of the dimensions for `permute`, and
    the new shape for `reshape`.
    """

    how: Literal["narrow", "permute", "reshape"]
    args: tuple[int, ...]
    part: "Source"
    shape: tuple[int, ...]


Source: TypeAlias = str | Merge | View


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer, or the part of one that a rank reads.

    `name` is what the module calls it, and `type` describes all of it. `sources` are the spellings that
    a checkpoint may use. Each slice is a dimension, a start and a stop. A `stored` weight is in the
    program's constants file, which serves when no checkpoint has it. `tied` has the spellings of the weights
    that the model ties it to, itself among them. The first that a checkpoint holds serves if it has none of
    `sources`. A weight with a `packing` is quantized in the checkpoint.
    """

    name: str
    type: TensorType
    sources: tuple[Source, ...] = ()
    slices: tuple[tuple[int, int, int], ...] = ()
    stored: bool = False
    tied: tuple[Source, ...] = ()
    packing: Packing | None = None


@dataclass(frozen=True)
class Assumption:
    """Something that a trace took to be true of an argument or a weight, besides its type.

    | kind | it holds if |
    | --- | --- |
    | `layout` | the tensor has no gaps, and its dimensions lie in memory in `order`, or else in their own |
    | `distinct` | it is not the same object as the tensor that `other` names |
    | `unset` | its attribute `other` is absent or `False` |
    | `class` | it is no `Parameter` |
    | `builtin` | the number that `tensor` names is of no subclass of float, such as NumPy's |
    | `no_grad` | gradients are off |
    | `inherited` | the container at this place in the arguments has no attribute `other` of its own |
    """

    kind: Literal["layout", "distinct", "unset", "class", "builtin", "no_grad", "inherited"]
    tensor: str = ""
    other: str = ""
    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class Variant:
    """One trace of a program, and the contract that a call must meet to use it.

    `arguments` holds a pattern for each parameter: a `Ref` stands for a tensor of the type in `inputs`,
    and anything else must be equal. Where a `Ref` is repeated, so must the tensor be. The tensors' sizes give
    the symbols, which must satisfy `guards`. A `Sym` such as `int(a0)` stands for any number of that type,
    which gives that symbol. `fixed` has the sizes with code of their own, if the batch sizes do not say.
    `has_gaps` says that the model may well take sizes that fail a guard, which were not worth a trace.
    """

    arguments: dict[str, Arg]
    inputs: dict[str, TensorType]
    guards: tuple[Expr, ...]
    steps: tuple[Step, ...]
    batch: tuple[str, ...] = ()
    assumptions: tuple[Assumption, ...] = ()
    fixed: tuple[dict[str, int], ...] | None = None
    has_gaps: bool = False


@dataclass(frozen=True)
class Program:
    """One traced callable on one rank.

    `setup` runs once, at load, on `weights`. `constants` is a file of the bundle. `kernels` serve its
    cuts. `spec` holds what the runtime of the model's family needs to know.
    """

    variants: tuple[Variant, ...]
    weights: dict[str, Weight] = field(default_factory=dict)
    setup: tuple[Op, ...] = ()
    pieces: dict[str, Piece] = field(default_factory=dict)
    constants: str | None = None
    kernels: dict[str, StoredKernel] = field(default_factory=dict)
    spec: ProgramSpec | None = None

    def spec_as(self, cls: type[S]) -> S:
        """`spec`, for a caller who knows what kind of program this must be."""
        if not isinstance(self.spec, cls):
            raise CorruptArtifact(f"a program of this bundle has no {cls.__name__}", "run aotc build again")
        return self.spec


def source_keys(source: Source) -> list[str]:
    """The names of the checkpoint's tensors that `source` reads."""
    if isinstance(source, Merge):
        return [key for part in source.parts for key in source_keys(part)]
    return source_keys(source.part) if isinstance(source, View) else [source]


def leaves(arg: Arg) -> Iterator[Arg]:
    """Everything in `arg` that is not a container."""
    if isinstance(arg, tuple | Tree):
        for item in arg.items if isinstance(arg, Tree) else arg:
            yield from leaves(item)
    else:
        yield arg


def map_leaves(arg: Arg, change: Callable[[Any], Any]) -> Any:
    """`arg` with `change` applied to everything in it that is not a container."""
    if isinstance(arg, Tree):
        return replace(arg, items=map_leaves(arg.items, change))
    if isinstance(arg, tuple):
        return tuple(map_leaves(item, change) for item in arg)
    return change(arg)


def map_args(op: Op, change: Callable[[Any], Any]) -> Op:
    """`op` with `change` applied to each leaf of its arguments."""
    kwargs = {name: map_leaves(value, change) for name, value in op.kwargs.items()}
    return replace(op, args=map_leaves(op.args, change), kwargs=kwargs)


def operands(step: Step) -> list[Arg]:
    """The leaves that `step` itself reads. A branch reads its condition."""
    if isinstance(step, Op):
        return list(leaves((step.args, tuple(step.kwargs.values()))))
    if isinstance(step, Call):
        return [Ref(name) for name in step.args]
    return [Sym(step.condition)] if isinstance(step, Branch) else list(leaves(step.value))


def tensors_read(step: Step) -> list[str]:
    """The names of the tensors that `step` itself reads."""
    return list(dict.fromkeys(arg.name for arg in operands(step) if isinstance(arg, Ref)))


def symbols_read(step: Step) -> list[str]:
    """The symbols that `step` itself reads."""
    return symbols(*[arg.expr for arg in operands(step) if isinstance(arg, Sym)])


def reads(step: Step) -> list[str]:
    """Every name that `step` reads, on either side if it is a branch."""
    names = tensors_read(step) + symbols_read(step)
    if isinstance(step, Branch):
        names += [name for inner in (*step.then, *step.otherwise) for name in reads(inner)]
    return names


def writes(step: Step) -> list[str]:
    """The names that `step` defines."""
    return [name for name in step.out if name is not None] if isinstance(step, Op | Call) else []


def walk(steps: tuple[Step, ...]) -> Iterator[Step]:
    """Every step, those inside branches too."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from walk((*step.then, *step.otherwise))
