"""Whatever a trace read is checked by value, or the forward stays in Python with the reason."""

import collections
import dataclasses
import datetime
import enum
import functools
import importlib.util
import math
import os
import re
import sys
import threading
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aotc
from tests.support import plans
from tests.support.forwards import module_of
from tests.support.zoo import rand

X = rand(4, 6)
SETTINGS = types.ModuleType("settings")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def built(module, cache, *args):
    outcome = plans.build(module, (X, *args), cache, dynamic={"x": []})
    assert plans.places(outcome) == [[""]], outcome.notes
    return module


def attached(module, cache, *args):
    return aotc.attach(built(module, cache, *args), cache_dir=cache)


def assert_eager(module, *args):
    torch.testing.assert_close(module(*args), type(module).forward(module, *args))


class Options(dict):
    def __getattr__(self, name):
        if name in self:
            return self[name]
        raise AttributeError(name)


class Slotted:
    __slots__ = ("gain", "unset")

    def __init__(self):
        self.gain = 2


@dataclasses.dataclass
class Stage:
    gain: float = dataclasses.field(compare=False)

    @property
    def double(self):
        return 2 * self.gain


class Level(enum.Enum):
    LOW, HIGH = 1, 2


def scaler(closed):
    return lambda x, by_default=2, *, by_keyword=2: x * closed * by_default * by_keyword


def numbers(self):
    """One number from each way of reading."""
    try:
        yield self.optional
    except AttributeError:
        yield 1
    try:
        yield self.options.absent
    except AttributeError:
        yield 1
    yield from (self.options.scale, getattr(self.slotted, "unset", 1), self.slotted.gain)
    yield from (self.stages[0].double, self.first.gain, self.second.gain, self.local.gain)
    yield from (self.level.value, self.by_level[Level.LOW], self.by_pair[1, "a"], self.table[self.key])
    yield from (float(os.getenv("FACT_GAIN", "1")), math.pi, getattr(SETTINGS, "gain", 1))
    yield from (self.parent().gain, self.frozen["gain"], self.weight.gain, self.weight.requires_grad)
    yield from (self.one is self.other, bool(self.pattern.match("ab")), self.since.day)
    yield from (self.key in self.names, self.key in self.flags, self.sized.shape[0])
    for place, name in enumerate(self.ordered):
        yield place * len(name)
    for table in (self.looped, self.looped_subclass):
        yield sum(1 for _ in table)
    yield from (len(self.counted), bool(self.tested), self.compared == {"a": 1})


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.options, self.slotted, self.stages = Options(scale=2), Slotted(), [Stage(2)]
        self.first = self.second = Stage(2)
        self.local, self.held, self.one, self.other = threading.local(), Stage(2), object(), object()
        self.local.gain, self.parent = 2, weakref.ref(self.held)
        self.level, self.by_level, self.by_pair = Level.LOW, {Level.LOW: 2}, {(1, "a"): 2}
        self.key, self.table, self.names, self.flags = "k 1", {"k 1": 2}, {"k 1": 0}, {"k 1"}
        self.behind = {"gain": 2}
        self.frozen, self.pattern = types.MappingProxyType(self.behind), re.compile("a")
        self.since, self.ordered = datetime.date(2000, 1, 1), collections.OrderedDict(a=0, bb=0)
        self.looped, self.looped_subclass = {"a": 1}, Options(a=1)
        self.counted, self.tested, self.compared = Options(), {}, Options(a=1)
        self.weight, self.sized = nn.Parameter(torch.ones(6)), torch.ones(3)
        self.weight.gain, self.scale = 2, scaler(2)
        self.act, self.layer = functools.partial(F.leaky_relu, negative_slope=0.1), nn.Linear(6, 6)

    def forward(self, x):
        x = F.softplus(self.act(self.scale(self.layer(x)))).sin()
        return x + self.weight * sum(numbers(self))


def setting(path, value):
    *owners, name = path.split(".")
    return lambda module, patch: setattr(functools.reduce(getattr, owners, module), name, value)


CHANGES = {
    "optional": setting("optional", 2),
    r"optional\b": lambda m, patch: m.register_buffer("optional", torch.tensor(2)),
    r"self\.optional": lambda m, patch: patch.setattr(Reader, "optional", 2, raising=False),
    r"options\['scale'\] \(built 2, here 3\)": lambda m, patch: m.options.update(scale=3),
    "absent": lambda m, patch: m.options.update(absent=3),
    "unset": setting("slotted.unset", 3),
    "slotted.gain": setting("slotted.gain", 3),
    r"stages\[0\].gain": lambda m, patch: m.stages.__setitem__(0, Stage(3)),
    r"stages\[0\]\.gain": lambda m, patch: setattr(m.stages[0], "__dict__", {"gain": 3}),
    "double": lambda m, patch: patch.setattr(Stage, "double", property(lambda self: 1)),
    "second": setting("second", Stage(3)),
    "local.gain": setting("local.gain", 3),
    "level": setting("level", Level.HIGH),
    "by_level": lambda m, patch: m.by_level.update({Level.LOW: 3}),
    "by_pair": lambda m, patch: m.by_pair.update({(1, "a"): 3}),
    r"table\['k 1'\]": lambda m, patch: m.table.update({"k 1": 3}),
    "key .*here 'k 2'": setting("key", "k 2"),
    r"os.environ\['FACT_GAIN'\]": lambda m, patch: patch.setenv("FACT_GAIN", "3"),
    "math.pi": lambda m, patch: patch.setattr(math, "pi", 3.0),
    "SETTINGS.gain": lambda m, patch: patch.setattr(SETTINGS, "gain", 3, raising=False),
    "parent": setting("held.gain", 3),
    "frozen": lambda m, patch: m.behind.update(gain=3),
    "weight.gain": setting("weight.gain", 3),
    "requires_grad": lambda m, patch: m.requires_grad_(False),
    "one is": lambda m, patch: setattr(m, "other", m.one),
    "pattern": setting("pattern", re.compile("b")),
    "since": setting("since", datetime.date(2000, 1, 2)),
    "names": lambda m, patch: m.names.clear(),
    "flags": lambda m, patch: m.flags.clear(),
    "sized": setting("sized.data", torch.ones(4)),
    "ordered": lambda m, patch: m.ordered.move_to_end("a"),
    "looped ": lambda m, patch: m.looped.update(b=1),
    "looped_subclass": lambda m, patch: m.looped_subclass.update(b=1),
    "counted": lambda m, patch: m.counted.update(b=1),
    "tested": lambda m, patch: m.tested.update(b=1),
    "compared": lambda m, patch: m.compared.update(b=1),
    "closed in self.scale": lambda m, patch: setattr(m.scale.__closure__[0], "cell_contents", 3),
    "__defaults__": setting("scale.__defaults__", (3,)),
    "by_keyword": lambda m, patch: m.scale.__kwdefaults__.update(by_keyword=3),
    "negative_slope": lambda m, patch: m.act.keywords.update(negative_slope=0.2),
    "functional.softplus": lambda m, patch: patch.setattr(F, "softplus", F.gelu),
    "functional.linear": lambda m, patch: patch.setattr(F, "linear", lambda x, *weights: x),
    "layer.forward": lambda m, patch: patch.setattr(nn.Linear, "forward", lambda self, x: x),
    "layer.__call__": lambda m, patch: patch.setattr(nn.Linear, "__call__", lambda self, x: x),
    "Tensor.sin": lambda m, patch: patch.setattr(torch.Tensor, "sin", torch.Tensor.cos),
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("facts")
    built(Reader().eval(), cache)
    return cache


@pytest.mark.parametrize("named", CHANGES)
def test_a_change_to_what_was_read_is_named_on_the_next_call_and_at_attach(named, cache, monkeypatch):
    module = aotc.attach(Reader().eval(), cache_dir=cache)
    assert_eager(module, X)
    CHANGES[named](module, monkeypatch)
    with pytest.raises(aotc.CacheMiss, match=named):
        module(X)
    with pytest.raises(aotc.CacheMiss, match=named):
        aotc.attach(module, cache_dir=cache)


def test_what_was_not_read_may_change(cache, monkeypatch):
    module = aotc.attach(Reader().eval(), cache_dir=cache)
    module.options = Options(other=1, scale=2)
    module.table["k 0"] = module.names["k 0"] = module.by_level[Level.HIGH] = module.stages[0].note = 5
    monkeypatch.setenv("FACT_OTHER", "1")
    monkeypatch.setattr(F, "gelu", None)
    assert_eager(module, X)


def test_each_thread_is_checked_against_its_own_values(cache):
    module, outcomes = aotc.attach(Reader().eval(), cache_dir=cache), []
    expected = module(X)

    def call(gain):
        module.local.gain = gain
        try:
            outcomes.append(torch.equal(module(X), expected))
        except aotc.CacheMiss as miss:
            outcomes.append("local.gain" in miss.message)

    for gain in (3, 2):
        thread = threading.Thread(target=call, args=(gain,))
        thread.start()
        thread.join()
    assert outcomes == [True, True] and aotc.stats(module)["calls"] == {"dynamic": 2}


def test_another_transformers_model_in_the_process_changes_nothing(tmp_path, monkeypatch):
    import transformers

    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, vocab_size=8)
    model, ids = transformers.BertModel(transformers.BertConfig(**sizes)).eval(), torch.ones(2, 4).long()
    expected = model(ids).last_hidden_state
    assert plans.places(plans.build(model, (ids,), tmp_path, dynamic={"input_ids": []})) == [[""]]
    aotc.attach(model, cache_dir=tmp_path)(ids)
    other = type("Other", (transformers.LlamaModel,), {})(transformers.LlamaConfig(**sizes))
    other(ids, output_hidden_states=True)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "other", print)
    torch.testing.assert_close(model(ids).last_hidden_state, expected)
    torch.testing.assert_close(aotc.attach(model, cache_dir=tmp_path)(ids).last_hidden_state, expected)


class Registry(dict):
    def get(self, key):
        return super().get(key) or 0


@pytest.mark.parametrize(
    ("read", "needs_others"),
    [
        (lambda table: table.get("a"), False),
        (lambda table: table["a"], False),
        (lambda table: "a" in table, False),
        (len, True),
        (lambda table: sum(table.values()), True),
        (lambda table: len("".join(table)), True),
        (lambda table: len([key for key in table]), True),
    ],
)
def test_a_subclass_of_dict_may_lose_a_key_that_was_not_read(read, needs_others, tmp_path):
    class Reader(torch.nn.Module):
        def forward(self, x):
            return x + read(self.table)

    module, x = Reader().eval(), torch.ones(2)
    module.table = Registry(other=5, a=2)
    plans.build(module, (x,), tmp_path, dynamic={"x": []})
    aotc.attach(module, cache_dir=tmp_path)
    del module.table["other"]
    if not needs_others:
        assert torch.equal(module(x), x + read(module.table))
        del module.table["a"]
    with pytest.raises(aotc.CacheMiss, match="table"):
        module(x)


def test_a_file_that_is_imported_afresh_is_read_afresh(tmp_path, monkeypatch):
    for gain in (2, 3):
        file = tmp_path / f"gain_{gain}.py"
        file.write_text(f"GAIN = {gain}\ndef forward(self, x):\n    return x * GAIN\n")
        spec = importlib.util.spec_from_file_location("afresh", file)
        monkeypatch.setitem(sys.modules, "afresh", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["afresh"])
        module = attached(module_of(sys.modules["afresh"].forward), tmp_path / "cache")
        torch.testing.assert_close(module(X), X * gain)


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor

    def scaled(self):
        return self.rows * 2


def test_a_method_of_an_arguments_class_is_checked(tmp_path, monkeypatch):
    module = attached(module_of(lambda self, x, batch: x + batch.scaled()), tmp_path, Batch(X))
    assert_eager(module, X, Batch(X))
    monkeypatch.setattr(Batch, "scaled", lambda self: self.rows)
    with pytest.raises(aotc.CacheMiss, match="scaled"):
        module(X, Batch(X))


GAIN = 2


@torch.compiler.allow_in_graph
def unseen(x):
    return x * GAIN


@torch.compiler.assume_constant_result
def said_to_be_constant():
    return GAIN


@pytest.mark.parametrize("forward", [lambda self, x: unseen(x), lambda self, x: x * said_to_be_constant()])
def test_a_function_that_dynamo_would_not_look_into_is_checked(forward, tmp_path, monkeypatch):
    module = attached(module_of(forward), tmp_path)
    assert_eager(module, X)
    monkeypatch.setitem(globals(), "GAIN", 3)
    with pytest.raises(aotc.CacheMiss, match="GAIN"):
        module(X)


def asks(self, x):
    answers = (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled())
    return x + sum(answers) + torch.compiler.is_compiling() + torch.ones(6) / 3


def test_a_forward_that_asks_for_torchs_modes_gets_eagers_answers_or_is_refused(tmp_path):
    with torch.enable_grad():
        module = attached(module_of(asks), tmp_path)
        for model in (module, aotc.load(module_of(asks), cache_dir=tmp_path)):
            with pytest.raises(aotc.InputMismatch, match=r"is_grad_enabled(?s:.*)no_grad"):
                model(X)
    for change, usual, other, named in [
        (torch.use_deterministic_algorithms, False, True, "deterministic"),
        (torch.set_default_dtype, torch.float32, torch.float64, "get_default_dtype"),
    ]:
        change(other)
        try:
            with pytest.raises(aotc.InputMismatch, match=named):
                module(X)
        finally:
            change(usual)
    with torch.inference_mode():
        assert_eager(module, X)


def test_a_forward_that_does_not_use_the_default_dtype_is_served_under_another(tmp_path):
    module = attached(module_of(lambda self, x: x.double().float() * 2), tmp_path)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_eager(module, X)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_load_with_no_source_checks_the_environment(tmp_path, monkeypatch):
    module = module_of(lambda self, x: x * float(os.getenv("FACT_GAIN", "1")))
    key = plans.build(module, (X,), tmp_path, dynamic={"x": []}).manifest.key
    torch.testing.assert_close(aotc.load(key=key, cache_dir=tmp_path)(X), X)
    monkeypatch.setenv("FACT_GAIN", "3")
    with pytest.raises(aotc.CacheMiss, match="FACT_GAIN"):
        aotc.load(key=key, cache_dir=tmp_path)


REFUSED = {
    "is_inference_mode_enabled": lambda self, x: x + torch.is_inference_mode_enabled(),
    "_is_checkpoint_valid": lambda self, x: x + torch.autograd._is_checkpoint_valid(),
    "self.stages in a way that cannot be checked": lambda self, x: x * sum(s.gain for s in self.stages),
    "get_fastpath_enabled": lambda self, x: x + torch.backends.mha.get_fastpath_enabled(),
    "Tensor.patched": lambda self, x: x.patched(),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_checked_stays_in_python(reason, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "patched", lambda self: self * GAIN, raising=False)
    with pytest.raises(aotc.BuildError, match=reason):
        built(module_of(REFUSED[reason], stages={Slotted()}), tmp_path)
