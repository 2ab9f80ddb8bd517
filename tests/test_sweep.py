"""The table that scripts/sweep writes into the manual."""

import runpy

from tests.support import decoders, hybrids, passes
from tests.support.processes import ROOT

TABLE = runpy.run_path(str(ROOT / "scripts" / "sweep" / "table.py"))
PAGE = (ROOT / "docs" / "families.md").read_text()
MATCHES, read_results, with_results = TABLE["MATCHES"], TABLE["read_results"], TABLE["with_results"]


def test_a_partial_run_changes_only_its_own_types():
    before = with_results(PAGE, {"one": MATCHES, "two": "refused: why"})
    after = with_results(before, {"two": MATCHES})
    assert read_results(after) == read_results(PAGE) | {"one": MATCHES, "two": MATCHES}
    assert "refused: why" not in after and with_results(PAGE, {}) == PAGE


def test_refusals_with_one_cause_share_a_row():
    said = "a (b) cannot be served: {} in model.layers.{}.mlp | mixes tokens ({})"
    causes = {TABLE["cause"](said.format(name, layer, name)) for layer, name in enumerate(["AbMLP", "CdMoe"])}
    assert causes == {"a layer / mixes tokens"}


def test_the_table_calls_no_tested_architecture_refused():
    results, tested = read_results(PAGE), [*decoders.SETTINGS, *passes.EXPERTS, *hybrids.HYBRIDS]
    assert {results.get(kind, MATCHES) for kind in tested} == {MATCHES}
