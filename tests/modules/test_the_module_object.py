"""What a build and an attachment leave of a module, and of its copies."""

import collections
import copy
import io
import math
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

import aotc
from tests.support import plans
from tests.support.forwards import attach_whole
from tests.support.zoo import rand

pytestmark = pytest.mark.filterwarnings("ignore:.*left in Python")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Frozen(collections.OrderedDict):
    def refuse(self, *args):
        raise TypeError("frozen")

    update = clear = pop = refuse


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Restless(nn.Module):
    """Changes all that it can reach."""

    def __init__(self):
        super().__init__()
        self.inner, self.table = nn.Linear(6, 6), nn.Embedding(3, 6, max_norm=0.1)
        self.config, self.slotted, self.array = Frozen(width=6), Slotted(), np.zeros(2)
        self.state = types.SimpleNamespace(
            seen={"rows": collections.deque([1])}, total=torch.full((2,), math.nan)
        )
        self.generator, self.gain = torch.Generator().manual_seed(0), nn.Parameter(torch.ones(2))

    def forward(self, x, cache):
        print(end="")
        self.table(torch.tensor([1]))
        self.state.seen["rows"].append(len(x))
        self.state.total[0] = random.random() + torch.rand((), generator=self.generator)
        self.gain.data = self.gain.data * 2
        self.slotted.count += 1
        self.array += np.random.rand()
        self.last = cache.steps = 1
        return self.inner(x.add_(1))

    def contents(self):
        parts = (
            self.state_dict(),
            self.state,
            self.slotted.count,
            self.array,
            self.config,
            sorted(vars(self)),
        )
        generators = (self.generator.get_state().tolist(), torch.get_rng_state().tolist(), random.getstate())
        return repr((parts, generators, np.random.get_state()[2]))


def test_a_build_leaves_the_module_and_its_examples_as_they_were(tmp_path):
    module, x, cache = Restless().eval(), torch.zeros(4, 6), types.SimpleNamespace()
    before = module.contents()
    plans.build(module, (x, cache), tmp_path, eager=["Embedding"])
    assert module.contents() == before
    assert not x.any() and not vars(cache)


class OwnGenerator(torch.Generator):
    pass


class OwnRandom(random.Random):
    pass


class Drawing(nn.Module):
    """Holds each kind of random generator, some only by a method."""

    def __init__(self):
        super().__init__()
        self.inner, self.plain, self.own = nn.Linear(6, 6), torch.Generator(), OwnGenerator()
        self.others = [OwnRandom(0), np.random.default_rng(0), np.random.RandomState(0)]
        self.methods = [random.Random(0).random, np.random.default_rng(0).random]

    def draws(self):
        drawn = [torch.rand((), generator=each).item() for each in (self.plain, self.own)]
        return [*drawn, *[each.random() for each in self.others], *[method() for method in self.methods]]

    def forward(self, x):
        return self.inner(x) + sum(self.draws())


def test_the_generators_that_a_module_holds_advance_only_by_its_real_calls(tmp_path):
    module, plain, x = Drawing().eval(), Drawing(), rand(4, 6)
    plans.build(module, (x,), tmp_path / "built")
    assert module.draws() == plain.draws()
    with aotc.record(module, cache_dir=tmp_path / "recorded", level=0):
        module(x)
    plain(x)
    assert module.draws() == plain.draws()


STEPS, SEEN, TOTAL = 0, [], torch.zeros(6)


def count(x):
    global STEPS, LATEST
    STEPS, LATEST = STEPS + 1, x
    TOTAL.add_(x[0])


class Counting(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(6, 6)

    def note(self, x):
        Counting.calls += 1
        SEEN.append(x)
        count(x)

    def forward(self, x):
        self.note(x)
        return self.inner(x)


def test_a_build_leaves_the_globals_and_class_attributes_that_a_forward_changes(tmp_path):
    assert plans.places(plans.build(Counting().eval(), (rand(4, 6),), tmp_path)) == [["inner"]]
    assert (STEPS, SEEN, Counting.calls, "LATEST" in globals()) == (0, [], 0, False)
    assert not TOTAL.any()


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(6, 6), 2.0

    def forward(self, x):
        return self.linear(x) * self.scale


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    plans.build(Scale().eval(), (rand(4, 6),), cache)
    return cache


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    assert b"aotc" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "save": saved_and_loaded,
    "deepcopy of a parent": lambda module: copy.deepcopy(nn.Sequential(module))[0],
    "save of a parent": lambda module: saved_and_loaded({"nets": nn.ModuleList([module])})["nets"][0],
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_an_attached_module_is_plain_and_can_be_attached(how, cache):
    module, x = aotc.attach(Scale().eval(), cache_dir=cache), rand(3, 6)
    other = COPIES[how](module)
    assert vars(other).keys() == vars(Scale()).keys()
    other.scale = 3.0
    torch.testing.assert_close(other(x), module(x) * 1.5)
    other.scale = 2.0
    torch.testing.assert_close(aotc.attach(other, cache_dir=cache)(x), module(x))
    assert [aotc.stats(each)["calls"] for each in (module, other)] == [{"dynamic": 2}, {"dynamic": 1}]


def test_a_class_that_copies_itself_makes_a_plain_copy_too(tmp_path):
    module = nn.Linear(6, 6)
    parametrize.register_parametrization(module, "weight", nn.Tanh())
    names, x = set(vars(module)), rand(4, 6)
    attach_whole(module.eval(), (x,), tmp_path, dynamic={"input": []})
    other = copy.deepcopy(module)
    assert set(vars(other)) == names
    other.bias.add_(1)
    torch.testing.assert_close(other(x), module(x) + 1)


class OwnCopy(Scale):
    def __copy__(self):
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other


class Versioned(Scale):
    def __getstate__(self):
        return 2, {"attributes": vars(self)}

    def __setstate__(self, state):
        vars(self).update(state[1]["attributes"])


@pytest.mark.parametrize("cls", [OwnCopy, Versioned])
def test_a_copy_is_plain_however_its_class_makes_it(cls, tmp_path):
    before, x = dict(vars(cls)), rand(4, 6)
    module = attach_whole(cls().eval(), (x,), tmp_path, dynamic={"x": []})
    second = aotc.attach(cls().eval(), cache_dir=tmp_path)
    aotc.detach(second)
    for make in COPIES.values():
        other = make(module)
        assert vars(other).keys() == vars(Scale()).keys()
        other.scale = 3.0
        torch.testing.assert_close(other(x), module(x) * 1.5)
    aotc.detach(module)
    assert {name: vars(cls)[name] for name in before} == before


def halved(module, x):
    return Scale.forward(module, x) / 2


def test_a_copy_keeps_a_forward_that_was_set_on_the_instance(tmp_path):
    module, x = Scale().eval(), rand(4, 6)
    module.forward = types.MethodType(halved, module)
    other = copy.deepcopy(attach_whole(module, (x,), tmp_path, dynamic={"x": []}))
    other.scale = 4.0
    torch.testing.assert_close(other(x), module(x) * 2)


def test_weights_can_be_swapped_after_a_build_and_between_calls(tmp_path):
    module, x = attach_whole(Scale().eval(), (rand(4, 6),), tmp_path, dynamic={"x": []}), rand(4, 6)
    for _ in range(2):
        torch.utils.swap_tensors(module.linear.weight, nn.Parameter(rand(6, 6)))
        torch.testing.assert_close(module(x), Scale.forward(module, x))


def with_a_tangent(module, x):
    with forward_ad.dual_level():
        return module(forward_ad.make_dual(x, x))


TRANSFORMS = {
    "vmap": lambda module, x: torch.vmap(module)(x[None]),
    "torch.export": lambda module, x: torch.export.export(module, (x,)),
    "forward-mode": with_a_tangent,
}
if hasattr(torch.jit, "trace"):  # torch 2.16 has none.
    TRANSFORMS["torch.jit.trace"] = lambda module, x: torch.jit.trace(lambda x: module(x), x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("named", TRANSFORMS)
def test_a_transform_that_cannot_see_into_compiled_code_is_named(named, cache):
    with pytest.raises(aotc.InputMismatch, match=named):
        TRANSFORMS[named](aotc.attach(Scale().eval(), cache_dir=cache), rand(4, 6))
