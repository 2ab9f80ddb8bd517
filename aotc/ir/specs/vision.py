"""The settings by which each vision architecture cuts an image into patches."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TilesSpec:
    """Square tiles of `side` patches each way. `merge` patches each way make one token."""

    patch_size: int
    patch_values: int
    merge: int
    side: int


@dataclass(frozen=True)
class WindowsSpec:
    """Images of any size, in windows of `window` tokens each way. `merge` patches each way make one token."""

    patch_size: int
    patch_values: int
    merge: int
    window: int
