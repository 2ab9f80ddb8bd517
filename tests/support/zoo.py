"""Small modules with cuts, branches and containers, each with its example and the calls to try."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


def rand(*shape):
    return torch.randn(*shape)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.scale = nn.Linear(6, 6), nn.Linear(6, 6), 2.0

    def forward(self, x):
        hidden = self.first(x).relu()
        return self.second(hidden * hidden.abs().max().item()) * self.scale


class TwoReads(nn.Module):
    def forward(self, x, counts):
        hidden = x.sin()
        count = int(counts.sum())
        shifted = hidden.cos()
        peak = float(shifted.max())
        return hidden[:count].exp(), hidden * count, shifted / (peak + 1.5)


class Sized(nn.Module):
    def forward(self, x, count):
        n = count.item()
        if n < 0:
            return x * n, n
        return x.new_ones(n, 6) + x.sum(0), n


class Masked(nn.Module):
    def forward(self, x):
        rows = x[x[:, 0] > 0]
        return (rows * 2).sum(0), (x > 1).nonzero()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.one_sided = nn.Linear(6, 6)

    def forward(self, x, t):
        y = x.exp()
        if (t > 0).any():
            if t.max().item() == 3:
                y = y * 2
            return self.one_sided(y).sin()
        return y.cos(), y


class SizeBranch(nn.Module):
    def forward(self, x):
        return x.sin() if x.shape[0] > 8 else x.squeeze().cos()


class Ragged(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(6, 18), nn.Linear(6, 6)

    def forward(self, x, lengths):
        parts = [part[None].chunk(3, -1) for part in self.qkv(x).split(lengths.tolist())]
        return self.out(torch.cat([F.scaled_dot_product_attention(*qkv)[0] for qkv in parts]))


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(6))

    def forward(self, x, y):
        early = y.t()
        x[:, :2].mul_(2)
        self.total += x.sum(0)
        own = x.sin()
        own[0] = torch.tensor(1.0)
        return own + early.t() + self.total


class Pair(NamedTuple):
    left: torch.Tensor
    right: list


@dataclass
class Box:
    value: torch.Tensor
    extra: dict = field(default_factory=dict)


class Nested(nn.Module):
    def forward(self, box, pair, bias=None, *, gain=1.5, mode="add"):
        total = box.value * gain + pair.left + pair.right[0] * box.extra["k"]
        total = total if bias is None else total + bias
        return Box(total, {"mode": mode, "pair": Pair(total.sin(), [None, total.shape[0]])})


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("shift", torch.arange(6.0), persistent=False)

    def forward(self, ids):
        return self.head(
            self.table(ids).tanh() + self.shift + torch.tensor([1.0, 0, 2, 0, 3, 0], device=ids.device)
        )


def convolutional():
    layers = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 5))
    net[1].running_mean.normal_()
    return net


def layouts(rows):
    """One shape in each layout that compiled code would misread."""
    return [
        rand(rows, 6),
        rand(6, rows).t(),
        rand(rows, 12)[:, ::2],
        rand(1, 6).expand(rows, 6),
        rand(rows * 6 + 1)[1:].view(rows, 6),
    ]


def ints(*values):
    return torch.tensor(values)


def nested(rows):
    return Box(rand(rows, 6), {"k": 3}), Pair(rand(rows, 6), [rand(rows, 6)])


def twice(tensor):
    return tensor, tensor


@dataclass
class Case:
    """`counts` are the pieces and the cuts in the variant that serves the first example."""

    make: object
    examples: object
    calls: object
    counts: tuple

    def module(self):
        torch.manual_seed(0)
        return self.make().eval()


CASES = {
    "factor": Case(
        Scaled, lambda: (rand(4, 6),), lambda: [(x,) for n in (1, 2, 4, 37) for x in layouts(n)], (2, 1)
    ),
    "two reads": Case(
        TwoReads,
        lambda: (rand(7, 6), ints(1, 2)),
        lambda: [(rand(n, 6), ints(k, 0, 0)) for n in (1, 9) for k in (0, 1, 5, 20, -2)],
        (2, 1),
    ),
    "size": Case(
        Sized,
        lambda: (rand(3, 6), torch.tensor(2)),
        lambda: [(rand(5, 6), torch.tensor(k)) for k in (-3, 0, 1, 9)],
        (2, 3),
    ),
    "mask": Case(
        Masked,
        lambda: (rand(7, 6),),
        lambda: [(rand(9, 6),), (-rand(4, 6).abs(),), (rand(1, 6).abs(),)],
        (2, 1),
    ),
    "branches": Case(
        Branches,
        lambda: (rand(7, 6), ints(1, 2)),
        lambda: [(rand(5, 6), t) for t in (ints(1, 2), ints(3, 0, 0), ints(-1, -2), ints(0))],
        (5, 2),
    ),
    "size branch": Case(
        SizeBranch, lambda: (rand(4, 6),), lambda: [(rand(n, 6),) for n in (1, 2, 8, 9, 50)], (1, 0)
    ),
    "ragged": Case(
        Ragged,
        lambda: (rand(9, 6), ints(2, 3, 4)),
        lambda: [(rand(12, 6), ints(5, 1, 6)), (rand(7, 6), ints(2, 2, 3))],
        (2, 1),
    ),
    "in place": Case(
        InPlace,
        lambda: (rand(4, 6), rand(4, 6)),
        lambda: [(rand(3, 6), rand(3, 6)), twice(rand(5, 6)), (rand(6, 4).t(), rand(4, 6))],
        (2, 2),
    ),
    "nested": Case(
        Nested,
        lambda: [nested(4), (*nested(4), rand(4, 6))],
        lambda: [nested(1), nested(5), (*nested(3), rand(3, 6))],
        (1, 1),
    ),
    "lookup": Case(Lookup, lambda: (ints(1, 2, 3),), lambda: [(ints(10),), (ints(0, 5, 5, 7),)], (1, 1)),
    "transformer": Case(
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        lambda: [(rand(2, 5, 8),), (rand(3, 7, 8),)],
        lambda: [(rand(b, s, 8),) for b, s in ((1, 1), (1, 6), (4, 1), (4, 9))],
        (2, 1),
    ),
    "convolutional": Case(
        convolutional,
        lambda: (rand(1, 3, 8, 8),),
        lambda: [(rand(1, 3, 8, 8),), (rand(5, 3, 8, 8).to(memory_format=torch.channels_last),)],
        (1, 0),
    ),
}


def flat(value):
    """`value` as a structure that `assert_close` can compare, with the class of each container."""
    if isinstance(value, Box):
        return {"Box": flat(vars(value))}
    if isinstance(value, dict):
        return {key: flat(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return {type(value).__name__: [flat(item) for item in value]}
    return {value: 0} if isinstance(value, str) else value


@torch.no_grad()
def compare(case, served, eager, move=lambda call: call):
    """Makes each call of both, and compares the results and what became of the arguments."""
    torch.manual_seed(1)
    ours = [move(call) for call in case.calls()]
    torch.manual_seed(1)
    theirs = [move(call) for call in case.calls()]
    results = [served(*call) for call in ours]
    expected = [eager(*call) for call in theirs]
    torch.testing.assert_close(flat((results, ours)), flat((expected, theirs)), atol=1e-4, rtol=1e-4)
    return len(results)
