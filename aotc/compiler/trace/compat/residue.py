"""Takes off a module's tensors what tracing leaves on them."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aotc.compat.patches import Patch, around, patched
from aotc.compat.private_torch import is_fake

_MARK = "_dynamo_static_input_type"


def _note_table(
    tables: list[WeakIdKeyDictionary],
    make: Callable[..., None],
    table: WeakIdKeyDictionary,
    *args: object,
    **kwargs: object,
) -> None:
    make(table, *args, **kwargs)
    tables.append(table)


_NOTE_TABLES = Patch(
    "torch.utils.weak:WeakIdKeyDictionary.__init__",
    "torch's caches keep the tables of a trace long after it has ended, and nothing else leads to them",
    around(_note_table),
)


@contextlib.contextmanager
def without_residue(root: object) -> Iterator[None]:
    """Drops Dynamo's mark on each weight, and its weak references, at which `swap_tensors` would raise."""
    weights = [*root.parameters(), *root.buffers()] if isinstance(root, torch.nn.Module) else []
    unmarked = [weight for weight in weights if _MARK not in vars(weight)]
    tables: list[WeakIdKeyDictionary] = []
    try:
        with patched([_NOTE_TABLES], tables):
            yield
    finally:
        for weight in unmarked:
            vars(weight).pop(_MARK, None)
        for table in tables:
            for key in list(table):
                if isinstance(key, torch.Tensor) and not is_fake(key):
                    del table[key]
