"""Causal attention as a `StatefulLayer`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from aotc.ir.plan import Cut
from aotc.layers.attention import cpu_backend, triton_backend
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.torch_backend import TorchAttention
from aotc.layers.attention.two_way import bind_two_way
from aotc.layers.attention.user_backend import bind_user_attention, find_attention
from aotc.layers.interface import Backend, BackendOptions, StatefulLayer
from aotc.layers.kernels import CppKernel, TritonKernel
from aotc.layers.memory import Footprint, Kept, Reach
from aotc.layers.splits import Parts, Split, by_heads, group_parts


class Attention(StatefulLayer[AttentionSpec]):
    """Takes and gives `[tokens, heads, size]`, and keeps each token's key and value."""

    arguments = "Tensor q, Tensor k, Tensor v, Tensor? sinks"
    token_inputs = 3
    spec_type = AttentionSpec
    cut = Cut("attention", replayable=True)

    def result(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return q.new_empty((*q.shape[:2], v.shape[2]))

    def register_functions(self) -> dict[str, str]:
        # Imported here because it imports transformers, which a load must not.
        from aotc.layers.attention import tracing

        tracing.use_cut()
        return {"attn_implementation": tracing.IMPLEMENTATION}

    def survey(self, run: Callable[[], None], context_length: int) -> list[AttentionSpec]:
        from aotc.layers.attention import tracing

        return tracing.survey(run, context_length)

    def spec(
        self, surveyed: AttentionSpec | None, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> AttentionSpec:
        assert surveyed is not None
        return replace(surveyed, heads=q.shape[1], kv_heads=k.shape[1])

    def partitions(self, ranks: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> list[Parts]:
        return [by_heads(q.shape[1], k.shape[1], ranks)]

    def split(
        self, dim: int, parts: Parts, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> list[Split] | None:
        kv_parts = group_parts(k.shape[1], parts)
        if dim != 1 or kv_parts is None:
            return None
        return [(1, parts), (1, kv_parts), (1, kv_parts), (0, parts)]

    def footprint(self, spec: AttentionSpec) -> Footprint:
        key = Kept((spec.kv_heads, spec.head_dim), spec.dtype)
        value = Kept((spec.kv_heads, spec.value_dim), spec.dtype)
        return Footprint(per_token=(key, value), reach=Reach(spec.window, spec.chunk), shares=spec.keys_of)

    def gap_objection(self, spec: AttentionSpec) -> str | None:
        return "windowed attention" if spec.window or spec.chunk else None

    def gpu_kernels(self, specs: Sequence[AttentionSpec]) -> list[TritonKernel]:
        return triton_backend.kernels(_unshared(specs))

    def cpu_kernels(self, specs: Sequence[AttentionSpec]) -> list[CppKernel]:
        return [cpu_backend.KERNEL] if all(spec.dtype == "float32" for spec in specs) else []

    def backend(self, specs: Sequence[AttentionSpec], options: BackendOptions) -> Backend:
        choice, kernels = find_attention(options.attention), options.kernels
        if callable(choice):
            # The function may store something else for each layer, so none shares another's.
            footprints = [self.footprint(spec) for spec in _unshared(specs)]
            bind = partial(bind_user_attention, choice, specs)
            return Backend(bind, needs_store=False, footprints=footprints)
        specs = _unshared(specs)
        if choice == "paged" and kernels.has(self.cpu_kernels(specs)):
            causal = Backend(cpu_backend.CpuAttention(specs, kernels.library(cpu_backend.KERNEL.name)))
        elif choice == "paged" and kernels.has(self.gpu_kernels(specs)):
            triton = triton_backend.TritonAttention(specs, kernels.launch)
            causal = Backend(triton, triton.decode, triton.prefill, triton_backend.PAGE_SIZE)
        else:
            causal = Backend(partial(TorchAttention, specs))
        return replace(causal, bind=partial(bind_two_way, causal.bind, specs))


def _unshared(specs: Sequence[AttentionSpec]) -> list[AttentionSpec]:
    """A layer that shares a store writes what is there already, so it needs no kernel of its own."""
    return [replace(spec, keys_of=None) for spec in specs]
