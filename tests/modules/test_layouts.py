"""Layouts that cross cuts, pieces that blocks share, and filters that an attached module lays out anew."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import aotc
from aotc.ir.plan import Call
from aotc.runtime.execute import steps
from tests.support import plans

WIDTH = 88


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(4, WIDTH)
        self.mix = nn.Conv2d(WIDTH, WIDTH, 1)

    def forward(self, x):
        return x + self.mix(self.norm(self.conv(x)).relu())


class Net(nn.Module):
    """Four equal blocks, of which the last two have one filter, and attention across an image."""

    def __init__(self):
        super().__init__()
        self.blocks, self.project = nn.Sequential(*[Block() for _ in range(4)]), nn.Linear(WIDTH, WIDTH)
        self.blocks[3].conv.weight = self.blocks[2].conv.weight

    def forward(self, x):
        x = self.blocks(x)
        heads = self.project(x.flatten(2).mT).unflatten(2, (2, -1)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(heads, heads * 2, heads.tanh())
        image = x + attended.transpose(1, 2).flatten(2).mT.reshape(x.shape)
        return image, self.blocks[1].conv.weight.view(WIDTH, -1).sum(1)


X = torch.randn(2, WIDTH, 3, 5, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return cache, plans.build(Net().eval(), (X,), cache, dynamic={"x": []})


@pytest.fixture
def attach(built):
    def attached(model, **options):
        aotc.attach(model, cache_dir=built[0], **options)
        model(X)
        return model

    return attached


@pytest.fixture
def twins():
    torch.manual_seed(0)
    model = Net().eval()
    return model, copy.deepcopy(model)


def is_laid_out(model):
    found = {block.conv.weight.is_contiguous(memory_format=torch.channels_last) for block in model.blocks}
    assert len(found) == 1
    return found.pop()


def assert_same(model, eager):
    results = model(X)
    torch.testing.assert_close(results, eager(X), atol=1e-3, rtol=1e-3)
    assert all(result.is_contiguous() for result in results)


def test_equal_blocks_share_a_piece(built):
    program = plans.program(*built)
    pieces = [step.piece for step in program.variants[0].steps if isinstance(step, Call)]
    assert len(pieces) == 5 and len(set(pieces)) == 4


def test_nothing_is_copied_to_cross_a_cut(twins, attach, monkeypatch):
    model, eager = twins
    attach(model)
    given = []
    monkeypatch.setattr(steps, "conform", lambda tensor: given.append(tensor) or tensor.contiguous())
    assert_same(model, eager)
    assert given and all(tensor.is_contiguous() for tensor in given)


def scale_through_data(model):
    model.blocks[0].conv.weight.data.mul_(2)


def assign_data(model):
    model.blocks[0].conv.weight.data = model.blocks[1].conv.weight.detach().contiguous() * 3


def load_state(model):
    model.load_state_dict({name: tensor * 0.5 for name, tensor in model.state_dict().items()})


def assign_state(model):
    model.load_state_dict({name: tensor * 0.5 for name, tensor in model.state_dict().items()}, assign=True)
    model.blocks[3].conv.weight = model.blocks[2].conv.weight


def write_to_state(model):
    model.state_dict()["blocks.1.conv.weight"].view(-1)[::2] = 0


def write_to_tied(model):
    model.blocks[3].conv.weight.detach()[:, 0].add_(1)


def round_trip(model):
    model.half().float()


@pytest.mark.parametrize(
    "write",
    [scale_through_data, assign_data, load_state, assign_state, write_to_state, write_to_tied, round_trip],
)
def test_a_write_to_a_filter_counts(twins, attach, write):
    model, eager = twins
    assert is_laid_out(attach(model))
    write(model)
    write(eager)
    assert_same(model, eager)
    assert is_laid_out(model)


@pytest.mark.parametrize(
    "alias",
    [
        lambda conv: conv.weight.data,
        lambda conv: conv.weight.view(WIDTH, -1),
        lambda conv: conv.state_dict()["weight"],
        lambda conv: conv.weight.detach().numpy(),
    ],
)
def test_an_alias_from_before_attach_stays_one(twins, attach, alias):
    model, eager = twins
    aliases = [alias(each.blocks[0].conv) for each in twins]
    attach(model)
    for each in aliases:
        each *= 3
    assert_same(model, eager)


def test_an_alias_from_after_attach_outlives_a_state_dict_and_detach(twins, attach):
    model, eager = twins
    aliases = [attach(model).blocks[0].conv.weight.data, eager.blocks[0].conv.weight.data]
    model.state_dict()
    aotc.detach(model)
    for each in aliases:
        each *= 3
    torch.testing.assert_close(model(X), eager(X), atol=1e-3, rtol=1e-3)


def test_a_filter_is_put_back_once_a_later_alias_has_gone(twins, attach):
    conv = attach(twins[0]).blocks[0].conv
    alias = conv.weight.data
    assert not conv.state_dict()["weight"].is_contiguous()
    del alias
    assert conv.state_dict()["weight"].is_contiguous()


def test_a_filter_is_laid_out_once_its_alias_has_gone(twins, attach):
    model, eager = twins
    state = attach(model).state_dict()
    assert_same(model, eager)
    assert not is_laid_out(model)
    del state
    assert_same(model, eager)
    assert is_laid_out(model)


def test_safetensors_saves_an_attached_module(twins, attach, tmp_path):
    model, eager = twins
    safetensors.torch.save_file(attach(model).blocks[0].state_dict(), tmp_path / "block")
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "block"), dict(eager.blocks[0].state_dict())
    )
    safetensors.torch.save_model(model, tmp_path / "model")
    assert_same(model, eager)


def test_filters_go_to_shared_memory_as_they_were(twins, attach):
    model, eager = twins
    assert attach(model).share_memory() is model
    assert_same(model, eager)
    assert all(each.is_shared() and each.is_contiguous() for each in model.state_dict().values())


def test_a_fused_optimizer_steps_with_gradients_from_before_attach(twins, attach):
    with torch.enable_grad():
        for each in twins:
            each(X)[0].square().mean().backward()
    attach(twins[0])
    for each in twins:
        torch.optim.SGD(each.parameters(), lr=1, fused=True).step()
    torch.testing.assert_close(*[dict(each.named_parameters()) for each in twins])


@pytest.mark.filterwarnings("ignore::aotc.FallbackWarning")
def test_a_build_at_run_time_finds_filters_as_they_were_and_the_next_call_lays_them_out():
    class Summing(nn.Conv2d):
        def forward(self, x, adds=False):
            return super().forward(x) + (self.weight.view(-1).sum() if adds else 0)

    eager = Summing(WIDTH, WIDTH, 3).eval()
    model = aotc.compile(copy.deepcopy(eager), level=0)
    for _ in range(2):
        model(X)
    assert not model.weight.is_contiguous()
    torch.testing.assert_close(model(X, True), eager(X, True))
    assert aotc.stats(model)["builds"] == 2


def saved_and_loaded(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "plain", [copy.deepcopy, saved_and_loaded, lambda model: aotc.detach(model) or model]
)
def test_a_copy_or_a_detached_module_is_as_it_was(twins, attach, plain):
    model, eager = twins
    model = plain(attach(model))
    assert not is_laid_out(model)
    assert [vars(each).keys() for each in model.modules()] == [vars(each).keys() for each in eager.modules()]
    assert_same(model, eager)


@pytest.mark.filterwarnings("ignore::aotc.FallbackWarning")
@pytest.mark.parametrize("call", [lambda model: model(X[:1])[1], lambda model: model.blocks(X).view(2, -1)])
def test_python_finds_filters_as_they_were(twins, attach, call):
    model, eager = twins
    attach(model, on_miss="eager")
    torch.testing.assert_close(call(model), call(eager))
    assert_same(model, eager)
    assert not is_laid_out(model)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_load_reads_the_callers_filters_in_place(twins, built, memory_format):
    model, eager = twins
    weights = model.to(memory_format=memory_format).state_dict()
    loaded = aotc.load(key=built[1].manifest.key, weights=weights, cache_dir=built[0])
    weights["blocks.0.conv.weight"].mul_(2)
    scale_through_data(eager)
    assert_same(loaded, eager)


def test_a_load_lays_out_the_filters_that_it_copies(twins, built):
    model, eager = twins
    loaded = aotc.load(key=built[1].manifest.key, weights=model.double().state_dict(), cache_dir=built[0])
    assert_same(loaded, eager)
    assert loaded._executor.weights["@blocks.0.conv.weight"].is_contiguous(memory_format=torch.channels_last)


def test_attention_that_is_returned_is_contiguous(tmp_path):
    class Attend(nn.Module):
        def forward(self, x):
            heads = x.sin().transpose(1, 2)
            return functional.scaled_dot_product_attention(heads, heads, heads)

    model, x = Attend().eval(), torch.randn(2, 5, 3, 8)
    expected = model(x)
    plans.build(model, (x,), tmp_path, dynamic={"x": []})
    result = aotc.attach(model, cache_dir=tmp_path)(x)
    torch.testing.assert_close(result, expected)
    assert result.is_contiguous()


def test_attention_reads_a_joined_projection_in_place(tmp_path):
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(8, 24)

        def forward(self, x):
            parts = self.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind()
            return x + functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)

    model = Attend().eval()
    eager, outcome = copy.deepcopy(model), plans.build(model, (torch.randn(2, 5, 8),), tmp_path)
    first = next(
        step for step in plans.program(tmp_path, outcome).variants[0].steps if isinstance(step, Call)
    )
    assert len(first.out) == 1
    aotc.attach(model, cache_dir=tmp_path)
    for x in (torch.randn(2, 5, 8), torch.randn(1, 7, 8)):
        torch.testing.assert_close(model(x), eager(x))


def test_a_size_after_a_stride_is_a_symbol_of_its_piece(tmp_path):
    class Strided(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(2, 4, 3, stride=2)

        def forward(self, x):
            image = self.stem(x).median(1, keepdim=True).values  # a cut
            return image.flatten(2).cumsum(2)[:, :, image.shape[3] - 1 :] / image.shape[2]

    model = Strided().eval()
    eager, outcome = copy.deepcopy(model), plans.build(model, (torch.randn(2, 2, 20, 31),), tmp_path)
    program = plans.program(tmp_path, outcome)
    *_, last = (program.pieces[step.piece] for step in program.variants[0].steps if isinstance(step, Call))
    assert [type.shape for type in last.inputs.values()] == [("s0", 1, "s1", "s2")]
    aotc.attach(model, cache_dir=tmp_path)
    for x in (torch.randn(2, 2, 20, 31), torch.randn(3, 2, 9, 8), torch.randn(1, 2, 12, 17)):
        torch.testing.assert_close(model(x), eager(x))
    assert not aotc.stats(model)["fallbacks"]


def test_sizes_that_only_add_up_to_the_same_are_compiled(tmp_path):
    class Joint(nn.Module):
        """As Flux, whose positions cover its text and its image."""

        def forward(self, text, image, text_places, image_places):
            joined = torch.cat([text, image], 1) * torch.cat([text_places, image_places]).sin()
            return joined[:, text.shape[1] :].tanh()

    def call(text, image, places):
        return (
            torch.randn(2, text, 4),
            torch.randn(2, image, 4),
            *torch.randn(text + image, 4).tensor_split([places]),
        )

    model = Joint().eval()
    outcome = plans.build(model, call(5, 9, 5), tmp_path, level=1, jobs=1)
    assert all(piece.artifacts for piece in plans.program(tmp_path, outcome).pieces.values())
    aotc.attach(model, cache_dir=tmp_path)
    for tensors in (call(5, 9, 5), call(7, 20, 3)):
        torch.testing.assert_close(model(*tensors), Joint()(*tensors))
    assert not aotc.stats(model)["fallbacks"]
