"""A stand-in on the CPU for capturing and replaying CUDA graphs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from aotc.runtime.device import Cpu


class Recording(TorchDispatchMode):
    """Like a CUDA graph, replays the operators that it saw on the same memory, and none of the Python."""

    active = None

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.name() not in ("aten::_local_scalar_dense", "aten::lift_fresh"), "the host is in the graph"
        kwargs = kwargs or {}
        if op.is_view:
            result = op(*args, **kwargs)
            first = result[0] if isinstance(result, list | tuple) else result
            if first.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
                return result
        elif op._schema.is_mutable:
            self.calls.append((lambda: op(*args, **kwargs), None))
            outputs = tuple(kwargs[each.name] for each in op._schema.arguments if each.is_out)
            return outputs[0] if len(outputs) == 1 else outputs or args[0]
        else:
            result = op(*args, **kwargs)
        self.calls.append((lambda: op(*args, **kwargs), result))
        return result

    def replay(self):
        for call, kept in self.calls:
            made = call()
            if kept is not None:
                for target, source in zip(
                    *(x if isinstance(x, tuple) else (x,) for x in (kept, made)), strict=True
                ):
                    target.copy_(source)


def recordable(kernel):
    def run(tensors):
        if Recording.active is None:
            return kernel(tensors)
        out = torch.zeros_like(tensors[0])
        Recording.active.calls.append((lambda: kernel(tensors)[0], out))
        return [out]

    return run


class Capturing(Cpu):
    max_sequences = 4
    step_tokens = 16
    can_capture = True

    def __init__(self, device, dtype=None):
        super().__init__(device)
        self.events = []

    def read(self, tensor):
        wait, events = super().read(tensor), self.events
        events.append("launch")
        return lambda: events.append("wait") or wait()

    def capture(self, step):
        step()
        with Recording() as recording, pytest.MonkeyPatch.context() as patch:
            patch.setattr(Recording, "active", recording)
            step()
        return recording.replay
