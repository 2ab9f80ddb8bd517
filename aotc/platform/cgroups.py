"""Reads the CPU quota and the memory limit that a container, or systemd, sets for this process.

Both versions of cgroups are read. A group is also bound by every group above it.
The manual promises to keep to these limits, and neither Python nor psutil reads them.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")


def cpu_quota() -> float | None:
    """How many cores' worth of time this process may use, if that is limited."""
    quotas = []
    for group in _groups("cpu"):
        words = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        # No limit is `max` in version 2, and -1 in version 1.
        if all(word.isdecimal() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limit() -> int | None:
    """How many bytes this process's group may hold. Version 1 gives a huge number for no limit."""
    return min((limit for _, limit in _memory_limits()), default=None)


def memory_left() -> int | None:
    """As `memory_limit`, less what the group holds now and the kernel cannot evict."""
    left = []
    for group, limit in _memory_limits():
        held = re.search(r"^(?:anon|total_rss) (\d+)", _read(group / "memory.stat"), re.MULTILINE)
        left.append(max(limit - int(held[1]), 0) if held else limit)
    return min(left, default=None)


def _memory_limits() -> Iterator[tuple[Path, int]]:
    for group in _groups("memory"):
        # Past `memory.high` a process is not killed, but it all but stops.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (text := _read(group / name)).isdecimal():
                yield group, int(text)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, as far up as they are mounted."""
    paths = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = Path(path)
    for line in _read(_PROCESS / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container mounts only its own part of the tree, which starts at `root`.
        root, folder = (Path(_unescaped(word)) for word in mount.split(" ")[3:5])
        if paths[kind].is_relative_to(root):
            inner = paths[kind].relative_to(root)
            yield from (folder / group for group in (inner, *inner.parents))


def _unescaped(word: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), word)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
