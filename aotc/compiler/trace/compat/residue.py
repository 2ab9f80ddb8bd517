"""Takes off a module's tensors what tracing leaves on them. This file relies on torch's internals."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils.weak import WeakIdKeyDictionary

_MARK = "_dynamo_static_input_type"


@contextlib.contextmanager
def without_residue(root: object) -> Iterator[None]:
    """Drops Dynamo's mark on each weight, and its weak references, at which `swap_tensors` would raise.

    torch's caches keep the tables of a trace long after it has ended.
    """
    weights = [*root.parameters(), *root.buffers()] if isinstance(root, torch.nn.Module) else []
    unmarked = [weight for weight in weights if _MARK not in vars(weight)]
    tables: list[Any] = []
    make = WeakIdKeyDictionary.__init__

    def made(table: Any, *args: Any, **kwargs: Any) -> None:
        make(table, *args, **kwargs)
        tables.append(table)

    try:
        with mock.patch.object(WeakIdKeyDictionary, "__init__", made):
            yield
    finally:
        for weight in unmarked:
            vars(weight).pop(_MARK, None)
        for table in tables:
            for key in list(table):
                if isinstance(key, torch.Tensor) and not is_fake(key):
                    del table[key]
