"""A copy of a module's tensor stands in for it only where no caller can tell."""

import math

import pytest
import torch

import aotc
from aotc.runtime.attach.mirrors import Mirror
from aotc.runtime.attach.sharing import shared_weights
from tests.support import plans
from tests.support.forwards import module_of
from tests.support.zoo import rand

X = rand(4, 6)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def tally(self, x):
    self.counts[0].add_(self.step.to(x.device))
    return x[self.rows] + self.counts.sum(), self.shown[1:]


def tallying():
    tensors = {"step": torch.ones(3), "rows": torch.tensor([1, 0]), "shown": torch.ones(2)}
    return module_of(tally, counts=torch.zeros(3, 2).T, **tensors)


def test_a_load_of_a_module_writes_to_its_strided_tensor(tmp_path):
    module, eager = tallying(), tallying()
    program = plans.program(tmp_path, plans.build(module, (X,), tmp_path, dynamic={"x": []}))
    assert {program.weights[name].name for name in shared_weights(program)} == {"counts", "shown"}
    loaded = aotc.load(module, cache_dir=tmp_path)
    for _ in range(2):
        torch.testing.assert_close((loaded(X), module.counts), (eager(X), eager.counts))


def test_a_mirror_is_written_only_when_its_tensor_has_changed():
    tensor = torch.tensor([[math.nan, 0.0], [1.0, 2.0]]).T
    with torch.inference_mode():
        mirror = Mirror(tensor, torch.device("cpu"))
    version = mirror.copy._version
    mirror.refresh()
    assert mirror.copy._version == version and mirror.copy.data_ptr() != tensor.data_ptr()
    tensor.data[1, 0] = -0.0
    mirror.refresh()
    assert mirror.copy[1, 0].signbit()
