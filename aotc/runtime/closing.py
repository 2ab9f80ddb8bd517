"""Lets a loaded model give back what it holds before it is dropped."""

from typing import TYPE_CHECKING, Self

from aotc.errors import UsageError
from aotc.runtime.device import open_device

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank


def closed_error() -> UsageError:
    """The error for any use of a model after `close`."""
    return UsageError("the model is closed", "load it again, or close it only after its last call")


class Closable:
    """A loaded model. Closing drops its private attributes, so any later call that needs one raises."""

    _rank: "Rank"
    _dropped: frozenset[str] = frozenset()

    def close(self) -> None:
        """Frees the weights and all else on the device, and leaves the group. Every rank must call it."""
        if self._dropped:
            return
        group, device = self._rank.group, self._rank.device
        self._stop()
        self._dropped = frozenset(name for name in vars(self) if name.startswith("_"))
        for name in self._dropped:
            vars(self).pop(name, None)
        if group is not None:
            group.leave()
        open_device(device).return_unused()

    def _stop(self) -> None:
        """Ends what outlives a call, such as open streams."""

    def __enter__(self) -> Self:
        if self._dropped:
            raise closed_error()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name in self._dropped:
                raise closed_error()
            return object.__getattribute__(self, name)
