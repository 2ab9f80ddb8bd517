"""Says what a program does with a weight's own memory, for which a copy of the weight would not do."""

from aotc.compat.private_torch import schema_of
from aotc.ir.plan import Op, Program, Return, tensors_read, walk, writes
from aotc.ops.dispatch import find_op


def shared_weights(program: Program) -> set[str]:
    """The weights that a call may write to or return, themselves or through a view."""
    shared: set[str] = set()
    for variant in program.variants:
        origins = {name: {name} for name in program.weights}
        for step in walk(variant.steps):
            if isinstance(step, Return):
                shared.update(*[origins.get(name, ()) for name in tensors_read(step)])
            elif isinstance(step, Op) and not step.op.startswith("aotc."):
                viewed, written = _aliased(step)
                shared.update(*[origins.get(name, ()) for name in written])
                found = {weight for name in viewed for weight in origins.get(name, ())}
                origins |= dict.fromkeys(writes(step), found)
    return shared


def _aliased(op: Op) -> tuple[list[str], list[str]]:
    """The tensors whose memory an op's results may share, and those among them that it writes to."""
    viewed: list[str] = []
    written: list[str] = []
    for place, parameter in enumerate(schema_of(find_op(op.op)).arguments):
        if parameter.alias_info:
            given = op.args[place] if place < len(op.args) else op.kwargs.get(parameter.name)
            names = tensors_read(Return(given))
            viewed += names
            written += names if parameter.alias_info.is_write else []
    return viewed, written
