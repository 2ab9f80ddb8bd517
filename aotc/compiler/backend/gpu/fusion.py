"""Runs the passes that put aotc's GPU kernels in the place of a piece's steps."""

from collections.abc import Mapping

import torch
from torch import Tensor

from aotc.compiler.backend.gpu.expert_fusion import fuse_experts
from aotc.compiler.backend.gpu.head_fusion import fuse_heads
from aotc.compiler.backend.gpu.row_fusion import ROW_LINEAR, fuse_rows
from aotc.compiler.backend.gpu.strip_fusion import STRIP_LINEAR, fuse_strips
from aotc.compiler.backend.token_counts import FEW_TOKENS, has_strips
from aotc.ir.plan import Piece
from aotc.ops.library import QUANTIZED_LINEAR
from aotc.platform.target import Target


def fuse(
    piece: Piece,
    values: Mapping[str, Tensor],
    target: Target,
    device: torch.device,
    is_bounded: bool,
    is_settled: bool,
) -> Piece:
    """`piece` with fused kernels. `values` has an example of every tensor.

    Its sizes say what is fastest only if it `is_bounded`: each is fixed, or stands for a number of tokens.
    `is_settled` is as in `PieceJob`.
    """
    most = FEW_TOKENS if is_bounded else 0
    piece = fuse_experts(piece, values, device)
    piece = fuse_heads(piece, values, device, most)
    piece = fuse_rows(piece, values, device, is_settled)
    return fuse_strips(piece, values, device, most) if has_strips(target) else piece


def overlaps(fused: Piece) -> bool:
    """Whether Inductor's kernels should start early too, as they should between those for a few tokens.

    Beside packed tiles, their blocks would crowd onto the few multiprocessors that have room.
    """
    ops = {step.op for step in fused.steps}
    return QUANTIZED_LINEAR not in ops and not ops.isdisjoint((ROW_LINEAR, STRIP_LINEAR))
