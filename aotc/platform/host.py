"""Finds this machine's CPU, memory, GPU and system libraries, with no torch and no subprocess.

torch could tell most of this, but importing it takes over 2 s, and a whole lookup takes 0.25 s.
"""

import ctypes
import functools
import math
import os
import platform
import re
from pathlib import Path

from aotc.errors import Error
from aotc.platform import cgroups
from aotc.platform.packages import torch_build
from aotc.platform.target import Target

# What each level adds, as /proc/cpuinfo spells it. The kernel leaves out what it has not enabled.
_X86_FLAGS = {
    "x86-64-v2": {"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"},
    "x86-64-v3": {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    "x86-64-v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
}
_MEMORY = Path("/proc/meminfo")
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


def x86_level(flags: set[str]) -> Target:
    """The widest x86 level that a CPU with these flags runs."""
    level = "x86-64"
    for name, needed in _X86_FLAGS.items():
        if not needed <= flags:
            break
        level = name
    return Target(level)


@functools.cache
def cpu() -> Target:
    """This machine's CPU."""
    machine = platform.machine().lower()
    if machine not in ("x86_64", "amd64"):
        return Target("aarch64" if machine == "arm64" else machine)
    try:
        with open("/proc/cpuinfo") as lines:
            flags = next((line for line in lines if line.startswith("flags")), "")
    except OSError:
        return Target("x86-64-v2")
    return x86_level(set(flags.split()))


def cores() -> int:
    """How many cores this process may run on, or a container's CPU quota, rounded up, if that is less."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(visible, math.ceil(cgroups.cpu_quota() or visible))


def memory() -> int:
    """The machine's memory in bytes, or a container's limit if that is less."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(installed, cgroups.memory_limit() or installed)


def available_memory() -> int:
    """What is free or could be evicted, within a container's limit. Raises OSError if Linux does not say."""
    spare = sum(
        int(kilobytes) << 10 for kilobytes in re.findall(r"MemAvailable: +(\d+)", _MEMORY.read_text())
    )
    in_container = cgroups.memory_left()
    return spare if in_container is None else min(spare, in_container)


@functools.cache
def gpus() -> tuple[Target, ...]:
    """The GPUs that the NVIDIA driver shows to this process, by index."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    found = []
    for index in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        found.append(Target(f"sm_{major.value}{minor.value}"))
    return tuple(found)


def gpu(index: int | None = None) -> Target | None:
    """The GPU of this index, else this rank's, if there is one and torch can use it."""
    found = gpus() if torch_build().cuda else ()
    if index is None and found:
        rank = os.environ.get("LOCAL_RANK", "")
        index = int(rank) % len(found) if rank.isdecimal() else 0
    return found[index] if index is not None and index < len(found) else None


def resolve_target(name: str | None) -> Target:
    """The target of this name. `cpu` and `cuda` mean this machine's, and None its GPU, else its CPU."""
    if name is None:
        return gpu() or cpu()
    if name == "cpu":
        return cpu()
    if name != "cuda":
        return Target(name)
    if found := gpu():
        return found
    cause = "this machine has no GPU" if torch_build().cuda else "this build of torch has no CUDA support"
    raise Error(f"the target cuda means this machine's GPU, but {cause}", "name one, as in --target sm_90")


@functools.cache
def library(name: str) -> str | None:
    """The version of `glibc` or `libstdc++` that an artifact would be linked with in this process."""
    if name == "glibc":
        family, version = platform.libc_ver()
        return version if family == "glibc" else None
    return _libstdcxx() if name == "libstdc++" else None


def _libstdcxx() -> str | None:
    # Only the dynamic loader knows which copy wins, so let it choose and read that file's version tags.
    try:
        ctypes.CDLL("libstdc++.so.6")
        mapped = re.search(rb" (/.*/libstdc\+\+\.so[.\d]*)$", Path("/proc/self/maps").read_bytes(), re.M)
        tags = (
            re.findall(rb"GLIBCXX_3\.4\.(\d+)", Path(os.fsdecode(mapped[1])).read_bytes()) if mapped else []
        )
    except OSError:
        return None
    return f"3.4.{max(map(int, tags))}" if tags else None
