"""Describes the state that one convolution or scan of a hybrid decoder keeps for each sequence."""

from dataclasses import dataclass

CONVOLUTION_KIND = "causal_conv"
SCAN_KIND = "selective_scan"


@dataclass(frozen=True)
class StateSpec:
    """The shape and dtype of one sequence's state at one cut."""

    shape: tuple[int, ...]
    dtype: str
