"""Lets a linear layer's kernel start, and read weights, while the one before it ends, on sm_90 and later.

CUDA calls this a programmatic dependent launch. The kernel waits before it touches anything else, and only
then lets the next one start, so it overlaps one kernel alone. That kernel must not write the weights. This
holds if it is of the same piece and the weights are an input, because a piece changes no input.
"""

import re

from aotc.compiler.backend.compat.rewrites import not_found
from aotc.platform.target import Target

# It takes the arguments of Inductor's launcher, to which newer torch adds a flag.
CODE = """
static thread_local bool starts_early;

static inline void launchRowKernel(
        CUfunction kernel, uint32_t x, uint32_t y, uint32_t z, uint32_t warps, uint32_t shared_bytes,
        void* arguments[], cudaStream_t stream, bool = false) {
    CUlaunchAttribute early{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig launch{x, y, z, 32 * warps, 1, 1, shared_bytes, stream, &early, starts_early ? 1u : 0u};
    CUDA_DRIVER_CHECK(cuLaunchKernelEx(&launch, kernel, arguments, nullptr));
}

"""
# These wait before they read anything, so they can always start early.
_WAITS_FIRST = "expert_products|group_pairs|top_choices"
_KERNEL = f"(?:(?:row|tall|tile)_products|{_WAITS_FIRST})"
_LAUNCHER = "static inline void launchKernel("
_LAUNCH = re.compile(rf"\blaunchKernel(?=\(kernels_\.{_KERNEL}_\d+,)")
# The weights are the first argument. Inductor names an input `argN_1`, and may pass a view of it.
_CALL = re.compile(rf"^( +)(?=call_({_KERNEL})_\d+\((?:\w+\()*(\w+))", re.MULTILINE)
_ANY_CALL = re.compile(rf"(?<!void )\bcall_{_KERNEL}_\d+\(")


def is_possible(target: Target) -> bool:
    """Whether kernels for `target` can overlap, and so must wait for the one before them."""
    return target.device == "cuda" and target.capability >= (9, 0)


def launch_early(wrapper: str) -> str:
    """`wrapper`, starting early each kernel of a linear layer that safely can."""
    if not re.search(_KERNEL, wrapper):
        return wrapper
    calls = list(_CALL.finditer(wrapper))
    # A call that was missed would start early or not as the one before it did, which may not be safe.
    if not calls or len(calls) != len(_ANY_CALL.findall(wrapper)):
        raise not_found("a line of its own for each call of a linear layer's kernel")
    if _LAUNCHER not in wrapper or not _LAUNCH.search(wrapper):
        raise not_found("the launchKernel that starts a linear layer's kernel")

    def mark(call: re.Match[str]) -> str:
        has_steady_weights = call.start() > calls[0].start() and re.fullmatch(r"arg\d+_1", call[3])
        is_safe = has_steady_weights or re.fullmatch(_WAITS_FIRST, call[2])
        return f"{call[1]}starts_early = {'true' if is_safe else 'false'};\n{call[1]}"

    marked = _LAUNCH.sub("launchRowKernel", _CALL.sub(mark, wrapper))
    return marked.replace(_LAUNCHER, CODE + _LAUNCHER, 1)
