"""GPTQ: 4-bit or 8-bit integers in groups, with zero points, and perhaps with its inputs out of order."""

import re
from collections.abc import Mapping

from aotc.hf.quantized.fields import Fields
from aotc.hf.quantized.rules import Layer, Rule, compiled, listed_in, perhaps
from aotc.ir.specs.packing import Scheme, StoredPart

HALF_FIRST = ("float16", "bfloat16", "float32")
# How the libraries found the codes, and which of their kernels to use.
HARMLESS = (
    "act_group_aware", "amp", "autoround_version", "backend", "batch_size", "block_name_to_quantize",
    "cache_block_outputs", "damp_auto_increment", "damp_percent", "data_type", "dataset", "disable_exllama",
    "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "exllama_config",
    "gradient_accumulate_steps", "hyb_act", "iters", "low_gpu_mem_usage", "lr", "max_input_length", "meta",
    "method", "minmax_lr", "model_file_base_name", "model_name_or_path", "model_seqlen",
    "module_name_preceding_first_block", "mse", "nsamples", "pack_impl", "pad_token_id", "provider",
    "scale_dtype", "seqlen", "static_groups", "to_quant_block_names", "tokenizer", "train_bs",
    "true_sequential", "use_cuda_fp16", "use_exllama",
)  # fmt: skip
_OVERRIDDEN = ("bits", "group_size", "desc_act", "sym")


def read(fields: Fields) -> Rule:
    """The rule of a config with this `quant_method`."""
    fields.choice("pack_dtype", ("int32",), "int32")
    version = fields.choice("checkpoint_format", ("gptq", "gptq_v2"), "gptq", "format")
    usual = _scheme(fields, version)
    settings = {name: value for name, value in fields.kept.items() if name in _OVERRIDDEN}
    overrides = [
        _override(pattern, changes, settings, version, fields.path)
        for pattern, changes in fields.take("dynamic", dict, {}).items()
    ]
    skipped = listed_in(fields.names("modules_to_not_convert"))
    has_head = fields.take("lm_head", bool, False)
    sets = fields.take("modules_in_block_to_quantize", list, [])
    chosen = tuple(str(name) for each in sets for name in (each if isinstance(each, list) else [each]))
    fields.finish(HARMLESS)

    def rule(layer: Layer) -> Scheme | None:
        found = [scheme for pattern, scheme in overrides if any(map(pattern.match, layer.names))]
        if layer.kind == "embedding" or None in found:
            return None
        scheme = found[0] if found else usual
        assert scheme is not None
        is_chosen = not chosen or any(name.endswith(chosen) for name in layer.names)
        is_certain = has_head if layer.kind == "head" else layer.in_block and is_chosen
        return scheme if is_certain and not skipped(layer) else perhaps(scheme)

    return rule


def _scheme(fields: Fields, version: str) -> Scheme:
    bits, group = fields.choice("bits", (4, 8), None), fields.group_size(128)
    return Scheme(
        "int4" if bits == 4 else "int8",
        StoredPart(("qweight",), ("int32",), "transposed", "inputs"),
        StoredPart(("scales",), HALF_FIRST, "transposed"),
        block=(1, group),
        zeros=StoredPart(("qzeros",), ("int32",), "transposed", "outputs"),
        # The first version stores each zero point less one.
        zero_offset=1 if version == "gptq" else 0,
        centred=fields.take("sym", bool, True),
        groups=StoredPart(("g_idx",), ("int32", "int64")),
        reordered=fields.take("desc_act", bool, False) and group > 0,
    )


def _override(
    pattern: str, changes: object, settings: Mapping[str, object], version: str, path: str
) -> tuple[re.Pattern[str], Scheme | None]:
    """One entry of GPTQModel's `dynamic`: `-:` leaves the modules that match alone."""
    if pattern.startswith("-:"):
        return compiled(pattern[2:]), None
    fields = Fields({**settings, **changes} if isinstance(changes, dict) else changes, f"{path}.dynamic")
    scheme = _scheme(fields, version)
    fields.finish(HARMLESS)
    return compiled(pattern.removeprefix("+:")), scheme
