"""Latent attention as a `StatefulLayer`. `compiler/passes/latent.py` makes its cuts out of attention's."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial

from torch import Tensor

from aotc.errors import UsageError
from aotc.ir.plan import Cut
from aotc.layers.attention.layer import Attention
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.triton_backend import PAGE_SIZE
from aotc.layers.attention.user_backend import find_attention
from aotc.layers.interface import Backend, BackendOptions, RunCut, StatefulLayer
from aotc.layers.kernels import CppKernel, TritonKernel
from aotc.layers.latent import cpu_backend, triton_backend
from aotc.layers.latent.spec import LatentSpec
from aotc.layers.latent.torch_backend import TorchLatent, expand
from aotc.layers.layout import Layout
from aotc.layers.memory import Footprint, Kept


class LatentAttention(StatefulLayer[LatentSpec]):
    """Takes queries as `[tokens, heads, size]` and latents as `[tokens, size]`, and keeps the latents."""

    arguments = "Tensor q, Tensor latents, Tensor weight"
    token_inputs = 2
    widened_arguments = (2,)
    spec_type = LatentSpec
    cut = Cut("latent attention", replayable=True)

    def result(self, q: Tensor, latents: Tensor, weight: Tensor) -> Tensor:
        own_dim = q.shape[2] - (latents.shape[1] - weight.shape[1])
        return q.new_empty((*q.shape[:2], weight.shape[0] // q.shape[1] - own_dim))

    def spec(self, surveyed: AttentionSpec | None, q: Tensor, latents: Tensor, weight: Tensor) -> LatentSpec:
        # What was surveyed is the attention that this cut replaced, on all ranks together.
        assert surveyed is not None
        (_, heads, _), (_, rank) = q.shape, weight.shape
        plain = replace(surveyed, heads=heads, kv_heads=heads)
        return LatentSpec(**asdict(plain), rank=rank, shared_dim=latents.shape[1] - rank)

    def footprint(self, spec: LatentSpec) -> Footprint:
        return Footprint(per_token=(Kept((spec.latent_dim,), spec.dtype),))

    def gpu_kernels(self, specs: Sequence[LatentSpec]) -> list[TritonKernel]:
        return triton_backend.kernels(specs)

    def cpu_kernels(self, specs: Sequence[LatentSpec]) -> list[CppKernel]:
        return [cpu_backend.KERNEL]

    def backend(self, specs: Sequence[LatentSpec], options: BackendOptions) -> Backend:
        choice, kernels = find_attention(options.attention), options.kernels
        if callable(choice):
            # A user's function is given, and keeps, the keys and values of every head.
            plain = Attention().backend(specs, options)
            return replace(plain, bind=partial(_bind_expanded, plain.bind, specs))
        if choice == "paged" and kernels.has(self.cpu_kernels(specs)):
            causal = Backend(cpu_backend.CpuLatent(specs, kernels.library(cpu_backend.KERNEL.name)))
        elif choice == "paged" and kernels.has(self.gpu_kernels(specs)):
            triton = triton_backend.TritonLatent(specs, kernels.launch)
            causal = Backend(triton, triton.decode, triton.prefill, PAGE_SIZE)
        else:
            causal = Backend(partial(TorchLatent, specs))
        return replace(causal, bind=partial(_bind_causal, causal.bind))


def _bind_expanded(bind: Callable[[Layout], RunCut], sites: Sequence[LatentSpec], layout: Layout) -> RunCut:
    plain = bind(layout)

    def attend(q: Tensor, latents: Tensor, weight: Tensor, number: int) -> Tensor:
        k, v = expand(sites[number], latents, weight.to(q.dtype))
        return plain(q, k, v.contiguous(), None, number)

    return attend


def _bind_causal(bind: Callable[[Layout], RunCut], layout: Layout) -> RunCut:
    if layout.two_way:
        raise UsageError(
            "this model's image tokens attend in both directions, which aotc's latent attention cannot do",
            "pass text alone",
        )
    return bind(layout)
