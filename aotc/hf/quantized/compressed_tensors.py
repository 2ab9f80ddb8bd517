"""compressed-tensors, as llm-compressor writes it: groups of layers, each with a scheme of its own."""

from dataclasses import replace
from typing import Literal

from aotc.hf.quantized.fields import Fields
from aotc.hf.quantized.rules import Layer, Rule, compiled
from aotc.ir.specs.packing import EXPONENTS, Scheme, StoredPart

_WORDS, _NVFP4, _MXFP4 = "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"
_BYTES = ("float-quantized", "int-quantized", "naive-quantized")
_FORMATS = (*_BYTES, _WORDS, _NVFP4, _MXFP4)
_SCALES = StoredPart(("weight_scale",))
_ZEROS = StoredPart(("weight_zero_point",), ("int8",))
_PAIRS = StoredPart(("weight_packed",), ("uint8",), packs="inputs")
_FOUR_BIT_FLOATS = {
    _NVFP4: Scheme(
        "e2m1",
        _PAIRS,
        replace(_SCALES, dtypes=("float8_e4m3fn",)),
        block=(1, 16),
        tensor_scale=StoredPart(("weight_global_scale",)),
        divides=True,
    ),
    _MXFP4: Scheme("e2m1", _PAIRS, replace(_SCALES, dtypes=EXPONENTS), block=(1, 32)),
}
_REORDERED = (True, "group", "dynamic")
# The arguments of activations that `_rounding` reads.
_ROUNDING = ("type", "num_bits", "strategy", "group_size", "dynamic")
_HARMLESS = ("global_compression_ratio", "kv_cache_scheme", "version", "run_compressed", "dequantize")
_HARMLESS_ARGUMENTS = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype")


def read(fields: Fields) -> Rule:
    """The rule of a config with this `quant_method`."""
    groups = fields.take("config_groups", dict, {})
    usual = fields.choice(
        "format", (*_FORMATS, "mixed-precision", *([] if groups else ["dense", None])), None
    )
    # Older releases say `frozen` of weights that they went on to compress.
    fields.choice("quantization_status", ("compressed", "frozen"), "compressed")
    fields.kept.pop("quantization_status", None)
    sparsity = fields.peek("sparsity_config")
    is_dense = isinstance(sparsity, dict) and sparsity.get("format") == "dense"
    schemes: dict[str, Scheme | None] = {}
    for name, given in groups.items():
        group = Fields(given, f"{fields.path}.config_groups.{name}")
        schemes |= dict.fromkeys(group.names("targets"), _scheme(group, usual))
        fields.kept["config_groups"] = {**fields.kept["config_groups"], name: group.kept}
    targets, ignored = _Targets(list(schemes)), _Targets(fields.names("ignore"))
    fields.finish([*_HARMLESS, "sparsity_config"] if is_dense else _HARMLESS)

    def rule(layer: Layer) -> Scheme | None:
        target = None if ignored.first(layer) else targets.first(layer)
        return schemes[target] if target else None

    return rule


class _Targets:
    """Names, regular expressions after `re:`, and classes. A layer's target is the first, in that order."""

    def __init__(self, targets: list[str]) -> None:
        self._plain = set(targets)
        self._patterns = {each: compiled(each[3:]) for each in sorted(targets) if each.startswith("re:")}

    def first(self, layer: Layer) -> str | None:
        found = [name for name in layer.names if name in self._plain]
        found += [each for each, pattern in self._patterns.items() if any(map(pattern.match, layer.names))]
        found += sorted(self._plain.intersection(layer.classes))
        return found[0] if found else None


def _scheme(group: Fields, usual: str) -> Scheme | None:
    given, inputs = group.take("weights", dict, None), group.take("input_activations", dict, {})
    format = group.choice("format", _FORMATS if given else (*_FORMATS, "dense", usual), usual)
    group.finish()
    if inputs:
        group.kept["input_activations"] = {name: inputs[name] for name in _ROUNDING if inputs.get(name)}
    if given is None:
        return None
    weights = Fields(given, f"{group.path}.weights")
    weights.choice("dynamic", (False,), False)
    block = _block(weights)
    # The other orders only say in which order the codes were found.
    is_reordered = weights.choice("actorder", (False, "weight", "static", *_REORDERED), False) in _REORDERED
    if format in _FOUR_BIT_FLOATS:
        scheme = _FOUR_BIT_FLOATS[format]
        _expect_floats(weights, 4)
        if block != scheme.block:
            raise weights.refusal("group_size", block[1], scheme.block[1:])
    elif format != _WORDS and str(weights.peek("type")).lower() == "float":
        _expect_floats(weights, 8)
        rounding = _rounding(Fields(inputs, f"{group.path}.input_activations"))
        input_scale = StoredPart(("input_scale",)) if rounding == "static" else None
        codes = StoredPart(("weight",), ("float8_e4m3fn",))
        scheme = Scheme("e4m3", codes, _SCALES, block, activations=rounding, input_scale=input_scale)
    else:
        scheme = _integers(weights, block, in_words=format == _WORDS)
    weights.finish(_HARMLESS_ARGUMENTS)
    group.kept["weights"] = weights.kept | {"actorder": is_reordered}
    scheme = scheme if scheme.zeros else replace(scheme, foreign=_ZEROS)
    if not scheme.block[1]:
        return scheme
    groups = StoredPart(("weight_g_idx",), ("int32", "int64"))
    return replace(scheme, groups=groups, reordered=is_reordered)


def _block(weights: Fields) -> tuple[int, int]:
    is_given = weights.peek("group_size") is not None
    group = weights.group_size(-1)
    implied = "group" if group else "channel" if is_given else "tensor"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"), implied)
    weights.kept["strategy"] = strategy
    if strategy == "block":
        return weights.block("block_structure", [])
    if strategy.endswith("group") != (group > 0):
        raise weights.refusal("group_size", group or None)
    return (0, 0) if strategy == "tensor" else (1, group)


def _expect_floats(weights: Fields, bits: int) -> None:
    weights.choice("type", ("float",), "int")
    weights.choice("num_bits", (bits,), 8)
    weights.choice("symmetric", (True,), True)


def _integers(weights: Fields, block: tuple[int, int], in_words: bool) -> Scheme:
    weights.choice("type", ("int",), "int")
    codes, zeros = StoredPart(("weight",), ("int8",)), _ZEROS
    if in_words:
        codes = StoredPart(("weight_packed",), ("int32",), packs="inputs")
        zeros = replace(zeros, dtypes=("int32",), packs="outputs") if block[0] == 1 else zeros
    element: Literal["int4", "int8"] = "int4" if weights.choice("num_bits", (4, 8), 8) == 4 else "int8"
    return Scheme(element, codes, _SCALES, block, None if weights.take("symmetric", bool, True) else zeros)


def _rounding(inputs: Fields) -> Literal["row", "group", "static"] | None:
    """How activations may be rounded. Where aotc has no such way, they stay as they are."""
    if inputs.peek("type") != "float" or inputs.peek("num_bits") not in (8, None):
        return None
    strategy = inputs.peek("strategy") or ("group" if inputs.peek("group_size") else "tensor")
    if not inputs.peek("dynamic"):
        return "static" if strategy == "tensor" else None
    if strategy in ("token", "tensor"):
        return "row"
    return "group" if inputs.peek("group_size") == 128 else None
