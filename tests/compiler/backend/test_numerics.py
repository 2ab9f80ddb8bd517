"""What Inductor gets wrong at its defaults, and random graphs, on values that a build never tries."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aotc
from tests.support.gpu import build_for_gpu, need_gpu

pytestmark = pytest.mark.compiled

NAN, INF = float("nan"), float("inf")
AWKWARD = [
    0.0,
    -0.0,
    1.0,
    -0.5,
    2.08,
    89.0,
    -88.9,
    1e-9,
    -1e-9,
    7e4,
    1.7e9,
    3e22,
    INF,
    -INF,
    NAN,
    0.1,
    -7.0,
    2.5,
]


def normal(x):
    return torch.arange(x.numel(), device=x.device).view(x.shape).sin()


def padded_product(x):
    image = F.gelu(normal(x.new_empty(1, 50, 50, 8)).add(x[0, 2]).permute(0, 3, 1, 2))
    return F.pad(image, (0, 0, 0, 0, 0, 42), value=2.0) @ F.pad(image.permute(3, 2, 1, 0), (0, 0, 0, 42))


def attention_on_another_axis(x):
    q = normal(x).view(-1, 2, 3, 3)
    return (q @ q.flip(2).transpose(-2, -1) / 4.0).softmax(2) @ q


KNOWN = {
    "floor division": lambda x: x // 0.1,
    "floor division by its other name": lambda x: torch.div(x, 0.1, rounding_mode="floor"),
    "remainder": lambda x: x % 7.0,
    "times zero": lambda x: x * 0,
    "plus zero": lambda x: 1 / (x.ceil() + torch.zeros_like(x)),
    "a cast and back": lambda x: x.half().float(),
    "overflow in 16 bits": lambda x: (x.half() * 1000).isinf(),
    "rounding in 16 bits": lambda x: (x.nan_to_num().clamp(-99, 99).bfloat16() * 10.1).long(),
    "cumsum to another dtype": lambda x: x.new_full((len(x), 6), 2.5).cumsum(1, dtype=torch.int64),
    "a flipped repeat": lambda x: (x.t() * 3).flatten().repeat_interleave(3).flip(0),
    "large deviations": lambda x: (normal(x) * 1e25).std(1),
    "small deviations": lambda x: (normal(x) * 1e-25).std(1),
    "sinh": torch.sinh,
    "acosh": torch.acosh,
    "expm1": torch.expm1,
    "elu": F.elu,
    "least byte": lambda x: (normal(x) * 9 + 20).to(torch.uint8).amin(1),
    "32-bit wrap-around": lambda x: (normal(x).gt(0).int() + 2**31 - 1).long(),
    "a count cast to 8 bits": lambda x: torch.arange(300, device=x.device).to(torch.int8).long(),
    "a count cast to 16 bits": lambda x: torch.arange(300, device=x.device).bfloat16().long(),
    "a large multiple of a count": lambda x: torch.arange(11, device=x.device) * 10**9,
}
SUMS = {"softmax on another axis": attention_on_another_axis, "a padded product": padded_product}

# Each of these has one right answer, so any chain of them has too.
EXACT = [
    lambda x, y: x + y,
    lambda x, y: x - y * 3,
    lambda x, y: x * 0 + y,
    lambda x, y: x * x,
    lambda x, y: torch.where(x > y, x, -y),
    lambda x, y: x.maximum(y),
    lambda x, y: x.half().to(x.dtype),
    lambda x, y: (x.bfloat16() * y.bfloat16()).float(),
    lambda x, y: x.floor() + y.round(),
    lambda x, y: x.clamp(-2, 90),
    lambda x, y: x.nan_to_num(1.5, 9, -9).clamp(-1e4, 1e4).int().mul(77777).remainder(13).float(),
    lambda x, y: x.flip(0),
    lambda x, y: x.roll(5, 1),
    lambda x, y: x.t().flatten().flip(0).view(x.shape),
    lambda x, y: torch.cat([x[:, 7:], y[:, :7]], 1),
    lambda x, y: F.pad(x[:, 3::2], (4, 6), value=0.5),
    lambda x, y: x.view(-1, 3, 6).transpose(1, 2).flatten(1),
    lambda x, y: x[:, :9].repeat_interleave(2, 1),
    lambda x, y: x - y.nan_to_num(0, 0, 0).amax(1, keepdim=True),
    lambda x, y: x.masked_fill(y.isnan() | (y < 0), -1),
    lambda x, y: x + y.argmax(1, keepdim=True),
    lambda x, y: x * (y > 0).cumsum(1),
    lambda x, y: x.triu(2),
]


def random_graph(seed):
    choose = random.Random(seed)
    steps = [(choose.choice(EXACT), choose.randrange(number + 1)) for number in range(choose.randint(3, 6))]

    def graph(x):
        made = [x]
        for step, earlier in steps:
            made.append(step(made[-1], made[earlier]))
        return made[-1]

    return graph


RANDOM = {f"seed {seed}": random_graph(seed) for seed in range(16)}


class All(nn.Module):
    def __init__(self):
        super().__init__()
        self.functions = [*KNOWN.values(), *SUMS.values(), *RANDOM.values()]

    def forward(self, x):
        return [function(x) for function in self.functions]


def awkward(rows):
    """The first row has every awkward value, the second none, and the others some."""
    generator = torch.Generator().manual_seed(rows)
    x, special = torch.randn(rows, 18, generator=generator) * 3, torch.tensor(AWKWARD)
    x[2:] = x[2:].where(torch.rand(x[2:].shape, generator=generator) > 0.2, special)
    x[0] = special
    return x


def check(module, device):
    tolerances = [(1e-4, 0)] * len(KNOWN) + [(1e-4, 1e-3)] * len(SUMS) + [(0, 0)] * len(RANDOM)
    wrong = []
    for rows in (1, 3, 21):
        x = awkward(rows).to(device)
        for name, (rtol, atol), got, expected in zip(
            [*KNOWN, *SUMS, *RANDOM], tolerances, module(x), All()(x), strict=True
        ):
            rtol = rtol if expected.is_floating_point() else 0
            try:
                torch.testing.assert_close(got, expected, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError as error:
                wrong.append(f"{name}, {rows} rows: {error}")
    assert not wrong, "\n".join(wrong)
    assert sum(aotc.stats(module)["calls"].values()) == 3


@torch.no_grad()
def test_compiled_code_equals_eager_with_no_second_attempt(tmp_path):
    result = aotc.build(All().eval(), (awkward(4),), level=1, target="cpu", cache_dir=tmp_path)
    check(aotc.attach(All().eval(), cache_dir=tmp_path), "cpu")
    report = result.builds[0].outcome.manifest.report
    assert list(report["checks"].values()) == [{"how": "run"}] * result.compiled and not report["rejected"]


@pytest.mark.gpu
@torch.no_grad()
def test_compiled_code_equals_eager_on_a_gpu(gpu_cache):
    # No other builder can check this code: torch's variance overflows on a GPU, and not on a CPU.
    need_gpu()
    build_for_gpu(All().eval(), gpu_cache, (awkward(4),), level=1)
    check(aotc.attach(All().eval(), cache_dir=gpu_cache, device="cuda"), "cuda")
