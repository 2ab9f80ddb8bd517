"""The reader of plan format 1, as data. The other tests here run what it gives."""

import enum
import json
import random
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from aotc import CorruptArtifact
from aotc.cache import format_1
from aotc.cache.lookup import Difference
from aotc.cache.manifest import parse_manifest
from aotc.compiler import cut_kinds
from aotc.ir import codec
from aotc.ir.plan import Cut, Op, Program, walk
from aotc.ir.specs.kernels import StoredKernel, kernel_key
from aotc.modules.facts import changed_facts
from aotc.modules.watch import Watch
from cache_store import Store

PINNED = Path(__file__).parent / "1"
DAMAGE = [None, True, -1, 1 << 2000, 0.5, "", "x", [], [[]], {}, {"is": "Op"}]


@pytest.fixture(scope="module")
def documents():
    """Every program that the release wrote, as JSON data."""
    with tarfile.open(PINNED / "families" / "bundles.tar.gz") as archive:
        return [json.load(archive.extractfile(each)) for each in archive if "/rank_" in each.name]


def read(document):
    return codec.loads(format_1.upgrade_program(json.dumps(document).encode(), "old.json"), Program)


def as_map(items):
    return {"is": "map", "items": list(items.items())}


def damaged(document, draw):
    """A copy with one value replaced or taken out. Those near the top are the likeliest."""
    copy = node = json.loads(json.dumps(document))
    while True:
        key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key]) or draw.random() < 0.2:
            break
        node = node[key]
    if draw.random() < 0.2:
        del node[key]
    else:
        node[key] = draw.choice(DAMAGE)
    return copy


def test_each_cut_gets_the_kind_that_the_compiler_gives_it_today(documents):
    kinds = {cut.text: cut for cut in vars(cut_kinds).values() if isinstance(cut, Cut)}
    steps = [step for each in documents for variant in read(each).variants for step in walk(variant.steps)]
    known = {step.cut for step in steps if isinstance(step, Op) and step.cut.text in kinds}
    assert len(known) > 3 and known <= set(kinds.values())


# The names that the release gave to the kernels of two sites, less `prefill-`, `decode-` or `split_decode-`.
SITES = {
    "81bb44deac73": {},
    "53587f0afc20": {"window": 16, "softcap": 50, "sinks": True},
}


def gpu_backbone():
    plain = {"heads": 4, "kv_heads": 2, "head_dim": 32, "value_dim": 32, "dtype": "bfloat16", "scale": 0.25}
    sites = [{"is": "Site", **plain, **more} for more in SITES.values()]
    meta = {"vocab_size": 9, "max_model_len": 64, "limit_reason": None, "hidden_size": 8, "sites": sites}
    names = [f"{kernel}-{name}" for name in SITES for kernel in ("prefill", "decode", "split_decode")]
    kernels = as_map({name: f"{name}.so" for name in names})
    return {"is": "Program", "variants": [], "kernels": kernels, "meta": as_map(meta)}


def test_gpu_kernels_get_todays_names_and_their_convention():
    program = read(gpu_backbone())
    assert program.kernels == {
        kernel_key(kernel, layer): StoredKernel(f"{kernel}-{name}.so", convention=1, page_size=64)
        for layer, name in zip(program.spec.layers, SITES, strict=True)
        for kernel in ("prefill", "decode", "split_decode")
    }


def test_a_damaged_program_is_read_or_called_corrupt(documents):
    draw, refused = random.Random(0), 0
    # Less their steps but the first few, which leaves more of the damage to what is peculiar to the format.
    for document in [*documents, gpu_backbone()]:
        variants = [{**variant, "steps": variant["steps"][:3]} for variant in document["variants"][:1]]
        short = {
            name: value for name, value in document.items() if name not in ("pieces", "weights", "setup")
        }
        for _ in range(40):
            try:
                read(damaged(short | {"variants": variants}, draw))
            except CorruptArtifact:
                refused += 1
    assert refused > 20 * len(documents)


def test_a_damaged_manifest_is_read_or_called_corrupt():
    draw, refused = random.Random(0), 0
    for stored in Store(PINNED / "cache").scan()[0]:
        for _ in range(300):
            try:
                parse_manifest(replace(stored, meta=damaged(stored.meta, draw) | {"format": 1}))
            except CorruptArtifact:
                refused += 1
    assert refused > 100


class Mode(enum.Enum):
    FAST = 1


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.mode, self.act, self.sizes = np.sqrt(4.0), Mode.FAST, torch.tanh, (1, 2)
        self.gains, self.table = {"it is so": 2.0}, [torch.zeros(2)]
        self.first = self.second = torch.nn.ReLU()
        self._width = 3

    @property
    def width(self):
        return self._width


# Each fact as the release wrote it, and a change that makes it false.
FACTS = {
    "self.scale": (2.0, lambda m: setattr(m, "scale", 3.0)),
    "self.mode": ("Mode.FAST", lambda m: setattr(m, "mode", None)),
    "self.act": ("_VariableFunctionsClass.tanh", lambda m: setattr(m, "act", torch.relu)),
    "self.sizes": ([1, 2], lambda m: setattr(m, "sizes", (1, 2.0))),
    "self.width": (3, lambda m: setattr(m, "_width", 4)),
    "self.gains['it is so']": (2.0, lambda m: m.gains.clear()),
    "type(self.first)": ("ReLU", lambda m: setattr(m, "first", torch.nn.Tanh())),
    "type(self.extra)": ("not set", lambda m: setattr(m, "extra", 1)),
    "self.second is self.first": (True, lambda m: setattr(m, "second", torch.nn.ReLU())),
    "content(self.table[0])": ("float32[2] with content af5570f5a1810b7a", lambda m: m.table[0].add_(1)),
}


def upgraded(facts):
    identity = {"kind": "module", "given": {"parts": {"forward": {"at": [""], "facts": facts}}}}
    return format_1.upgrade_manifest({"identity": identity})["identity"]["given"]["parts"]["forward"]["facts"]


@pytest.mark.parametrize("fact", FACTS)
def test_a_fact_holds_until_the_module_changes_and_a_watch_sees_that(fact):
    built, change = FACTS[fact]
    module, watch, facts = Holder(), Watch(), upgraded({fact: built})
    assert not list(changed_facts(module, "", facts, watch))
    unchanged = watch.checker()
    assert unchanged()
    change(module)
    assert not unchanged()
    assert len(list(changed_facts(module, "", facts, Watch()))) == 1


def test_an_enum_whose_member_was_not_recorded_is_a_miss():
    facts = {"type(self.mode)": "Mode"}
    (difference,) = changed_facts(Holder(), "", upgraded(facts), Watch())
    assert difference == Difference("self.mode", "Mode", "Mode.FAST")
    for member in ({"self.mode": "Mode.FAST"}, {"self.mode.value": 1}):
        assert not list(changed_facts(Holder(), "", upgraded(facts | member), Watch()))


@pytest.mark.parametrize(
    "fact", ["self.", "1 + 2", "type()", "self.a[self]", "self.a[[]]", "open('x')", "\0"]
)
def test_what_is_no_fact_is_damage(fact):
    with pytest.raises(CorruptArtifact, match="not a fact"):
        list(changed_facts(Holder(), "", upgraded({fact: 1}), Watch()))
