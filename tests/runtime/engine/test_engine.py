"""The engine as a server would drive it: by `add`, `abort` and `step` alone."""

import itertools
import sys
import weakref
from collections import defaultdict

import numpy as np
import pytest
import torch

from aotc.layers.memory import WHOLE
from aotc.runtime.engine import client, engine
from aotc.runtime.engine.backbone import Backbone
from aotc.runtime.engine.capacity import Capacity
from aotc.runtime.engine.engine import Engine
from aotc.runtime.engine.paged import PagedBatcher
from aotc.runtime.engine.request import FinishReason, Request
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.sampler import noise_key
from aotc.runtime.tasks.decoder.model import Decoder
from tests.support.toy_decoder import PLAIN, VOCAB, Toy, ToyRank, prompt


@pytest.fixture(scope="module")
def toy():
    return Toy([PLAIN])


def start(toy, pages=16, context=30):
    rank = ToyRank(toy)
    return Engine(PagedBatcher(rank, Backbone(rank, "paged"), Capacity({WHOLE: pages}, pages), context)), rank


def request(ids, most, **settings):
    ids, params = np.array(ids), SamplingParams(max_new_tokens=most, **settings)
    return Request(ids, params, noise_key(params.seed or 0, ids), None)


def collect(updates):
    """The tokens of each request, and its last update."""
    tokens, last = defaultdict(list), {}
    for update in updates:
        assert update.id not in last or last[update.id].finish_reason is None
        tokens[update.id] += update.tokens
        last[update.id] = update
    return tokens, last


def drain(served):
    return [update for updates in iter(served.step, []) for update in updates]


def test_requests_with_different_settings_share_steps_and_get_what_they_get_alone(toy):
    served, rank = start(toy)
    settings = [
        {"temperature": 3.0, "seed": 1},
        {"repetition_penalty": 2.0},
        {"temperature": 2.0, "top_k": 9, "seed": 2},
        {},
        {},  # This one takes the slot of the first, beside one that still samples.
    ]
    ids, updates = [], []
    for length, each in enumerate(settings, 2):
        ids.append(served.add(request(prompt(length), 4, **each)))
        updates += served.step()
    tokens, _ = collect([*updates, *drain(served)])
    alone = Decoder(ToyRank(toy))
    assert [tokens[id] for id in ids] == [
        alone.generate(prompt(length), 4, **each) for length, each in enumerate(settings, 2)
    ]
    assert tokens[ids[-1]] == toy.greedy(prompt(6), 4)
    assert rank.batches == [2, 1 + 3, 2 + 4, 3 + 5, 3 + 6, 3, 2, 1]


def test_each_request_is_told_why_it_finished(toy):
    served, _ = start(toy, context=8)
    ids = prompt(5)
    greedy = toy.greedy(ids, 3)
    cases = [
        (request(ids, 3, eos_token_id=(greedy[0],)), greedy[:1], FinishReason.STOP),
        (request(ids, 3), greedy, FinishReason.LENGTH),
        (request(ids, 0), [], FinishReason.LENGTH),
        (request(ids, 4), greedy, FinishReason.CONTEXT),
        (request(prompt(9), 4), [], FinishReason.CONTEXT),
        (request(ids, 3, suppress_tokens=tuple(range(VOCAB))), [], FinishReason.ERROR),
    ]
    expected = {served.add(each): (output, reason) for each, output, reason in cases}
    tokens, last = collect(drain(served))
    assert {id: (tokens[id], last[id].finish_reason) for id in last} == expected
    (error,) = [update.error for update in last.values() if update.error]
    assert "no token can come next" in error.message


def test_an_aborted_request_gives_its_pages_to_the_next_step(toy):
    served, _ = start(toy, pages=1)
    running, queued, kept = (served.add(request(prompt(length), 5)) for length in (3, 4, 5))
    assert [update.id for update in served.step()] == [running]
    for id in (running, queued, running):
        served.abort(id)
    assert collect(drain(served))[0] == {kept: toy.greedy(prompt(5), 5)}


def test_finished_and_aborted_requests_are_forgotten(toy):
    served, _ = start(toy, pages=2)
    requests = [request(prompt(3, seed), seed) for seed in range(6)]
    held, ids = list(map(weakref.ref, requests)), list(map(served.add, requests))
    del requests
    served.step()
    served.abort(ids[2])
    served.abort(ids[5])
    drain(served)
    assert [reference() for reference in held] == [None] * 6


def test_ctrl_c_at_any_call_in_the_engine_or_its_client_costs_another_stream_no_token(toy):
    model, expected = Decoder(ToyRank(toy)), toy.greedy(prompt(4), 3)
    for point in itertools.count():
        calls = itertools.count()

        def interrupt(frame, event, argument, calls=calls, point=point):
            is_ours = frame.f_code.co_filename in (engine.__file__, client.__file__)
            if is_ours and event in ("call", "c_return") and next(calls) == point:
                raise KeyboardInterrupt

        other = model.stream(prompt(4), 3)
        first = next(other)
        try:
            sys.setprofile(interrupt)
            model.generate([5, 6], 2)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert [first, *other] == expected, point
    assert point > 30 and not torch.is_inference_mode_enabled()
