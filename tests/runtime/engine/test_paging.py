"""Pages on demand, preemption, sliding windows and shared prefixes, against a model with no cache."""

import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from aotc.errors import Error
from aotc.runtime.device import Cpu
from aotc.runtime.engine.engine import Engine
from aotc.runtime.engine.page_pool import PagePool
from aotc.runtime.engine.request import Report, Request
from aotc.runtime.engine.usage import Usage
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.sampler import noise_key
from aotc.runtime.tasks.decoder.model import Decoder
from tests.support.toy_decoder import CHUNKED, CONTEXT, ODD, PLAIN, VOCAB, Toy, ToyRank, prompt, token_bytes

PAGE = 16
SETTINGS = [{}, {}, {}, {"temperature": 2.0, "seed": 1}, {"repetition_penalty": 1.5}, {"prompt_logprobs": 0}]


def load(toy, pages=None, **options):
    rank = ToyRank(toy)
    return Decoder(rank, kv_cache_bytes=pages and pages * PAGE * token_bytes(toy), **options), rank


def batcher_of(model):
    model._generation.limit()
    return model._generation._started[0]


def is_greedy(toy, ids, output):
    return toy.logits([*ids, *output])[len(ids) - 1 : -1].argmax(-1).tolist() == output


@pytest.fixture
def poison(monkeypatch):
    """Given a batcher, fills a page with NaN when it is taken, and when it is freed with no name."""

    def watch(batcher):
        footprints = batcher._runner._backbone._footprints["attention"]
        layers = batcher._runner.memory.stores["attention"].layers
        take, give_back = PagePool.take, PagePool.give_back

        @torch.inference_mode()
        def spoil(pool, pages):
            (reach,) = [group.reach for group in batcher._scheduler._keeper._groups if group.pool is pool]
            for footprint, tensors in zip(footprints, layers, strict=True):
                for tensor in tensors if footprint.reach == reach else ():
                    tensor.unflatten(0, (-1, PAGE))[pages] = torch.nan
            return pages

        def give_back_spoiled(pool, pages):
            give_back(pool, pages := list(pages))
            spoil(pool, [page for page in pages if pool._is_empty[page]])

        monkeypatch.setattr(
            PagePool, "take", lambda pool, count, after: spoil(pool, take(pool, count, after))
        )
        monkeypatch.setattr(PagePool, "give_back", give_back_spoiled)

    return watch


@pytest.mark.parametrize("seed", range(8))
def test_a_random_schedule_gives_each_request_its_own_answer_and_every_page_comes_back(
    toy, seed, poison, monkeypatch
):
    numbers = random.Random(seed)
    alone, _ = load(toy, prefix_caching=False)
    starts = [prompt(50, each) for each in range(2)]
    requests = []
    for number in range(12):
        ids = numbers.choice(starts)[: numbers.randint(10, 50)] + prompt(numbers.randint(0, 9), number)
        settings, count = numbers.choice(SETTINGS), numbers.randint(1, 36)
        expected = alone.generate(ids, count, **settings) if {*settings} - {"prompt_logprobs"} else None
        requests.append((ids, SamplingParams(max_new_tokens=count, **settings), expected))

    monkeypatch.setattr(Cpu, "step_tokens", numbers.choice([7, 30, 200]))
    model, rank = load(toy, numbers.randint(6, 8), max_model_len=96, prefix_caching=seed != 0)
    batcher = batcher_of(model)
    poison(batcher)
    if seed % 2:
        # With graphs, a step's tokens are read once the next is launched.
        batcher._graphs = SimpleNamespace(replay=lambda *args: False)

    def sometimes_interrupt():
        if seed > 3 and numbers.random() < 0.004:
            raise KeyboardInterrupt

    engine, rank.before_cut = Engine(batcher), sometimes_interrupt
    unfinished, outputs = {}, defaultdict(list)
    for _ in range(2000):
        if requests and numbers.random() < 0.5:
            ids, params, _ = case = requests.pop()
            report, array = Report(), np.array(ids)
            unfinished[engine.add(Request(array, params, noise_key(1, array), None), report)] = *case, report
        if unfinished and numbers.random() < 0.01:
            engine.abort(aborted := numbers.choice(list(unfinished)))
            del unfinished[aborted]
        try:
            updates = engine.step()
        except KeyboardInterrupt:
            continue
        for update in updates:
            outputs[update.id] += update.tokens
            if update.finish_reason and update.id in unfinished:
                (ids, params, expected, report), output = unfinished.pop(update.id), outputs[update.id]
                assert len(output) == params.max_new_tokens
                assert output == expected if expected else is_greedy(toy, ids, output)
                if params.prompt_logprobs is not None:
                    wanted = toy.logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
                    assert [each.logprob for each in report.prompt_logprobs] == pytest.approx(
                        wanted, abs=1e-3
                    )
        if not requests and not unfinished:
            break
    rank.before_cut = None
    engine.step()
    usage = model.usage()
    assert not unfinished and (usage.pages_in_use, usage.running, usage.waiting) == (0, 0, 0)
    assert usage.preemptions and bool(usage.cached_tokens) == (seed != 0)


def test_a_large_limit_takes_no_pages_until_it_is_used():
    model, _ = load(Toy([PLAIN]), pages=13)
    assert model.usage() == Usage()
    streams = [model.stream(prompt(5, seed), 190) for seed in range(10)]
    for stream in streams:
        next(stream)
    assert model.usage() == Usage(pages_total=13, pages_in_use=10, running=10, prompt_tokens=50)


def test_sequences_that_grow_side_by_side_each_keep_one_run_of_pages():
    pool = PagePool(200)
    sequences = [pool.take(count) for count in (3, 1, 5)]
    for _ in range(20):
        for pages in sequences:
            pages += pool.take(1, after=pages[-1])
    assert all(set(np.diff(pages)) == {1} for pages in sequences)
    assert sorted([*pool.take(pool.available), *np.concatenate(sequences)]) == list(range(1, 201))


def test_the_newest_request_gives_way_and_resumes_from_the_pages_that_are_left():
    toy = Toy([PLAIN])
    model, rank = load(toy, pages=4)
    prompts = [prompt(15), prompt(30)]
    outputs = model.generate(prompts, 6)
    assert all(is_greedy(toy, *pair) for pair in zip(prompts, outputs, strict=True))
    # The second needs a third page for its token 32, and then has only that one to compute.
    assert rank.batches == [45, 2, 2, 1, 1, 1, 1, 1, 1] and model.usage().preemptions == 1


@pytest.mark.parametrize("sites", [[ODD], [CHUNKED], [ODD, PLAIN, CHUNKED]])
def test_the_memory_of_a_windowed_layer_does_not_grow_with_length(sites, poison):
    toy = Toy(sites)
    pages = [13 if site is PLAIN else 2 for site in sites]
    costs = [PAGE * token_bytes(SimpleNamespace(sites=[site])) for site in sites]
    model = Decoder(ToyRank(toy), kv_cache_bytes=int(np.dot(pages, costs)))
    poison(batcher_of(model))
    output = model.generate(prompt(150), CONTEXT - 150)
    assert len(output) == CONTEXT - 150 and is_greedy(toy, prompt(150), output)
    assert model.usage().pages_total == sum(pages)


def test_prompts_share_a_prefix_within_a_step_and_between_calls(toy):
    model, rank = load(toy)
    prompts = [prompt(40) + prompt(3, seed) for seed in range(3)]
    first = model.generate(prompts, 8, details=True)
    assert [each.cached_tokens for each in first] == [0, 32, 32] and rank.batches[0] == 43 + 11 + 11
    assert (model.usage().running, model.usage().pages_in_use) == (0, 0)
    assert all(is_greedy(toy, ids, each.token_ids) for ids, each in zip(prompts, first, strict=True))
    # An answer is part of the next turn's prompt, and a prompt's last token is always computed.
    turn = [*prompts[1], *first[1].token_ids]
    for ids, cached in ((turn, 48), (turn[:48], 32), ([(turn[0] + 1) % VOCAB, *turn[1:]], 0)):
        later = model.generate(ids, 3, details=True)
        assert later.cached_tokens == cached and is_greedy(toy, ids, later.token_ids)


def test_the_prefix_that_was_used_longest_ago_is_dropped_first_and_from_its_end():
    model, _ = load(Toy([PLAIN]), pages=6)

    def cached(seed):
        return model.generate(prompt(33, seed), 1, details=True).cached_tokens

    assert [cached(seed) for seed in (0, 1, 0, 2, 0, 1)] == [0, 0, 32, 0, 32, 16]


@pytest.mark.parametrize("cause", ["turned off", "borrowed weights", "a caller's backend"])
def test_some_models_share_nothing_between_calls(toy, cause):
    rank = ToyRank(toy)
    rank.borrows_weights = cause == "borrowed weights"
    options = {
        "turned off": {"prefix_caching": False},
        "a caller's backend": {"attention": lambda q, k, v, *others, **more: q[..., : v.shape[2]]},
    }
    model = Decoder(rank, **options.get(cause, {}))
    assert [model.generate(prompt(40), 1, details=True).cached_tokens for _ in range(2)] == [0, 0]


def test_a_step_that_raises_leaves_no_page_that_it_did_not_fill(toy):
    model, rank = load(toy)
    rank.before_cut = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        model.generate(prompt(40), 2)
    rank.before_cut = None
    assert model.generate(prompt(40), 2) == toy.greedy(prompt(40), 2)


def test_nan_in_one_prompt_does_not_reach_the_next_through_their_prefix():
    toy, ids = Toy([ODD, PLAIN]), prompt(40)
    bad = min(set(range(VOCAB)) - {*ids, *toy.greedy(ids, 2)})
    toy.tokens[bad] = torch.nan
    model, _ = load(toy)
    with pytest.raises(Error, match="NaN"):
        model.generate([*ids, bad], 2)
    assert model.generate(ids, 2) == toy.greedy(ids, 2)
