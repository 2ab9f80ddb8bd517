"""Resolves a list of steps, once, into calls on a table of named values."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from aotc.errors import Error
from aotc.ir.expr import evaluate
from aotc.ir.plan import Arg, Branch, Call, Const, Op, Ref, Return, Step, Sym, Tree, leaves, reads, writes
from aotc.modules.containers import container_maker, find_class, open_container
from aotc.ops.dispatch import constant, dtype_name, find_op
from aotc.ops.library import CALLBACK, EXPECT, SCALAR
from aotc.runtime.execute.artifacts import ArtifactCall
from aotc.runtime.execute.callbacks import call_back
from aotc.runtime.execute.outputs import Output

Values: TypeAlias = dict[str, Any]
Bound: TypeAlias = Callable[[Values], Any]
Binder: TypeAlias = Callable[[Sequence[Step]], Bound]
# Where a table holds the live module's strings, by digest. Those that a call passes are in the table itself.
MODULE_TEXTS = "module texts"
# Where a table holds the call's arguments, by name.
ARGUMENTS = "call arguments"


@dataclass(frozen=True)
class Scope:
    """What a plan's names stand for. `ops` takes precedence over torch's operators.

    `replay`, if given, turns a stretch of replayable steps into one step, given a way to bind them.
    """

    device: torch.device
    ops: Mapping[str, Callable[..., object]]
    pieces: Mapping[str, ArtifactCall]
    replay: Callable[[Sequence[Step], Binder], Bound] | None = None


def bind_steps(steps: Sequence[Step], scope: Scope, ready: Collection[str] = ()) -> Bound:
    """A function that runs `steps` and gives the result of the last, freeing values after their last use.

    `ready` names the tensors that are known to be laid out as a piece needs.
    """
    ready = {*ready, *[name for step in steps if isinstance(step, Call) for name in step.out]}
    sequence, end = [], bind_step(steps[-1], scope, ready)
    lives = zip(steps[:-1], last_uses(steps), strict=False)
    for replayable, group in itertools.groupby(lives, lambda life: getattr(life[0], "replayable", False)):
        stretch = list(group)
        if replayable and scope.replay and any(isinstance(step, Call) for step, _ in stretch):
            made = [name for step, _ in stretch for name in writes(step)]
            gone = [name for _, dead in stretch for name in dead]
            kept = tuple(Ref(name) for name in made if name not in gone)
            inner = (*[step for step, _ in stretch], Return(kept))
            bind = functools.partial(bind_steps, scope=replace(scope, replay=None), ready=ready)
            sequence.append((scope.replay(inner, bind), [name for name in gone if name not in made]))
        else:
            sequence += [(bind_step(step, scope, ready), dead) for step, dead in stretch]

    def run(values: Values) -> Any:
        for step, dead in sequence:
            step(values)
            for name in dead:
                del values[name]
        return end(values)

    return run


def last_uses(steps: Sequence[Step]) -> list[list[str]]:
    """For each step, the results of these steps that nothing needs after it."""
    last = {name: index for index, step in enumerate(steps) for name in (*reads(step), *writes(step))}
    dead: list[list[str]] = [[] for _ in steps]
    for step in steps:
        for name in writes(step):
            dead[last[name]].append(name)
    return dead


def bind_step(step: Step, scope: Scope, ready: Collection[str] = ()) -> Bound:
    """A function that runs one step, reading and writing the table."""
    if isinstance(step, Op):
        return _bind_op(step, scope)
    if isinstance(step, Call):
        return _bind_call(step, scope, ready)
    if isinstance(step, Return):
        return bind_arg(step.value, scope.device)
    assert isinstance(step, Branch)
    then, otherwise = bind_steps(step.then, scope, ready), bind_steps(step.otherwise, scope, ready)
    return lambda values: (then if evaluate(step.condition, values) else otherwise)(values)


def bind_arg(arg: Arg, device: torch.device) -> Bound:
    """A function that gives the value of `arg`."""
    if isinstance(arg, Ref):
        return operator.itemgetter(arg.name)
    if isinstance(arg, Sym):
        return lambda values: evaluate(arg.expr, values)
    if isinstance(arg, Tree):
        items = [bind_arg(item, device) for item in arg.items]
        cls = find_class(arg) or (Output if arg.keys else tuple)
        if any(isinstance(key, Const) for key in arg.keys):
            keys = bind_arg(arg.keys, device)
            return lambda values: container_maker(cls, keys(values))([item(values) for item in items])
        make = container_maker(cls, arg.keys)
        return lambda values: make([item(values) for item in items])
    if isinstance(arg, tuple) and any(isinstance(leaf, Ref | Sym | Const) for leaf in leaves(arg)):
        items = [bind_arg(item, device) for item in arg]
        return lambda values: [item(values) for item in items]
    if isinstance(arg, Const) and arg.kind == "text":
        return functools.partial(_text, arg.name)
    if isinstance(arg, Const) and arg.kind == "argument":
        return functools.partial(argument_at, arg.name.split("/"))
    value = constant(arg, device) if isinstance(arg, Const) and arg.kind != "digest" else arg
    return lambda values: value


def argument_at(place: list[str], values: Values) -> object:
    """The container that an argument's name, and then a position at each depth, lead to."""
    value = values[ARGUMENTS][place[0]]
    for position in place[1:]:
        opened = open_container(value)
        assert opened is not None
        value = opened[2][int(position)]
    return value


def _text(digest: str, values: Values) -> str:
    text: str | None = values.get(digest, (values[MODULE_TEXTS] or {}).get(digest))
    if text is None:
        raise Error(
            "this module passes on a string of its own, and a bundle holds only the digest of that",
            "make the module and call aotc.attach(module)",
        )
    return text


def conform(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy of it if compiled code would misread its memory."""
    if tensor.is_neg() or tensor.is_conj() or (tensor.is_cuda and tensor.data_ptr() % 16):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def _expect(tensor: torch.Tensor, shape: Sequence[int], dtype: str, maker: str) -> None:
    if (tuple(tensor.shape), dtype_name(tensor.dtype)) != (tuple(shape), dtype):
        raise Error(
            f"{maker} returned {dtype_name(tensor.dtype)}{list(tensor.shape)}, "
            f"and its fake implementation said {dtype}{list(shape)}",
            "correct its register_fake function and build again",
        )


# The work of a scalar step is in its argument.
_BUILT_IN_OPS: Mapping[str, Callable[..., Any]] = {
    EXPECT: _expect,
    SCALAR: lambda number: number,
    CALLBACK: call_back,
}


def _bind_op(op: Op, scope: Scope) -> Bound:
    function: Callable[..., Any] = _BUILT_IN_OPS.get(op.op) or scope.ops.get(op.op) or find_op(op.op)
    args = [bind_arg(arg, scope.device) for arg in op.args]
    kwargs = [(name, bind_arg(arg, scope.device)) for name, arg in op.kwargs.items()]
    out = op.out

    def run(values: Values) -> None:
        result = function(*[arg(values) for arg in args], **{name: arg(values) for name, arg in kwargs})
        if op.unpack:
            if len(result) != len(out):
                raise Error(f"{op.op} gave {len(result)} results, and its trace gave {len(out)}")
            values.update((name, item) for name, item in zip(out, result, strict=True) if name is not None)
        elif out and out[0] is not None:
            values[out[0]] = result

    return run


def _bind_call(call: Call, scope: Scope, ready: Collection[str]) -> Bound:
    piece, names, out = scope.pieces[call.piece], call.args, call.out
    loose = [index for index, name in enumerate(names) if name not in ready]

    def run(values: Values) -> None:
        tensors = [values[name] for name in names]
        for index in loose:
            tensors[index] = conform(tensors[index])
        values.update(zip(out, piece(tensors), strict=True))

    return run
