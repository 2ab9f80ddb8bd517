"""Lets a kernel start while the one before it ends, on sm_90 and later, which hides most of its launch.

CUDA calls this a programmatic dependent launch. Such a kernel waits for all earlier ones before it touches
memory. aotc's kernels have their own wait. Inductor's are given one where `gpu/fusion.py` says that it pays.

A linear layer of one row also reads its weights before it waits, so no running kernel may be writing them.
They must be an input, since a piece changes none. Also, an earlier linear layer of the piece must have waited
before it let the next kernel start, unless the weights are *settled*: those of a decoder, written at load.
"""

import re
from collections.abc import Callable

from aotc.compat.patches import Patch, around
from aotc.compiler.backend.compat.rewrites import not_found
from aotc.platform.target import Target

# It takes the arguments of Inductor's launcher, to which newer torch adds a flag.
CODE = """
static thread_local bool starts_early;

static inline void launchWaitingKernel(
        bool is_early, CUfunction kernel, uint32_t x, uint32_t y, uint32_t z, uint32_t warps,
        uint32_t shared_bytes, void* arguments[], cudaStream_t stream, bool = false) {
    CUlaunchAttribute early{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig launch{x, y, z, 32 * warps, 1, 1, shared_bytes, stream, &early, is_early ? 1u : 0u};
    CUDA_DRIVER_CHECK(cuLaunchKernelEx(&launch, kernel, arguments, nullptr));
}

"""
_LINEAR = r"(?:row|tall|tile)_products_\d+"
# These wait before they read anything that the kernel before them may write, so they always start early.
_WAITING = (
    "strip_products", "sum_norm", "split_heads", "decode_attention", "combine_splits",
    "expert_products", "mixed_products", "group_pairs", "top_choices",
)  # fmt: skip
_INDUCTORS = r"triton_\w+"
_LAUNCHER = "static inline void launchKernel("
# The weights are the first argument. Inductor names an input `argN_1`, and may pass a view of it.
_CALL = re.compile(rf"^( +)(?=call_{_LINEAR}\((?:\w+\()*(\w+))", re.MULTILINE)
_ANY_CALL = re.compile(rf"(?<!void )\bcall_{_LINEAR}\(")
_SIGNATURE = re.compile(r"^def [\w.]*KERNEL_NAME\(.*\):\n", re.MULTILINE)
_FIRST_LINES = "    tl.extra.cuda.gdc_wait()\n    tl.extra.cuda.gdc_launch_dependents()\n"


def is_possible(target: Target) -> bool:
    """Whether kernels for `target` can overlap, and so must wait for the one before them."""
    return target.device == "cuda" and target.capability >= (9, 0)


def launch_early(wrapper: str, is_settled: bool = False, all_wait: bool = False) -> str:
    """`wrapper`, starting early each kernel that safely can. `all_wait` if it was made under `WAITS`."""
    waiting = rf"(?:{'|'.join((*_WAITING, _INDUCTORS) if all_wait else _WAITING)})_\d+"
    launches = re.compile(rf"\blaunchKernel\((?=kernels_\.(?:({_LINEAR})|{waiting}),)")
    if not re.search(rf"_{_LINEAR}|\bcall_{waiting}", wrapper):
        return wrapper
    # A call that was missed would start early or not as the one before it did, which may not be safe.
    calls = list(_CALL.finditer(wrapper))
    if len(calls) != len(_ANY_CALL.findall(wrapper)) or (not calls and re.search(_LINEAR, wrapper)):
        raise not_found("a line of its own for each call of a linear layer's kernel")
    if _LAUNCHER not in wrapper or not launches.search(wrapper):
        raise not_found("the launchKernel that starts a kernel")

    def mark(call: re.Match[str]) -> str:
        is_safe = (is_settled or call.start() > calls[0].start()) and re.fullmatch(r"arg\d+_1", call[2])
        return f"{call[1]}starts_early = {'true' if is_safe else 'false'};\n{call[1]}"

    def launch(found: re.Match[str]) -> str:
        return f"launchWaitingKernel({'starts_early' if found[1] else 'true'}, "

    return launches.sub(launch, _CALL.sub(mark, wrapper)).replace(_LAUNCHER, CODE + _LAUNCHER, 1)


def waiting_first(source: str) -> str:
    """The source of one of Inductor's kernels, made to wait before it does anything else."""
    changed, count = _SIGNATURE.subn(lambda line: line[0] + _FIRST_LINES, source)
    if count != 1:
        raise not_found("the signature of a GPU kernel on a line of its own")
    return changed


def _define_waiting(define: Callable[..., str], scheduling: object, source: str, *rest: object) -> str:
    return define(scheduling, waiting_first(source), *rest)


def _writing_nothing(record: Callable[..., object], name: str, *rest: object, **named: object) -> object:
    return record(name, *rest, **named | {"is_pure": name == "tt.elementwise_inline_asm"})


WAITS = Patch(
    "torch._inductor.codegen.triton:TritonScheduling.define_kernel",
    "a kernel that starts early must wait, and with a wait at its top nothing can come before",
    around(_define_waiting),
)
HARMLESS_ASSEMBLY = Patch(
    "torch._higher_order_ops.triton_kernel_wrap:Op",
    "torch would copy every argument of a kernel with a wait, which it takes to write to them all",
    around(_writing_nothing),
)
