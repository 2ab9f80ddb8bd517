"""A bundle holds none of a module's tensors or strings. They are the live module's."""

import types

import pytest
import torch
from torch import nn

import aotc
from tests.support import plans
from tests.support.forwards import module_of
from tests.support.zoo import rand

X = rand(4, 6)
OFFSETS = torch.zeros(6)
UNSAVED = ["OFFSETS", "closed", "hidden.0.weight", "mean", "plain", "state.total", "tables.0", "tables.1"]


def adds(closed):
    return lambda x: x + closed


class Holder(nn.Module):
    """Holds a tensor in each kind of place. All are equal at first, and must not be taken for one."""

    def __init__(self, fill=torch.zeros):
        super().__init__()
        self.register_buffer("mean", fill(6), persistent=False)
        self.register_buffer("saved", fill(6))
        self.plain, self.tables, self.add = fill(6), [fill(6), fill(6)], adds(fill(6))
        self.state, self.hidden = types.SimpleNamespace(total=fill(6)), [nn.Linear(6, 6, bias=False).eval()]

    def forward(self, x):
        self.state.total.add_(x[0])
        self.tables[1].mul_(2)
        x = self.hidden[0](self.add(x - self.mean)) * self.saved + self.plain * OFFSETS
        return x + self.tables[0] * self.tables[1] + self.state.total + torch.tensor([1.0, 2, 3, 4, 5, 6])


def twins():
    """Two holders with the same values, which are not those of the build."""
    return [(torch.manual_seed(1), Holder(rand).eval())[1] for _ in range(2)]


@pytest.fixture(autouse=True)
def live(monkeypatch):
    monkeypatch.setitem(globals(), "OFFSETS", rand(6))
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cache = tmp_path_factory.mktemp("data")
    return cache, plans.build(Holder().eval(), (X,), cache)


@pytest.mark.parametrize("serve", [aotc.attach, aotc.load])
def test_every_tensor_is_read_from_the_live_module_and_written_to_it(serve, built):
    module, eager = twins()
    served = serve(module, cache_dir=built[0])
    for _ in range(2):
        torch.testing.assert_close(served(X), eager(X))
        torch.testing.assert_close((module.state.total, module.tables), (eager.state.total, eager.tables))
        for each in (module, eager):
            each.state.total.zero_()
            each.tables[0].numpy().fill(3)


def test_a_tensor_may_be_replaced_after_attach(built, monkeypatch):
    module, eager = twins()
    aotc.attach(module, cache_dir=built[0])(X), eager(X)
    monkeypatch.setitem(globals(), "OFFSETS", rand(6))
    for each in (module, eager):
        each.tables[0], each.state = torch.ones(6), types.SimpleNamespace(total=torch.ones(6))
    torch.testing.assert_close(module(X), eager(X))


def test_the_values_are_no_part_of_the_bundle_or_its_key(built, tmp_path):
    cache, outcome = built
    stored = [weight for weight in plans.program(cache, outcome).weights.values() if weight.stored]
    assert len(stored) == 1  # the list of numbers in the forward's own code
    assert plans.build(twins()[0], (X,), tmp_path).manifest.digest == outcome.manifest.digest


def test_a_load_from_a_state_dict_names_what_it_lacks_and_takes_it_by_those_names(built):
    (module, eager), options = twins(), {"key": built[1].manifest.key, "cache_dir": built[0]}
    with pytest.raises(aotc.Error, match=f"also reads {', '.join(UNSAVED)},"):
        aotc.load(weights=module.state_dict(), **options)
    closed = module.add.__closure__[0].cell_contents
    tensors = [OFFSETS, closed, module.hidden[0].weight, module.mean, module.plain, module.state.total]
    weights = module.state_dict() | dict(zip(UNSAVED, tensors + module.tables, strict=True))
    torch.testing.assert_close(aotc.load(weights=weights, **options)(X), eager(X))


def test_a_hook_fills_the_callers_tensor_and_like_layers_each_use_their_own(tmp_path):
    def keep(module, args, result):
        seen.copy_(result[0])

    def scales(self, x):
        return self.inner(x * self.gains[0])

    def calls_both(self, x):
        print(end="")
        return self.second(self.first(x))

    first = module_of(scales, gains=[rand(6)], inner=nn.Tanh())
    second, seen = type(first)().eval(), torch.zeros(6)
    second.gains, second.inner = [rand(6)], first.inner
    first.inner.register_forward_hook(keep)
    module = module_of(calls_both, first=first, second=second)
    with pytest.warns(UserWarning, match="calls print"):
        assert plans.places(plans.build(module, (X,), tmp_path)) == [["first", "second"]]
    result = aotc.attach(module, cache_dir=tmp_path)(X)
    torch.testing.assert_close(result, ((X * first.gains[0]).tanh() * second.gains[0]).tanh())
    torch.testing.assert_close(seen, result[0])


def uses_text(self, x):
    x = x * len(self.token) * self.gains[self.user] * len(self.names[0]) * len(self.raw)
    for name, gain in self.by_name.items():
        x = x * gain * len(name)
    return x * self.tensors[self.user]


class Unseen(dict):
    __getattr__ = dict.__getitem__


def fails_on_text(self, x):
    """Dynamo refuses this, and quotes the whole dict."""
    return self.inner(x) * len(self.options.token)


@pytest.mark.filterwarnings("ignore:.*left in Python")
def test_no_string_of_the_module_is_in_the_cache(tmp_path):
    texts = {"token": "PRIVATE one", "user": "PRIVATE_two", "names": ["PRIVATE 3"], "raw": b"PRIVATE 4"}
    tables = {"gains": {"PRIVATE_two": 2}, "by_name": {"PRIVATE 5": 2}, "tensors": {"PRIVATE_two": rand(6)}}
    inner = module_of(uses_text, **texts, **tables)
    module = module_of(fails_on_text, inner=inner, options=Unseen(token="PRIVATE six"))
    assert plans.places(plans.build(module, (X,), tmp_path)) == [["inner"]]
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"PRIVATE" in file.read_bytes()]
    expected = module(X)
    torch.testing.assert_close(aotc.attach(module, cache_dir=tmp_path)(X), expected)
