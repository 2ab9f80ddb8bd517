"""Calls that differ a little from the example get eager's result, or are refused with what to record."""

import copy
import math
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Mapping
from types import MappingProxyType

import pytest
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.utils._pytree import tree_leaves, tree_map

import aotc
from tests.support import plans
from tests.support.zoo import rand


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(6, 6), nn.Linear(6, 6), function

    def forward(self, x, option=None):
        return self.function(self, x, option)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def serve(tmp_path):
    """Builds and attaches a module, and gives a function that compares a call with eager's."""

    def build(module, examples, **options):
        module = (module if isinstance(module, nn.Module) else Calls(module)).eval()
        outcome, eager = plans.build(module, examples, tmp_path, **options), copy.deepcopy(module)
        aotc.attach(module, cache_dir=tmp_path)

        def check(*args, **kwargs):
            expected, before = eager(*args, **kwargs), served(module)
            result = module(*args, **kwargs)
            assert type(result) is type(expected) and served(module) == before + 1
            torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)

        assert plans.places(outcome) == [[""]]
        check.module, check.notes, check.program = module, outcome.notes, plans.program(tmp_path, outcome)
        return check

    return build


def served(module):
    return sum(aotc.stats(module)["calls"].values())


def test_one_example_of_size_one_serves_every_size_with_one_variant(serve):
    check = serve(lambda m, x, mask: m.first(x) * mask[..., None], (rand(1, 1, 6), rand(1, 1)))
    for rows, length in ((1, 1), (1, 6), (6, 1), (3, 4)):
        check(rand(rows, length, 6), rand(rows, length))
    assert len(check.program.variants) == 1 and "Calls is pinned where x is [any, any, 6]" in check.notes


AT_SIZE_ONE = {
    "squeeze": lambda m, x, _: x.squeeze().sum(0),
    "branch": lambda m, x, _: x.sin() if x.shape[1] == 1 else x.cos(),
    "slice": lambda m, x, _: x.flatten()[:4] * x[:, :2].shape[1],
    "shape of a slice": lambda m, x, _: x / x[:, :2].shape[1],
    "soft": lambda m, x, _: x + guard_or_false(x.shape[0] == 1) + 2 * statically_known_true(x.shape[1] > 1),
    "in": lambda m, x, _: x + (1 in x.shape) + ((x.shape[0] > 2) is True),
    "equal": lambda m, x, _: x.T if x.shape[0] == x.shape[1] else x + 1,
    "view": lambda m, x, _: ((y := x * 2).T.reshape(-1).add_(1), y),
}


@pytest.mark.parametrize("name", AT_SIZE_ONE)
def test_code_that_tells_size_one_or_equal_sizes_apart_is_traced_for_each(name, serve):
    check = serve(AT_SIZE_ONE[name], (rand(4, 4),))
    for shape in ((4, 4), (1, 3), (3, 1), (1, 5), (5, 2), (1, 1)):
        check(rand(*shape))


def test_a_branch_on_several_sizes_that_only_size_one_can_take_is_not_missed(serve):
    check, x = serve(lambda m, x, _: x.sin() if x.numel() < 4 else x.cos(), (rand(4, 4),)), rand(1, 3)
    check(rand(1, 4))
    with pytest.warns(aotc.FallbackWarning, match=">= 4"):
        assert torch.equal(check.module(x), x.sin())


def test_a_dimension_whose_value_the_code_needs_is_pinned_alone(serve):
    check = serve(lambda m, x, _: sum(x[:, n] * n for n in range(x.shape[1])), (rand(2, 3, 4),))
    check(rand(5, 3, 7))
    assert "Calls is pinned where x is [any, 3, any]" in check.notes
    with pytest.raises(aotc.InputMismatch, match=r"built for \[any, 3, any\](.|\n)*aotc\.record"):
        check(rand(2, 4, 4))


def test_a_dimension_that_does_not_trace_as_dynamic_is_pinned_alone(serve):
    check = serve(lambda m, x, _: x * math.atan(x.shape[1]) * math.gamma(x.shape[1]), (rand(2, 3, 4),))
    check(rand(5, 3, 7))
    assert "Calls is pinned where x is [any, 3, any]" in check.notes


def test_sizes_too_small_to_be_worth_a_trace_run_in_python_with_a_warning(serve):
    check = serve(nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.Conv2d(4, 4, 1)), (rand(1, 3, 9, 9),))
    check(rand(2, 3, 12, 7))
    with pytest.warns(aotc.FallbackWarning, match="dimension 2"):
        assert check.module(rand(1, 3, 3, 9)).shape == (1, 4, 1, 4)
    with pytest.raises(aotc.InputMismatch, match=r"built for \[any, 3, any, any\]"):
        check.module(rand(1, 4, 9, 9))


def timestep(m, x, t):
    if not torch.is_tensor(t):
        t = torch.tensor([t], dtype=torch.float64 if isinstance(t, float) else torch.int64)
    return m.first(x) * (t.reshape(-1, 1) / 3).float(), t + 1


def test_a_number_is_an_input_of_any_type(serve):
    check = serve(timestep, (rand(2, 6), 7))
    for t in (7, -1, 2**40 + 1, 0.1, 1e300, math.nan, torch.tensor(5), torch.tensor(0.5)):
        check(rand(3, 6), t)
    with pytest.raises(aotc.InputMismatch, match="option is True"):
        check(rand(3, 6), True)


def test_a_float_keeps_its_precision_and_an_int_promotes_as_in_eager(serve):
    check = serve(lambda m, x, k: (x.double() * (k / 3), x.long() * k, x.half() + k, k), (rand(2, 6), 0.1))
    for k in (0.1, 1 + 2**-40, math.inf, 3):
        check(rand(2, 6) * 9, k)


def test_a_branch_on_a_number_serves_the_sides_that_examples_took(serve):
    x = rand(2, 6)
    check = serve(lambda m, x, g: x * g if g > 1 else x - g if g > 0 else x, [(x, 2.5), (x, 0.5)])
    for g in (7.5, 1.0, 0.25):
        check(x, g)
    with pytest.raises(aotc.InputMismatch, match=r"built for option > [01].*, and option is -1.0"):
        check(x, -1.0)


def test_a_number_whose_value_the_code_needs_is_pinned_alone(serve):
    def repeat(m, x, options):
        for _ in range(options["times"]):
            x = x * options["gain"] + len(f"{options['label']}")
        return x

    check = serve(repeat, (rand(2, 6), {"times": 2, "gain": 0.5, "label": 123}))
    check(rand(3, 5), {"times": 2, "gain": 4.0, "label": 123})
    assert "Calls is pinned where option['times'] is 2; option['label'] is 123" in check.notes
    with pytest.raises(aotc.InputMismatch, match=r"option\['times'\] is 3, and was built as 2"):
        check(rand(2, 6), {"times": 3, "gain": 0.5, "label": 123})


def test_a_number_that_is_a_size_is_served_and_the_examples_own_has_no_cut(serve):
    check = serve(lambda m, x, k: x.topk(k).values * 2 + x[:, :k], (rand(2, 6), 3))
    for k in (3, 1, 6):
        check(rand(4, 6), k)
    assert plans.counts(check.program.variants[0].steps) == (1, 0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older tracer pins the float")
def test_a_float_may_decide_a_size(serve):
    check = serve(
        lambda m, x, end: torch.arange(end).sum() + torch.arange(0, end * 2, 0.5) * x, (rand(1), 2.5)
    )
    for end in (2.5, 3.25, 0.5, 4):
        check(rand(1), end)


class Wraps(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.default = nn.Linear(6, 6), nn.Linear(6, 6), True

    def forward(self, x, plain=False, doubled=False, loud=False, **options):
        named = options.pop("named", None)
        named = self.default if named is None else named
        y = self.first(x)
        y += 1
        z = self.second(y).relu_()
        if loud:
            print("done")
        if doubled:
            z = z * 2
        return [z, y] if plain else {"y": y, "z": z} if named else (y, z, x.shape[0] * 0)


def test_a_flag_that_only_wraps_the_result_needs_no_other_build(serve):
    check = serve(Wraps(), (rand(2, 6),))
    for flags in ({}, {"plain": True}, {"plain": None}, {"doubled": None}, {"loud": False}):
        check(rand(3, 6), **flags)
    check(rand(1, 6), True)
    assert len(check.program.pieces) == 1
    for flags in ({"doubled": True}, {"loud": True}):
        with pytest.raises(aotc.InputMismatch, match="is True, and was built as"):
            check.module(rand(3, 6), **flags)


class Logs(nn.Module):
    step = 0

    def forward(self, x, scaled=False, plain=False):
        y = x + 1
        y = y * self.step if scaled else y
        return [y] if plain else y


def test_what_only_another_value_of_a_flag_reads_may_still_change(serve):
    check = serve(Logs(), (rand(2, 6),))
    check.module.step = 1
    check(rand(2, 6), plain=True)


def test_a_transformers_model_takes_a_tokenizers_batch_and_any_return_dict(serve):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model, ids = transformers.BertForSequenceClassification(config), torch.randint(9, (3, 5))
    check = serve(model, transformers.BatchEncoding({"input_ids": ids[:1, :4]}))
    for flag in ({}, {"return_dict": False}, {"return_dict": None}, {"return_dict": True}):
        check(input_ids=ids, **flag)


class Frozen(Mapping):
    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Doubles(dict):
    def __getitem__(self, key):
        return super().__getitem__(key) * 2


class Batch(UserDict):
    def __getattr__(self, name):
        return self.data[name]


def reads_items(m, x, batch):
    assert isinstance(batch, Mapping) and isinstance(x, list | tuple)
    return torch.cat(x) * batch["a"] + batch.get("b", 1) + len(batch) + sum(dict(**batch).values())


@pytest.mark.parametrize("built", [dict, UserDict])
def test_any_mapping_or_sequence_is_served_if_the_code_only_reads_its_items(built, serve):
    check = serve(reads_items, ([rand(2, 6)], built(a=rand(6))))
    for cls in (dict, OrderedDict, UserDict, MappingProxyType, Frozen):
        check((rand(3, 5),), cls({"a": rand(5)}))
    for other in (Doubles(a=rand(5)), defaultdict(int, a=rand(5))):
        with pytest.raises(aotc.InputMismatch, match="was built as a mapping"):
            check.module([rand(3, 5)], other)


TELLS = {
    "isinstance": ({"a": 1}, UserDict, lambda m, x, given: x + isinstance(given, dict)),
    "hasattr": ({"a": 1}, UserDict, lambda m, x, given: x + hasattr(given, "data")),
    "index": ([0, 1], tuple, lambda m, x, given: x[given] * 2),
    "equals": ([None], tuple, lambda m, x, given: x + ([given] == [[None]])),
    "slice": ([None], tuple, lambda m, x, given: (x + 1, given[:1])),
    "map": ([None], tuple, lambda m, x, given: x + (next(map(type, {0: given}.values())) is list)),
    "count": ([None], tuple, lambda m, x, given: x + [given].count([None])),
    "in": ([None], tuple, lambda m, x, given: x + ([None] in [given])),
    "is": ([None], tuple, lambda m, x, given: x + (tuple(given) is given)),
    "format": ([None], tuple, lambda m, x, given: x + len("{}".format(given))),  # noqa: UP032
    "tree_map": ([1.0], tuple, lambda m, x, given: tree_map(lambda each: x + each, given)),
    "tree_leaves": ({"a": 1, "b": 2}, UserDict, lambda m, x, given: x + len(tree_leaves(given))),
    "type": ((None,), list, lambda m, x, given: x + (type(given) is tuple)),
}


@pytest.mark.parametrize("name", TELLS)
def test_another_class_is_refused_if_the_code_can_tell(name, serve):
    given, other, function = TELLS[name]
    check = serve(function, (rand(2, 6), given))
    with pytest.raises(aotc.InputMismatch, match=f"option is a {other.__name__}, and was built as a"):
        check.module(rand(2, 6), other(given))


def test_dynamic_reaches_into_a_mapping_whose_items_are_attributes(serve):
    check = serve(lambda m, x, _: x.ids * 2, (Batch(ids=rand(2, 6)),), dynamic={"x['ids']": [1]})
    check(Batch(ids=rand(2, 9)))
    assert "Calls is pinned where x['ids'] is [2, any]" in check.notes
    with pytest.raises(aotc.InputMismatch, match="x is a dict, and was built as a mapping with attributes"):
        check.module({"ids": rand(2, 6)})


class Activates(nn.Module):
    def forward(self, x, act=torch.tanh, shift=None):
        return act(x) + shift


def test_a_default_that_is_no_constant_may_be_passed(serve):
    check = serve(Activates(), (rand(2, 6), torch.tanh, rand(6)))
    check(rand(3, 6), shift=rand(6))
    check(rand(3, 6), act=torch.tanh, shift=rand(6))
    with pytest.raises(aotc.InputMismatch, match="act"):
        check.module(rand(3, 6), torch.sin, rand(6))


@pytest.mark.compiled
def test_the_examples_sizes_get_static_code_and_others_dynamic_code(tmp_path):
    module = Calls(lambda m, x, gain: x.sin() * gain).eval()
    outcome = plans.build(module, (rand(1, 7), 0.5), tmp_path, level=2)
    (piece,) = plans.program(tmp_path, outcome).pieces.values()
    assert [sorted(artifact.sizes.values()) for artifact in piece.artifacts] == [[1, 7], []]
    aotc.attach(module, cache_dir=tmp_path)
    for x, gain in ((rand(1, 7), 2.0), (rand(1, 7), 3), (rand(1, 8), 0.1), (rand(4, 1), 0.1)):
        torch.testing.assert_close(module(x, gain), x.sin() * gain)
    assert aotc.stats(module)["calls"] == {"1": 2, "dynamic": 2} and not aotc.stats(module)["fallbacks"]
