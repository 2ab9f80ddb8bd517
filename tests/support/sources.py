"""Reads aotc's source, to find what it takes from the libraries that it patches."""

import ast
import functools
from pathlib import Path

import aotc

ROOT = Path(aotc.__file__).parents[1]
LIBRARIES = ("torch", "triton", "transformers")


@functools.cache
def sources():
    """The syntax tree of each of aotc's modules, by the module's name."""
    paths = sorted((ROOT / "aotc").rglob("*.py"))
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    return {
        name.removesuffix(".__init__"): ast.parse(path.read_text())
        for name, path in zip(names, paths, strict=True)
    }


@functools.cache
def nodes(tree):
    """The parts of `tree` that import, define, name or call something."""
    kinds = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.Attribute, ast.Subscript, ast.Call)
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def calls(node, *names):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in names


def is_compat(module):
    return "compat" in module.split(".")


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def imports(tree):
    """The dotted name of all that `tree` imports anywhere, the name that it binds, and what that means."""
    for node in nodes(tree):
        for each in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            if isinstance(node, ast.ImportFrom):
                yield f"{node.module}.{each.name}", each.asname or each.name, f"{node.module}.{each.name}"
            else:
                top = each.name.partition(".")[0]
                yield each.name, each.asname or top, each.name if each.asname else top


def library_names(tree):
    """The dotted name that each of the names in `tree` stands for, if it was imported from a library."""
    return {name: meaning for _, name, meaning in imports(tree) if meaning.partition(".")[0] in LIBRARIES}


def dotted(node, names):
    """The library's dotted name for an expression such as `ir.Layout.stride`, or `None`."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value, names)
        return owner and f"{owner}.{node.attr}"
    return names.get(node.id) if isinstance(node, ast.Name) else None


def private_attributes(tree):
    """Each use of a private attribute that the module does not define itself, with the attribute's name."""
    defined = {node.name for node in nodes(tree) if isinstance(node, ast.FunctionDef)}
    for node in nodes(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("self", "cls"):
            defined.add(node.attr)
    for node in nodes(tree):
        name = node.attr if isinstance(node, ast.Attribute) else None
        if calls(node, "getattr", "hasattr", "setattr"):
            name = getattr(node.args[1], "value", None)
        # Python's own documented names, and the one of torch's that is.
        is_public = name in ("_asdict", "_fields", "_replace", "_exit", "_check")
        if isinstance(name, str) and is_private(name) and name not in defined and not is_public:
            yield node, name
