"""Each kind of cut and branch against eager, in a new process with no compiler."""

import pytest

from tests.support import plans
from tests.support.processes import run_without_compiler
from tests.support.zoo import CASES

# -O1 compiles every variant of each, so the rest are checked at -O0 alone.
COMPILED = ["factor", "mask", "in place", "convolutional", "transformer", "ragged"]
COMPARE = """
    import traceback
    from tests.support.zoo import CASES, compare
    result = {}
    for name in given["names"]:
        case, cache = CASES[name], f"{given['root']}/{name}"
        try:
            attached = aotc.attach(case.module(), cache_dir=cache)
            calls = compare(case, attached, case.module())
            weights = case.module().state_dict() | dict(case.module().named_buffers())
            loaded = aotc.load(key=given["keys"][name], cache_dir=cache, weights=weights)
            compare(case, loaded, case.module())
            result[name] = {"calls": calls, "stats": aotc.stats(attached)}
        except Exception:
            result[name] = {"error": traceback.format_exc()}
"""


def build_and_compare(root, names, level):
    outcomes = {n: plans.build(CASES[n].module(), CASES[n].examples(), root / n, level) for n in names}
    keys = {name: outcome.manifest.key for name, outcome in outcomes.items()}
    return root, outcomes, run_without_compiler(COMPARE, {"root": root, "names": names, "keys": keys})


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    return build_and_compare(tmp_path_factory.mktemp("O0"), list(CASES), 0)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return build_and_compare(tmp_path_factory.mktemp("O1"), COMPILED, 1)


def assert_served(result):
    assert "error" not in result, result["error"]
    assert sum(result["stats"]["calls"].values()) == result["calls"]
    assert all("empty tensor" in reason for reason in result["stats"]["fallbacks"])


@pytest.mark.parametrize("name", CASES)
def test_results_equal_eagers(name, interpreted):
    assert_served(interpreted[2][name])


@pytest.mark.parametrize("name", CASES)
def test_pieces_and_cuts_are_as_few_as_they_should_be(name, interpreted):
    root, outcomes, _ = interpreted
    assert plans.places(outcomes[name]) == [[""]]
    assert plans.counts(plans.program(root / name, outcomes[name]).variants[0].steps) == CASES[name].counts


@pytest.mark.compiled
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_results_equal_eagers(name, compiled):
    assert compiled[1][name].compiled > 0
    assert_served(compiled[2][name])
