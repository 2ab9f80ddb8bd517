"""Makes the eager model of a quantized checkpoint, on the values that its packed weights stand for."""

import contextlib

import torch
from transformers import PreTrainedModel

from aotc.compiler.graph import Graph
from aotc.errors import Error
from aotc.frontend.hf.spellings import name_sources
from aotc.ir.plan import Ref, Return, TensorType, Weight
from aotc.ops.dispatch import dtype_name
from aotc.runtime.weights.checkpoint import Checkpoint
from aotc.runtime.weights.reading import checkpoint_reader, random_reader, whole_values


def fill_widened(
    eager: PreTrainedModel, weightless: PreTrainedModel, checkpoint: Checkpoint | None, device: torch.device
) -> None:
    """Gives `eager` the weights of `checkpoint`, or the random ones of a load on `device`.

    `weightless` is the same model, as a build makes it.
    """
    state, values = eager.state_dict(), {}
    read = checkpoint_reader(checkpoint, state) if checkpoint else random_reader(device, state)
    for weight in _weights(weightless):
        # A checkpoint may lack a weight that is never used. The load has checked those that are.
        with contextlib.suppress(Error):
            values[weight.name] = whole_values(read, weight, device).to(state[weight.name].dtype)
    # A tensor with several names was read under one. Those that transformers ties were each read.
    tensors = weightless.state_dict(keep_vars=True)
    by_tensor = {id(tensors[name]): value for name, value in values.items()}
    aliased = {name: by_tensor[id(each)] for name, each in tensors.items() if id(each) in by_tensor}
    eager.load_state_dict(aliased, strict=False, assign=True)


def _weights(model: PreTrainedModel) -> list[Weight]:
    """Every tensor of the model's state, as a bundle would describe it."""
    buffers = dict(model.named_buffers())
    types = {name: TensorType(tuple(t.shape), dtype_name(t.dtype)) for name, t in model.state_dict().items()}
    weights = {name: Weight(name, type, stored=name in buffers) for name, type in types.items()}
    graph = Graph({}, {}, [Return(tuple(map(Ref, types)))], types, weights)
    name_sources(model, [graph])
    return list(graph.weights.values())
