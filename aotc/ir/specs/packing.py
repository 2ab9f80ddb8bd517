"""How a quantized checkpoint stores a weight, as data that one reader serves for every format."""

from dataclasses import dataclass
from typing import Literal

# Any of these will do for a scale.
FLOATS = ("float32", "bfloat16", "float16")
# The code c stands for 2 ** (c - 127).
EXPONENTS = ("uint8", "float8_e8m0fnu")


@dataclass(frozen=True)
class StoredPart:
    """One of the tensors that hold a matrix. Its name is the layer's, and then one of `suffixes`.

    It `lies` as the unquantized weight would, `upright` with a row for each output, or `transposed`. If it
    `packs` several codes into each entry, lowest bits first, they are those of neighbouring inputs or
    outputs, and integers are then unsigned. `places` says where in an entry each of the neighbours is.
    """

    suffixes: tuple[str, ...]
    dtypes: tuple[str, ...] = FLOATS
    lies: Literal["as_weight", "upright", "transposed"] = "as_weight"
    packs: Literal["inputs", "outputs"] | None = None
    places: tuple[int, ...] = ()


@dataclass(frozen=True)
class Scheme:
    """How one matrix is stored: an element is its code, less a zero point, times its scales.

    - Each `block` of outputs by inputs has a scale, and perhaps a zero point. A size of 0 means all of them.
    - `zero_offset` is added to a stored zero point, and may wrap around.
    - Those that are `centred` should all be the middle code, which tells if that offset is wrong.
    - `tensor_scale` is one more factor for the whole matrix, unless it `divides`.
    - `groups` may give each input's block. Only if the matrix is `reordered` are those out of order.
    - `activations` is as in `PackedLayout`. Static ones have an `input_scale`.
    - `foreign` parts would change the matrix, so a checkpoint must lack them or have only zeros in them.
    - It is `optional` if the config leaves open whether this matrix was quantized.
    """

    element: Literal["int4", "int8", "e4m3", "e2m1"]
    codes: StoredPart
    scales: StoredPart
    block: tuple[int, int]
    zeros: StoredPart | None = None
    zero_offset: int = 0
    centred: bool = False
    tensor_scale: StoredPart | None = None
    divides: bool = False
    groups: StoredPart | None = None
    reordered: bool = False
    activations: Literal["row", "group", "static"] | None = None
    input_scale: StoredPart | None = None
    foreign: StoredPart | None = None
    optional: bool = False

    @property
    def bits(self) -> int:
        """The size of a code."""
        return 4 if self.element in ("int4", "e2m1") else 8


@dataclass(frozen=True)
class Packing:
    """The scheme of every tensor that a weight is made of, or one for each, with `None` for a plain one.

    The inputs of a `transposed` weight are its last dimension but one.
    """

    schemes: tuple[Scheme | None, ...]
    transposed: bool = False

    @property
    def is_certain(self) -> bool:
        """Whether a checkpoint must have at least some of the weight quantized."""
        return any(scheme and not scheme.optional for scheme in self.schemes)
