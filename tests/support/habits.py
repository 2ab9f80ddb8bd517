"""Forwards with an `assert`, which pytest would rewrite in a test file."""


def asserts_a_float(self, x):
    assert x.max().item() < 2
    return x * 2


def asserts_a_count(self, x):
    assert (x > 2).sum().item() == 0, "too large"
    return x * 2


def asserts_a_size(self, x):
    assert x.shape[0] % 2 == 0
    return x * 2
