"""Names the tensors of a module that have no place in its state dict, for a load that is given them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from aotc.compiler.graph import Graph
from aotc.modules.paths import from_variable


def name_live_tensors(graphs: Sequence[Graph], root: object) -> dict[str, str]:
    """Gives a short name to each weight that is named by its fact. Returns the path of each, by that name."""
    names = {weight.name for graph in graphs for weight in graph.weights.values()}
    paths = {name: name.removeprefix("value(")[:-1] for name in sorted(names) if name.startswith("value(")}
    short = {name: _short_name(path, root) for name, path in paths.items()}
    uses = Counter([*short.values(), *names, *_saved(root)])
    chosen = {name: short[name] if uses[short[name]] == 1 else path for name, path in paths.items()}
    for graph in graphs:
        for key, weight in graph.weights.items():
            if name := chosen.get(weight.name):
                graph.weights[key] = replace(weight, name=name, sources=(name,))
    return {chosen[name]: path for name, path in paths.items()}


def unsaved_tensors(graphs: Sequence[Graph], root: object) -> list[str]:
    """The names of the weights that neither the bundle nor the module's state dict holds."""
    names = {weight.name for graph in graphs for weight in graph.weights.values() if not weight.stored}
    return sorted(names - _saved(root))


def _saved(root: object) -> set[str]:
    return set(root.state_dict()) if isinstance(root, torch.nn.Module) else set()


def _short_name(path: str, root: object) -> str:
    """`state.total` or `tables.0`, from the module or from the variable that holds it."""
    path, _ = from_variable(path, root)
    path = re.sub(r"^(self|module\('[\w.]+'\))(?!\w)", "", path)
    path = re.sub(r"\[(?:\.\.\., )?'?([^\]']*)'?\]", r".\1", path)
    return re.sub(r"\.(_modules|_parameters|_buffers|__dict__|__class__)\b", "", path).lstrip(".")
