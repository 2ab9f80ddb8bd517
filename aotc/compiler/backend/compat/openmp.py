"""Keeps a failed index check in a CPU kernel from ending the process.

Inductor's checks throw, and an exception that leaves an OpenMP loop calls `std::terminate`. So each such
loop catches its own, and the kernel throws the first again once its threads have joined.
"""

import re

from aotc.compiler.backend.compat.rewrites import not_found

_FAILURE = """
struct FirstFailure {
    std::atomic<bool> happened{false};
    std::exception_ptr error;
    void keep() { if (!happened.exchange(true)) error = std::current_exception(); }
    void rethrow() { if (error) std::rethrow_exception(error); }
};
"""
_INCLUDES = "#include <atomic>\n#include <exception>\n"
# Inductor puts each brace on a line of its own, indented as deep as its partner.
_KERNEL_BODY = re.compile(r"^\{\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
_SHARED_WORK = re.compile(r"^ *#pragma omp (?:for|single)\b(?:.*collapse\((\d+)\))?")
_CHECK = "TORCH_CHECK("
_CHECK_MESSAGE = '"index out of bounds'
_THREADS = "#pragma omp parallel"


def catch_failed_checks(kernels: str) -> str:
    """The C++ in `kernels`, changed so that a failed check reaches the caller as an exception."""
    if _CHECK_MESSAGE in kernels and _CHECK not in kernels:
        raise not_found(f"{_CHECK}) around its checks of indices")
    if _THREADS in _KERNEL_BODY.sub("", kernels):
        raise not_found("braces on lines of their own around a kernel")
    changed = _KERNEL_BODY.sub(_guard_kernel, kernels)
    return kernels if changed == kernels else _INCLUDES + _FAILURE + changed


def _guard_kernel(kernel: re.Match[str]) -> str:
    if _CHECK not in kernel[1] or "#pragma omp" not in kernel[1]:
        return kernel[0]
    lines = kernel[1].splitlines()
    if _THREADS in kernel[1] and not any(map(_SHARED_WORK.match, lines)):
        raise not_found("`omp for` or `omp single` in a kernel that has threads")
    for number, line in enumerate(lines):
        shared = _SHARED_WORK.match(line)
        if not shared:
            continue
        # Collapsed loops must have nothing between them, so the innermost one's body is wrapped.
        opening = [at for at in range(number, len(lines)) if lines[at].strip() == "{"][
            int(shared[1] or 1) - 1
        ]
        closing = lines.index(lines[opening].replace("{", "}"), opening)
        if any(_CHECK in inner for inner in lines[opening:closing]):
            lines[opening] += " if (!failure.happened) try {"
            lines[closing] += " catch (...) { failure.keep(); } }"
    # No exception may leave a `simd` loop either, and that pragma is only advice.
    body = "\n".join(line for line in lines if not line.lstrip().startswith("#pragma omp simd"))
    return f"{{\n    FirstFailure failure;\n{body}\n    failure.rethrow();\n}}"
