"""Reads the launches of aotc's Triton kernels in a graph. torch keeps most of each in a private table."""

from collections.abc import Mapping
from typing import Any

from torch._higher_order_ops import triton_kernel_wrap

LAUNCH = triton_kernel_wrap.triton_kernel_wrapper_mutation


def kernel_and_arguments(launch: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of the kernel, and all its arguments, given the keyword arguments of a call of `LAUNCH`."""
    table = triton_kernel_wrap.kernel_side_table
    constants = table.get_constant_args(launch["constant_args_idx"])
    kernel: Any = table.get_kernel(launch["kernel_idx"])
    return kernel.fn.__name__, {**launch["kwargs"], **constants}
