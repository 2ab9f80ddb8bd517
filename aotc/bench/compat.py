"""What a contender changes in transformers, in its own process."""

from aotc.compat.patches import Patch, value

COMPILE_ON_ANY_DEVICE = Patch(
    "transformers:CompileConfig._compile_all_devices",
    "`generate` would ignore its compile config on a CPU, and the peer would be timed uncompiled",
    value(True),
)
