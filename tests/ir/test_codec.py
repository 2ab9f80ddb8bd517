import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aotc import CorruptArtifact
from aotc.ir import codec, plan
from aotc.ir.specs.kernels import StoredKernel
from aotc.ir.specs.programs import BackboneSpec, ModuleSpec
from aotc.ir.specs.stored import StoredSpec
from tests.support.bundles import layered_program


def tuples(items):
    return st.lists(items, max_size=3).map(tuple)


def named(values):
    return st.dictionaries(NAMES, values, max_size=2)


# `is` and `items` are words of the encoding itself.
NAMES = st.sampled_from(["is", "items", "map", "x", ""]) | st.text(max_size=4)
SCALARS = st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | NAMES
EXPRS = st.recursive(SCALARS, lambda inner: st.tuples(st.just("add"), inner, inner), max_leaves=3)
TYPES = st.builds(plan.TensorType, tuples(EXPRS), NAMES, st.booleans())
ARGS = st.recursive(
    st.none() | SCALARS | st.builds(plan.Ref, NAMES) | st.builds(plan.Sym, EXPRS) | st.builds(plan.Const),
    lambda inner: tuples(inner) | st.builds(plan.Tree, NAMES, tuples(inner), tuples(NAMES | st.integers())),
    max_leaves=4,
)
CUTS = st.none() | st.builds(plan.Cut, NAMES, st.booleans(), st.booleans())
OPS = st.builds(
    plan.Op, NAMES, tuples(ARGS), tuples(st.none() | NAMES), named(ARGS), st.booleans(), NAMES, CUTS
)
STEPS = st.recursive(
    OPS | st.builds(plan.Call, NAMES, tuples(NAMES), tuples(NAMES)) | st.builds(plan.Return, ARGS),
    lambda inner: st.builds(plan.Branch, EXPRS, tuples(inner), tuples(inner)),
    max_leaves=3,
)
SOURCES = st.recursive(
    NAMES, lambda inner: st.builds(plan.Merge, st.just("cat"), st.integers(), tuples(inner)), max_leaves=3
)
SLICES = tuples(st.tuples(st.integers(), st.integers(), st.integers()))
ARTIFACTS = tuples(st.builds(plan.Artifact, NAMES, named(st.integers()), tuples(EXPRS)))
PROGRAMS = st.builds(
    plan.Program,
    variants=tuples(st.builds(plan.Variant, named(ARGS), named(TYPES), tuples(EXPRS), tuples(STEPS))),
    weights=named(st.builds(plan.Weight, NAMES, TYPES, tuples(SOURCES), SLICES, st.booleans())),
    setup=tuples(OPS),
    pieces=named(st.builds(plan.Piece, named(TYPES), tuples(OPS), tuples(NAMES), tuples(NAMES), ARTIFACTS)),
    constants=st.none() | NAMES,
    kernels=named(st.builds(StoredKernel, NAMES, st.integers(), st.integers())),
    spec=st.builds(
        BackboneSpec, layers=tuples(st.builds(StoredSpec, NAMES, named(SCALARS | tuples(SCALARS))))
    )
    | st.builds(ModuleSpec, tuples(NAMES), named(ARGS)),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(PROGRAMS)
def test_a_program_survives_a_round_trip(program):
    # By repr, since 1, 1.0 and True are equal but do not give the same tensor.
    assert repr(codec.loads(codec.dumps(program), plan.Program)) == repr(program)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"is":"Call"', b'"is":"Popen"'),
        (b'"dtype":"float32"', b'"dtype":7'),
        (b'"op":', b'"po":'),
        (b"}", b""),
    ],
)
def test_a_plan_that_is_not_in_the_vocabulary_is_damage(old, new):
    data = codec.dumps(layered_program("a.so", 1))
    with pytest.raises(CorruptArtifact):
        codec.loads(data.replace(old, new), plan.Program)
