"""Mixture-of-experts layers, traced through transformers' experts interface."""

from typing import Any


def implementation_options(config: Any) -> dict[str, Any]:
    """What to pass to a model's constructor so that its experts can be traced."""
    return {}
