"""What a forward may ask of torch, such as `torch.is_grad_enabled()`. Each answer is a fact."""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from aotc.modules.paths import parse

# A caller sets these around each call, so a lookup does not compare them.
CALL_MODES = (
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "is_autocast_enabled",
    "is_autocast_cpu_enabled",
    "is_autocast_cache_enabled",
    "get_autocast_dtype",
    "get_autocast_gpu_dtype",
    "_C._is_any_autocast_enabled",
)
QUESTIONS = (
    *CALL_MODES,
    "get_default_dtype",
    "get_default_device",
    "get_float32_matmul_precision",
    "get_num_threads",
    "are_deterministic_algorithms_enabled",
    "_C._get_cublas_allow_tf32",
    "accelerator.is_available",
    "cuda.is_available",
    "cuda.current_device",
    "xpu.is_available",
    "distributed.is_available",
    "distributed.is_initialized",
    "distributed.get_rank",
    "distributed.get_world_size",
)
DEFAULT_DTYPE = "torch.get_default_dtype()"
GRAD_ENABLED = "torch.is_grad_enabled()"


def is_question(fact: str) -> bool:
    """Whether a fact is torch's answer to a question, which no watch can follow."""
    return fact.startswith("torch.")


def is_call_mode(fact: str) -> bool:
    """Whether a fact is about a mode that a caller sets around each call."""
    return is_question(fact) and fact.removeprefix("torch.").partition("(")[0] in CALL_MODES


def torch_function(name: str) -> Callable[..., Any] | None:
    """The function that asks one of the questions, if this torch has it."""
    try:
        return operator.attrgetter(name)(torch) if name in QUESTIONS else None
    except AttributeError:
        return None


@functools.cache
def asker(fact: str) -> Callable[[], str]:
    """A function that gives torch's present answer."""
    call = parse(fact)
    function = torch_function(ast.unparse(call.func).removeprefix("torch."))
    args = [ast.literal_eval(arg) for arg in call.args]
    keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}

    def ask() -> str:
        try:
            return str(function(*args, **keywords)) if function else "unknown"
        except (AssertionError, RuntimeError, ValueError):  # There is no GPU, or no process group.
            return "not set"

    return ask
