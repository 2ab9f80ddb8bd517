"""All that aotc patches, and each private name that it uses, is in the installed libraries."""

import gc
import importlib
import inspect
import pkgutil
import re

import pytest
import torch

from aotc.compat.patches import Patch, locate
from aotc.errors import BuildError
from aotc.modules.paths import HOOKS, MEMBERS
from tests.support.sources import (
    LIBRARIES,
    dotted,
    imports,
    is_compat,
    library_names,
    nodes,
    private_attributes,
    sources,
)

# The class or module whose source has each private attribute that is read from an object.
OWNERS = {
    "_active_collector": "transformers.utils.output_capturing",
    "_apply_gate": "transformers.integrations.moe",
    "_apply_post_expert_norm": "transformers.integrations.moe",
    "_attn_implementation": "transformers.PreTrainedConfig",
    "_from_config": "transformers.PreTrainedModel",
    "_keep_in_fp32_modules": "transformers.PreTrainedModel",
    "_keep_in_fp32_modules_strict": "transformers.PreTrainedModel",
    "_keys_to_ignore_on_load_missing": "transformers.PreTrainedModel",
    "_keys_to_ignore_on_save": "transformers.PreTrainedModel",
    "_weight_conversions": "transformers.core_model_loading",
    "_cdata": "torch.UntypedStorage",
    "_current_frames": "sys",
    "_expr": "torch.fx.experimental.sym_node.SymNode",
    "_get_modified_vars": "torch._dynamo.side_effects.SideEffects",
    "_hint": "torch.fx.experimental.sym_node.SymNode",
    "_optimized_summation": "torch.fx.experimental.sym_node.SymNode",
    "_version_counter": "torch.fx.experimental.symbolic_shapes.ShapeEnv",
    "_metadata": "torch.nn.Module",
    "_run": "triton.compiler.CompiledKernel",
    "_schema": "torch._ops.OpOverload",
    "_version": "torch.Tensor",
}
# Methods that aotc knows by a string, to see if a class overrides them or to override them itself.
METHODS = (
    "torch.nn.Module._replicate_for_data_parallel",
    "transformers.TokenizersBackend._convert_encoding",
    "transformers.TokenizersBackend._decode",
    "transformers.TokenizersBackend._encode_plus",
)
ONLY_WITH_CUDA = ("torch._C._cuda_getCurrentRawStream", "torch._C._aoti.AOTIModelContainerRunnerCuda")


@pytest.fixture(scope="module")
def patches():
    for module, tree in sources().items():
        if any(name.startswith("aotc.compat.patches") for name, _, _ in imports(tree)):
            importlib.import_module(module)
    found = [each for each in gc.get_objects() if type(each) is Patch]
    return [each for each in found if each.target.startswith(LIBRARIES)]


def missing_targets(patches):
    missing = []
    for patch in patches:
        try:
            locate(patch)
        except BuildError as error:
            missing.append(error.message)
    return missing


def missing_names(module):
    tree = sources()[module]
    names = library_names(tree)
    used = {*names.values(), *[dotted(node, names) for node in nodes(tree)]} - {None}
    # aotc defines its operators when it first needs them.
    used = {name for name in used if not name.startswith("torch.ops.aotc")}
    missing = [
        name for name in used if not exists(name) and (torch.version.cuda or name not in ONLY_WITH_CUDA)
    ]
    for node, name in private_attributes(tree):
        if dotted(node, names) is None and not (name in OWNERS and has(OWNERS[name], name)):
            missing.append(f"{name} of {OWNERS.get(name, 'a class that OWNERS does not name')}")
    # A release that does not know of this norm has no module that asks for it.
    if not has("transformers.integrations.moe", "has_post_expert_norm"):
        missing = [each for each in missing if not each.startswith("_apply_post_expert_norm")]
    return sorted(missing)


def exists(name):
    try:
        found, parts = None, name.split(".")
        for count, part in enumerate(parts, 1):
            is_attribute = found is not None and hasattr(found, part)
            found = getattr(found, part) if is_attribute else importlib.import_module(".".join(parts[:count]))
    except ImportError:
        return False
    return True


def has(owner, name):
    found = pkgutil.resolve_name(owner)
    return hasattr(found, name) or re.search(rf"\.{name}\b", inspect.getsource(found)) is not None


def test_every_patch_has_its_target_and_a_reason(patches):
    assert {re.split("[.:]", patch.target)[0] for patch in patches} == set(LIBRARIES)
    assert missing_targets(patches) == []
    assert [patch.target for patch in patches if len(patch.reason.split()) < 4] == []


def test_a_target_that_has_gone_is_reported(patches, monkeypatch):
    monkeypatch.delattr("torch._dynamo.output_graph.SubgraphTracer.create_proxy")
    monkeypatch.delattr("torch.fx.proxy.TracerBase.create_proxy")
    monkeypatch.delitem(torch._inductor.config._config, "shape_padding")
    gone = sorted(message.split(" has no ")[1].split(",")[0] for message in missing_targets(patches))
    assert gone == [
        "torch._dynamo.output_graph.SubgraphTracer.create_proxy",
        "torch._inductor.config.shape_padding",
    ]


def test_every_name_that_a_compat_module_uses_exists():
    assert [(module, name) for module in filter(is_compat, sources()) for name in missing_names(module)] == []


def test_a_private_name_that_has_gone_is_reported(monkeypatch):
    monkeypatch.delattr(torch._C, "_len_torch_dispatch_stack")
    monkeypatch.setitem(OWNERS, "_schema", "torch.nn.Identity")
    gone = missing_names("aotc.compat.private_torch")
    assert gone == ["_schema of torch.nn.Identity", "torch._C._len_torch_dispatch_stack"]


def test_the_private_names_that_are_spelt_as_strings_exist():
    assert [name for name in METHODS if not exists(name)] == []
    assert {*HOOKS, *MEMBERS} <= vars(torch.nn.Module()).keys()
    assert all(hasattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS)


def test_every_table_of_dynamos_instruction_handlers_is_hooked():
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    from aotc.compiler.trace.compat.instructions import TRANSLATORS

    def below(cls):
        return [name for each in cls.__subclasses__() for name in (each.__name__, *below(each))]

    assert sorted(below(InstructionTranslatorBase)) == sorted(TRANSLATORS)
