"""Publishes hand-made bundles, for tests of lookup and of commands that need no torch."""

import json
from dataclasses import replace

from click.testing import CliRunner

from aotc.cache.manifest import Identity, parse_manifest, publish_bundle
from aotc.cli import main
from aotc.ir.plan import Artifact, Call, Cut, Op, Piece, Program, Ref, Return, TensorType, Variant
from aotc.platform import host
from aotc.platform.target import Target
from aotc.recipes.recipe import Recipe
from cache_store import open_writer

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "rms_norm_eps": 1e-05,
    "rope_theta": 10000.0,
    "torch_dtype": "bfloat16",
}
# CONFIG in the form that transformers saves it again.
SAVED = {
    **{name: value for name, value in CONFIG.items() if name not in ("rope_theta", "torch_dtype")},
    "attention_bias": False,
    "dtype": "bfloat16",
    "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"},
    "transformers_version": "5.17.0",
}


def model_folder(folder, config=CONFIG):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def layered_program(file, layers):
    """One piece and one cut for each layer."""
    rows = TensorType(("s0", 64), "float32")
    piece = Piece(
        {"x": rows}, (Op("aten.relu.default", (Ref("x"),), ("y",)),), ("y",), ("s0",), (Artifact(file),)
    )
    steps = []
    for layer in range(layers):
        steps.append(Call("c0ffee" * 8, (f"h{layer}",), (f"q{layer}",), (f"model.layers.{layer}.mlp",)))
        module = f"model.layers.{layer}.self_attn"
        cut = Op("aotc.attention.default", (Ref(f"q{layer}"),), (f"h{layer + 1}",), module=module)
        steps.append(replace(cut, cut=Cut("reads the KV store")))
    variant = Variant({"x": Ref("h0")}, {"h0": rows}, (), (*steps, Return(Ref(f"h{layers}"))))
    return Program((variant,), pieces={"c0ffee" * 8: piece})


def publish(store, *, identity=None, target=None, requires=None, code=b"code", layers=2, notes=(), **options):
    """A bundle for CONFIG and this CPU, unless the arguments say otherwise."""
    identity = identity or Identity("transformers", "tiny", CONFIG, SAVED, {})
    recipe = Recipe(**{"dtype": "float32", **options})
    with open_writer(store) as writer:
        ranks = [{"backbone": layered_program(writer.add_object(code, ".so"), layers)}] * recipe.ranks
        where = Target(target) if target else host.cpu()
        task, report = recipe.task or "generate", {"notes": list(notes)}
        return publish_bundle(writer, identity, recipe, where, task, ranks, requires or {}, report)


def republish(store, manifest, **meta):
    """Puts an empty bundle with some of its manifest changed in place of `manifest`'s, checksums and all."""
    (store.root / "bundles" / manifest.key / "manifest.json").unlink()
    with open_writer(store) as writer:
        return writer.publish(manifest.key, {**manifest.stored.meta, **meta}, {}, [])


def built_with(store, manifest, **versions):
    """The bundle as other versions of the packages would have made it."""
    return parse_manifest(republish(store, manifest, versions={**manifest.versions, **versions}))


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink()
    path.write_bytes(data)


def aotc_command(*words):
    """Runs the command line in this process."""
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
