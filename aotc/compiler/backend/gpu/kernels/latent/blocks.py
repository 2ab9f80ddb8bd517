"""Chooses the blocks of latent attention's kernels: the fastest on a Hopper GPU, or smaller ones that fit."""

from typing import NamedTuple

import torch

from aotc.compiler.backend.gpu.kernels.online_softmax import padded
from aotc.layers.latent.spec import LatentSpec
from aotc.layers.latent.triton_backend import BAND_HEADS

_FOR_SCORES = 4 << 10  # of shared memory, beside the queries and the tokens in flight
_HALF_A_PROCESSOR = 112 << 10


class Card(NamedTuple):
    """The first number of a GPU's compute capability, and the shared memory that a block may have."""

    major: int
    shared_bytes: int


class Blocks(NamedTuple):
    """The queries of a block and the tokens that it takes at a time, under the names that a launch uses."""

    ROWS: int
    BLOCK: int
    num_warps: int = 4
    num_stages: int = 2


_SMALLEST = Blocks(16, 16)


def target_card() -> Card:
    """The GPU that is compiled for. A worker answers this even if it has none."""
    properties = torch.cuda.get_device_properties(0)
    return Card(properties.major, properties.shared_memory_per_block_optin)  # type: ignore[attr-defined]


def decode_blocks(site: LatentSpec) -> Blocks:
    """For absorbed attention of one row."""
    rows = min(padded(site.heads), BAND_HEADS)
    # Triton shares the stages between a page's number and its contents, so five keep two blocks in flight.
    for stages, in_flight in ((5, 2), (3, 1)):
        if _fits(site, (rows + in_flight * 32) * _latent_bytes(site)):
            return Blocks(rows, 32, num_stages=stages)
    return _SMALLEST


def prefill_blocks(site: LatentSpec) -> Blocks:
    """For absorbed attention of tiles."""
    # Later GPUs keep the results of 64 rows in a memory of their own, which these would overflow.
    if target_card().major == 9 and padded(site.rank) == 512 and _fits(site, 3 * 64 * _latent_bytes(site)):
        return Blocks(64, 64, num_warps=8)
    return Blocks(32, 32, num_stages=3) if _fits(site, 2 * 32 * _latent_bytes(site)) else _SMALLEST


def expanded_blocks(site: LatentSpec) -> Blocks:
    """For expanded attention. Two blocks that share a processor are faster than one of twice the size."""
    key = 2 * (padded(site.own_dim) + padded(site.shared_dim))
    # Narrow heads keep clear of Hopper's instructions for 64 rows, which were only tried on wide ones.
    large = [Blocks(64, 64), Blocks(64, 32)] if min(site.own_dim, site.value_dim) >= 64 else []
    for blocks in (*large, Blocks(32, 32)):
        needed = blocks.ROWS * key + 2 * blocks.BLOCK * (key + 2 * padded(site.value_dim))
        if needed <= _HALF_A_PROCESSOR and _fits(site, needed):
            return blocks
    return _SMALLEST


def _latent_bytes(site: LatentSpec) -> int:
    return 2 * (padded(site.rank) + padded(site.shared_dim))


def _fits(site: LatentSpec, needed: int) -> bool:
    # float32 has no tensor cores at full precision, so its blocks are multiplied in registers.
    return site.dtype != "float32" and needed + _FOR_SCORES <= target_card().shared_bytes
