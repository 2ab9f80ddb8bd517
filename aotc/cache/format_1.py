"""Brings the documents of plan format 1, which aotc 0.2 wrote, up to date: JSON in, JSON out.

Nothing else in aotc knows that format. The names and numbers here are those of that release. They are
written out so that they stay as they are when today's change.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from aotc.errors import CorruptArtifact
from aotc.ir.specs.kernels import kernel_key
from aotc.ir.specs.stored import StoredSpec

_Json: TypeAlias = dict[str, Any]

# A cut was only a sentence, by which the compiler looked up what it may do.
_INDEX = "indexes or divides by data, which compiled code would not check"
_MOVABLE = {
    "reads a value on the host",
    "takes a value that was read on the host",
    "its result's size depends on data",
    "works on a CPU tensor",
    "changes or views a tensor that is changed in place",
    "Inductor has no native code for it",
    _INDEX,
}
_REPLAYABLE = {"attention", "only makes a view", "passes a size to a piece", _INDEX}
_MIXERS = ("aotc.causal_conv.default", "aotc.selective_scan.default")
_FORMATS = {"int8": "int8", "float8_e4m3fn": "fp8"}
_STRING = re.compile(r"'(?:[^'\\]|\\.)*+'|\"(?:[^\"\\]|\\.)*+\"")
_GPU_KERNELS = ("prefill", "decode", "split_decode")
_GPU_PAGE = 64


def upgrade_manifest(meta: _Json) -> _Json:
    """A manifest's contents as today's format has them. Only the facts of a module were written otherwise."""
    identity = meta["identity"]
    if identity["kind"] != "module":
        return meta
    parts = {
        name: {**part, "facts": {_fact(fact, part["facts"]): value for fact, value in part["facts"].items()}}
        for name, part in identity["given"]["parts"].items()
    }
    return {**meta, "identity": {**identity, "given": {**identity["given"], "parts": parts}}}


def upgrade_program(data: bytes, origin: str) -> bytes:
    """A program's document as today's format has it. `codec.loads` checks the result."""
    try:
        return json.dumps(_program(json.loads(data))).encode()
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise CorruptArtifact(f"{origin} cannot be read: {error}", "run aotc build again") from error


def _fact(fact: str, facts: _Json) -> str:
    """A bare path, or `type(path)`, was described as an outline is. It knew too little for `value(path)`."""
    if fact.startswith("type("):
        path = fact[len("type(") : -1]
        is_described = any(path + part in facts for part in ("", ".value", ".name", "._value_", "._name_"))
        return f"outline({path}.__class__)" if is_described else f"class_alone({path})"
    return fact if fact.startswith("content(") or _is_comparison(fact) else f"outline({fact})"


def _is_comparison(fact: str) -> bool:
    """Whether a fact is `path is path`, and not a path with that word in a key."""
    return " is " in _STRING.sub("", fact)


def _program(program: _Json) -> _Json:
    meta = _from_map(program.pop("meta"))
    program["spec"] = _spec(meta)
    if "kernels" in program:
        program["kernels"] = _as_map(_kernels(_from_map(program["kernels"]), meta["sites"]))
    if "positional" in meta and "weights" in program:
        # A module's tensor that no state dict holds could not be given to a load, which took the stored copy.
        for weight in _from_map(program["weights"]).values():
            weight.setdefault("sources", [weight["name"]])
    # Convolutions and scans were numbered together, and now each kind is numbered from 0.
    kinds = [_state_kind(shape) for shape, _ in meta.get("states", ())]
    numbers = {old: kinds[:old].count(kind) for old, kind in enumerate(kinds)}
    for op in _all_ops(program):
        if text := op.pop("reason", ""):
            kind = {"movable": text in _MOVABLE, "replayable": text in _REPLAYABLE}
            op["cut"] = {"is": "Cut", "text": text, **kind}
        if op["op"] in _MIXERS:
            op["args"][-1] = numbers[op["args"][-1]]
    _name_weight_format(list(_all_ops(program)))
    return program


def _name_weight_format(ops: list[_Json]) -> None:
    """A program's one format was known by its dtype, and its two tensors were separate arguments."""
    name = None
    for op in ops:  # The setup, which packs the weights, comes first.
        args = op["args"]
        if op["op"] == "aotc.quantize.default":
            args[1] = name = _FORMATS[args[1]["name"]]
        elif op["op"] in ("aotc.quantized_linear.default", "aotc.expert_linear.default"):
            args[1:3] = [args[1:3], name] if args[2] else [args[1:2], None]


def _all_ops(program: _Json) -> Iterator[_Json]:
    yield from _ops(program.get("setup", []))
    pieces = _from_map(program["pieces"]) if "pieces" in program else {}
    for each in (*program["variants"], *pieces.values()):
        yield from _ops(each["steps"])


def _ops(steps: list[_Json]) -> Iterator[_Json]:
    for step in steps:
        if step["is"] == "Op":
            yield step
        elif step["is"] == "Branch":
            yield from _ops(step["then"] + step["otherwise"])


def _spec(meta: _Json) -> _Json:
    """`meta` was a dict, whose keys are all that tells what kind of program it describes."""
    if "sites" in meta:
        return _backbone(dict(meta))
    if "layout" in meta:
        settings = {name: value for name, value in meta.items() if name not in ("layout", "image_token_id")}
        architecture = _stored(meta["layout"], settings)
        return {"is": "Vision", "image_token_id": meta["image_token_id"], "architecture": architecture}
    if "positional" in meta:
        return {**meta, "is": "Module"}
    return {**meta, "is": "Seq2Seq" if "vocab_size" in meta else "Padded"}


def _backbone(meta: _Json) -> _Json:
    is_hybrid = "states" in meta
    layers = [_stored("attention", _settings(site)) for site in meta.pop("sites")]
    layers += [
        _stored(_state_kind(shape), {"shape": shape, "dtype": dtype})
        for shape, dtype in meta.pop("states", ())
    ]
    for key, tag, names in (
        ("lora_modules", "Adaptable", ("module", "weight", "inputs", "outputs", "embedding")),
        ("lora_slots", "LoraSlot", ("module", "down", "up", "offset", "row", "inputs", "outputs")),
    ):
        meta[key] = [{"is": tag, **dict(zip(names, row, strict=True))} for row in meta.get(key, ())]
    return {**meta, "is": "Backbone", "layers": layers, "is_hybrid": is_hybrid}


def _state_kind(shape: list[int]) -> str:
    return "causal_conv" if len(shape) == 2 else "selective_scan"


def _kernels(files: _Json, sites: list[_Json]) -> _Json:
    """Each kernel under today's name. All had the first calling convention."""
    if "cpu-attention" in files:
        return {
            "cpu-attention": {
                "is": "Kernel",
                "file": files["cpu-attention"],
                "convention": 1,
                "is_library": True,
            }
        }
    return {
        kernel_key(kernel, StoredSpec("attention", _settings(site))): {
            "is": "Kernel",
            "file": files[_kernel_name(kernel, site)],
            "convention": 1,
            "page_size": _GPU_PAGE,
        }
        for site in sites
        for kernel in _GPU_KERNELS
    }


def _kernel_name(kernel: str, site: _Json) -> str:
    """A kernel was named by every field of its site, in order."""
    sizes = [float(site[name]) for name in ("heads", "kv_heads", "head_dim", "value_dim")]
    options = [float(site.get(name, 0)) for name in ("window", "chunk", "softcap", "sinks")]
    fields = [*sizes, site["dtype"], float(site["scale"]), *options]
    return f"{kernel}-{hashlib.sha256(repr(fields).encode()).hexdigest()[:12]}"


def _settings(site: _Json) -> _Json:
    return {name: value for name, value in site.items() if name != "is"}


def _stored(kind: str, settings: _Json) -> _Json:
    return {"is": "Spec", "kind": kind, "settings": _as_map(settings)}


def _from_map(record: _Json) -> _Json:
    return dict(record["items"])


def _as_map(items: _Json) -> _Json:
    return {"is": "map", "items": list(items.items())}
