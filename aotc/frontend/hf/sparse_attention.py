"""Refuses a decoder whose attention reads only the tokens that a learned indexer picks."""

import torch

from aotc.errors import BuildError


def refuse_indexers(model: torch.nn.Module) -> None:
    """An indexer keeps keys of its own for each token, and aotc has no store for those."""
    for path, module in model.named_modules():
        # transformers and remote code both end the name of every such class in this way.
        if type(module).__name__.endswith("Indexer") and any(True for _ in module.parameters()):
            raise BuildError(
                f"it has sparse attention with a learned indexer ({path}), which aotc's attention lacks"
            )
