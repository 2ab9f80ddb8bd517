"""Describes the room that a program keeps for a LoRA adapter. Both records go in its `meta`, as tuples."""

from typing import NamedTuple


class Adaptable(NamedTuple):
    """A module of the whole model that an adapter may change, and the module's own name for its weight."""

    module: str
    weight: str
    inputs: int
    outputs: int
    embedding: bool


class Slot(NamedTuple):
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
