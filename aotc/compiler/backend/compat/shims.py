"""Has Inductor call the C functions of `cpu/`, and finds the inputs that only they read."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch._inductor import config, ir
from torch._inductor.graph import GraphLowering

from aotc.compat.patches import Patch, install
from aotc.compat.private_torch import OpOverload, schema_of

_C_TYPES = {"Tensor": "AtenTensorHandle", "Optional[Tensor]": "AtenTensorHandle*", "int": "int64_t"}


def _signature(operator: OpOverload) -> str:
    schema = schema_of(operator)
    types = ", ".join(_C_TYPES[str(argument.type)] for argument in schema.arguments)
    return f"AOTITorchError aoti_torch_cpu_{schema.name.removeprefix('aotc::')}({types}, AtenTensorHandle*)"


def _with_signatures(known: object, operators: Sequence[OpOverload]) -> dict[OpOverload, list[str]]:
    return {each: [_signature(each)] for each in operators}


_PATCHES = (
    Patch(
        "torch._inductor.config:aot_inductor.custom_ops_to_c_shims",
        "Inductor would call a custom operator through torch's dispatcher, which an artifact cannot use",
        _with_signatures,
    ),
)


def call_directly(operators: Sequence[OpOverload]) -> None:
    """Has generated code call `aoti_torch_cpu_NAME` for each operator, whose second tensor is a weight."""
    install(_PATCHES, operators)


def widened_inputs(graph: GraphLowering) -> tuple[int, ...]:
    """The places of the float32 inputs of `graph` that are only ever read as such an operator's weight."""
    operators = config.aot_inductor.custom_ops_to_c_shims
    weights = [
        operation.inputs[1]
        for operation in graph.operations
        if isinstance(operation, ir.ExternKernel) and operation.op_overload in operators
    ]
    # Where Inductor makes a copy or a view for the call, that reads the weight as float32.
    given_as_is = Counter(weight.get_name() for weight in weights if isinstance(weight, ir.InputBuffer))
    # Readers come from the fx graph: Inductor's own lists leave out torch's kernels and a scatter's index.
    return tuple(
        place
        for place, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if 0 < len(node.users) == given_as_is[node.target]
        and all(user.target in operators and user.args[0] is not node for user in node.users)
        and node.meta["val"].dtype == torch.float32
    )
