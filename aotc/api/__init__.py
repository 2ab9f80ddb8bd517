"""The public functions. Each looks in the cache, then calls the compiler or the runtime."""

from aotc.api.attaching import attach, detach, stats
from aotc.api.building import Build, BuildResult, build
from aotc.api.loading import load

__all__ = ["Build", "BuildResult", "attach", "build", "detach", "load", "stats"]
