"""What an attached module accepts, refuses and notices."""

import copy
import threading

import pytest
import torch
from torch import nn

import aotc
from tests.support import plans
from tests.support.zoo import CASES, Box, Lookup, Nested, Scaled, nested, rand

FACTOR = 3.0
TABLE = torch.arange(6.0)


def helper(x):
    return x * FACTOR + TABLE


class Knobs(nn.Module):
    offset = 1

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(6, 6), nn.LeakyReLU(0.1))
        self.scale, self.unread, self.steps, self.options = 2.0, "a", [1, 2], {"gain": 3}
        self.act, self.plain = torch.tanh, torch.ones(6)

    def finish(self, x):
        return self.act(x) + self.offset

    def forward(self, x):
        x = helper(self.inner(x)) * self.scale * self.options["gain"] + self.plain
        for step in self.steps:
            x = x + step
        return self.finish(x / 20 + getattr(self, "extra", 0))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    plans.build(Knobs().eval(), (rand(4, 6),), cache)
    for name in ("factor", "nested", "lookup"):
        plans.build(CASES[name].module(), CASES[name].examples(), cache)
    return cache


def attached(cls, cache, **options):
    return aotc.attach(cls().eval(), cache_dir=cache, **options)


def assert_eager(module, *args):
    torch.testing.assert_close(module(*args), type(module).forward(module, *args))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (rand(4, 6).double(), "x has dtype float64, and was built for float32"),
        (rand(4, 6).to("meta"), "x is on meta, and was built for cpu"),
        (rand(6), r"x has shape \[6\], and was built for \[any, 6\]"),
        (rand(4, 7), r"x has shape \[4, 7\], and was built for \[any, 6\]"),
        (rand(0, 6), "is 0 .dimension 0 of x"),
        (None, "x is None, and was built as a plain tensor"),
        (rand(4, 6).to_sparse(), "x is a special tensor"),
    ],
)
def test_another_kind_of_input_is_named_and_the_next_call_works(x, message, cache):
    module = attached(Scaled, cache)
    with pytest.raises(aotc.InputMismatch, match=message):
        module(x)
    assert_eager(module, rand(3, 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gain": True}, "gain is True, and was built as "),
        ({"mode": "mul"}, "mode is 'mul', and was built as another string"),
        ({"gain": torch.tensor(1.5)}, "gain is a tensor"),
        ({"bias": rand(5, 6)}, "bias has size 5 in dimension 0"),
        ({"box": Box(rand(4, 6), {"k": None})}, r"box\['extra'\]\['k'\] is None, and was built as "),
        ({"box": (rand(4, 6),)}, "box is a tuple, and was built as a Box"),
    ],
)
def test_another_value_of_an_argument_is_named(options, message, cache):
    with pytest.raises(aotc.InputMismatch, match=message):
        attached(Nested, cache)(**dict(zip(("box", "pair"), nested(4), strict=True)) | options)


class Options(nn.Module):
    def forward(self, x, bias=None, flip=False, times=1, gain=1.0, mode="sin"):
        x = (x.sin() if mode == "sin" else x.cos()) * times * gain
        return (-x if flip else x) + (0 if bias is None else bias)


OTHER_VALUES = {"bias": rand(2, 6), "flip": True, "times": 2, "mode": "cos"}


def test_another_value_of_an_argument_is_served_once_that_call_is_built(tmp_path):
    x = rand(2, 6)
    calls = [{"x": x, name: value} for name, value in OTHER_VALUES.items()]
    plans.build(Options().eval(), (x,), tmp_path, dynamic={"x": []})
    for name, call in zip(OTHER_VALUES, calls, strict=True):
        with pytest.raises(aotc.InputMismatch, match=f"{name} is .*, and was built as"):
            attached(Options, tmp_path)(**call)
    plans.build(Options().eval(), [(x,), *calls], tmp_path, dynamic={"x": [], "bias": []})
    module = attached(Options, tmp_path)
    for call in [{"x": x}, *calls]:
        torch.testing.assert_close(module(**call), Options()(**call))
    for call in ({"flip": 1}, {"times": True}, {"flip": True, "times": 2}):
        with pytest.raises(aotc.InputMismatch):
            module(x, **call)


def test_keywords_and_stated_defaults_are_the_same_call(cache):
    box, pair = nested(4)
    result = attached(Nested, cache)(pair=pair, box=box, gain=1.5, bias=None)
    torch.testing.assert_close(result.value, Nested()(box, pair).value)


@pytest.mark.parametrize("index", [-1, 11])
def test_an_index_out_of_range_is_eagers_error(index, cache):
    module = attached(Lookup, cache)
    with pytest.raises(IndexError):
        module(torch.tensor([1, index]))
    assert_eager(module, torch.tensor([1, 10]))


def test_training_gradients_and_autocast_are_refused(cache):
    module, x = attached(Scaled, cache), rand(4, 6)
    with torch.enable_grad():
        with pytest.raises(aotc.InputMismatch, match="x requires grad"):
            module(x.clone().requires_grad_())
        result = module(x).add_(0)
        torch.testing.assert_close(result, Scaled.forward(module, x))
        with pytest.raises(aotc.InputMismatch, match="a gradient is wanted"):
            result.sum().backward()
    with torch.autocast("cpu"), pytest.raises(aotc.InputMismatch, match="autocast"):
        module(x)
    module.second.train()
    with pytest.raises(aotc.InputMismatch, match="second is in training mode"):
        module(x)
    with pytest.raises(aotc.BuildError, match="training mode"):
        plans.build(Scaled(), (x,), cache)


def test_a_module_loaded_without_its_source_refuses_gradients_and_autocast(cache):
    key = plans.build(CASES["factor"].module(), CASES["factor"].examples(), cache).manifest.key
    loaded = aotc.load(key=key, cache_dir=cache, weights=Scaled().state_dict())
    with torch.enable_grad(), pytest.raises(aotc.InputMismatch, match="x requires grad"):
        loaded(rand(4, 6).requires_grad_())
    with torch.autocast("cpu"), pytest.raises(aotc.InputMismatch, match="autocast"):
        loaded(rand(4, 6))


CHANGES = {
    r"self.scale \(built 2.0, here 2.5": lambda m, patch: setattr(m, "scale", 2.5),
    "negative_slope": lambda m, patch: setattr(m.inner[1], "negative_slope", 0.3),
    "self.steps": lambda m, patch: m.steps.append(3),
    "gain": lambda m, patch: m.options.update(gain=4),
    "self.act": lambda m, patch: setattr(m, "act", torch.sigmoid),
    "offset": lambda m, patch: setattr(m, "offset", 2),
    "extra": lambda m, patch: setattr(m, "extra", 1),
    "finish": lambda m, patch: patch.setattr(Knobs, "finish", lambda self, x: x),
    "FACTOR": lambda m, patch: patch.setitem(globals(), "FACTOR", 4.0),
    "helper": lambda m, patch: patch.setitem(globals(), "helper", lambda x: x),
    "TABLE": lambda m, patch: patch.setitem(globals(), "TABLE", TABLE[None]),
    "ReLU": lambda m, patch: m.inner.__setitem__(1, nn.ReLU().eval()),
    "_modules": lambda m, patch: m.inner.append(nn.Tanh().eval()),
    "_forward_hooks": lambda m, patch: m.inner[0].register_forward_hook(lambda *call: call[2] * 2),
    "forward": lambda m, patch: setattr(m.inner[0], "forward", lambda x: x),
    "bias": lambda m, patch: setattr(m.inner[0], "bias", None),
    "float64": lambda m, patch: m.double(),
}


@pytest.mark.parametrize("named", CHANGES)
def test_a_change_that_the_trace_read_is_named_before_and_after_attach(named, cache, monkeypatch):
    early, late = Knobs().eval(), attached(Knobs, cache)
    assert_eager(late, rand(2, 6))
    for module in (early, late):
        CHANGES[named](module, monkeypatch)
    with pytest.raises(aotc.CacheMiss, match=named):
        aotc.attach(early, cache_dir=cache)
    with pytest.raises(aotc.CacheMiss, match=named):
        late(rand(2, 6))


def test_an_injected_lora_layer_is_a_miss_before_and_after_attach(cache):
    peft = pytest.importorskip("peft")
    early, late = Scaled().eval(), attached(Scaled, cache)
    assert_eager(late, rand(2, 6))
    for module in (early, late):
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["first"]), module).eval()
    with pytest.raises(aotc.CacheMiss, match=r"self\.first"):
        aotc.attach(early, cache_dir=cache)
    with pytest.raises(aotc.CacheMiss, match=r"self\.first"):
        late(rand(2, 6))


def test_untying_weights_is_a_miss(cache):
    module = attached(Lookup, cache)
    module.head.weight = nn.Parameter(rand(11, 6))
    with pytest.raises(aotc.CacheMiss, match=r"head\.weight"):
        module(torch.tensor([1, 2]))


def test_what_the_trace_did_not_read_may_change_and_weights_are_live(cache):
    module, x = attached(Knobs, cache), rand(3, 6)
    kept = module(x)
    before = kept.clone()
    module.unread, module.scale, module.plain = "b", float("2"), rand(6)
    module.register_forward_hook(lambda *call: call[2])
    assert_eager(module, x)
    module.load_state_dict(Knobs().state_dict())
    assert_eager(module, x)
    module.load_state_dict(Knobs().state_dict(), assign=True)
    assert_eager(module, x)
    module.inner[0].weight.data = module.inner[0].weight.data.t()
    assert_eager(module, x)
    assert torch.equal(kept, before) and aotc.stats(module)["calls"] == {"dynamic": 5}


def test_attach_leaves_names_alone_and_detach_and_copies_are_plain(cache):
    module = Knobs().eval()
    names = (list(module.state_dict()), repr(module), set(vars(module)))
    aotc.attach(aotc.attach(module, cache_dir=cache), cache_dir=cache)
    assert (list(module.state_dict()), repr(module)) == names[:2]
    twin = copy.deepcopy(module)
    twin.scale = 9.0
    assert_eager(twin, rand(2, 6))
    assert set(vars(aotc.detach(module))) == names[2]
    with pytest.raises(aotc.UsageError, match="neither loaded nor attached"):
        aotc.stats(module)


def test_on_miss_eager_warns_once_and_counts(cache, monkeypatch):
    monkeypatch.setenv("AOTC_ON_MISS", "eager")
    module = attached(Knobs, cache)
    module.scale = 5.0
    eager = copy.deepcopy(module)
    with pytest.warns(aotc.FallbackWarning, match="self.scale") as warned:
        for x in (rand(2, 6), rand(3, 6)):
            torch.testing.assert_close(module(x), eager(x))
    assert len(warned) == 1 and list(aotc.stats(module)["fallbacks"].values()) == [2]


def test_on_miss_build_says_so_and_serves_the_next_call(tmp_path):
    with pytest.warns(aotc.FallbackWarning) as warned:
        module = attached(Scaled, tmp_path, on_miss="build", level=0)
        assert_eager(module, rand(2, 6))
    assert any("compiling Scaled at run time" in str(warning.message) for warning in warned)
    assert_eager(module, rand(5, 6))
    assert (aotc.stats(module)["builds"], aotc.stats(module)["calls"]) == (1, {"dynamic": 1})


def test_aotc_disable_makes_attach_do_nothing(tmp_path, monkeypatch):
    with pytest.raises(aotc.CacheMiss, match=r"aotc\.build"):
        attached(Scaled, tmp_path)
    monkeypatch.setenv("AOTC_DISABLE", "1")
    assert "forward" not in vars(attached(Scaled, tmp_path))


def test_a_pinned_digest_is_required(cache):
    digest = plans.build(CASES["factor"].module(), CASES["factor"].examples(), cache).manifest.digest
    assert_eager(attached(Scaled, cache, digest=digest), rand(2, 6))
    with pytest.raises(aotc.CacheMiss, match="digest"):
        attached(Scaled, cache, digest="0" * 64)


@pytest.mark.compiled
def test_threads_and_models_that_share_artifacts_get_their_own_results(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(6, 6), nn.Tanh()).eval()

    plans.build(make(), (rand(4, 6),), tmp_path, level=1)
    models, wrong = [aotc.attach(make(), cache_dir=tmp_path) for _ in range(2)], []

    def work(model):
        for rows in list(range(1, 20)) * 5:
            x = rand(rows, 6)
            wrong.append(not torch.allclose(model(x), nn.Sequential.forward(model, x), atol=1e-5))

    threads = [threading.Thread(target=work, args=(models[index % 2],)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 380
