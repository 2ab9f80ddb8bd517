"""Routes a transformers decoder's attention to aotc's op, and learns what each layer's attention does."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from aotc.compat.patches import Patch, around, patched
from aotc.errors import BadConfig, BuildError
from aotc.layers.attention.spec import AttentionSpec
from aotc.ops.dispatch import dtype_name

# Says whether a query sees a key, given the indices of the sequence, the head, the query and the key.
_MaskFunction: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

IMPLEMENTATION = "aotc_causal"
# Arguments that reach every attention function and change nothing in it. The mask decides the window.
_IDLE = {
    "dropout", "position_ids", "cache_position", "use_cache", "output_attentions", "output_hidden_states",
    "output_router_logits", "return_dict", "sliding_window", "is_causal", "logits_to_keep",
}  # fmt: skip


def _overlay(original: Callable[[Tensor], _MaskFunction], blocks: Tensor) -> _MaskFunction:
    if bool((blocks >= 0).any()):
        return original(blocks)
    return lambda sequence, head, query, key: torch.zeros_like(query, dtype=torch.bool)


_EMPTY_OVERLAY = Patch(
    "transformers.masking_utils:blockwise_overlay",
    "a mask reads the table of a call's image blocks even if it has none, and fails past the table's end",
    around(_overlay),
)


def use_cut() -> None:
    """Makes the attention of a model with this implementation one op, for the trace."""
    AttentionInterface.register(IMPLEMENTATION, _cut)
    AttentionMaskInterface.register(IMPLEMENTATION, _unused_mask)


def survey(run: Callable[[], None], context_length: int) -> list[AttentionSpec]:
    """The site of each attention call that `run` makes."""
    recorder = _Recorder(context_length)
    AttentionInterface.register(IMPLEMENTATION, recorder.attention)
    AttentionMaskInterface.register(IMPLEMENTATION, recorder.mask)
    try:
        with patched([_EMPTY_OVERLAY]):
            run()
    finally:
        use_cut()
    return recorder.sites


def _cut(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: object = None, **options: object
) -> tuple[Tensor, None]:
    q, k, v = q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1)
    return torch.ops.aotc.attention(q, k, v, options.get("s_aux"))[None], None


def _unused_mask(q_length: int, **options: object) -> Tensor:
    return torch.zeros(1, 1, q_length, q_length)


class _Recorder:
    """Records each attention call of one eager run, and refuses one that no `AttentionSpec` describes.

    Some models keep their window or chunk only in the mask, so that is where it is read from.
    """

    def __init__(self, length: int) -> None:
        self.sites: list[AttentionSpec] = []
        self._length = length
        self._masks: dict[Tensor | None, tuple[int, int] | None] = {}

    def mask(
        self, q_length: int, mask_function: _MaskFunction, local_size: int | None = None, **options: object
    ) -> Tensor:
        mask, size = _unused_mask(q_length), local_size or 0
        shapes = [(0, 0), (size, 0), (0, size)]
        self._masks[mask] = next((s for s in shapes if self._is_mask(mask_function, size, *s)), None)
        return mask

    def _is_mask(self, function: _MaskFunction, size: int, window: int, chunk: int) -> bool:
        near = {
            edge + step
            for edge in (0, size, 2 * size, self._length // 2, self._length)
            for step in (-1, 0, 1)
        }
        queries = torch.tensor(sorted(p for p in near if 0 <= p < self._length))[:, None]
        keys, zero = torch.arange(min(self._length, 1 << 20))[None], torch.zeros(1, 1, dtype=torch.long)
        first = queries - window + 1 if window else queries // chunk * chunk if chunk else 0
        try:
            return bool((function(zero, zero, queries, keys) == (keys <= queries) & (keys >= first)).all())
        except (IndexError, RuntimeError):
            # It reads tensors that are sized by this call, so it is no function of positions alone.
            return False

    def attention(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        name, limits = type(module).__name__, self._masks.get(attention_mask)
        if limits is None:
            raise BuildError(f"{name} uses a mask that is not causal, causal in a window or causal in chunks")
        scale, softcap, sinks = (options.pop(key, None) for key in ("scaling", "softcap", "s_aux"))
        if unknown := [key for key, value in options.items() if value is not None and key not in _IDLE]:
            raise BuildError(
                f"{name} passes its attention {unknown[0]}, which aotc's attention does not take"
            )
        if q.shape[0] != 1 or q.shape[2] != k.shape[2] or k.shape[1] != v.shape[1]:
            raise BuildError(f"{name} does not attend over one key and value for each token")
        if not q.dtype == k.dtype == v.dtype:
            raise BuildError(f"{name} mixes dtypes in its attention")
        heads, size = q.shape[1], q.shape[3]
        if heads % k.shape[1]:
            raise BadConfig(
                f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({k.shape[1]})",
                "check config.json",
            )
        scale = size**-0.5 if scale is None else float(scale)
        self.sites.append(
            AttentionSpec(
                heads,
                k.shape[1],
                size,
                v.shape[3],
                dtype_name(q.dtype),
                scale,
                *limits,
                float(softcap or 0),
                sinks is not None,
            )
        )
        return q.new_empty(1, q.shape[2], heads, v.shape[3]), None
