"""Makes up calls for a transformers model, to compare a bundle with it."""

from collections.abc import Iterator
from typing import Any

import torch

from aotc.cache.manifest import Manifest

_LENGTH = 9
_GRID = 4


def sample_calls(eager: Any, model: Any, manifest: Manifest) -> Iterator[dict[str, torch.Tensor]]:
    """Calls that reach the code for each batch size, and the dynamic code."""
    sizes = manifest.recipe.batch_sizes
    other = next(size for size in range(2, len(sizes) + 3) if size not in sizes)
    for batch in (other, *sizes):
        if manifest.task in ("generate", "vision-language"):
            # A decoder's batch size counts tokens.
            yield {"input_ids": _tokens(eager, batch, _LENGTH if batch == other else 1)}
        elif manifest.task == "seq2seq":
            yield _encoder_inputs(eager, model, batch) | {"decoder_input_ids": _tokens(eager, batch, 3)}
        else:
            yield _encoder_inputs(eager, model, batch)
    if manifest.task == "vision-language":
        yield _with_image(eager)


def _tokens(eager: Any, batch: int, length: int) -> torch.Tensor:
    config = eager.config
    special = [value for name, value in vars(config).items() if name.endswith(("token_id", "token_index"))]
    plain = [token for token in range(min(config.get_text_config().vocab_size, 4096)) if token not in special]
    return torch.tensor(plain)[torch.randint(len(plain), (batch, length))]


def _encoder_inputs(eager: Any, model: Any, batch: int) -> dict[str, torch.Tensor]:
    if eager.main_input_name != "input_ids":
        return {eager.main_input_name: torch.randn(batch, *model.input_shape[1:])}
    length = min(_LENGTH, model.max_length or _LENGTH)
    ids, mask = _tokens(eager, batch, length), torch.ones(batch, length, dtype=torch.long)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _with_image(eager: Any) -> dict[str, torch.Tensor]:
    config, vision = eager.config, eager.config.vision_config
    if hasattr(vision, "spatial_merge_size"):
        side = _GRID * vision.spatial_merge_size
        count, width = _GRID**2, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        image = {
            "pixel_values": torch.randn(side**2, width),
            "image_grid_thw": torch.tensor([[1, side, side]]),
        }
    else:
        count = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        image = {"pixel_values": torch.randn(1, 1, vision.num_channels, vision.image_size, vision.image_size)}
    marks = torch.full((1, count), config.image_token_id)
    ids = torch.cat([_tokens(eager, 1, 2), marks, _tokens(eager, 1, 3)], 1)
    if "image_grid_thw" in image:
        image["mm_token_type_ids"] = (ids == config.image_token_id).int()
    return {"input_ids": ids, **image}
