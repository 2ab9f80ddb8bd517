"""The table of weight formats. It only names them, so that options are checked without importing torch."""

from aotc.platform.target import Target

# Each value of `--quantize`, and its `aotc.quant.format.WeightFormat` as `module:name`. Bundles hold the key.
FORMATS = {
    "int8": "aotc.quant.family:INT8",
    "fp8": "aotc.quant.family:FP8",
    "int4": "aotc.quant.family:INT4",
}
# The oldest GPU for each format that does not run on every target.
_OLDEST_GPUS = {"fp8": Target("sm_89")}


def unmet_need(name: str | None, target: Target) -> str | None:
    """A sentence on what the format `name` needs, if `target` lacks it."""
    oldest = _OLDEST_GPUS.get(name or "")
    if oldest is None or (target.device == "cuda" and target.capability >= oldest.capability):
        return None
    return f"{name} needs a GPU of {oldest} or later"


def format_for(target: Target) -> str:
    """The format to suggest in place of one that `target` cannot run."""
    return next(name for name in FORMATS if not unmet_need(name, target))
