"""Compiles what all artifacts have in common, once a machine: torch's headers, AOTInductor's C interface,
the CPU kernels that read weights, and the allocator under which a CPU's artifacts are checked.

They are kept in a private folder under the system's temporary one, which can be deleted between builds.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import time
from pathlib import Path

from aotc.compiler.backend import toolchain
from aotc.compiler.backend.compat.rewrites import MODEL_BASE, interface_code, without_regex
from aotc.compiler.backend.cxx import FENCE, HEADER, INTERFACE, PACKED, WEIGHTS, Compiler, custom_sources
from aotc.platform.file_lock import locked
from aotc.platform.packages import torch_build

_KEEP_SECONDS = 7 * 24 * 3600


def folder_for(compiler: Compiler, temp: Path) -> Path:
    """The folder for this compiler, these flags and this torch."""
    root = temp / f"aotc-headers-{os.getuid()}"
    if not _make_private(root):
        root = Path("headers").absolute()  # the worker's own, which lasts for one build
    version = toolchain.compiler_version(compiler.path), os.stat(compiler.path).st_mtime_ns
    inputs = (compiler, version, torch_build(), _source_files(compiler))
    folder = root / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    os.utime(folder)
    for other in root.glob("*/"):
        with contextlib.suppress(OSError):
            if other.stat().st_mtime < time.time() - _KEEP_SECONDS:
                shutil.rmtree(other)
    return folder


def prepare(compiler: Compiler, folder: Path, wait: bool, packed: bool = False) -> None:
    """Builds whatever `folder` lacks. Unless told to wait, skips what another process is building."""
    with locked(folder / "sources.lock"):
        for name, text in _source_files(compiler).items():
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / "source.part").write_text(text)
                _commit(folder / "source.part", folder / name)
    products = {f"{HEADER}.gch": ["-xc++-header", HEADER], INTERFACE: ["-c", "interface.cpp"]}
    if compiler.custom_kernels:
        products[WEIGHTS] = ["-c", "weights.cpp"]
    if packed:
        products[PACKED] = ["-c", "packed.cpp"]
    if compiler.device == "cpu":
        products[FENCE] = ["-shared", "fence.cpp", f"-L{toolchain.torch_folder() / 'lib'}", "-lc10"]
    for name, arguments in products.items():
        with locked(folder / f"{name}.lock", wait) as held:
            if held and not (folder / name).exists():
                compiler.run([*arguments, "-o", f"{name}.part"], folder)
                _commit(folder / f"{name}.part", folder / name)


def _source_files(compiler: Compiler) -> dict[str, str]:
    wrapper = f"#include <torch/csrc/inductor/aoti_include/{compiler.device}.h>\n"
    kernels = "#include <torch/csrc/inductor/cpp_prefix.h>\n" if compiler.device == "cpu" else ""
    model_base = (toolchain.torch_folder() / "include" / MODEL_BASE).read_text()
    return {
        HEADER: f"{wrapper}{kernels}#include <iostream>\n#include <sstream>\n",
        "interface.cpp": wrapper + interface_code(),
        MODEL_BASE: without_regex(model_base),  # this copy comes first on the include path
        **(custom_sources() if compiler.device == "cpu" else {}),
    }


def _commit(part: Path, path: Path) -> None:
    with open(part, "rb") as file:
        os.fsync(file.fileno())
    part.replace(path)


def _make_private(folder: Path) -> bool:
    """Whether `folder` is now one that only this user can write. Its code ends up in artifacts."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022
