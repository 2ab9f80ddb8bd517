"""Traces a vision tower on a flat batch of patches, so that one program serves any images.

The program takes `patches` (a row of pixels each), their `places` in their images, and `groups`: for each
image token, the rows that are merged into it. The runtime works these out: they are all that depends on size.
"""

from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch.nn.functional import linear
from transformers import AttentionInterface

from aotc.compiler.build import TracedProgram
from aotc.compiler.graph import Graph, resized
from aotc.compiler.partition.cuts import ATTENDS
from aotc.compiler.passes.linears import LINEAR, join_linears
from aotc.compiler.passes.simplify import simplify
from aotc.compiler.trace.convert import convert
from aotc.compiler.trace.dynamo import export
from aotc.errors import BuildError
from aotc.frontend.hf.spellings import name_sources
from aotc.ir import codec
from aotc.ir.expr import evaluate, render, symbols
from aotc.ir.plan import Op, Ref, Return
from aotc.ir.specs.programs import VisionSpec
from aotc.ir.specs.vision import TilesSpec, WindowsSpec
from aotc.ops.dispatch import find_dtype
from aotc.recipes.recipe import Recipe
from aotc.vision.segments import IMAGES, SEGMENT_ATTENTION, WINDOWS, define_segment_attention

_IMPLEMENTATION = "aotc_segments"
_ALIGNMENT = 8  # half-precision elements in the 16 bytes that a GPU's fast matrix kernels load at once
_FLASH_REQUESTED = "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl.is_flash_attention_requested"


class _Tiled(torch.nn.Module):
    """Idefics3 and SmolVLM: square tiles with learned positions, merged by a pixel shuffle."""

    kind = "tiles"
    rope_axes = 1
    place_shape = ()

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.root = model
        self.config = model.model.vision_model.config
        self.spec = TilesSpec(
            patch_size=self.config.patch_size,
            patch_values=self.config.num_channels * self.config.patch_size**2,
            merge=model.config.scale_factor,
            side=self.config.image_size // self.config.patch_size,
        )

    def forward(self, patches: Any, places: Any, groups: Any) -> Any:
        tower = self.root.model.vision_model
        conv = tower.embeddings.patch_embedding
        hidden = linear(patches, conv.weight.flatten(1), conv.bias) + tower.embeddings.position_embedding(
            places
        )
        hidden = tower.post_layernorm(tower.encoder(inputs_embeds=hidden[None]).last_hidden_state[0])
        return self.root.model.connector.modality_projection(hidden[groups].flatten(1))


class _Windowed(torch.nn.Module):
    """Qwen2.5-VL: images of any size with RoPE by row and column, where most blocks attend within windows."""

    kind = "windows"
    rope_axes = 3
    place_shape = (2,)

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.root = model
        config = self.config = model.model.visual.config
        self.spec = WindowsSpec(
            patch_size=config.patch_size,
            patch_values=config.in_channels * config.temporal_patch_size * config.patch_size**2,
            merge=config.spatial_merge_size,
            window=config.window_size // config.spatial_merge_size // config.patch_size,
        )

    def forward(self, patches: Any, places: Any, groups: Any) -> Any:
        tower = self.root.model.visual
        hidden = linear(patches, tower.patch_embed.proj.weight.flatten(1))
        # Its name differs between releases of transformers.
        rope = (tower.rotary_emb if hasattr(tower, "rotary_emb") else tower.rotary_pos_emb)(hidden, places)
        for number, block in enumerate(tower.blocks):
            reach = IMAGES if number in tower.fullatt_block_indexes else WINDOWS
            hidden = block(hidden, cu_seqlens=None, max_seqlen=0, position_embeddings=rope, reach=reach)
        return tower.merger(hidden[groups])


TOWERS: dict[str, Any] = {"idefics3": _Tiled, "smolvlm": _Tiled, "qwen2_5_vl": _Windowed}


def trace_tower(tower: Any, recipe: Recipe) -> tuple[TracedProgram, list[Any]]:
    """The program of one of `TOWERS`, and the code objects that Dynamo ran."""
    define_segment_attention()
    AttentionInterface.register(_IMPLEMENTATION, _cut)
    tower.config._attn_implementation = _IMPLEMENTATION
    inputs = {
        "patches": torch.zeros(11, tower.spec.patch_values, dtype=find_dtype(recipe.dtype)),
        "places": torch.zeros(11, *tower.place_shape, dtype=torch.long),
        "groups": torch.zeros(3, tower.spec.merge**2, dtype=torch.long),
    }
    # Otherwise Qwen's attention reads the lengths of the windows, and splits the batch in Python.
    with mock.patch(_FLASH_REQUESTED, lambda config: True):
        exported = export(tower, tuple(inputs.values()), [[0]] * 3)
    graph = convert(exported.program, tuple(inputs), torch.device("cpu"), prefix="root.")
    name_sources(tower.root, [graph])
    simplify(graph)
    _as_flat_batch(graph)
    join_linears(graph)
    if recipe.dtype != "float32":
        _align_linears(graph)
    spec = VisionSpec(tower.root.config.image_token_id, codec.store_spec(tower.kind, tower.spec))
    return TracedProgram([graph], spec), exported.code


def _cut(
    module: Any,
    q: Any,
    k: Any,
    v: Any,
    attention_mask: Any,
    scaling: float,
    reach: int = IMAGES,
    **unused: Any,
) -> Any:
    q, k, v = q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1)
    return torch.ops.aotc.segment_attention(q, k, v, scaling, reach)[None], None


def _as_flat_batch(graph: Graph) -> None:
    """Checks that the trace holds for any number of patches, and says that the runtime checks its indices."""
    for index, step in enumerate(graph.steps):
        if isinstance(step, Op) and step.op == SEGMENT_ATTENTION:
            graph.steps[index] = replace(step, cut=ATTENDS)
        elif isinstance(step, Return) and isinstance(step.value, tuple):
            graph.steps[index] = Return(step.value[0])
    for guard in graph.guards:
        if not all(evaluate(guard, dict.fromkeys(symbols(guard), count)) for count in (2, 3, 64, 1 << 14)):
            raise BuildError(f"the trace of its vision tower holds only where {render(guard)}")
    graph.checked = True
    graph.guards = tuple(("ge", name, 1) for name in symbols(*[t.shape[0] for t in graph.inputs.values()]))


def _align_linears(graph: Graph) -> None:
    """Pads the inputs of layers of an awkward width, such as Qwen's 3,420, and at load their weights."""
    steps: list[Any] = []
    for step in graph.steps:
        weight = step.args[1] if isinstance(step, Op) and step.op == LINEAR else None
        if isinstance(step, Op) and isinstance(weight, Ref) and weight.name in graph.weights:
            x, _, *bias = step.args
            if graph.shape(weight)[1] % _ALIGNMENT:
                step = replace(step, args=(_pad(graph, steps, x), _pad(graph, graph.setup, weight), *bias))
        steps.append(step)
    graph.steps = steps


def _pad(graph: Graph, steps: list[Any], tensor: Any) -> Ref:
    width = graph.shape(tensor)[-1]
    extra = -width % _ALIGNMENT
    padded = resized(graph.types[tensor.name], -1, width + extra)
    return graph.emit(steps, "aten.constant_pad_nd.default", (tensor, (0, extra)), padded)
