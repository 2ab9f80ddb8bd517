"""Defines aotc's own operators, so that a trace records each as one call.

Most have a shape function and no implementation: the runtime binds each by name when it loads a plan.
`torch.library.custom_op` is avoided because it imports Dynamo on its first call.
"""

import functools
from collections.abc import Callable

import torch

SCALAR_TENSOR = "aten.scalar_tensor.default"
BRANCH = "aotc.branch.default"
SCALAR = "aotc.scalar.default"
EXPECT = "aotc.expect.default"
CALLBACK = "aotc.callback.default"
MEMBER = "aotc.member.default"
ALL_REDUCE = "aotc.all_reduce.default"
ALL_GATHER = "aotc.all_gather.default"
SEND = "aotc.send.default"
RECEIVE = "aotc.receive.default"
QUANTIZE = "aotc.quantize.default"
REPACK = "aotc.repack.default"
QUANTIZED_LINEAR = "aotc.quantized_linear.default"
EXPERT_LINEAR = "aotc.expert_linear.default"
# These may stay inside a piece: the compiler has code of its own for them.
LOWERED = (QUANTIZED_LINEAR, EXPERT_LINEAR)


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library("aotc", "FRAGMENT")


def define(schema: str, shape_function: Callable[..., object]) -> None:
    """Defines `aotc::<schema>`, unless it is defined already."""
    name = schema.partition("(")[0]
    if not hasattr(torch.ops.aotc, name):
        _library().define(schema)
        torch.library.register_fake(f"aotc::{name}", shape_function, lib=_library())


def implement(schema: str, function: Callable[..., object]) -> None:
    """Defines `aotc::<schema>` as `function` on every device, unless it is defined already."""
    name = schema.partition("(")[0]
    if not hasattr(torch.ops.aotc, name):
        _library().define(schema)
        _library().impl(name, function, "CompositeExplicitAutograd")


@functools.cache
def make_traceable(name: str, shape_function: Callable[..., object]) -> None:
    """Gives an implemented operator the shape function that a trace needs."""
    torch.library.register_fake(f"aotc::{name}", shape_function, lib=_library())
