"""Strings among a call's arguments and results, of which a bundle holds only digests."""

import pytest
import torch
from torch import nn

import aotc
from tests.support import plans
from tests.support.forwards import module_of
from tests.support.zoo import rand


@torch.library.custom_op("texts::times_length", mutates_args=())
def times_length(x: torch.Tensor, text: str) -> torch.Tensor:
    return x * len(text)


times_length.register_fake(lambda x, text: torch.empty_like(x))


class Labeller(nn.Module):
    def __init__(self):
        super().__init__()
        self.label, self.classes = "PRIVATE-label", ["PRIVATE-cat", "PRIVATE-dog"]

    def forward(self, x, user, extras, note="PRIVATE-default"):
        torch._assert_async(x.isfinite().all(), f"{user} sent a NaN")
        x = times_length(times_length(x, self.label), user)
        scores = {name: x[:, column] for column, name in enumerate(self.classes)}
        doubled = {key: value * 2 for key, value in extras.items()}
        return {"label": self.label, "user": user, f"level{len(note)}": x.sin(), **scores, **doubled}


def call():
    return rand(4, 6), "PRIVATE-naïve", {"PRIVATE-key": rand(3)}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return cache, plans.build(Labeller().eval(), call(), cache, dynamic={"x": [], "extras": []})


def test_no_file_of_a_bundle_holds_a_string_of_the_call_or_the_module(built):
    files = [file for file in built[0].rglob("*") if file.is_file()]
    assert files and not [file for file in files if b"PRIVATE" in file.read_bytes()]


def test_returned_strings_come_from_the_call_and_the_live_module(built):
    arguments = call()
    result = aotc.attach(Labeller().eval(), cache_dir=built[0])(*arguments)
    assert repr(result) == repr(Labeller()(*arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"user": "other"}, "user is 'other', and was built as another string"),
        ({"user": 3}, "user is 3, and was built as a string"),
        ({"extras": {"other": rand(3)}}, r"has the keys \['other'\], and was built with \[another string\]"),
        ({"extras": {"PRIVATE-key": rand(3).int()}}, r"extras\['PRIVATE-key'\] has dtype int32"),
    ],
)
def test_another_string_is_named(change, message, built):
    module, arguments = aotc.attach(Labeller().eval(), cache_dir=built[0]), call()
    module(*arguments)
    with pytest.raises(aotc.InputMismatch, match=message):
        module(**dict(zip(("x", "user", "extras"), arguments, strict=True)) | change)


def test_a_module_with_no_source_says_that_it_lacks_its_strings(built):
    loaded = aotc.load(key=built[1].manifest.key, cache_dir=built[0], weights={})
    with pytest.raises(aotc.Error, match="passes on a string of its own"):
        loaded(*call())


def test_a_forward_that_makes_a_string_from_data_is_not_compiled(tmp_path):
    module = module_of(lambda self, x: (torch.sin(x), self.token[:4].upper()), token="hunter-two")
    with pytest.raises(aotc.BuildError, match="a string that it makes from data"):
        plans.build(module, (rand(4, 6),), tmp_path, dynamic={"x": []})
