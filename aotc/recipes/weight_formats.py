"""The table of weight formats. It only names them, so that options are checked without importing torch."""

# Each value of `--quantize`, and its `aotc.quant.format.WeightFormat` as `module:name`. Bundles hold the key.
FORMATS = {
    "int8": "aotc.quant.family:INT8",
    "fp8": "aotc.quant.family:FP8",
    "int4": "aotc.quant.family:INT4",
}
