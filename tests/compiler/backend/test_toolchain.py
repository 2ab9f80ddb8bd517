import platform

import pytest

from aotc.compiler.backend import prebuilt, toolchain
from aotc.compiler.backend.cxx import compiler_for
from aotc.platform import host
from aotc.platform.packages import TorchBuild
from aotc.platform.target import Target


@pytest.mark.compiled
def test_a_machine_with_a_compiler_has_no_problems():
    assert toolchain.problems(host.cpu()) == []


def test_a_missing_compiler_is_named_with_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    [(problem, fix)] = toolchain.problems(host.cpu())
    assert "no C++ compiler" in problem and "install g++" in fix


def test_an_old_compiler_is_refused(monkeypatch, tmp_path):
    old = tmp_path / "old c++"
    old.write_text("#!/bin/sh\necho 'old c++ (GCC) 8.5.0'\n")
    old.chmod(0o755)
    monkeypatch.setenv("CXX", str(old))
    [(problem, _)] = toolchain.problems(host.cpu())
    assert "too old" in problem and "8.5.0" in problem


def test_another_family_of_cpu_is_refused():
    other = Target("aarch64" if platform.machine() == "x86_64" else "x86-64-v3")
    assert any("cannot be built on this" in problem for problem, _ in toolchain.problems(other))


def test_a_gpu_target_needs_a_cuda_build_of_torch(monkeypatch):
    monkeypatch.setattr(toolchain, "torch_build", lambda: TorchBuild("2.13.0+cpu", None))
    problem, fix = toolchain.problems(Target("sm_90"))[-1]
    assert "CUDA build of torch" in problem and "torch==2.13.0 " in fix


def test_a_wrong_triton_and_missing_headers_are_both_named(monkeypatch):
    monkeypatch.setattr(toolchain, "torch_build", lambda: TorchBuild("2.11.0", "99.0"))
    monkeypatch.setattr(toolchain, "package_version", lambda name: "3.1.0")
    monkeypatch.setattr(toolchain.importlib.metadata, "requires", lambda name: ["triton==3.6.0; linux"])
    triton, headers = toolchain.problems(Target("sm_90"))[-2:]
    assert triton[1] == "pip install triton==3.6.0"
    assert "CUDA 99" in headers[0] and "CUDA_HOME" in headers[1]


@pytest.mark.compiled
def test_headers_are_not_kept_where_other_users_can_write(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    compiler = compiler_for(host.cpu(), [])
    shared = prebuilt.folder_for(compiler, tmp_path).parent
    shared.chmod(0o777)
    assert not prebuilt.folder_for(compiler, tmp_path).is_relative_to(shared)
