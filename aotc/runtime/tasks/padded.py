"""Checks a padded batch in transformers' form and runs a program on it. Compiled code checks nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from aotc.errors import InputMismatch
from aotc.ir.plan import Program
from aotc.ir.specs.programs import PaddedSpec
from aotc.ops.dispatch import dtype_name, find_dtype
from aotc.runtime.execute.executor import Executor
from aotc.runtime.execute.inference import refuse_autocast, refuse_gradient

_DEFAULTS = {"attention_mask": torch.ones_like, "token_type_ids": torch.zeros_like}
# Arguments of transformers' `forward` that change nothing in the outputs.
_HARMLESS = ("use_cache", "return_dict")


class PaddedProgram:
    """A program that takes what a tokenizer or a processor gives. `main` names the argument that it needs."""

    def __init__(self, program: Program, executor: Executor, device: torch.device) -> None:
        self._executor, self.device = executor, device
        types = program.variants[0].inputs
        self._dtypes = {name: find_dtype(type.dtype) for name, type in types.items()}
        self.main = next(iter(types))
        self.shape = types[self.main].shape
        spec = program.spec_as(PaddedSpec)
        self.stops: dict[str, int] = spec.stops
        self.max_length: int | None = spec.max_length
        self._min_length = spec.min_length
        self.takes_mask = "attention_mask" in types
        self._ignored = {*spec.ignored, *_HARMLESS}

    def __call__(self, arguments: Mapping[str, object]) -> Any:
        """The program's results. An optional argument may be missing or None."""
        refuse_autocast(self.device)
        given = self._given(arguments)
        # The code clamps ids, so those on a GPU are copied back first and checked while it runs.
        ids = {name: given[name].to("cpu", non_blocking=True) for name in self.stops if name in given}
        copied = self._record_event(given)
        tensors = {name: tensor.to(self.device) for name, tensor in given.items()}
        for name in self._dtypes.keys() - tensors.keys():
            tensors[name] = _DEFAULTS[name](tensors[self.main])
        with torch.no_grad():
            results = self._executor.call(tensors)
        if copied:
            copied.synchronize()
        for name, values in ids.items():
            check_ids(values.numpy(), name, self.stops[name])
        return results

    def _record_event(self, given: Mapping[str, torch.Tensor]) -> torch.cuda.Event | None:
        if not self.stops or not any(tensor.is_cuda for tensor in given.values()):
            return None
        return torch.cuda.current_stream(self.device).record_event()

    def _given(self, arguments: Mapping[str, object]) -> dict[str, torch.Tensor]:
        given = {}
        for name, value in arguments.items():
            if value is None or name in self._ignored:
                continue
            if name in self._dtypes:
                given[name] = as_tensor(value, name, self._dtypes[name], self.device)
            elif value is not False:
                raise InputMismatch(
                    f"this compiled model cannot honour the argument {name!r}",
                    f"pass {', '.join(self._dtypes)}",
                )
        if self.main not in given:
            raise InputMismatch(
                f"{self.main} is missing", "pass what the model's tokenizer or processor gives"
            )
        self._check_shapes(given)
        return given

    def _check_shapes(self, given: Mapping[str, torch.Tensor]) -> None:
        shape = given[self.main].shape
        fits = len(shape) == len(self.shape) and all(
            size == built if isinstance(built, int) else size > 0
            for size, built in zip(shape, self.shape, strict=True)
        )
        if not fits:
            sizes = ["batch", *[str(size) if isinstance(size, int) else "length" for size in self.shape[1:]]]
            raise InputMismatch(
                f"{self.main} has shape {list(shape)}, and the model takes [{', '.join(sizes)}], not empty",
                'pass what the model\'s tokenizer or processor gives with return_tensors="pt"',
            )
        if shape[1] < self._min_length:
            raise InputMismatch(
                f"{self.main} has a length of {shape[1]}, and the model needs {self._min_length}",
                "pass a longer input",
            )
        if self.max_length and shape[1] > self.max_length:
            raise InputMismatch(
                f"{self.main} has {shape[1]} tokens, past the model's limit of {self.max_length}",
                f"tokenize with truncation=True and max_length={self.max_length}",
            )
        for name, tensor in given.items():
            if tensor.shape != shape:
                raise InputMismatch(
                    f"{name} has shape {list(tensor.shape)}, but {self.main} has {list(shape)}",
                    "pass one value for each token",
                )


def as_tensor(value: object, name: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor, an array or nested lists as a tensor of `dtype`, on the host or on `device`."""
    if not isinstance(value, torch.Tensor):
        try:
            value = torch.from_numpy(np.array(value))
        except (ValueError, TypeError, RuntimeError):
            raise InputMismatch(
                f"{name} is not an array of numbers", "pass a tensor, or lists that are padded to one length"
            ) from None
    if value.device != device and not value.is_cpu:
        raise InputMismatch(f"{name} is on {value.device}, and the model is on {device}", "move it there")
    if value.requires_grad:
        refuse_gradient({name: value})
    if value.dtype == dtype:
        return value
    if name == "attention_mask":
        return (value != 0).to(dtype)
    if (
        value.is_floating_point() != dtype.is_floating_point
        or value.dtype == torch.bool
        or value.is_complex()
    ):
        raise InputMismatch(
            f"{name} has dtype {dtype_name(value.dtype)}, and the model takes {dtype_name(dtype)}",
            "pass what the model's tokenizer or processor gives",
        )
    return value.to(dtype)


def check_ids(ids: np.ndarray, name: str, stop: int) -> None:
    """Refuses an id that the model has no embedding for."""
    if ids.size and (ids.min() < 0 or ids.max() >= stop):
        outside = ids[(ids < 0) | (ids >= stop)][0]
        raise InputMismatch(
            f"{name} holds {outside}, but the model has embeddings for 0 to {stop - 1}",
            "use this model's own tokenizer",
        )


def pad(rows: Sequence[Sequence[int]], length: int, filler: int = 0) -> torch.Tensor:
    """`rows` as one tensor, with `filler` after each up to `length`."""
    padded = np.full((len(rows), length), filler, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


def padded_ids(
    rows: Sequence[Sequence[int]], length: int, config: Mapping[str, object]
) -> dict[str, torch.Tensor]:
    """The `input_ids` and `attention_mask` of these sequences, for the model with this config."""
    filler = config.get("pad_token_id")
    return {
        "input_ids": pad(rows, length, filler if isinstance(filler, int) and filler >= 0 else 0),
        "attention_mask": pad([[1] * len(row) for row in rows], length),
    }


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, where `names` are those that may come by position."""
    if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
        raise InputMismatch(
            f"only {' and '.join(names)} may come by position, and once", "pass the arguments by name"
        )
    return dict(zip(names, args, strict=False), **kwargs)
