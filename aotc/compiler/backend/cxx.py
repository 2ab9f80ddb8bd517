"""Turns the code that Inductor generated into a shared object.

Inductor can do this itself, but it builds for the machine that it runs on, splits paths at spaces, and
compiles the same interface code again for every object.
"""

import platform
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from aotc.compiler.backend import toolchain
from aotc.errors import BuildError
from aotc.ir.expr import Expr
from aotc.platform.packages import numbers, torch_build
from aotc.platform.target import Target

# The files in the folder that `prebuilt` fills.
HEADER = "common.h"
INTERFACE = "interface.o"
WEIGHTS = "weights.o"
PACKED = "packed.o"
FENCE = "fence.so"

_FLAGS = (
    "-fPIC", "-fopenmp", "-w", "-DNDEBUG",
    "-DTORCH_INDUCTOR_CPP_WRAPPER", "-DSTANDALONE_TORCH_HEADER", "-DC10_USING_CUSTOM_GENERATED_MACROS",
    # As Inductor compiles: arithmetic is neither reordered nor fused, and it vectorises loops itself.
    "-fno-trapping-math", "-fno-math-errno", "-ffp-contract=off", "-fno-tree-vectorize",
    "-fwrapv",  # integers wrap around, as they do in torch's own kernels
    "-ffunction-sections", "-fdata-sections",
)  # fmt: skip
_INSTRUCTION_SETS = {
    "x86-64-v2": ("-march=x86-64-v2",),
    "x86-64-v3": ("-march=x86-64-v3", "-DCPU_CAPABILITY_AVX2"),
    "x86-64-v4": ("-march=x86-64-v4", "-DCPU_CAPABILITY_AVX512"),
    "aarch64": ("-march=armv8-a", "-DCPU_CAPABILITY_NEON", "-DAT_BUILD_ARM_VEC256_WITH_SLEEF"),
}
# Every object defines the same C++ names. Exporting only the C interface keeps two objects apart.
_EXPORTS = "{ global: AOTInductor*; local: *; };\n"


@dataclass(frozen=True)
class Sources:
    """What Inductor generated for one job: C++, the data that it names, and what it assumed of the sizes."""

    code: str
    blobs: dict[str, bytes]
    guards: tuple[Expr, ...]
    widens: tuple[int, ...]

    @property
    def calls_packed(self) -> bool:
        """Whether the code needs `PACKED`, which is compiled only once some code does."""
        return "aoti_torch_cpu_packed_linear(" in self.code


@dataclass(frozen=True)
class Compiler:
    """The C++ compiler and its flags for one target."""

    path: str
    flags: tuple[str, ...]
    device: str
    custom_kernels: bool

    def run(self, arguments: list[str], folder: Path) -> None:
        """Runs the compiler in `folder`. Headers there, and in any `-I` argument, win over torch's."""
        command = [self.path, "-I.", *arguments, *self.flags]
        result = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        if result.returncode:
            lines = result.stderr.decode(errors="replace").splitlines()
            telling = [line for line in lines if re.search("error|undefined|cannot", line)] or lines
            message = "\n".join(["the C++ compiler failed", *[line[:300] for line in telling[:5]]])
            raise BuildError(message, "--dump DIR writes the generated code; -O0 builds without a compiler")


def has_custom_kernels(target: Target) -> bool:
    """Whether the C++ in `cpu/` is written for this instruction set."""
    return target.name in ("x86-64-v3", "x86-64-v4")


def custom_sources() -> dict[str, str]:
    """The text of each C++ file in `cpu/`."""
    paths = sorted(Path(__file__).with_name("cpu").iterdir())
    return {path.name: path.read_text() for path in paths if path.suffix in (".cpp", ".h")}


def compiler_for(target: Target, cuda_includes: list[str]) -> Compiler:
    """The compiler for `target`, whatever the instruction set of this machine."""
    torch = toolchain.torch_folder()
    flags = [*_FLAGS, "-std=c++20" if numbers(torch_build().version) >= (2, 12) else "-std=c++17"]
    if target.device == "cuda":
        # The host's side only launches kernels, so it is built quickly, and for any CPU of this family.
        flags += [
            "-O1",
            "-DUSE_CUDA",
            "-march=armv8-a" if platform.machine() == "aarch64" else "-march=x86-64",
        ]
    else:
        flags += ["-O2", *_INSTRUCTION_SETS[target.name]]
    for number, folder in enumerate([str(torch / "include"), *cuda_includes]):
        flags += [f"-I{folder}", f"-ffile-prefix-map={folder}=include{number or ''}"]
    return Compiler(toolchain.compiler() or "g++", tuple(flags), target.device, has_custom_kernels(target))


def link(compiler: Compiler, sources: Sources, shared: Path, folder: Path) -> Path:
    """Builds `sources` in `folder`, against what `prebuilt` put in `shared`, and returns the object."""
    (folder / "model.cpp").write_text(sources.code)
    (folder / "exports.map").write_text(_EXPORTS)
    _write_blobs(sources.blobs, folder)
    headers = [f"-I{shared}", f"-ffile-prefix-map={shared}=include", "-include", HEADER]
    compiler.run([*headers, "-c", "model.cpp"], folder)

    # No run path: torch has loaded these libraries by the time that it opens an artifact.
    if compiler.device == "cuda":
        # An empty library of each name records the need. A machine with no GPU lacks the driver, and the
        # linker would take half a second to read torch's.
        libraries = ["libtorch_cpu.so", "libtorch_cuda.so", "libcuda.so.1"]
        for name in libraries:
            if not (folder / name).exists():
                compiler.run(["-shared", "-xc", "/dev/null", f"-Wl,-soname,{name}", "-o", name], folder)
    else:
        libraries = [f"-L{toolchain.torch_folder() / 'lib'}", "-ltorch_cpu", "-Wl,-z,defs"]
    objects = ["model.o", "blobs.s", str(shared / INTERFACE)]
    if compiler.custom_kernels:
        objects.append(str(shared / WEIGHTS))
    if sources.calls_packed:
        objects.append(str(shared / PACKED))
    options = ["-shared", "-s", "-Wl,--gc-sections", "-Wl,--version-script=exports.map"]
    needed = ["-Wl,--no-as-needed", *libraries, "-Wl,--as-needed"]
    compiler.run([*options, *objects, *needed, "-o", "model.so"], folder)
    return folder / "model.so"


def link_library(compiler: Compiler, source: str, folder: Path) -> Path:
    """Builds one file of `cpu/` in `folder`, as a library that needs nothing of torch."""
    for name, text in custom_sources().items():
        (folder / name).write_text(text)
    compiler.run(["-shared", "-s", "-Wl,-z,defs", source, "-o", "library.so"], folder)
    return folder / "library.so"


def requirements(file: Path) -> dict[str, str]:
    """The newest symbol version of glibc and of libstdc++ that the shared object names."""
    data = file.read_bytes()
    found = {}
    for library, prefix in (("glibc", b"GLIBC"), ("libstdc++", b"GLIBCXX")):
        versions = re.findall(rb"(?<=\0)%s_(\d+(?:\.\d+)+)(?=\0)" % prefix, data)
        if versions:
            found[library] = max(map(bytes.decode, versions), key=numbers)
    return found


def _write_blobs(blobs: dict[str, bytes], folder: Path) -> None:
    """Writes assembly that puts each blob between the symbols `NAME_start` and `NAME_end`."""
    lines = ['.section .note.GNU-stack,"",%progbits', ".section .rodata"]
    for number, (name, data) in enumerate(blobs.items()):
        (folder / f"blob{number}").write_bytes(data)
        lines += [f".globl {name}_start, {name}_end", ".balign 64"]
        lines += [f"{name}_start:", f'.incbin "blob{number}"', f"{name}_end:"]
    (folder / "blobs.s").write_text("\n".join(lines) + "\n")
