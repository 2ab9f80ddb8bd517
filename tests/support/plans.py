"""Reads back what a build made of a module."""

import itertools

import aotc
from aotc.cache.manifest import read_program
from aotc.compiler.cut_kinds import LAYOUT, SIZE, VIEW
from aotc.ir.plan import Branch, Call, Op
from cache_store import Store


def build(module, examples, cache, level=0, **options):
    """The outcome of one build."""
    return aotc.build(module, examples, cache_dir=cache, level=level, **options).builds[0].outcome


def program(cache, outcome, name="forward"):
    return read_program(Store(cache), outcome.manifest, 0, name)


def places(outcome):
    """The paths that each program serves."""
    return sorted(part["at"] for part in outcome.manifest.identity.given["parts"].values())


def counts(steps):
    """The pieces and the cuts in `steps`. Ops side by side, with no piece between, are one cut."""
    kept = [step for step in steps if not (isinstance(step, Op) and step.cut in (LAYOUT, SIZE, VIEW))]
    pieces = sum(isinstance(step, Call) for step in kept)
    cuts = sum(kind is Op for kind, _ in itertools.groupby(map(type, kept)))
    sides = [counts(steps[-1].then), counts(steps[-1].otherwise)] if isinstance(steps[-1], Branch) else []
    return pieces + sum(side[0] for side in sides), cuts + sum(side[1] for side in sides)
