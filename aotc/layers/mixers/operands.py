"""What the mixers share: reading the arguments of transformers' functions, and heads that come in groups."""

from torch import Tensor

from aotc.errors import BuildError

# With these, a function would continue a sequence or part a batch, and only the runtime may do that.
_CONTINUING = ("initial_state", "initial_states", "cu_seqlens", "seq_idx")


def only_sequence(x: Tensor, options: dict[str, object]) -> Tensor:
    """`x` without its batch dimension. `options` are the arguments that its function does not read."""
    if x.shape[0] != 1:
        raise BuildError(f"it gives a mixer {x.shape[0]} sequences for one")
    for name in _CONTINUING:
        if options.get(name) is not None:
            raise BuildError(f"it passes a mixer {name}, which aotc's mixers do not take")
    return x[0]


def for_each_head(x: Tensor, heads: int) -> Tensor:
    """`[tokens, groups, size]` as float32 `[tokens, heads, size]`. A group serves consecutive heads."""
    return x.float()[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2)
