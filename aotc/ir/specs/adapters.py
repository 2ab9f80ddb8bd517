"""Describes the slots that a program keeps for a LoRA adapter."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Adaptable:
    """A module of the whole model that an adapter may change, and what the model calls its weight."""

    module: str
    weight: str
    inputs: int
    outputs: int
    embedding: bool


@dataclass(frozen=True)
class LoraSlot:
    """Where one rank keeps its part of one module's A and B.

    The columns `inputs` of A go in the tensor `down`, from the row `offset`; an embedding's `down` is
    transposed. The rows `outputs` of B go in the tensor `up`, from `row` and from the column `offset`.
    """

    module: str
    down: str
    up: str
    offset: int
    row: int
    inputs: tuple[int, int]
    outputs: tuple[int, int]
