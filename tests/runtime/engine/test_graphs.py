"""The graph runner's logic on the CPU, with interpreted kernels and a stand-in for capture."""

import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from aotc.errors import Error
from aotc.layers.attention import triton_backend
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.triton_backend import PAGE_SIZE
from aotc.runtime.engine import backbone, graphs
from aotc.runtime.engine.prompt_graphs import step_shapes
from aotc.runtime.tasks.decoder.model import Decoder
from tests.support.capture import Capturing, recordable
from tests.support.interpreted_kernels import interpreted_kernels
from tests.support.options import assert_scored
from tests.support.toy_decoder import Toy, ToyRank, prompt, token_bytes

pytest.importorskip("triton")

SITE = AttentionSpec(heads=2, kv_heads=1, head_dim=8, value_dim=8, dtype="float32", scale=0.5)


@pytest.fixture(scope="module")
def toy():
    return Toy([SITE])


@pytest.fixture
def load(toy, monkeypatch):
    monkeypatch.setattr(backbone, "open_device", Capturing)
    monkeypatch.setattr(triton_backend, "_BLOCKS_TO_FILL", 2)

    def load(pages=8, attention=None, pieces=(), toy=toy, **options):
        kernels = {name: recordable(kernel) for name, kernel in interpreted_kernels(toy.sites).items()}
        rank = ToyRank(toy, kernels=kernels, **options)
        rank.pieces.update(pieces)
        return Decoder(rank, kv_cache_bytes=pages * PAGE_SIZE * token_bytes(toy), attention=attention), rank

    return load


def test_a_graph_is_captured_once_and_then_runs_without_the_host(toy, load):
    model, rank = load()
    assert model.generate(prompt(5), 6) == toy.greedy(prompt(5), 6)
    assert (rank.counts["graph_captures"], rank.counts["graph_replays"], rank.counts["graph_uploads"]) == (
        1,
        5,
        1,
    )
    assert model.generate(prompt(6), 3) == toy.greedy(prompt(6), 3)
    assert rank.counts["graph_captures"] == 1


def test_logprobs_stay_with_their_tokens_though_steps_are_read_late(toy, load):
    model, rank = load()
    ids = prompt(20)
    other = model.stream(prompt(3), 9)
    first = next(other)
    answer = model.generate(ids, 3, details=True, logprobs=2, prompt_logprobs=2)
    expected = toy.logits([*ids, *answer.token_ids[:-1]]).log_softmax(-1)
    assert_scored([*answer.prompt_logprobs[1:], *answer.logprobs], ids[1:] + toy.greedy(ids, 3), expected, 2)
    assert [first, *other] == toy.greedy(prompt(3), 9) and rank.counts["graph_replays"] > 2


def test_a_size_of_prompt_is_captured_when_it_comes_again(toy, load):
    model, rank = load()
    assert model.generate(prompt(5), 1) == toy.greedy(prompt(5), 1)
    assert rank.counts["prompt_graph_captures"] == 0
    for prompts in ([prompt(9)], [prompt(1), prompt(12), prompt(3)], [prompt(2)]):
        assert model.generate(prompts, 2) == [toy.greedy(ids, 2) for ids in prompts]
    assert (rank.counts["prompt_graph_captures"], rank.counts["prompt_graph_replays"]) == (1, 3)
    # The first call, and the two passes of the capture.
    assert rank.batches.count(16) == 3


def test_chunks_of_a_long_prompt_replay_with_the_context_before_them(toy, load):
    model, rank = load()
    assert model.generate(prompt(70), 2) == toy.greedy(prompt(70), 2)
    assert rank.counts["prompt_graph_replays"] == 4


def test_the_most_prompts_and_their_padding_have_tiles_and_more_run_plainly(toy, load, monkeypatch):
    monkeypatch.setattr(Capturing, "step_tokens", 128)
    monkeypatch.setattr(Capturing, "max_sequences", 9)
    model, rank = load(pages=10)
    for count, rows in ((8, 128), (9, 73)):
        prompts = [prompt(65, count), *[prompt(1, seed) for seed in range(count - 1)]]
        assert model.generate(prompts, 1) == [toy.greedy(ids, 1) for ids in prompts]
        assert rank.batches[-1] == rows


def test_each_decode_step_is_launched_before_the_last_is_read(load):
    model, _ = load()
    model.generate(prompt(5), 4)
    assert " ".join(model._backbone.device.events) == "launch wait launch launch wait launch wait wait"


def test_padding_rows_and_captures_leave_running_sequences_alone(toy, load):
    prompts = [prompt(length) for length in (3, 60, 1, 9, 4)]
    ends = [toy.greedy(prompts[0], 3)[-1], toy.greedy(prompts[3], 5)[-1]]
    model, rank = load(pages=3, end_tokens=ends)
    expected = [toy.greedy(ids, 8, ends) for ids in prompts]
    assert len({len(tokens) for tokens in expected}) > 2
    assert model.generate(prompts, 8) == expected
    assert rank.counts["graph_captures"] > 1


def test_graphs_follow_the_page_tables_through_sharing_sliding_and_preemption(load, monkeypatch):
    monkeypatch.setattr(Capturing, "step_tokens", 256)
    toy = Toy([replace(SITE, window=9), SITE])
    model, rank = load(pages=4, toy=toy)
    prompts = [prompt(126), [*prompt(126)[:64], *prompt(63)]]
    assert model.generate(prompts, 5) == [toy.greedy(ids, 5) for ids in prompts]
    usage = model.usage()
    assert (usage.cached_tokens, usage.preemptions, usage.pages_in_use) == (64, 1, 0)
    assert rank.counts["graph_replays"] >= 4


def test_sampling_inside_a_graph_gives_the_tokens_of_the_plain_path(toy, load):
    model, rank = load()
    prompts = [prompt(2), prompt(3), prompt(4)]
    for options in ({"temperature": 2.0}, {"temperature": 2.0, "top_k": 30, "top_p": 0.9}):
        expected = Decoder(ToyRank(toy), attention="sdpa").generate(prompts, 4, seed=1, **options)
        assert model.generate(prompts, 4, seed=1, **options) == expected
    assert rank.counts["graph_replays"] == 6


RULES = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}


@pytest.mark.parametrize("options", [RULES, {**RULES, "temperature": 2.0, "top_k": 30, "seed": 1}])
def test_rules_see_every_token_though_steps_are_launched_ahead(toy, load, options):
    prompts = [prompt(2), prompt(20), prompt(4)]
    expected = Decoder(ToyRank(toy), attention="sdpa").generate(prompts, 7, **options)
    assert expected != [toy.greedy(ids, 7) for ids in prompts]
    model, rank = load()
    plain = model.stream(prompt(3), 12)
    first = next(plain)
    assert model.generate(prompts, 7, **options) == expected
    assert [first, *plain] == toy.greedy(prompt(3), 12)
    assert rank.counts["graph_replays"] >= 7
    assert [model.generate(prompts[0], 2, **options) for _ in range(2)] == [expected[0][:2]] * 2
    assert rank.counts["prompt_graph_replays"] > 0


def test_a_step_with_rules_waits_only_for_the_one_before_and_once_it_is_running(load, monkeypatch):
    model, _ = load()
    events, replay = model._backbone.device.events, graphs.Graphs.replay
    monkeypatch.setattr(graphs.Graphs, "replay", lambda *args: events.append("replay") or replay(*args))
    model.generate(prompt(5), 4, **RULES)
    assert " ".join(events) == "launch wait replay launch replay wait launch replay wait launch wait"


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_k": 1}, {"min_length": 50}])
def test_nan_inside_a_graph_ends_its_own_sequence_and_no_other(load, toy, monkeypatch, options):
    good, bad = prompt(3), prompt(6)
    before, expected = toy.greedy(bad, 3), toy.greedy(good, 3)
    monkeypatch.setattr(toy, "positions", toy.positions.index_fill(0, torch.tensor(8), torch.nan))
    model, _ = load(end_tokens=-1)
    failing, other = model.stream(bad, 8, **options), model.stream(good, 3, **options)
    assert [next(failing), next(other), next(failing), next(failing)] == [before[0], expected[0], *before[1:]]
    with pytest.raises(Error, match="hold NaN"):
        next(failing)
    assert [*other] == expected[1:] and model.generate([good] * 2, 3, **options) == [expected] * 2


def test_a_step_in_flight_for_a_dropped_stream_does_not_reach_the_next_in_its_slot(toy, load):
    model, _ = load(pages=1)
    stream = model.stream(prompt(4), 20)
    assert [next(stream), next(stream)] == toy.greedy(prompt(4), 2)
    del stream
    assert model.generate(prompt(5), 4) == toy.greedy(prompt(5), 4)


def test_ctrl_c_just_after_a_replay_loses_no_token(toy, load, monkeypatch):
    model, _ = load()
    stream = model.stream(prompt(4), 7)
    start = [next(stream), next(stream)]

    def interrupt(self, tensor):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Capturing, "read", interrupt)
        model.generate(prompt(2), 3)
    assert [*start, *stream] == toy.greedy(prompt(4), 7)


def test_warmup_captures_the_layers_once_for_every_way_of_sampling(toy, load):
    model, rank = load()
    assert model.generate(prompt(3), 2) == toy.greedy(prompt(3), 2)
    model.warmup()
    counts, passes = dict(rank.counts), len(rank.batches)
    # Batches of 1, 2 and 4, after the first call's graph, and one size of prompt.
    assert (counts["open_all"], counts["graph_captures"], counts["prompt_graph_captures"]) == (1, 4, 1)
    plain, prompts = Decoder(ToyRank(toy), attention="sdpa"), [prompt(2), prompt(3), prompt(4)]
    for options in ({}, {"temperature": 2.0}, {"temperature": 2.0, "top_p": 0.9}, RULES):
        assert model.generate(prompts, 3, seed=1, **options) == plain.generate(prompts, 3, seed=1, **options)
    assert len(rank.batches) == passes


def test_steps_past_the_cap_on_graphs_run_plainly(toy, load, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 1)
    model, rank = load()
    assert model.generate(prompt(3), 3) == model.generate(prompt(3), 3, temperature=1.0, top_k=1)
    assert (rank.counts["graph_captures"], rank.counts["steps_past_graph_cap"]) == (1, 2)


def test_prompts_that_join_running_sequences_replay_with_them(toy, load, monkeypatch):
    monkeypatch.setattr(Capturing, "step_tokens", 64)
    model, rank = load()
    streams = [model.stream(prompt(length), 9) for length in (60, 3)]
    starts = [next(stream) for stream in streams]
    # The first has rows among those that could be decodes, and the second fills a step.
    for prompts in ([prompt(2), prompt(19)], [prompt(70)]):
        assert model.generate(prompts, 2) == [toy.greedy(ids, 2) for ids in prompts]
    for length, start, stream in zip((60, 3), starts, streams, strict=True):
        assert [start, *stream] == toy.greedy(prompt(length), 9)
    assert (rank.counts["prompt_graph_captures"], rank.counts["prompt_graph_replays"]) == (1, 3)


def test_mixed_steps_have_graphs_only_where_the_host_would_be_the_slower():
    def mixed(slots, hidden_size):
        return [tuple(shape) for shape in step_shapes(4096, slots, hidden_size) if shape.decodes]

    assert mixed(512, 4096) == [(64, 16), (128, 16), (128, 64)]
    assert mixed(17, 4096) == [(64, 16), (128, 16)] and (1024, 256) in mixed(512, 1024)
    assert mixed(1, 1024) == mixed(512, 8192) == []


@pytest.mark.parametrize(
    "options",
    [
        {"level": 1},
        {"attention": "sdpa"},
        {"group": SimpleNamespace(capturable=False, exchange=lambda v: [v], min_int=lambda v: v)},
    ],
)
def test_some_setups_run_without_graphs(toy, load, options):
    model, rank = load(**options)
    assert model.generate(prompt(3), 3) == toy.greedy(prompt(3), 3)
    assert rank.counts["graph_captures"] == 0


def test_a_piece_that_has_no_artifact_is_never_captured(toy, load):
    pieces = {"compiled": SimpleNamespace(artifacts=("a.so",)), "failed": SimpleNamespace(artifacts=())}
    model, rank = load(pieces=pieces)
    assert model.generate(prompt(3), 3) == toy.greedy(prompt(3), 3)
    assert rank.counts["graph_captures"] == 0


def test_logits_come_from_the_prefill_kernel(toy, load):
    logits = load()[0]([prompt(70), prompt(70, 1)], [[1] * 70, [1] * 5 + [0] * 65]).logits
    torch.testing.assert_close(logits[0], toy.logits(prompt(70)), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits[1, :5], toy.logits(prompt(70, 1)[:5]), atol=1e-4, rtol=1e-4)


def test_graphs_keep_no_dropped_model_alive(load):
    gc.disable()
    try:
        model, _ = load()
        for _ in range(2):
            model.generate(prompt(3), 2)
        runner = weakref.ref(model._generation._started[0]._runner)
        del model
        assert runner() is None
    finally:
        gc.enable()


def test_sizes_are_those_listed_and_then_buckets():
    assert graphs.graph_sizes([8, 1, 3, 999], 100) == [1, 3, 8, 16, 32, 48, 64, 96, 100]
    assert graphs.graph_sizes([], 3) == [1, 2, 3]
