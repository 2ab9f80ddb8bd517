"""The private parts of torch that a load may use. Importing torch has imported all of them already."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# torch's manual teaches these, but gives them no public home.
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensorMode", "OpOverload", "TorchDispatchMode", "is_fake", "tree_leaves", "tree_map_only"]

# A number that changes whenever a dict is written to. It is C++, and does not import Dynamo.
dict_version = torch._C._dynamo.guards.dict_version
# The product of two FP8 matrices.
scaled_mm = torch.ops.aten._scaled_mm.default
# The innermost of this thread's dispatch modes, or `None`.
current_dispatch_mode = _get_current_dispatch_mode
_FAKE = torch._C._TorchDispatchModeKey.FAKE


def schema_of(operator: OpOverload) -> torch.FunctionSchema:
    """The operator's parameters, and which of them it aliases or writes to."""
    return operator._schema


def is_from_state_dict(tensors: object) -> bool:
    """Whether this is a dict that `Module.state_dict` returned."""
    return hasattr(tensors, "_metadata")


def active_transform() -> str | None:
    """The name of what is transforming or recording this thread's operators, if anything is."""
    if torch._C._are_functorch_transforms_active():
        return "vmap or another transform of torch.func"
    if torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_FAKE):
        return "torch.export or another trace on fake tensors"
    if torch._C._is_tracing():
        return "torch.jit.trace"
    return "forward-mode autograd" if torch.autograd.forward_ad._current_level >= 0 else None


def tensors_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A check that its arguments have the dtypes, shapes and strides that `tensors` have now, in one call."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards: Any = torch._C._dynamo.guards.TensorGuards  # torch's stub has the wrong types
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def tensors_sharing(storage: torch.UntypedStorage) -> int:
    """How many tensors use this memory."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # less the Python object


def load_aoti(path: str, device: torch.device) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """The function in one of AOTInductor's shared objects. The public loader imports Dynamo."""
    if device.type == "cpu":
        return torch._C._aoti.AOTIModelContainerRunnerCpu(path, 1).run  # type: ignore[call-arg]
    # The last argument drops the events that order calls, which a CUDA graph could not capture.
    with torch.cuda.device(device):
        return torch._C._aoti.AOTIModelContainerRunnerCuda(path, 1, str(device), "", True).run  # type: ignore[call-overload]


def is_on_default_stream(device: torch.device) -> bool:
    """Whether this thread's work goes to the default stream. The public call takes ten times as long."""
    return torch._C._cuda_getCurrentRawStream(device.index) == 0


def extension_path() -> str:
    """The shared object through which Python calls torch, and which links its OpenMP."""
    return torch._C.__file__


def flash_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bounds: Sequence[torch.Tensor],
    longest: int,
    scale: float,
) -> torch.Tensor:
    """Attention within runs of a flat batch. `bounds` has where the runs of queries, and of keys, start.

    The public `varlen_attn` is a custom op, whose first call imports Dynamo.
    """
    flash = torch.ops.aten._flash_attention_forward.default
    return flash(q, k, v, *bounds, longest, longest, 0.0, False, False, scale=scale)[0]
