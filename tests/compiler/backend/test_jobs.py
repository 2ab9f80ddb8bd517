from dataclasses import replace

import pytest

from aotc.compiler.backend import toolchain
from aotc.compiler.backend.jobs import PieceJob, action_key
from aotc.ir.plan import Artifact, Cut
from aotc.platform.target import Target
from tests.support.pieces import layer, op

V3, GPU = Target("x86-64-v3"), Target("sm_90")
JOB = PieceJob(layer(), {"n": 1}, "layer 0")


def test_names_and_notes_do_not_change_the_key():
    steps = tuple(replace(step, module="layers.7", cut=Cut("why")) for step in JOB.piece.steps)
    piece = replace(JOB.piece, steps=steps, batch=(), artifacts=(Artifact("objects/ab/ab.so"),))
    assert action_key(PieceJob(piece, {"absent": 3, "n": 1}, "layer 7"), V3, 2) == action_key(JOB, V3, 2)


def test_constants_shapes_sizes_and_targets_change_the_key():
    steps = list(JOB.piece.steps)
    steps[3] = op("add_.Tensor", "padded", "%mean", 1e-6)
    pieces = [JOB.piece, replace(JOB.piece, steps=tuple(steps)), layer(hidden=56), layer(dtype="bfloat16")]
    keys = [action_key(replace(JOB, piece=piece), V3, 2) for piece in pieces]
    keys += [action_key(replace(JOB, sizes=sizes), V3, 2) for sizes in ({}, {"n": 2}, {"m": 1})]
    keys += [action_key(JOB, target, 2) for target in (Target("x86-64-v4"), GPU)]
    assert len(set(keys)) == len(keys)


def test_only_tuning_on_a_gpu_makes_a_level_matter():
    assert len({action_key(JOB, V3, level) for level in (1, 2, 3)}) == 1
    assert action_key(JOB, GPU, 1) == action_key(JOB, GPU, 2) != action_key(JOB, GPU, 3)


@pytest.mark.compiled
def test_the_compilers_version_changes_the_key(monkeypatch):
    before = action_key(JOB, V3, 2)
    monkeypatch.setattr(toolchain, "compiler_version", lambda path: "(GCC) 99.1.0")
    assert action_key(JOB, V3, 2) != before
