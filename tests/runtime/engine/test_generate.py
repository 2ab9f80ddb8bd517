import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aotc.errors import InputMismatch, UsageError
from aotc.layers.attention import torch_backend
from aotc.runtime.device import Cpu
from aotc.runtime.tasks.decoder.model import Decoder
from tests.support.toy_decoder import CONTEXT, VOCAB, ToyRank, prompt, token_bytes


def test_greedy_tokens_equal_those_of_a_model_with_no_cache(toy):
    model = Decoder(ToyRank(toy))
    prompts = [prompt(1), prompt(5), prompt(40)]
    expected = [toy.greedy(ids, 20) for ids in prompts]
    assert [model.generate(ids, max_new_tokens=20) for ids in prompts] == expected
    assert model.generate(prompts, max_new_tokens=20) == expected
    assert list(model.stream(prompts[1], max_new_tokens=20)) == expected[1]


def test_prompts_share_their_steps(toy):
    rank = ToyRank(toy)
    Decoder(rank).generate([prompt(3), prompt(9), prompt(4)], max_new_tokens=4)
    assert rank.batches == [16, 3, 3, 3]


def test_a_long_prompt_is_fed_in_chunks_beside_running_sequences(toy, monkeypatch):
    monkeypatch.setattr(Cpu, "step_tokens", 10)
    rank = ToyRank(toy)
    prompts = [prompt(4), prompt(20)]
    assert Decoder(rank).generate(prompts, max_new_tokens=4) == [toy.greedy(ids, 4) for ids in prompts]
    assert rank.batches == [4 + 6, 1 + 9, 1 + 5, 2, 1, 1]


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.lists(st.integers(1, 50), min_size=2, max_size=7),
    new=st.integers(1, 14),
    pages=st.integers(4, 9),
    step_tokens=st.integers(5, 60),
    end_tokens=st.lists(st.integers(0, VOCAB - 1), max_size=8),
    in_place=st.booleans(),
    sampled=st.booleans(),
)
def test_each_prompt_gets_the_tokens_that_it_gets_alone(
    toy, lengths, new, pages, step_tokens, end_tokens, in_place, sampled
):
    prompts = [prompt(length, seed) for seed, length in enumerate(lengths)]
    options = {"temperature": 1.5, "top_k": 20, "seed": 3} if sampled else {}
    alone = Decoder(ToyRank(toy, end_tokens=end_tokens))
    expected = [
        alone.generate(ids, new, **options) if sampled else toy.greedy(ids, new, end_tokens)
        for ids in prompts
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cpu, "step_tokens", step_tokens)
        patch.setattr(Cpu, "max_sequences", 4)
        patch.setattr(torch_backend, "_MASKED_QUERIES", 9)
        patch.setattr(torch_backend, "_GATHERED_TOKENS", 100)
        patch.setattr(torch_backend, "_WORTH_A_CALL", 100 if in_place else 1 << 20)
        model = Decoder(ToyRank(toy, end_tokens=end_tokens), kv_cache_bytes=pages * 16 * token_bytes(toy))
        assert model.generate(prompts, new, **options) == expected


def test_a_sequence_whose_pages_are_scattered_is_read_in_order(toy):
    model = Decoder(ToyRank(toy), kv_cache_bytes=4 * 16 * token_bytes(toy))
    dropped, kept = model.stream(prompt(2), 10), model.stream(prompt(3), 10)
    next(dropped), next(kept)
    dropped.close()
    assert model.generate(prompt(30), 15) == toy.greedy(prompt(30), 15)


def test_generation_stops_after_an_end_token_unless_told_to_ignore_it(toy):
    tokens = toy.greedy(prompt(5), 12)
    model = Decoder(ToyRank(toy, end_tokens=tokens[4]))
    expected = tokens[: tokens.index(tokens[4]) + 1]
    assert model.generate(prompt(5), 12) == list(model.stream(prompt(5), 12)) == expected
    assert model.generate(prompt(5), 12, ignore_eos=True) == tokens


def test_prompts_may_be_tensors_arrays_or_tuples(toy):
    model = Decoder(ToyRank(toy))
    ids = prompt(6)
    expected = toy.greedy(ids, 3)
    for single in (torch.tensor(ids), np.array(ids, dtype=np.int32), tuple(ids), list(torch.tensor(ids))):
        assert model.generate(single, 3) == expected
    for several in (torch.tensor([ids, ids]), [torch.tensor(ids), ids]):
        assert model.generate(several, 3) == [expected, expected]
    assert model.generate(ids, 0) == []


@pytest.mark.parametrize(
    ("prompts", "options", "error", "says"),
    [
        ([1, -1], {}, InputMismatch, "holds -1"),
        ([[1], [VOCAB]], {}, InputMismatch, f"prompt 1 holds {VOCAB}"),
        ([1 << 70], {}, InputMismatch, "integers"),
        ([], {}, InputMismatch, "empty"),
        ([[1], []], {}, InputMismatch, "empty"),
        ("", {}, InputMismatch, "empty"),
        (None, {}, InputMismatch, "integers"),
        ([1.5], {}, InputMismatch, "integers"),
        ([[[1]]], {}, InputMismatch, "shape"),
        ([1] * (CONTEXT + 1), {}, InputMismatch, "context length of 200"),
        ("hello", {}, UsageError, "tokenizer.json"),
        ([1], {"chat": True}, UsageError, "needs text"),
        ([1], {"max_new_tokens": -1}, UsageError, "max_new_tokens"),
        ([1], {"temperature": float("nan")}, UsageError, "temperature"),
        ([1], {"temperature": -1}, UsageError, "temperature"),
        ([1], {"top_k": 1.5}, UsageError, "top_k"),
        ([1], {"top_p": 0}, UsageError, "top_p"),
        ([1], {"seed": "1"}, UsageError, "seed"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(toy, prompts, options, error, says):
    rank = ToyRank(toy)
    model = Decoder(rank)
    with pytest.raises(error, match=says):
        model.generate(prompts, **options)
    with pytest.raises(error):
        model.stream(prompts, **options)
    assert rank.batches == []
    assert model.generate([1], 2) == toy.greedy([1], 2)


@pytest.mark.parametrize(
    "options",
    [
        {"max_model_len": 0},
        {"max_model_len": CONTEXT + 1},
        {"kv_cache_bytes": 100},
        {"kv_cache_bytes": "1GB"},
    ],
)
def test_bad_capacity_is_refused_at_load(toy, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Decoder(ToyRank(toy), **options)


def test_generation_stops_with_a_warning_at_the_context_length(toy):
    model = Decoder(ToyRank(toy), max_model_len=12)
    with pytest.warns(UserWarning, match="context length"):
        assert model.generate(prompt(9), 10) == toy.greedy(prompt(9), 3)
    with pytest.warns(UserWarning, match="context length"):
        assert list(model.stream(prompt(12), 10)) == []


def test_a_store_smaller_than_the_context_is_the_limit(toy):
    model = Decoder(ToyRank(toy), kv_cache_bytes=16 * token_bytes(toy))
    with pytest.warns(UserWarning, match="KV store"):
        assert model.generate(prompt(9), 10) == toy.greedy(prompt(9), 7)
    with pytest.raises(InputMismatch, match="kv_cache_bytes"):
        model.generate(prompt(17))


def test_a_stream_that_nobody_reads_does_not_block_a_call_that_needs_its_pages(toy):
    model = Decoder(ToyRank(toy), kv_cache_bytes=2 * 16 * token_bytes(toy))
    paused = model.stream(prompt(10), 12)
    first = next(paused)
    assert model.generate(prompt(20), 5) == toy.greedy(prompt(20), 5)
    assert [first, *paused] == toy.greedy(prompt(10), 12)


def test_a_dropped_stream_costs_later_calls_nothing(toy):
    rank = ToyRank(toy)
    model = Decoder(rank)
    next(model.stream(prompt(10), 50))
    model.generate(prompt(4), 3)
    assert rank.batches == [10, 4, 1, 1]


@pytest.mark.parametrize("cuts", [1, 6, 11])
def test_ctrl_c_within_a_step_harms_no_other_request(toy, cuts):
    rank = ToyRank(toy)
    model = Decoder(rank)
    expected = model.generate(prompt(10), 12, temperature=1, seed=1)
    other = model.stream(prompt(10), 12, temperature=1, seed=1)
    start = [next(other), next(other)]
    calls = itertools.count()

    def interrupt():
        if next(calls) == cuts:
            raise KeyboardInterrupt

    rank.before_cut = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.generate([prompt(3), prompt(7)], 8)
    assert model.generate(prompt(7), 8) == toy.greedy(prompt(7), 8)
    assert [*start, *other] == expected


def test_each_thread_gets_its_own_result(toy):
    model = Decoder(ToyRank(toy), kv_cache_bytes=5 * 16 * token_bytes(toy))

    def work(length):
        ids = prompt(length)
        return model.generate(ids, 6), list(model.stream(ids, 6)), model(input_ids=[ids]).logits[0]

    with ThreadPoolExecutor(4) as pool:
        for length, (generated, streamed, logits) in zip(
            range(1, 30, 4), pool.map(work, range(1, 30, 4)), strict=True
        ):
            assert generated == streamed == toy.greedy(prompt(length), 6)
            torch.testing.assert_close(logits, toy.logits(prompt(length)), atol=1e-4, rtol=1e-4)


def test_dropping_the_model_frees_its_store_without_the_cycle_collector(toy):
    gc.disable()
    try:
        model = Decoder(ToyRank(toy))
        model.warmup()
        next(model.stream(prompt(3)))
        keys = weakref.ref(model._generation._started[0]._runner.memory.stores["attention"].layers[0][0])
        del model
        assert keys() is None
    finally:
        gc.enable()


def test_a_rank_takes_its_capacity_and_its_seed_from_the_group(toy):
    group = SimpleNamespace(
        size=2,
        capturable=False,
        exchange=lambda v: [v, v],
        min_int=lambda v: min(v, 2),
        broadcast_int=lambda v: 7,
    )
    model = Decoder(ToyRank(toy, group=group))
    assert model.generate(prompt(4), 9, temperature=2) == model.generate(prompt(4), 9, temperature=2, seed=7)
    with pytest.raises(InputMismatch, match="length of 32"):
        model.generate(prompt(33))


@pytest.mark.parametrize(("others_dropped_it", "batches"), [(0, [10, 5, 2]), (1, [10, 4, 1])])
def test_a_dropped_stream_is_cancelled_only_once_every_rank_has_dropped_it(toy, others_dropped_it, batches):
    group = SimpleNamespace(
        size=2,
        capturable=False,
        exchange=lambda v: [v, v],
        min_int=lambda v: v if v > 1 else min(v, others_dropped_it),
    )
    rank = ToyRank(toy, group=group)
    model = Decoder(rank)
    next(model.stream(prompt(10), 50))
    assert model.generate(prompt(4), 2) == toy.greedy(prompt(4), 2)
    assert rank.batches == batches


def test_a_stream_that_is_read_under_autocast_is_refused_and_harms_no_other(toy):
    model, ids = Decoder(ToyRank(toy)), prompt(5)
    refused, other = model.stream(ids, 8), model.stream(ids, 8)
    first = next(other)
    with torch.autocast("cpu"), pytest.raises(InputMismatch, match="autocast"):
        next(refused)
    assert [first, *other] == toy.greedy(ids, 8)
