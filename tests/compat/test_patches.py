import sys
import types

import pytest

from aotc.compat.patches import Patch, around, given, install, patched, returning, value
from aotc.errors import BuildError


@pytest.fixture
def library(monkeypatch):
    class Base:
        def inherited(self):
            return "inherited"

    class Shape(Base):
        @staticmethod
        def double(x):
            return 2 * x

        @classmethod
        def name(cls):
            return cls.__name__

    module = types.ModuleType("shapes")
    vars(module).update(__version__="2.4.0+cpu", Base=Base, Shape=Shape, limit=1, table={"a": 1})
    monkeypatch.setitem(sys.modules, "shapes", module)
    return module


def test_each_kind_of_target_is_replaced_and_then_put_back_as_it_was(library):
    def noted(calls, original, *args):
        calls.append(args)
        return original(*args)

    shape, calls, before = library.Shape(), [], dict(vars(library.Shape))
    patches = [
        Patch("shapes:Shape.double", "", around(noted)),
        Patch("shapes:Shape.name", "", around(noted)),
        Patch("shapes:Shape.inherited", "", returning("patched")),
        Patch("shapes:limit", "", given),
        Patch("shapes:table", "", value(5), key="a"),
    ]
    with pytest.raises(KeyError), patched(patches, calls):
        assert (shape.double(3), shape.name(), shape.inherited()) == (6, "Shape", "patched")
        assert calls == [(3,), (library.Shape,)] and library.limit is calls and library.table == {"a": 5}
        assert library.Base().inherited() == "inherited"
        raise KeyError
    assert dict(vars(library.Shape)) == before and (library.limit, library.table) == (1, {"a": 1})


@pytest.mark.parametrize(
    ("patch", "named"),
    [
        (Patch("shapes:gone", "", value(0)), "shapes.gone"),
        (Patch("shapes:Gone.double", "", value(0)), "shapes.Gone.double"),
        (Patch("shapes.gone:limit", "", value(0)), "shapes.gone.limit"),
        (Patch("shapes:table", "", value(0), key="b"), r"shapes.table\[b\]"),
        (Patch("shapes:gone", "", value(0), other_names=("also_gone",)), "shapes.gone"),
        (Patch("shapes:gone", "", value(0), since="2.4"), "shapes.gone"),
    ],
)
def test_a_target_that_has_gone_is_an_error_and_leaves_nothing_changed(library, patch, named):
    patches = [Patch("shapes:limit", "", value(2)), patch]
    with pytest.raises(BuildError, match=rf"shapes 2.4.0\+cpu has no {named}, which"), patched(patches):
        pass
    assert library.limit == 1 and library.table == {"a": 1} and not hasattr(library, "gone")


def test_a_record_says_how_releases_differ(library):
    install([Patch("shapes:later", "", value(0), since="2.10")])
    install([Patch("shapes:bound", "", value(7), other_names=("limit",))])
    assert library.limit == 7 and not {"later", "bound"} & vars(library).keys()
