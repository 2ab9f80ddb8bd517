"""Describes the kernels that sample tokens, and what they and the runtime's sampler agree on."""

from dataclasses import dataclass

from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.kernels import CppKernel, TritonKernel

# A change to any of these constants needs a new convention.
_CONVENTION = 1
# Odd multipliers that mix well, as signed 32-bit numbers: MurmurHash3's two, and the golden ratio.
MIX_A, MIX_B, GOLDEN = -2048144789, -1028477387, -1640531527
# A slot's row of float64: temperature, top_k, top_p, the logarithm of min_p, and the two halves of its key.
SETTINGS = 6

CPU_SAMPLING = CppKernel(
    name="cpu-sampling",
    label="sampling kernel",
    convention=_CONVENTION,
    source="sampling.cpp",
    check="aotc.checker.sampling:check_library",
)


@dataclass(frozen=True)
class SamplingSpec:
    """The logits that a kernel takes."""

    vocab_size: int
    dtype: str


def sampling_kernel(spec: SamplingSpec) -> TritonKernel:
    """The GPU kernel for these logits."""
    return TritonKernel(
        name=f"sampling-{spec.vocab_size}-{spec.dtype}",
        label=f"sampling kernel for {spec.dtype}",
        convention=_CONVENTION,
        launcher="aotc.compiler.backend.gpu.kernels.sampling:launcher",
        check="aotc.checker.sampling:check",
        spec=spec,
    )


def sampling_kernels(backbone: BackboneSpec) -> dict[str, TritonKernel]:
    """A decoder's kernels by dtype: that of its logits, and that of the scores which rules make of them."""
    dtypes = (backbone.logits_dtype, "float32") if backbone.logits_dtype else ()
    return {dtype: sampling_kernel(SamplingSpec(backbone.vocab_size, dtype)) for dtype in dtypes}
