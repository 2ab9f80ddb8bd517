"""Knows the hooks with which transformers collects hidden states and attention weights.

It installs them for good when any is first asked for. Each does nothing in a call that does not ask.
"""

import inspect
import sys
from collections.abc import Collection

_MODULE = "transformers.utils.output_capturing"


def captured_key(hook: object) -> str | None:
    """What a hook collects, such as `attentions`, if it is one of these."""
    if not inspect.isfunction(hook) or hook.__module__ != _MODULE:
        return None
    return inspect.getclosurevars(hook).nonlocals.get("key")


def keys_being_captured() -> Collection[str]:
    """What the call that this thread is in has asked for."""
    return sys.modules[_MODULE]._active_collector.get() or ()
