"""Only compat modules patch a library or use its private names."""

import ast

import pytest

from aotc.compiler.backend.jobs import NOT_IN_WORKERS
from tests.support.sources import (
    LIBRARIES,
    calls,
    dotted,
    imports,
    is_compat,
    is_private,
    library_names,
    nodes,
    private_attributes,
    sources,
)

# Each of these is one file, so it lists what it replaces in transformers itself.
DECLARE_PATCHES = ("aotc.layers.", "aotc.quant.", "aotc.vision.", "aotc.frontend.families.")


def offences(module, tree):
    names, found = library_names(tree), []
    ours = {name for _, name, meaning in imports(tree) if meaning.startswith("aotc.")}
    for name, _, _ in imports(tree):
        parts = name.split(".")
        is_hidden = parts[0] in LIBRARIES and any(map(is_private, parts))
        if is_hidden and not is_compat(module):
            found.append(f"imports {name}")
    if not is_compat(module):
        found += [f"uses {ast.unparse(node)}" for node, _ in private_attributes(tree)]
    for node in nodes(tree):
        # The settings of torch's backends are public.
        if (changed := dotted(changed_by(node), names)) and not changed.startswith("torch.backends"):
            found.append(f"changes {changed} without a Patch")
        if is_mock(node) and ast.unparse(node.args[0]) not in ours:
            found.append("uses mock.patch, where a Patch is needed")
        if calls(node, "Patch") and not (is_compat(module) or module.startswith(DECLARE_PATCHES)):
            found.append("has a Patch")
        if calls(node, "Patch") and (function := enclosing(tree, node)):
            found.append(f"has a Patch inside {function}, where no test finds it")
    return [f"{module} {each}" for each in found]


def changed_by(node):
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node.value
    if calls(node, "setattr", "delattr"):
        return node.args[0]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "patch":
        return node.func.value
    return None


def is_mock(node):
    function = getattr(node, "func", None)
    is_named = getattr(function, "attr", None) in ("patch", "object", "multiple", "dict") or calls(
        node, "patch"
    )
    return is_named and ast.unparse(function).removeprefix("mock.").startswith("patch")


def enclosing(tree, call):
    """The function that holds `call`, unless it is one that returns patches for a table."""
    for node in nodes(tree):
        if isinstance(node, ast.FunctionDef) and node.lineno <= call.lineno <= node.end_lineno:
            return None if "Patch" in ast.unparse(node.returns) else node.name
    return None


def test_private_names_and_patches_are_in_compat_modules():
    assert [each for module, tree in sources().items() for each in offences(module, tree)] == []


@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("aotc.runtime.a", "from torch._dynamo import guards"),
        ("aotc.runtime.a", "def f():\n    from torch.utils import _pytree"),
        ("aotc.runtime.a", "import torch\ntorch._C.thing()"),
        ("aotc.runtime.a", "operator._schema"),
        ("aotc.runtime.a", "getattr(model, '_tied', None)"),
        ("aotc.runtime.a", "TABLE = [Patch('torch:add', 'why', given)]"),
        ("aotc.layers.a", "def f() -> None:\n    Patch('torch:add', 'why', given)"),
        ("aotc.compat.a", "mock.patch.object(type(model), 'forward', forward)"),
        ("aotc.compat.a", "import torch.nn as nn\nnn.Module.to = None"),
        ("aotc.compat.a", "import transformers\nsetattr(transformers, name, None)"),
        ("aotc.compat.a", "from torch._inductor import lowering\nlowering.lowerings[op] = None"),
        ("aotc.compat.a", "from torch._inductor import config\nconfig.patch(debug=True)"),
    ],
)
def test_the_scan_finds(module, code):
    assert len(offences(module, ast.parse(code))) == 1


def test_an_artifacts_key_covers_all_that_a_worker_or_a_checker_imports():
    reached, waiting = set(), ["aotc.compiler.backend.worker", "aotc.checker.worker"]
    while waiting:
        module = waiting.pop()
        # The package itself imports its public names only when they are used.
        if module in sources() and module not in reached and module != "aotc":
            reached.add(module)
            for name in (module, *[name for name, _, _ in imports(sources()[module])]):
                waiting += [name, name.rpartition(".")[0]]
    assert {"aotc.compiler.backend.compat.offline", "aotc.runtime.execute.artifacts"} <= reached
    assert [module for module in reached if module.split(".")[1] in NOT_IN_WORKERS] == []
