"""What a forward may ask of a container besides its items: which one it is, its attributes, a set's order."""

import dataclasses

import pytest
import torch

import aotc
from tests.support import plans
from tests.support.forwards import attach_whole, module_of
from tests.support.zoo import rand

X = rand(4, 6)
FIXED = {"dynamic": {"x": []}}
NAMES = ["a", "bb", "ccc"]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor
    gain = 2.0


@dataclasses.dataclass
class Measured:
    rows: torch.Tensor

    def __post_init__(self):
        self.total = self.rows.sum()


class Fields(dict):
    gain = 2.0


def marks_its_argument(self, x):
    x.seen = True
    return x.rows * 2


def marks_its_result(self, x):
    result = Fields(rows=x * 2)
    result.gain = 3.0
    return result


def marks_a_tensor(self, x):
    result = x * 2
    result.gain = 3.0
    return result


def each_of(items):
    yield from items


LEFT = {
    "set on a tensor": (marks_a_tensor, (X,), "returns a tensor with attributes"),
    "is": (lambda self, x, y: x[0] * (2 if x is y else 3), ([X], [X]), "which object its argument x is"),
    "id": (lambda self, x, y: x[0] * (id(x) == id(y)), ([X], [X]), "which object its argument x is"),
    "is the module's": (lambda self, x, y: x * (y is self.sizes), (X, [5, 3, 1]), "its argument y is"),
    "no field": (lambda self, x: x.rows / x.total, (Measured(X),), "total of its argument x, which is not"),
    "set on an argument": (marks_its_argument, (Batch(X),), "changes a list, dict or dataclass"),
    "set on a result": (marks_its_result, (X,), "holds more than tensors and constants"),
    "loop over a set": (lambda self, x: torch.cat([x * n for n in set(self.sizes)]), (X,), "order of a set"),
    "yield from a set": (lambda self, x: x * next(each_of(set(self.sizes))), (X,), "order of a set"),
    "list of a set": (lambda self, x: x * len(list(self.names)[0]), (X,), "order of a set"),  # noqa: RUF015
    "unpacked set": (lambda self, x: x * [*set(self.sizes)][1:][1], (X,), "order of a set"),
    "hash": (lambda self, x: x * (hash(NAMES[0]) % 7), (X,), "hash that differs"),
}


@pytest.mark.parametrize("name", LEFT)
def test_a_forward_that_depends_on_more_than_a_plan_says_stays_in_python(name, tmp_path):
    forward, example, reason = LEFT[name]
    if torch.__version__ < "2.13" and name in ("is", "id", "hash"):
        reason += "|know how to trace"  # Dynamo itself refuses these.
    if torch.__version__ >= "2.14" and name == "yield from a set":
        reason += "|know how to trace"  # And this, in torch 2.16.
    with pytest.raises(aotc.BuildError, match=reason):
        plans.build(module_of(forward, sizes=[5, 3, 1], names=set(NAMES)), example, tmp_path, **FIXED)


def uses_sets_in_no_order(self, x, options):
    known = all(name in NAMES for name in self.names) and options is not None and options is not NAMES
    return torch.cat([x * len(name) for name in sorted(self.names)]) * known * max(set(self.sizes))


def test_a_set_whose_order_does_not_matter_is_compiled(tmp_path):
    module = module_of(uses_sets_in_no_order, sizes=[5, 3, 1], names=set(NAMES))
    attach_whole(module, (X, {}), tmp_path, **FIXED)
    torch.testing.assert_close(module(X, {}), torch.cat([X * 5, X * 10, X * 15]))


READS = {
    "dataclass": (lambda self, x: x[0].rows * x[0].gain, lambda: Batch(X)),
    "getattr": (lambda self, x: x[0].rows * getattr(x[0], "gain", 1), lambda: Batch(X)),
    "dict": (lambda self, x: x[0]["rows"] * x[0].gain, lambda: Fields(rows=X)),
}


@pytest.mark.parametrize("name", READS)
def test_an_attribute_that_is_no_field_is_read_by_python_once_an_argument_sets_it(name, tmp_path):
    forward, make = READS[name]
    module, batch = attach_whole(module_of(forward), ([make()],), tmp_path, **FIXED), make()
    batch.unread = object()
    torch.testing.assert_close(module([batch]), X * 2)
    assert not aotc.stats(module)["fallbacks"]
    batch.gain = 5.0
    with pytest.warns(aotc.FallbackWarning, match="reads gain in x"):
        torch.testing.assert_close(module([batch]), X * 5)


def test_a_result_has_the_attributes_that_were_set_on_it(tmp_path):
    module = module_of(lambda self, x: Measured(x * self.gain), gain=torch.nn.Parameter(torch.tensor(2.0)))
    attach_whole(module, (X,), tmp_path, **FIXED)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            torch.testing.assert_close(vars(module(X)), {"rows": X * 2, "total": X.sum() * 2})


SHAPE = (4, 6)


def test_a_tuple_that_is_reached_in_two_ways_is_one(tmp_path):
    module = module_of(lambda self, x: x * (2 if self.shape is SHAPE else 3), shape=SHAPE)
    torch.testing.assert_close(attach_whole(module, (X,), tmp_path, **FIXED)(X), X * 2)


@dataclasses.dataclass
class Options:
    gain: int = 1

    def __repr__(self):
        return f"gain {self.gain}"


def product(gain=1, more=1):
    return gain * more


WHOLE = {
    "len": (lambda self, x: x * len(self.options.__dict__), "more"),
    "keywords": (lambda self, x: x * product(**vars(self.options)), "more"),
    "str": (lambda self, x: x * len(str(self.options)), "gain"),
    "the module's own": (lambda self, x: x * sum(name == "more" for name in self.__dict__), "more"),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_change_to_an_object_that_was_read_whole_is_noticed(name, tmp_path):
    if torch.__version__ < "2.13" and name != "str":
        pytest.skip("this Dynamo does not trace a whole __dict__")
    forward, attribute = WHOLE[name]
    module = attach_whole(module_of(forward, options=Options()), (X,), tmp_path, **FIXED)
    torch.testing.assert_close(module(X), forward(module, X))
    for owner in (module, module.options):
        setattr(owner, attribute, 100)
    with pytest.raises(aotc.CacheMiss, match="has changed"):
        module(X)
