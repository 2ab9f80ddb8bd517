"""Rewrites the C++ that torch ships for every wrapper, so that each artifact compiles less of it.

A worker uses this before it has imported torch.
"""

import re
import textwrap

from aotc.compiler.backend import toolchain
from aotc.errors import BuildError
from aotc.platform.packages import torch_build

MODEL_BASE = "torch/csrc/inductor/aoti_runtime/model_base.h"
_DEVICE_PARSER = re.compile(r"(inline void parse_device_str\([^)]*\) \{)\n.*?\n\}\n", re.DOTALL)
_PLAIN_PARSER = r"""\1
  const size_t colon = device_str.find(':');
  const std::string type = device_str.substr(0, colon);
  AOTI_RUNTIME_CHECK(type == "cpu" || type == "cuda", "Invalid device: " + device_str);
  device_type = type == "cpu" ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  device_idx = colon == std::string::npos ? -1 : std::stoi(device_str.substr(colon + 1));
}
"""


def not_found(what: str) -> BuildError:
    """The error of any rewrite that does not find `what` in code that must have it."""
    return BuildError(
        f"torch {torch_build().version} generates C++ of a form that aotc does not know: it lacks {what}",
        "install a tested torch, which aotc doctor names, or build with -O0",
    )


def interface_code() -> str:
    """The C++ with which Inductor starts every wrapper."""
    return (toolchain.torch_folder() / "_inductor/codegen/aoti_runtime/interface.cpp").read_text()


def replace_interface(wrapper: str, code: str) -> str:
    """`wrapper` with `code` in place of the part that `prebuilt` has compiled already."""
    before, found, after = wrapper.partition(textwrap.dedent(interface_code()).strip())
    if not found:
        raise not_found("AOTInductor's C interface")
    return before + code + after


def without_regex(header: str) -> str:
    """The text of `MODEL_BASE`, with a plain parser of device names such as "cuda:0".

    torch's uses std::regex, which takes three quarters of the time to compile a wrapper.
    """
    changed, count = _DEVICE_PARSER.subn(_PLAIN_PARSER, header, count=1)
    if not count and "std::regex" in header:
        raise not_found("parse_device_str")
    return changed
