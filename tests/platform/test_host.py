import importlib.metadata

import pytest

from aotc import Error, UsageError
from aotc.cache.location import open_store
from aotc.platform import host
from aotc.platform.packages import package_version, torch_build
from aotc.platform.target import Target, target_name
from aotc.platform.world import world_rank, world_size

NEHALEM = "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3"
HASWELL = f"{NEHALEM} abm avx avx2 bmi1 bmi2 f16c fma movbe xsave"


@pytest.mark.parametrize(
    ("flags", "level"),
    [
        ("sse2", "x86-64"),
        (f"{NEHALEM} avx", "x86-64-v2"),
        (f"{HASWELL} avx512f avx512cd", "x86-64-v3"),
        (f"{HASWELL} avx512f avx512cd avx512bw avx512dq avx512vl", "x86-64-v4"),
    ],
)
def test_a_level_needs_every_one_of_its_flags(flags, level):
    assert host.x86_level(set(flags.split())) == Target(level)


def test_targets_are_read_in_any_spelling():
    typed = ["X86_64_V3", "sm90", "SM_8.9", "arm64", " GPU "]
    assert list(map(target_name, typed)) == ["x86-64-v3", "sm_90", "sm_89", "aarch64", "cuda"]
    assert (Target("sm_120").capability, Target("sm_120").device) == ((12, 0), "cuda")
    with pytest.raises(UsageError, match="sm_90"):
        target_name("sm_9")


def test_cuda_with_no_gpu_says_to_name_an_architecture(monkeypatch):
    monkeypatch.setattr(host, "gpus", tuple)
    assert host.resolve_target(None) == host.cpu()
    with pytest.raises(Error, match="--target sm_90"):
        host.resolve_target("cuda")


def test_versions_read_from_files_are_the_packages_own():
    import torch

    assert (torch_build().version, torch_build().cuda) == (torch.__version__, torch.version.cuda)
    assert package_version("transformers") == importlib.metadata.version("transformers")


@pytest.mark.gpu
def test_the_gpu_is_the_one_that_torch_sees():
    import torch

    assert host.gpu(0).capability == torch.cuda.get_device_capability(0)


def test_the_cache_is_the_argument_then_each_variable_then_under_home(monkeypatch):
    for name, value in {"AOTC_CACHE_DIR": "/a", "XDG_CACHE_HOME": "/x", "HOME": "/h"}.items():
        monkeypatch.setenv(name, value)
    roots = [open_store("~/given").root, open_store().root]
    for name in ("AOTC_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, "")
        roots.append(open_store().root)
    assert list(map(str, roots)) == ["/h/given", "/a", "/x/aotc", "/h/.cache/aotc"]


def test_the_world_is_what_the_launcher_announced(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    assert (world_size(), world_rank()) == (1, 0)
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (world_size(), world_rank()) == (4, 3)
    monkeypatch.setenv("WORLD_SIZE", "four")
    with pytest.raises(UsageError, match="WORLD_SIZE"):
        world_size()
