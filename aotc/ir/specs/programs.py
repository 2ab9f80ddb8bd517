"""What the runtime must know of each kind of program, beyond its plan."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from aotc.ir.specs.adapters import Adaptable, LoraSlot
from aotc.ir.specs.stored import StoredSpec

if TYPE_CHECKING:
    from aotc.ir.plan import Arg


@dataclass(frozen=True)
class BackboneSpec:
    """A decoder's program on one rank, from a flat batch of tokens to logits.

    `limit_reason` says why `max_model_len` is less than the config's, if it is. `layers` are this rank's
    stateful layers. The last argument of each one's cut is its number among
    those of its kind. `is_hybrid` says that some layer keeps a state for each sequence, on this rank or
    another. `rope_axes` is 0 unless the program takes image embeddings. Those have
    `features_per_token` vectors of the hidden size in each row. `omits_towers` says that the model also takes
    images or sound, and that only its text model was built.

    If `long_rope_from` is not 0, all of a sequence that reaches that position takes another form of RoPE,
    and the program also takes the last position of each token's sequence. A generation that gets there keeps
    its earlier keys, unless the model `recomputes` them. `counts_tokens` says that a layer of the eager model
    numbers the tokens itself, where the program reads their positions. If it `marks_padding`, its last input
    is a column that is true for each row whose result nothing reads. Without a `logits_dtype`, it has no
    kernel for sampling.
    """

    vocab_size: int
    hidden_size: int
    max_model_len: int
    limit_reason: str | None = None
    layers: tuple[StoredSpec, ...] = ()
    is_hybrid: bool = False
    rope_axes: int = 0
    lora_modules: tuple[Adaptable, ...] = ()
    lora_slots: tuple[LoraSlot, ...] = ()
    long_rope_from: int = 0
    recomputes: bool = False
    counts_tokens: bool = False
    features_per_token: int = 1
    omits_towers: bool = False
    marks_padding: bool = False
    logits_dtype: str | None = None


@dataclass(frozen=True)
class VisionSpec:
    """A vision tower, with the settings by which its architecture cuts an image into patches."""

    image_token_id: int
    architecture: StoredSpec


@dataclass(frozen=True)
class PaddedSpec:
    """A program that takes a padded batch: an encoder, its head, or the first half of an encoder-decoder.

    The ids in each input that `stops` names must be less than its value. `ignored` are inputs that a
    tokenizer may give and the model does not read. `pooler_weights` are needed by `pooler_output` alone.
    `stride` is the number of samples of sound for each frame of the result. `reads_padding` says that the
    result depends on how far a text is padded, even with a mask.
    """

    max_length: int | None = None
    stops: dict[str, int] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    pooler_weights: tuple[str, ...] = ()
    min_length: int = 1
    stride: int = 1
    reads_padding: bool = False


@dataclass(frozen=True)
class Seq2SeqSpec:
    """The second half of an encoder-decoder, which runs once for each token."""

    vocab_size: int
    max_length: int | None = None


@dataclass(frozen=True)
class ModuleSpec:
    """One compiled part of a user's module.

    `positional` and `defaults` are its signature. `has_gaps` says that it runs in Python at some sizes.
    `paths` leads to each weight that is no parameter or buffer, in the notation of `aotc.modules.paths`.
    A part that `generates` gets its calls from a library's `generate`, so any that it refuses runs in Python.
    """

    positional: tuple[str, ...] = ()
    defaults: "dict[str, Arg]" = field(default_factory=dict)
    has_gaps: bool = False
    paths: dict[str, str] = field(default_factory=dict)
    generates: bool = False


ProgramSpec: TypeAlias = BackboneSpec | VisionSpec | PaddedSpec | Seq2SeqSpec | ModuleSpec
