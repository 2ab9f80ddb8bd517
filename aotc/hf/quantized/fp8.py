"""transformers' `fp8`: e4m3 weights with a scale for each block, or for the whole tensor."""

from aotc.hf.quantized.fields import Fields
from aotc.hf.quantized.rules import Layer, Rule, listed_in, perhaps
from aotc.ir.specs.packing import EXPONENTS, FLOATS, Scheme, StoredPart

_CODES = StoredPart(("weight",), ("float8_e4m3fn",))
# Whatever its name, a scale multiplies. AutoFP8 wrote the second of each pair.
_SCALES = ("weight_scale_inv", "weight_scale")
_INPUT_SCALE = StoredPart(("activation_scale", "input_scale"))
_BLOCK = [128, 128]
_HARMLESS = (
    "dequantize",
    "kv_cache_scheme",
    "kv_cache_quant_algo",
    "act_per_tensor",
    "is_checkpoint_fp8_serialized",
)


def read(fields: Fields) -> Rule:
    """The rule of a config with this `quant_method`."""
    fields.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    fields.choice("expert_dtype", ("fp8",), "fp8")
    is_static = fields.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    has_exponents = fields.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
    block = _block(fields, is_static)
    skipped = listed_in(fields.names("modules_to_not_convert", "ignored_layers"))
    added = listed_in(fields.names("modules_to_convert"))
    fields.finish(_HARMLESS)
    scheme = Scheme(
        "e4m3",
        _CODES,
        StoredPart(_SCALES, (*FLOATS, *EXPONENTS) if has_exponents else FLOATS),
        block,
        activations="static" if is_static else "group" if block[1] else "row",
        input_scale=_INPUT_SCALE if is_static else None,
    )

    def rule(layer: Layer) -> Scheme | None:
        if skipped(layer) or (layer.kind == "embedding" and not added(layer)):
            return None
        # Few checkpoints quantize the head, and many do not list it. transformers skips other classes.
        is_certain = layer.kind == "expert" or (layer.kind == "linear" and layer.classes[0] == "Linear")
        return scheme if is_certain else perhaps(scheme)

    return rule


def _block(fields: Fields, is_static: bool) -> tuple[int, int]:
    # transformers writes null for one scale, and reads no field as blocks. AutoFP8 wrote no field for one.
    is_one_scale = fields.has("weight_block_size") or is_static or fields.has("ignored_layers")
    per_tensor = fields.take("weight_per_tensor", bool, False)
    if fields.peek("weight_block_size") is None and (is_one_scale or per_tensor):
        fields.kept["weight_block_size"] = None
        return 0, 0
    if per_tensor:
        raise fields.refusal("weight_per_tensor", per_tensor)
    block = fields.block("weight_block_size", _BLOCK)
    fields.kept["weight_block_size"] = list(block)
    return block
