"""AWQ in its `gemm` version: 4-bit integers in groups, with zero points."""

from aotc.hf.quantized.fields import Fields
from aotc.hf.quantized.gptq import HALF_FIRST, HARMLESS
from aotc.hf.quantized.rules import Layer, Rule, perhaps
from aotc.ir.specs.packing import Scheme, StoredPart

# A word holds the codes of the outputs 0, 2, 4, 6, 1, 3, 5 and 7, in that order.
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def read(fields: Fields) -> Rule:
    """The rule of a config with this `quant_method`."""
    fields.choice("bits", (4,), 4, "w_bit")
    fields.choice("version", ("gemm",), "gemm", "checkpoint_format", "format")
    fields.choice("zero_point", (True,), True)
    fields.choice("pack_dtype", ("int32",), "int32")
    if fields.peek("backend") == "llm-awq":
        raise fields.refusal("backend", "llm-awq")
    scheme = Scheme(
        "int4",
        StoredPart(("qweight",), ("int32",), "transposed", "outputs", _PLACES),
        StoredPart(("scales",), HALF_FIRST, "transposed"),
        block=(1, fields.group_size(128, "q_group_size")),
        zeros=StoredPart(("qzeros",), ("int32",), "transposed", "outputs", _PLACES),
    )
    skipped = fields.names("modules_to_not_convert")
    fields.finish([*HARMLESS, "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "desc_act", "lm_head", "sym"])

    def rule(layer: Layer) -> Scheme | None:
        if layer.kind == "embedding":
            return None
        # AutoAWQ skips a name that has a listed one anywhere in it, and transformers only some of those.
        is_listed = any(each in name for each in skipped for name in layer.names)
        return scheme if layer.in_block and "Linear" in layer.classes and not is_listed else perhaps(scheme)

    return rule
