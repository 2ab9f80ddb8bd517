"""Containers' limits, read from made-up trees in the layouts that Docker, Kubernetes and systemd give."""

import os

import pytest
import torch

from aotc.api import building
from aotc.platform import cgroups, host
from aotc.runtime.device import Cpu, fit_threads

GIB = 1 << 30


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """Puts this process in a group, on a host of 64 cores and 256 GiB.

    A mount is a root, a name and a type.
    """
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    sysconf = os.sysconf
    pages = 256 * GIB // sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(os, "sysconf", lambda name: pages if name == "SC_PHYS_PAGES" else sysconf(name))

    def contain(files, groups="0::/", mounts=(("/", "", "cgroup2 cgroup2 rw"),)):
        tree = tmp_path / "the groups"
        escaped = str(tree).replace(" ", "\\040")
        lines = [f"30 20 0:26 {root} {escaped}/{name} rw shared:4 - {kind}" for root, name, kind in mounts]
        (tmp_path / "mountinfo").write_text("\n".join(["20 1 8:1 / / rw - ext4 /dev/vda rw", *lines]))
        (tmp_path / "cgroup").write_text(groups + "\n")
        for name, text in files.items():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_text(f"{text}\n")

    return contain


def test_with_no_limit_the_hosts_figures_stand(contain):
    assert (host.cores(), host.memory(), cgroups.memory_left()) == (64, 256 * GIB, None)
    contain({"cpu.max": "max 100000", "memory.max": "max", "memory.high": "max"})
    assert (host.cores(), host.memory(), cgroups.memory_left()) == (64, 256 * GIB, None)


@pytest.mark.parametrize(("quota", "cores"), [(5_000, 1), (150_000, 2), (400_000, 4), (9_900_000, 64)])
def test_a_quota_is_rounded_up_and_adds_no_core(contain, quota, cores):
    contain({"cpu.max": f"{quota} 100000"})
    assert host.cores() == cores


def test_the_tightest_group_on_the_way_up_binds(contain):
    files = {
        "pods/cpu.max": "300000 100000",
        "pods/memory.max": 8 * GIB,
        "pods/memory.stat": f"anon {7 * GIB}\nfile {GIB}",
        "pods/a:1/cpu.max": "max 100000",
        "pods/a:1/memory.high": 4 * GIB,
        "pods/a:1/memory.stat": f"anon {GIB}\nfile {GIB}",
        "pods/other/cpu.max": "100000 100000",
    }
    contain(files, "0::/pods/a:1")
    assert (host.cores(), host.memory(), cgroups.memory_left()) == (3, 4 * GIB, GIB)


def test_version_1_in_a_container_that_mounts_only_its_own_group(contain):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": 100_000,
        "cpu,cpuacct/cpu.cfs_period_us": 50_000,
        "cpu,cpuacct/job/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/job/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 3 * GIB,
        "memory/memory.stat": f"rss 5\ntotal_rss {GIB}",
        "memory/job/memory.limit_in_bytes": 9223372036854771712,
    }
    mounts = [
        ("/docker/ab", name, f"cgroup cgroup rw,{name}") for name in ("cpuset", "cpu,cpuacct", "memory")
    ]
    contain(files, "5:memory:/docker/ab/job\n4:cpu,cpuacct:/docker/ab/job\n3:cpuset:/\n0::/", mounts)
    assert (host.cores(), host.memory(), cgroups.memory_left()) == (2, 3 * GIB, 2 * GIB)


@pytest.mark.parametrize(("cores", "gib", "jobs"), [(3, 64, 3), (32, 64, 8), (32, 3, 2), (32, 1, 1)])
def test_the_limits_bound_jobs_and_the_kv_store(contain, monkeypatch, cores, gib, jobs):
    monkeypatch.setattr(building, "_DEFAULT_JOBS_LIMIT", 8)
    contain({"cpu.max": f"{cores}00000 100000", "memory.max": gib * GIB})
    assert building.default_jobs() == jobs
    assert Cpu(torch.device("cpu")).spare_bytes() == gib * GIB // 4


@pytest.mark.parametrize(
    ("quota", "asked", "threads"), [("200000", "", 2), ("200000", "6", 6), ("max", "", 6)]
)
def test_a_quota_bounds_threads_unless_the_user_set_them(contain, monkeypatch, quota, asked, threads):
    contain({"cpu.max": f"{quota} 100000"})
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(6)
    try:
        fit_threads()
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
