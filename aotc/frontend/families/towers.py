"""Traces a vision tower on a flat batch of patches, so that one program serves any images.

The program takes `patches` (a row of pixels each), their `places` in their images, and `groups`: for each
image token, the rows that are merged into it. Nothing else depends on an image's size.
"""

from dataclasses import replace
from types import CodeType

import torch
from transformers import AttentionInterface, PreTrainedModel

from aotc.compiler.build import TracedProgram
from aotc.compiler.cut_kinds import ATTENDS
from aotc.compiler.graph import Graph, resized
from aotc.compiler.passes.linears import LINEAR, join_linears
from aotc.compiler.passes.repack import keep_packed
from aotc.compiler.passes.simplify import simplify
from aotc.compiler.trace.repeats import trace_layers
from aotc.compiler.trace.size_one import check_size_one
from aotc.errors import BuildError
from aotc.frontend.hf.compat import set_attention
from aotc.frontend.hf.spellings import name_sources
from aotc.ir.expr import evaluate, render, symbols
from aotc.ir.plan import Op, Ref, Return, Step
from aotc.ir.specs.programs import VisionSpec
from aotc.ops.dispatch import find_dtype
from aotc.recipes.recipe import Recipe
from aotc.vision.architecture import VisionArchitecture
from aotc.vision.segments import IMAGES, SEGMENT_ATTENTION, define_segment_attention
from aotc.vision.table import store_architecture

_IMPLEMENTATION = "aotc_segments"
_ALIGNMENT = 8  # half-precision elements in the 16 bytes that a GPU's fast matrix kernels load at once


class _TowerForward(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, architecture: VisionArchitecture) -> None:
        super().__init__()
        self.root, self.tower = model, architecture.tower

    def forward(self, patches: torch.Tensor, places: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
        return self.tower(self.root, patches, places, groups)


def trace_tower(
    model: PreTrainedModel, architecture: VisionArchitecture, recipe: Recipe
) -> tuple[TracedProgram, list[CodeType]]:
    """The program of the model's tower, and the code objects that Dynamo ran. It needs `trace_patches`."""
    define_segment_attention()
    AttentionInterface.register(_IMPLEMENTATION, _cut)
    set_attention(model.config.vision_config, _IMPLEMENTATION)
    inputs = {
        "patches": torch.zeros(11, architecture.patch_values, dtype=find_dtype(recipe.dtype)),
        "places": torch.zeros(11, *architecture.place_shape, dtype=torch.long),
        "groups": torch.zeros(3, architecture.merge**2, dtype=torch.long),
    }
    forward = _TowerForward(model, architecture)
    graph, code = trace_layers(forward, inputs)
    # This compares every layer with the eager model's, those that were copied too.
    check_size_one(graph, forward, list(inputs.values()), "the patches of an image")
    name_sources(model, [graph])
    simplify(graph)
    _as_flat_batch(graph)
    keep_packed(graph, join_linears(graph))
    if recipe.dtype != "float32":
        _align_linears(graph)
    spec = VisionSpec(model.config.image_token_id, store_architecture(architecture))
    return TracedProgram([graph], spec), code


def _cut(
    module: torch.nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attention_mask: object,
    scaling: float,
    reach: int = IMAGES,
    **unused: object,
) -> tuple[torch.Tensor, None]:
    q, k, v = q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1)
    if (sharing := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)
    return torch.ops.aotc.segment_attention(q, k, v, scaling, reach)[None], None


def _as_flat_batch(graph: Graph) -> None:
    """Checks that the trace holds for any number of patches, and says that the runtime checks its indices."""
    # Any other attention would let the patches of one image see those of the next.
    if not any(op.op == SEGMENT_ATTENTION for op in graph.ops()):
        raise BuildError("its vision tower's attention does not go through transformers' attention interface")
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
    steps: list[Step] = []
    for step in graph.steps:
        weight = step.args[1] if isinstance(step, Op) and step.op == LINEAR else None
        if isinstance(step, Op) and isinstance(weight, Ref) and weight.name in graph.weights:
            x, _, *bias = step.args
            if isinstance(x, Ref) and graph.shape(weight)[1] % _ALIGNMENT:
                step = replace(step, args=(_pad(graph, steps, x), _pad(graph, graph.setup, weight), *bias))
        steps.append(step)
    graph.steps = steps


def _pad(graph: Graph, steps: list[Step] | list[Op], tensor: Ref) -> Ref:
    width = graph.shape(tensor)[-1]
    extra = -width % _ALIGNMENT
    padded = resized(graph.types[tensor.name], -1, width + extra)
    return graph.emit(steps, "aten.constant_pad_nd.default", (tensor, (0, extra)), padded)
