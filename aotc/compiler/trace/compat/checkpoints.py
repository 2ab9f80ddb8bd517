"""Traces through `torch.utils.checkpoint`."""

import inspect
from collections.abc import Sequence

from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import VariableTracker
from torch.utils.checkpoint import checkpoint

from aotc.compat.patches import Patch, value


def _call_plainly(
    variable: object, tx: Translator, args: Sequence[VariableTracker], kwargs: dict[str, VariableTracker]
) -> VariableTracker:
    parameters = inspect.signature(checkpoint).parameters.values()
    settings = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY} | {"preserve_rng_state"}
    tx.call_function(args[0], list(args[1:]), {k: v for k, v in kwargs.items() if k not in settings})
    return tx.pop()


PLAIN_CHECKPOINTS = (
    Patch(
        "torch._dynamo.variables.higher_order_ops:CheckpointHigherOrderVariable.call_function",
        "with gradients off, `checkpoint(function, *args)` is `function(*args)`, which a plan can hold",
        value(_call_plainly),
    ),
)
