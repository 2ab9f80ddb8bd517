"""The frontend's half of a toy family, which fills in the masked tokens of a text."""

from aotc.compiler.build import TracedProgram
from aotc.frontend.families.family import FamilyFrontend, FamilyTrace
from aotc.frontend.families.padded import Input, PaddedForward, finish, make_model, trace
from aotc.frontend.families.samples import SampleInputs, batch_sizes, random_tokens
from aotc.frontend.hf.tasks import class_name
from aotc.ir.specs.programs import PaddedSpec


def _trace(source, recipe):
    model = make_model(class_name(source.config, source.task), source.config, recipe)
    stop, longest = source.config.vocab_size, source.config.max_position_embeddings
    inputs = {"input_ids": Input(("batch size", "length"), stop=stop)}
    forward = PaddedForward(model, inputs, lambda model, given: {"logits": model(**given).logits})
    traced = trace(forward, {"batch size": None, "length": longest})
    program = TracedProgram([finish(traced.graph)], PaddedSpec(longest, {"input_ids": stop}))
    return FamilyTrace([{"logits": program}], traced.code, [])


def _samples(pair):
    for batch in batch_sizes(pair):
        yield SampleInputs({"input_ids": random_tokens(pair, batch, 5)})


FRONTEND = FamilyFrontend(_trace, _samples)
