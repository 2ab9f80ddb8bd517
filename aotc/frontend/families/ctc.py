"""The CTC family: one program, `forward`, from the samples of a recording to the logits of each frame."""

from collections.abc import Iterator

import torch

from aotc.compiler.build import TracedProgram
from aotc.errors import BuildError
from aotc.frontend.families.encoder import results_of, tensor_outputs
from aotc.frontend.families.family import FamilyFrontend, FamilyTrace, ModelSource
from aotc.frontend.families.padded import Input, PaddedForward, finish, make_model, trace
from aotc.frontend.families.samples import ModelPair, Sample, SampleInputs, batch_sizes
from aotc.frontend.hf.tasks import class_name
from aotc.ir.expr import evaluate
from aotc.ir.specs.programs import PaddedSpec
from aotc.recipes.recipe import Recipe

# A trace does not hold where a layer has one frame, and some models halve the number of frames inside.
_FEWEST_FRAMES = 5


def _trace(source: ModelSource, recipe: Recipe) -> FamilyTrace:
    """It takes no mask: a norm over time would see the padding whatever the mask said."""
    model = make_model(class_name(source.config, source.task), source.config, recipe)
    if model.main_input_name != "input_values":
        raise BuildError(f"it takes {model.main_input_name}, and aotc gives a CTC model only raw samples")
    stride = int(source.config.inputs_to_logits_ratio)
    inputs = {"input_values": Input(("batch size", "length"), model.dtype)}
    least = _FEWEST_FRAMES * stride
    graph, outputs, code = trace(
        PaddedForward(model, inputs, tensor_outputs), {"batch size": None, "length": None}, {"length": least}
    )
    length, frames = (
        graph.shape("input_values")[1],
        graph.shape(results_of(graph)[outputs.index("logits")])[1],
    )
    if evaluate(frames, {length: 2 * least}) - evaluate(frames, {length: least}) != _FEWEST_FRAMES:
        raise BuildError(f"it does not give a frame for every {stride} samples, as its config says")
    spec = PaddedSpec(outputs=tuple(outputs), min_length=least, stride=stride)
    return FamilyTrace([{"forward": TracedProgram([finish(graph)], spec)}], code, [])


def _samples(pair: ModelPair) -> Iterator[Sample]:
    for batch in batch_sizes(pair):
        yield SampleInputs({"input_values": torch.randn(batch, 3 * pair.loaded.min_length + batch)})


FRONTEND = FamilyFrontend(_trace, _samples)
