import shutil
from pathlib import Path

import pytest

import aotc
from aotc.cache.compiler_digest import compiler_digest


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(Path(aotc.__file__).parent, tmp_path / "aotc")


def test_the_digest_is_the_same_for_any_copy_of_the_source(package):
    for path in package.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    (package / "compiler" / ".#build.py").symlink_to("an editor's lock")
    (package / "compiler" / "build.py.orig").write_text("left by a merge")
    assert compiler_digest(package) == compiler_digest()


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("compiler/partition/pieces.py", True),
        ("compiler/backend/cpu/weights.cpp", True),
        ("compiler/backend/cpu/lanes.h", True),
        ("frontend/families/decoder.py", True),
        ("quant/family.py", True),
        ("ir/plan.py", True),
        ("compiler/a_new_pass.py", True),
        ("cli/build.py", False),
        ("runtime/execute/executor.py", False),
    ],
)
def test_it_follows_the_files_that_shape_a_bundle(package, name, counts):
    with open(package / name, "a") as file:
        file.write("\n# changed\n")
    assert (compiler_digest(package) != compiler_digest()) == counts
