"""transformers' `mxfp4`, as gpt-oss is published: experts in e2m1, with an exponent for each 32 inputs."""

from aotc.hf.quantized.fields import Fields
from aotc.hf.quantized.rules import Rule, listed_in
from aotc.ir.specs.packing import EXPONENTS, Scheme, StoredPart

_SCHEME = Scheme(
    "e2m1",
    StoredPart(("blocks",), ("uint8",), "upright", packs="inputs"),
    StoredPart(("scales",), EXPONENTS, "upright"),
    block=(1, 32),
)


def read(fields: Fields) -> Rule:
    """The rule of a config with this `quant_method`."""
    skipped = listed_in(fields.names("modules_to_not_convert"))
    fields.finish(["dequantize"])
    return lambda layer: _SCHEME if layer.kind == "expert" and not skipped(layer) else None
