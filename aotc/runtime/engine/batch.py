"""What the scheduler hands to the runner: the requests that are running, and one step of them."""

from dataclasses import dataclass, field

import numpy as np

from aotc.layers.layout import Span
from aotc.runtime.engine.page_keeper import Holding
from aotc.runtime.engine.prefixes import DecoderState, PageNames
from aotc.runtime.sampling.sampler import Mode

MOST_SCORED_ROWS = 512  # bounds the logits of a step in which prompts ask for their logprobs


@dataclass(eq=False, slots=True)
class Running:
    """A request that has a slot and pages. Steps have `computed` some of the `total` tokens that it needs.

    If it resumes, `prompt` also holds the output so far. Its pages need no attention until it has computed
    `settled` tokens. Without `names`, it offers them to no other request.
    """

    state: DecoderState
    slot: int
    pages: np.ndarray
    holding: Holding
    names: PageNames | None
    prompt: np.ndarray
    total: int
    mode: Mode
    computed: int
    settled: int = 0


@dataclass(slots=True)
class Batch:
    """One forward pass.

    The first `decodes` spans continue from the token that their slot chose last, and `chunks` has the tokens
    of the others. `sampling` has those that get a new token, by the index of their spans, and `mode`
    serves them all. `long_spans` are the chunks of prompts that take RoPE's long form. Of the `rows`,
    `scored_rows` are in prompts that ask for their logprobs.
    """

    spans: list[Span] = field(default_factory=list)
    decodes: int = 0
    chunks: list[np.ndarray] = field(default_factory=list)
    admitted: list[Running] = field(default_factory=list)
    sampling: dict[int, Running] = field(default_factory=dict)
    mode: Mode = Mode.GREEDY
    long_spans: list[Span] = field(default_factory=list)
    rows: int = 0
    scored_rows: int = 0
