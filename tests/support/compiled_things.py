"""Small modules and functions for `aotc.compile`, which a second process can import."""

import torch
from torch import nn

import aotc


def rand(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_same(compiled, eager, *args, **kwargs):
    torch.testing.assert_close(compiled(*args, **kwargs), eager(*args, **kwargs))


def served(thing):
    """How many calls ran compiled, how many fell back, and how many builds there were."""
    stats = aotc.stats(thing)
    return sum(stats["calls"].values()), sum(stats["fallbacks"].values()), stats["builds"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 3)

    def forward(self, x, bias=None):
        scores = self.head(self.body(x))
        return scores if bias is None else scores + bias

    def embed(self, x):
        return self.body(x) * 2


class Noisy(Net):
    """Its own forward stays in Python."""

    def forward(self, x):
        print("called")
        return super().forward(x)


@aotc.compile(level=0)
def swish(x, gain=2.0):
    return x * (gain * x).sigmoid()


@aotc.compile(level=0)
def predict(model, x):
    return model(x).softmax(-1)


@aotc.compile(level=0)
def report(model, x):
    print("called")
    return model.head(model.embed(x)).softmax(-1)


@aotc.compile(level=0)
class Decorated(Net):
    @aotc.compile(level=0)
    def score(self, x):
        return (x @ self.body[0].weight.T).logsumexp(-1)
