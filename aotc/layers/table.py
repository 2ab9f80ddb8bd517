"""Lists every kind of stateful layer, and finds one by its kind or by its operator."""

import pkgutil
from collections.abc import Sequence
from typing import Any, NamedTuple

from aotc.errors import Error
from aotc.ir import codec
from aotc.ir.specs.stored import StoredSpec
from aotc.layers.interface import StatefulLayer
from aotc.layers.memory import Footprint

# A kind is stored in bundles and names the layer's operator, `torch.ops.aotc.KIND`, so it never changes.
# The classes are named by string, so that a load imports only those that its model has.
LAYERS = {
    "attention": "aotc.layers.attention.layer:Attention",
    "latent_attention": "aotc.layers.latent.layer:LatentAttention",
    "causal_conv": "aotc.layers.mixers.convolution:Convolution",
    "selective_scan": "aotc.layers.mixers.scan:SelectiveScan",
    "channel_scan": "aotc.layers.mixers.channel_scan:ChannelScan",
    "gated_delta": "aotc.layers.mixers.delta:GatedDelta",
    "channel_delta": "aotc.layers.mixers.delta:ChannelDelta",
}


class LayerCuts(NamedTuple):
    """One kind of layer, and the spec of each of its cuts on one rank, by number."""

    layer: StatefulLayer[Any]
    specs: tuple[Any, ...]

    def footprints(self) -> list[Footprint]:
        """What each cut keeps."""
        return [self.layer.footprint(spec) for spec in self.specs]


def read_layers(stored: Sequence[StoredSpec]) -> dict[str, LayerCuts]:
    """The layers that a program lists, by kind."""
    found = {}
    for kind in dict.fromkeys(each.kind for each in stored):
        layer = find_layer(kind)
        specs = tuple(codec.read_spec(each, layer.spec_type) for each in stored if each.kind == kind)
        found[kind] = LayerCuts(layer, specs)
    return found


def footprints_of(stored: Sequence[StoredSpec]) -> list[Footprint]:
    """What each of the layers that a program lists keeps."""
    return [each for cuts in read_layers(stored).values() for each in cuts.footprints()]


def find_layer(kind: str) -> StatefulLayer[Any]:
    """The layer of this kind."""
    if kind not in LAYERS:
        raise Error(
            f"the bundle has a layer of the kind {kind!r}, which this version of aotc does not know",
            "load it with the version that built it, or build it again",
        )
    layer: StatefulLayer[Any] = pkgutil.resolve_name(LAYERS[kind])()
    return layer


def operator_of(kind: str) -> str:
    """The name that a plan gives this kind's operator."""
    return f"aotc.{kind}.default"


def kind_of(operator: str) -> str | None:
    """The kind of layer whose operator has this name in a plan, if there is one."""
    return next((kind for kind in LAYERS if operator_of(kind) == operator), None)
