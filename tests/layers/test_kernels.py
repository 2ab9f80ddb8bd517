"""A layer's kernels reach the workers whole, and one that was built for another convention is not called."""

import json
from dataclasses import replace

import pytest

from aotc.checker import bundle
from aotc.compiler.backend.jobs import describe, kernel_spec
from aotc.errors import FallbackWarning
from aotc.ir.specs.kernels import StoredKernel
from aotc.layers.attention import cpu_backend, triton_backend
from aotc.platform.target import Target
from aotc.runtime.stats import Stats
from aotc.runtime.tasks.decoder.model import Decoder
from tests.support.toy_decoder import ODD, PLAIN, Toy, ToyRank, prompt

TOY = Toy([PLAIN, ODD])
GPU, CPU = triton_backend.kernels(TOY.sites), [cpu_backend.KERNEL]
OUTDATED = pytest.mark.parametrize(
    ("kernels", "change"),
    [(GPU, {"convention": 0}), (GPU, {"page_size": 32}), (CPU, {"convention": 0})],
    ids=["gpu convention", "gpu page size", "cpu convention"],
)


def rank_with(kernels, change):
    """A rank whose last kernel has `change`. It has no code, so opening any kernel raises."""
    stored = {each.name: StoredKernel(each.name, each.convention, each.page_size) for each in kernels}
    stored[kernels[-1].name] = replace(stored[kernels[-1].name], **change)
    rank = ToyRank(TOY)
    program = replace(rank.program("backbone"), kernels=stored)
    rank.program, rank.stats = lambda name: program, Stats()
    return rank


@OUTDATED
def test_torchs_operators_take_its_place_with_one_warning(kernels, change, recwarn):
    model = Decoder(rank_with(kernels, change))
    assert model.generate([prompt(5), prompt(70)], 4) == [TOY.greedy(prompt(n), 4) for n in (5, 70)]
    [warning] = recwarn.list
    assert warning.category is FallbackWarning
    assert kernels[-1].label in str(warning.message) and "build the model again" in str(warning.message)
    assert list(model.stats.snapshot()["fallbacks"].values()) == [1]


@OUTDATED
def test_a_backend_that_uses_no_kernel_gives_no_warning(kernels, change, recwarn):
    Decoder(rank_with(kernels, change), attention="sdpa")
    assert not recwarn.list


@OUTDATED
def test_the_check_of_a_bundle_leaves_it_out(kernels, change):
    target = Target("sm_90" if kernels is GPU else "x86-64-v3")

    def checked(change):
        return [
            file for file, _, _ in bundle._artifacts(rank_with(kernels, change).program("backbone"), target)
        ]

    names = [each.name for each in kernels]
    assert (checked({}), checked(change)) == (names, names[:-1])


def test_a_worker_gets_the_spec_of_a_kernel_from_its_job_alone():
    assert [kernel_spec(json.loads(json.dumps(describe(each)))) for each in GPU] == [PLAIN, ODD] * 3
