"""Puts an encoder-decoder behind an engine: makes its requests, and runs them in batches."""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import groupby

import numpy as np

from aotc.runtime.engine.client import Client
from aotc.runtime.engine.engine import Accept, Engine
from aotc.runtime.engine.request import Request
from aotc.runtime.locks import FairLock
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.sampler import NO_NOISE, fresh_seed, noise_key
from aotc.runtime.tasks.seq2seq.search import BeamSearch, Constraint, EncodedRow, State, TokenSearch
from aotc.runtime.tasks.seq2seq.steps import EncodedBatch, Stepper


class LockstepBatcher:
    """Runs alike requests that were added together as one batch, from start to end. Batches take turns.

    The decoder's program takes rows of one length, so no request can join a batch that has started.
    """

    def __init__(self, context_length: int | None) -> None:
        self.max_length = context_length
        self.max_length_reason = f"{context_length} is the context length"
        self._waiting: list[State] = []
        self._searches: deque[TokenSearch | BeamSearch] = deque()

    def add(self, state: State) -> None:
        self._waiting.append(state)

    def run(self, accept: Accept[EncodedRow]) -> None:
        waiting, self._waiting = self._waiting, []
        for _, alike in groupby((state for state in waiting if not state.finished), _shared):
            states = list(alike)
            has_beams = states[0].request.params.num_beams > 1
            self._searches.append(BeamSearch(states) if has_beams else TokenSearch(states))
        self._drop_finished()
        if self._searches:
            self._searches[0].advance(accept)
            self._searches.rotate(-1)
            self._drop_finished()

    def restart(self, states: Iterable[State]) -> None:
        self._searches.clear()
        self._waiting = list(states)

    def _drop_finished(self) -> None:
        self._searches = deque(
            search for search in self._searches if not all(state.finished for state in search.states)
        )


def _shared(state: State) -> object:
    """What the requests of one batch have in common."""
    request = state.request
    return request.inputs.encoded, request.inputs.constraint, len(request.prompt), request.params


def new_client(stepper: Stepper) -> Client[EncodedRow]:
    """A client for one call. Calls share no batch and no memory, so threads need not take turns."""
    return Client(Engine(LockstepBatcher(stepper.context_length)), FairLock(), stepper.device)


def requests_for(
    encoded: EncodedBatch,
    prompts: Mapping[int, list[int]],
    params: SamplingParams,
    constraint: Constraint | None = None,
) -> list[Request[EncodedRow]]:
    """A request for each row of `encoded` that `prompts` gives the decoder's first tokens for."""
    keys = [NO_NOISE for _ in prompts]
    # Beams draw from torch's generator, as transformers' do.
    if params.temperature and params.num_beams == 1:
        seed = fresh_seed() if params.seed is None else params.seed
        keys = [noise_key(seed, np.array([index])) for index in range(len(prompts))]
    for prompt in prompts.values():
        params.new_tokens(len(prompt))  # Refuses a prompt that leaves nothing of `max_length`.
    return [
        Request(np.array(prompt), params, key, EncodedRow(encoded, row, constraint), encoded.token_ids(row))
        for (row, prompt), key in zip(prompts.items(), keys, strict=True)
    ]
