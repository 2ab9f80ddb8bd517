"""No import circles. The contracts in pyproject.toml cover folders, and this covers modules."""

import pytest

grimp = pytest.importorskip("grimp")


def test_no_module_imports_itself_through_others():
    # grimp counts imports inside functions.
    graph = grimp.build_graph("aotc", "cache_store", exclude_type_checking_imports=True, cache_dir=None)
    circles = [
        (module, *chain)
        for module in sorted(graph.modules)
        for imported in graph.find_modules_directly_imported_by(module) - {module}
        if (chain := graph.find_shortest_chain(imported, module))
    ]
    assert circles == []
