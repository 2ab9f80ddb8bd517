"""Traces through `torch.utils.checkpoint`. This file uses Dynamo's private API."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch.utils.checkpoint import checkpoint


@contextlib.contextmanager
def plain_checkpoints() -> Iterator[None]:
    """With gradients off, `checkpoint(function, *args)` is `function(*args)`, and is traced as that."""
    parameters = inspect.signature(checkpoint).parameters.values()
    settings = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY} | {"preserve_rng_state"}

    def call(variable: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        tx.call_function(args[0], list(args[1:]), {k: v for k, v in kwargs.items() if k not in settings})
        return tx.pop()

    with mock.patch.object(CheckpointHigherOrderVariable, "call_function", call):
        yield
