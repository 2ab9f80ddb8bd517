"""Finds the C++ compiler, torch's headers, Triton and the CUDA headers, without importing any of them."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from aotc.errors import BuildError
from aotc.platform.packages import package_version, torch_build
from aotc.platform.target import Target

_INSTALL_COMPILER = "install g++ 11 or later (apt install g++, or dnf install gcc-c++), or build with -O0"
_CUDA_HEADERS = ("cuda.h", "cuda_runtime.h", "crt/host_config.h", "nv/target")


def compiler() -> str | None:
    """The path of the C++ compiler: the one that `CXX` names, else g++."""
    path = shutil.which(os.environ.get("CXX") or "g++")
    return path and os.path.abspath(path)


@functools.cache
def compiler_version(path: str) -> str | None:
    """The compiler's own words for its version, without the name that it was run by."""
    english = {**os.environ, "LC_ALL": "C"}
    try:
        result = subprocess.run([path, "--version"], capture_output=True, check=True, env=english)
    except (OSError, subprocess.CalledProcessError):
        return None
    first_line = result.stdout.decode(errors="replace").partition("\n")[0]
    return first_line.removeprefix(Path(path).name).strip() or None


def torch_folder() -> Path:
    """The folder of the torch package."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BuildError("torch is not installed", "pip install torch")
    return Path(spec.origin).parent


def cuda_includes() -> list[Path]:
    """Folders that together hold the CUDA headers of torch's major version; none if some are missing."""
    major = int((torch_build().cuda or "0").split(".")[0])
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda", "/usr"]
    wheels = sorted(torch_folder().parent.glob("nvidia/cu[0-9d]*/include"))
    for folders in [wheels, *[[Path(home, "include").absolute()] for home in homes if home]]:
        found = [next((f / name for f in folders if (f / name).is_file()), None) for name in _CUDA_HEADERS]
        headers = [path for path in found if path]
        if len(headers) == len(found) and _cuda_major(headers[0]) == major:
            return folders
    return []


def versions(target: Target) -> dict[str, str | None]:
    """The version of each tool that shapes an artifact for `target`."""
    path = compiler()
    found = {
        "torch": torch_build().version,
        "cuda": torch_build().cuda,
        "compiler": path and compiler_version(path),
        "machine": platform.machine(),
        "libc": " ".join(platform.libc_ver()),
    }
    if target.device == "cuda":
        found["triton"] = package_version("triton")
    return found


def problems(target: Target) -> list[tuple[str, str]]:
    """What stops this machine from building for `target` at -O1 and above, each with its fix."""
    found = _compiler_problems()
    if sys.platform != "linux":
        found.append((f"native code is built on Linux only, not on {sys.platform}", "build with -O0"))
    if target.device == "cuda":
        return found + _cuda_problems(target)
    family = "aarch64" if target.name == "aarch64" else "x86_64"
    if platform.machine() != family:
        problem = f"code for {target.name} cannot be built on this {platform.machine()} machine"
        found.append((problem, f"build on any {family} machine"))
    return found


def _compiler_problems() -> list[tuple[str, str]]:
    path = compiler()
    if path is None:
        named = os.environ.get("CXX")
        if named:
            return [(f"CXX names {named}, which is not a program", f"unset CXX, or {_INSTALL_COMPILER}")]
        return [("there is no C++ compiler (g++) on PATH", _INSTALL_COMPILER)]
    version = compiler_version(path)
    if version is None:
        return [(f"the C++ compiler {path} does not run", _INSTALL_COMPILER)]
    gcc = re.match(r"\(.*\) (\d+)\.", version)
    if gcc and int(gcc[1]) < 11:
        return [(f"the C++ compiler {path} is too old: {version}", _INSTALL_COMPILER)]
    return []


def _cuda_problems(target: Target) -> list[tuple[str, str]]:
    version, cuda = torch_build().version, torch_build().cuda
    if cuda is None:
        fix = (
            f"pip install --force-reinstall torch=={version.partition('+')[0]}  # the build on PyPI has CUDA"
        )
        return [(f"code for {target.name} needs a CUDA build of torch, and torch {version} is not one", fix)]
    found = []
    triton, wanted = package_version("triton"), _triton_wanted()
    fix = f"pip install triton=={wanted}" if wanted else "pip install triton"
    if triton is None:
        found.append(("Triton is not installed", fix))
    elif wanted and triton.split(".")[:2] != wanted.split(".")[:2]:
        found.append((f"torch {version} needs Triton {wanted}, and {triton} is installed", fix))
    if not cuda_includes():
        fix = f"pip install 'cuda-toolkit[cudart,nvcc,cccl]=={cuda}.*'  # or set CUDA_HOME to a toolkit"
        found.append((f"the headers of CUDA {cuda.partition('.')[0]} are not installed", fix))
    return found


def _cuda_major(header: Path) -> int | None:
    found = re.search(rb"#define CUDA_VERSION (\d+)", header.read_bytes())
    return int(found[1]) // 1000 if found else None


def _triton_wanted() -> str | None:
    requirements = "\n".join(importlib.metadata.requires("torch") or ())
    found = re.search(r"^triton\W+([\d.]+)", requirements, re.MULTILINE)
    return found and found[1]
