"""Makes a transformers model from its config, with real buffers and no memory for its parameters."""

import contextlib
import copy
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from aotc.compat.patches import patched
from aotc.compat.private_torch import FakeTensorMode, tree_leaves
from aotc.errors import BadConfig, BuildError
from aotc.frontend.hf.compat import PARAMETERS_ON_META, constructor_of, float32_patterns
from aotc.frontend.hf.config_faults import check_names, check_numbers, naming_lines
from aotc.frontend.hf.spellings import declared_ties
from aotc.hf.files import ModelFiles
from aotc.hf.quantized.config import FIELD, with_quantization
from aotc.hf.remote_code import FLAG, offers_code
from aotc.ops.dispatch import find_dtype

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
# The elements of a large tensor, in each attempt. Smaller ones are freed, but can stay in the heap.
_LARGE = (1 << 22, 1 << 24)
_KERNEL_CHOICE = re.compile(r"_?(attn|experts)_implementation(_internal)?")


def read_config(
    files: ModelFiles, remote_class: type[PreTrainedConfig] | None = None
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The model's config as transformers, or its `remote_class`, reads it, and as it would be saved again."""
    given = dict(with_quantization(files.config, files))
    # Some configs look into this field, and expect it as its library wrote it.
    quantization = given.pop(FIELD, None)
    kind = given.get("model_type")
    if remote_class is None and not (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING):
        if offers_code(files) and not files.trusted:
            raise BuildError(
                f"{files.spec} needs its own code to be run (trust_remote_code)",
                f"read that code, then pass {FLAG}",
            )
        with naming_lines(files):
            raise BadConfig(
                f"transformers {transformers.__version__} does not know the model_type {kind!r}",
                "check config.json, or upgrade transformers",
            )
    check_numbers(files)
    # From a clean copy, since transformers reads no BOM. Through AutoConfig, since it may pick another class
    # than model_type names.
    with tempfile.TemporaryDirectory() as folder, naming_lines(files), _refusing("this config is not valid"):
        Path(folder, "config.json").write_text(json.dumps(_without_kernels(given)))
        if remote_class is None:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        else:
            config = remote_class.from_pretrained(folder)
    check_names(files, config.to_dict())
    config.name_or_path = ""
    saved = json.loads(config.to_json_string())
    if quantization:
        saved[FIELD] = vars(config)[FIELD] = quantization
    # With this, an auto class that has no model for the config would ask on the terminal whether to run code.
    vars(config).pop("auto_map", None)
    return config, saved


def instantiate(cls: Any, config: PreTrainedConfig, dtype: str, **options: object) -> PreTrainedModel:
    """The model that an auto class or a model's class would load for `config`, with fake weights."""
    make = getattr(cls, "from_config", None) or constructor_of(cls)
    failure = f"transformers cannot make a {config.model_type} model for aotc"
    with patched([PARAMETERS_ON_META]), _refusing(failure), _naming_own_attention(options):
        model = _sparing_memory(lambda: make(copy.deepcopy(config), dtype=find_dtype(dtype), **options))
    if quantization := getattr(config, FIELD, None):
        # An auto class may give the model only a part of the config.
        vars(model.config)[FIELD] = quantization
    _untie(model)
    _keep_in_float32(model, dtype)
    _fake_parameters(model)
    return model.eval()


class _LargeOnMeta(TorchFunctionMode):
    """Gives no memory to a large new tensor. One layer's experts can be larger than the machine's memory."""

    def __init__(self, large: int) -> None:
        super().__init__()
        self._large = large

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[object] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if function in _FACTORIES and "out" not in kwargs:
            tensor = function(*args, **kwargs | {"device": "meta"})
            if tensor.numel() >= self._large:
                return tensor
        return function(*args, **kwargs)


def _sparing_memory(make: Callable[[], PreTrainedModel]) -> PreTrainedModel:
    """Takes each large tensor for a parameter, and makes the model again if one was needed for its values."""
    for large in _LARGE:
        with contextlib.suppress(RuntimeError, TypeError):
            with _LargeOnMeta(large):
                model = make()
            held = tree_leaves([vars(each) for each in model.modules()])
            if not any(type(each) is torch.Tensor and each.is_meta for each in held):
                return model
    return make()


def _untie(model: PreTrainedModel) -> None:
    """Gives each tied parameter a tensor of its own, since only a checkpoint can say whether they differ."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in parameters.keys() & declared_ties(model):
        _replace(model, name, torch.nn.Parameter(parameters[name].detach(), requires_grad=False))


def _keep_in_float32(model: PreTrainedModel, dtype: str) -> None:
    """Widens the tensors that `from_pretrained` would load in float32, though 16 bits were asked for."""
    patterns = float32_patterns(model, dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(each.replace("*", ".*"), name) for each in patterns):
            wide = tensor.detach().float()
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            _replace(model, name, torch.nn.Parameter(wide, requires_grad=False) if is_parameter else wide)


def _fake_parameters(module: torch.nn.Module) -> None:
    """Replaces each parameter by a fake CPU tensor, which has a shape and no memory. Ties are kept."""
    fakes: dict[torch.Tensor, torch.nn.Parameter] = {}
    with FakeTensorMode(allow_non_fake_inputs=True):
        for child in module.modules():
            for name, old in list(child.named_parameters(recurse=False, remove_duplicate=False)):
                if old not in fakes:
                    fakes[old] = torch.nn.Parameter(torch.empty(old.shape, dtype=old.dtype), False)
                child.register_parameter(name, fakes[old])


def _replace(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, tensor)


def _without_kernels(config: object) -> object:
    """`config` less any choice of kernels but torch's. It could name a repository, whose code would run."""
    if not isinstance(config, dict):
        return config
    return {
        name: _without_kernels(value)
        for name, value in config.items()
        if not _KERNEL_CHOICE.fullmatch(name) or value in ("eager", "sdpa")
    }


@contextlib.contextmanager
def _naming_own_attention(options: Mapping[str, object]) -> Iterator[None]:
    """Some models look the name of the attention up in a table of their own classes."""
    try:
        yield
    except KeyError as error:
        if error.args and error.args[0] in tree_leaves(options.get("attn_implementation", ())):
            raise BuildError("its attention does not go through transformers' attention interface") from error
        raise


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except BuildError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise BadConfig(f"{what}: {type(error).__name__}: {cause}", "check config.json") from error
