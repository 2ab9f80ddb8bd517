"""Works out how long a sequence may be, and divides one budget of memory into pages and slots."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, TypeAlias

from aotc.errors import UsageError
from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.memory import Reach, pages_for
from aotc.runtime.engine.backbone import Backbone
from aotc.runtime.engine.batch import MOST_SCORED_ROWS
from aotc.runtime.sampling.params import is_integer

if TYPE_CHECKING:
    from aotc.runtime.group import Group

_USUAL_LENGTH = 1024  # by default, a full batch of sequences this long is enough
_IMAGE_TOKENS = 2048  # more than any tower gives for an image whose tokens attend both ways
_LEAST_FOR_STATES = 0.25  # of the budget, however much of it a caller gives to pages

# What a step needs besides the store. Logits are copied in float32 for rules, sampling and logprobs.
_BYTES_PER_HIDDEN_VALUE = 128
_BYTES_PER_PATCH = 48 << 10
_BYTES_PER_LOGIT = 16
_BYTES_FOR_GRAPHS = 1 << 30

_Pages: TypeAlias = Mapping[Reach, int]


@dataclass(frozen=True)
class Limit:
    """The most tokens in one sequence, and a hint for a caller who needs more."""

    tokens: int
    hint: str


@dataclass(frozen=True)
class StoreOptions:
    """What the caller of `aotc.load` asks of the KV store."""

    kv_cache_bytes: int | None = None
    kv_cache_fraction: float | None = None
    prefix_caching: bool = True

    def __post_init__(self) -> None:
        check_positive("kv_cache_bytes", self.kv_cache_bytes)
        share = self.kv_cache_fraction
        if share is not None and (
            isinstance(share, bool) or not isinstance(share, Real) or not 0 < share <= 1
        ):
            raise UsageError(
                f"kv_cache_fraction must be a number above 0 and at most 1, not {share!r}",
                "pass the share of the free memory that the KV cache may take, such as 0.9",
            )
        if share is not None and self.kv_cache_bytes is not None:
            raise UsageError("both kv_cache_bytes and kv_cache_fraction are given", "pass one of them")
        if not isinstance(self.prefix_caching, bool):
            raise UsageError(f"prefix_caching must be True or False, not {self.prefix_caching!r}")


@dataclass(frozen=True)
class Capacity:
    """The pages of the layers of each reach, and how many sequences may run at once."""

    pages: _Pages
    slots: int

    def longest(self, max_length: int, page_size: int) -> int:
        """The most tokens in a sequence that runs alone."""
        short = [count for reach, count in self.pages.items() if count < reach.pages(max_length, page_size)]
        return min([max_length, *(count * page_size for count in short)])


def check_positive(name: str, value: object) -> None:
    """Refuses a capacity option that is given and is not a count."""
    if value is not None and not (is_integer(value) and value > 0):
        raise UsageError(
            f"{name} must be a whole number above 0, not {value!r}", f"correct {name}, or leave it out"
        )


def context_limit(spec: BackboneSpec, max_model_len: int | None) -> Limit:
    """The bundle's context length, or the caller's shorter one."""
    check_positive("max_model_len", max_model_len)
    most = spec.max_model_len
    why = f" ({spec.limit_reason})" if spec.limit_reason else ""
    if max_model_len is None or max_model_len == most:
        return Limit(most, f"use a shorter prompt: this model serves {most} tokens{why}")
    if max_model_len > most:
        raise UsageError(
            f"max_model_len is {max_model_len}, but this model serves {most} tokens{why}",
            f"pass max_model_len={most} or less",
        )
    return Limit(int(max_model_len), f"use a shorter prompt, or raise max_model_len, up to {most}")


def divide_budget(
    backbone: Backbone, group: "Group | None", max_length: int, store: StoreOptions
) -> Capacity:
    """How many pages and slots to allocate. Every rank gets the same answer, so that all schedule alike."""
    sizes = _Sizes(backbone, max_length)
    pages: _Pages
    if store.kv_cache_bytes is None:
        budget = _budget(backbone, group, store)
        for_pages = budget - sizes.state_bytes(budget)
        most = sizes.useful() if store.kv_cache_fraction else sizes.usual()
        pages = {
            reach: max(count, 1) for reach, count in sizes.divide(for_pages, for_pages // 2, most).items()
        }
    else:
        given = int(store.kv_cache_bytes)
        pages = sizes.divide(
            given, given if sizes.sequence(max_length) <= given else given // 2, sizes.useful()
        )
    if group is not None:
        pages = {reach: group.min_int(count) for reach, count in pages.items()}
    if not all(pages.values()):
        raise UsageError(
            f"kv_cache_bytes is {store.kv_cache_bytes}, too little for a page of {backbone.page_size} tokens "
            "on some rank",
            f"pass {sizes.sequence(1)} or more; {sizes.sequence(max_length)} holds a context",
        )
    slots = min([backbone.device.max_sequences, *pages.values()])
    if backbone.has_states:
        budget = _budget(backbone, group, store)
        left = max(budget - sizes.bytes_of(pages), int(budget * _LEAST_FOR_STATES))
        slots = max(min(slots, left // max(backbone.sequence_bytes, 1)), 1)
        slots = slots if group is None else group.min_int(slots)
    return Capacity(pages, slots)


@dataclass(frozen=True)
class _Sizes:
    """Counts pages and their bytes, for each reach that some layer has."""

    backbone: Backbone
    max_length: int

    def bytes_of(self, pages: _Pages) -> int:
        costs = self.backbone.reach_bytes
        return sum(count * costs[reach] for reach, count in pages.items()) * self.backbone.page_size

    def most_rows(self) -> int:
        """Of one sequence in a step. An image's tokens may have to be in one, however small steps are."""
        backbone = self.backbone
        return max(backbone.device.step_tokens, _IMAGE_TOKENS if backbone.image_embedder else 0)

    def needed(self, length: int) -> _Pages:
        """What one sequence holds at most, if its prompt is taken in small chunks."""
        backbone = self.backbone
        rows = self.most_rows() if backbone.image_embedder else 1
        return {reach: reach.pages(length, backbone.page_size, rows) for reach in backbone.reach_bytes}

    def sequence(self, length: int) -> int:
        """The bytes of those pages."""
        return self.bytes_of(self.needed(length))

    def useful(self) -> _Pages:
        """What a full batch of the longest sequences holds."""
        device, size = self.backbone.device, self.backbone.page_size
        return {
            reach: (device.max_sequences - 1) * reach.pages(self.max_length, size)
            + reach.pages(self.max_length, size, self.most_rows())
            for reach in self.backbone.reach_bytes
        }

    def usual(self) -> _Pages:
        """What a full batch of the usual length holds, or one full context if that is more."""
        batch = pages_for(self.backbone.device.max_sequences * _USUAL_LENGTH, self.backbone.page_size)
        context = self.needed(self.max_length)
        return {reach: min(max(batch, context[reach]), most) for reach, most in self.useful().items()}

    def divide(self, budget: int, for_one: int, most: _Pages) -> _Pages:
        """The pages of the longest sequence that `for_one` bytes hold. The rest evens out the reaches.

        Short sequences need as many pages of each, and a long one needs more only where layers read far back.
        """
        least = self.needed(_greatest(self.max_length, lambda length: self.sequence(length) <= for_one))

        def level(count: int) -> _Pages:
            # Pages that hold nothing here must not limit another stage.
            return {
                reach: min(max(count, least[reach]), most[reach]) if cost else self.useful()[reach]
                for reach, cost in self.backbone.reach_bytes.items()
            }

        return level(
            _greatest(max(most.values(), default=0), lambda count: self.bytes_of(level(count)) <= budget)
        )

    def state_bytes(self, budget: int) -> int:
        """What to set aside for the states of as many sequences of the usual length as `budget` holds.

        It is less if the pages would then not hold one full context, for which they may take half the budget.
        """
        state = self.backbone.sequence_bytes
        each = max(state + self.sequence(min(_USUAL_LENGTH, self.max_length)), 1)
        sequences = min(self.backbone.device.max_sequences, budget // each)
        return min(sequences * state, budget - min(self.sequence(self.max_length), budget // 2))


def _greatest(most: int, fits: Callable[[int], bool]) -> int:
    """The greatest number up to `most` that fits, or 0. All below one that fits must fit too."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not fits(number))


def _budget(backbone: Backbone, group: "Group | None", store: StoreOptions) -> int:
    # Ranks share the host's memory, and over gloo they may share a GPU.
    sharing = 1 if group is None or group.capturable else group.size
    if store.kv_cache_fraction is None:
        return backbone.device.spare_bytes() // sharing
    free = backbone.device.free_bytes() // sharing
    # The estimate is for the largest steps, which a store that is small beside it could not feed.
    return int(store.kv_cache_fraction * (free - min(_working_bytes(backbone), free * 2 // 5)))


def _working_bytes(backbone: Backbone) -> int:
    """An upper estimate of what the largest steps need besides the store, in CUDA graphs and outside them."""
    device = backbone.device
    layers = device.step_tokens * backbone.hidden_size * _BYTES_PER_HIDDEN_VALUE
    tower = device.step_patches * _BYTES_PER_PATCH if backbone.image_embedder else 0
    logits = (device.max_sequences + MOST_SCORED_ROWS) * backbone.vocab_size * _BYTES_PER_LOGIT
    return max(layers, tower) + logits + _BYTES_FOR_GRAPHS
