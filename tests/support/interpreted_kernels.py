"""Runs the Triton kernels on the CPU, in Triton's interpreter."""

import contextlib
import functools
import pkgutil
from types import SimpleNamespace
from unittest import mock

import torch

from aotc.compiler.check.stand_ins import STAND_INS
from aotc.layers.attention.triton_backend import kernels

_HOPPER = SimpleNamespace(major=9, shared_memory_per_block_optin=227 << 10)


@contextlib.contextmanager
def interpreting():
    """What TRITON_INTERPRET=1 does, for a process that may have imported Triton already."""
    import triton.language
    from triton.runtime import interpreter
    from triton.runtime.jit import JITFunction

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        # Triton 3.6 calls int() on a 1-D array for a loop's bounds, which numpy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    with (
        mock.patch.multiple(interpreter.InterpreterBuilder, **_as_on_a_gpu(interpreter)),
        mock.patch.object(JITFunction, "run", lambda self, *a, **k: _interpreted(self.fn).run(*a, **k)),
        mock.patch.object(
            JITFunction, "__call__", lambda self, *a, **k: _interpreted(self.fn).rewrite()(*a, **k)
        ),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_index_too),
    ):
        # Triton's library functions reach its builtins by another name than kernels do.
        patched = interpreter._patch_lang(triton.language.zeros.fn)
        try:
            yield
        finally:
            patched.restore()


def _as_on_a_gpu(interpreter):
    """The interpreter holds bfloat16 as integers, truncates to it, and mistypes a comparison."""
    import triton.language as tl

    builder = interpreter.InterpreterBuilder
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def cast_impl(self, source, target):
        kinds = (source.dtype.scalar.name, target.scalar.name)
        if kinds == ("fp32", "bf16"):
            data = torch.tensor(source.data).bfloat16().view(torch.uint16)
        elif kinds == ("bf16", "fp32"):
            data = torch.tensor(source.data).view(torch.bfloat16).float()
        else:
            return cast(self, source, target)
        return interpreter.TensorHandle(data.numpy(), target.scalar)

    def create_dot(self, a, b, *rest):
        if a.dtype.scalar.is_bf16():
            a, b = cast_impl(self, a, tl.float32), cast_impl(self, b, tl.float32)
        return dot(self, a, b, *rest)

    def binary_op(self, *args):
        result = binary(self, *args)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    return {each.__name__: each for each in (cast_impl, create_dot, binary_op)}


@functools.cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def interpreted_kernels(sites):
    """Stand-ins for the artifacts of `sites`, by kernel name. They check what compiled code trusts."""
    return stand_ins(kernels(sites))


def stand_ins(listed):
    """The same for any layer's Triton kernels."""
    with mock.patch("torch.cuda.get_device_properties", return_value=_HOPPER):
        return {each.name: _launcher(pkgutil.resolve_name(each.launcher)(each.spec)) for each in listed}


def _launcher(launcher):
    def run(tensors):
        sizes = {}
        for tensor, (name, wanted) in zip(tensors, launcher.inputs.items(), strict=True):
            assert tensor.dtype == getattr(torch, wanted.dtype), name
            assert tensor.is_contiguous() and tensor.numel() and tensor.data_ptr() % 16 == 0, name
            for size, symbol in zip(tensor.shape, wanted.shape, strict=True):
                assert size == (sizes.setdefault(symbol, size) if isinstance(symbol, str) else symbol), name
        with interpreting():
            return list(launcher.module(*tensors))

    return run


class StandIn:
    """Launches what the check of a graph runs in place of a kernel."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        run, names = STAND_INS[self.kernel.fn.__name__], self.kernel.arg_names
        return lambda *args, **constants: run(**dict(zip(names, args, strict=False)), **constants)
