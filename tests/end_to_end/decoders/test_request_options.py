"""Each request's own options, with transformers as the judge."""

import asyncio
import gc
import json
import re
import threading
import weakref

import pytest
import torch

import aotc
from aotc.runtime.device import Cpu
from aotc.runtime.engine.driver import Driver
from aotc.runtime.engine.engine import Engine
from aotc.runtime.engine.request import RequestState
from tests.support.bundles import aotc_command
from tests.support.decoders import PROMPTS, greedy
from tests.support.options import (
    END,
    SCHEMA,
    WIDTH,
    assert_all_scored,
    assert_fits_schema,
    logprobs_of,
    save_talker,
)
from tests.support.processes import run_ranks

TEXT = "the river is"
LONG = [(7 * i) % WIDTH for i in range(50)]
# Keeps a random model to whole characters, and to tokens of more than one.
WORDS = {token: 30.0 for token in range(260, 280)}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("options")
    eager, tokenizer = save_talker(root / "model")
    aotc.build(root / "model", cache_dir=root / "cache", level=0, target="cpu")
    return root, eager, tokenizer


@pytest.fixture
def model(built, monkeypatch):
    monkeypatch.setattr(Cpu, "step_tokens", 16)
    return aotc.load(built[0] / "model", cache_dir=built[0] / "cache")


@pytest.fixture
def eager(built):
    return built[1]


@pytest.fixture
def tokenizer(built):
    return built[2]


def best_allowed(eager, ids, count, change):
    """Greedy tokens, where `change(scores, answer)` edits each step's scores."""
    answer = []
    while len(answer) < count and END not in answer:
        scores = logprobs_of(eager, [*ids, *answer])[-1]
        change(scores, answer)
        answer.append(int(scores.argmax()))
    return answer


def test_penalties_count_the_answer_and_a_bias_applies_throughout(model, eager):
    ids, bias = PROMPTS[0], {5: 9.0, "9": 8.0, END: -100}

    def change(scores, answer):
        for token, added in bias.items():
            scores[int(token)] += added
        for token in set(answer):
            scores[token] -= 1.5 + 0.7 * answer.count(token)

    expected = best_allowed(eager, ids, 20, change)
    assert model.generate(ids, 20, logit_bias=bias, presence_penalty=1.5, frequency_penalty=0.7) == expected
    assert expected != model.generate(ids, 20, logit_bias=bias) != greedy(eager, ids, 20)


def test_a_stop_string_is_found_across_tokens_and_is_never_shown(model, tokenizer):
    options = {"logit_bias": WORDS, "frequency_penalty": 1.0, "max_new_tokens": 12}
    free = model.generate(TEXT, details=True, **options)
    assert (free.text, free.finish_reason) == (tokenizer.decode(free.token_ids), "length")
    assert free.prompt_tokens == len(tokenizer.encode(TEXT))
    for start in range(len(free.text) - 4):
        stop = free.text[start : start + 5]
        # The other is begun and never completed, so what is held back for it must come out.
        stops = [stop, free.text[:3] + "\0"]
        count = next(n for n in range(13) if stop in tokenizer.decode(free.token_ids[:n]))
        answer = model.generate(TEXT, details=True, stop=stops, **options)
        assert (answer.text, answer.finish_reason) == (free.text[: free.text.index(stop)], "stop")
        assert answer.token_ids == free.token_ids[:count]
        assert "".join(model.stream(TEXT, stop=stops, **options)) == answer.text
    assert model.generate(tokenizer.encode(TEXT), stop=stop, **options) == answer.token_ids
    assert "".join(model.stream(TEXT, stop=free.text[-2:] + "\0", **options)) == free.text


def test_a_stop_token_ends_the_ids_and_is_left_out_of_the_text(model, tokenizer):
    options = {"logit_bias": WORDS, "frequency_penalty": 9.0, "ignore_eos": True, "details": True}
    free = model.generate(TEXT, 6, **options).token_ids
    answer = model.generate(TEXT, 6, stop_token_ids=[free[3]], **options)
    assert (answer.token_ids, answer.finish_reason) == (free[:4], "stop")
    assert answer.text == tokenizer.decode(free[:3])


def test_a_stop_string_may_name_a_special_token(model):
    assert model.generate(PROMPTS[0], 5, logit_bias={1: 100}) == [1] * 5
    assert model.generate(PROMPTS[0], 5, logit_bias={1: 100}, stop="<s>") == [1]


def test_logprobs_are_the_models_own_through_chunks_rules_and_sampling(model, eager):
    options = {"logprobs": 3, "prompt_logprobs": 3, "details": True, "temperature": 2.0, "seed": 1}
    prompts = [LONG, *PROMPTS, LONG[:17], LONG]
    answers = model.generate(prompts, 5, repetition_penalty=2.0, **options)
    for ids, answer in zip(prompts, answers, strict=True):
        assert_all_scored(answer, eager, ids, 3)
    assert [answer.token_ids for answer in answers] == model.generate(
        prompts, 5, repetition_penalty=2.0, temperature=2.0, seed=1
    )
    parts = list(model.stream(LONG, 5, repetition_penalty=2.0, **options))
    assert [part.finish_reason for part in parts] == [None] * 4 + ["length"]
    assert [part.prompt_logprobs is not None for part in parts] == [True] + [False] * 4
    assert [part.logprobs[0].token_id for part in parts] == answers[0].token_ids


def test_a_prompt_that_fills_the_context_is_scored_without_an_answer(model, eager):
    ids = (LONG * 3)[: model.max_model_len]
    answer = model.generate(ids, 0, details=True, logprobs=0, prompt_logprobs=0)
    assert (answer.token_ids, answer.text, answer.finish_reason) == ([], "", "length")
    assert_all_scored(answer, eager, ids, 0)


def test_a_regex_takes_the_best_token_that_keeps_to_it(model, eager, tokenizer):
    choices = ["the river", "the Nile is long", "wide and long"]

    def change(scores, answer):
        so_far = tokenizer.decode(answer)
        for token in range(WIDTH):
            text = tokenizer.decode([token], skip_special_tokens=True)
            if not text or not any(choice.startswith(so_far + text) for choice in choices):
                scores[token] = -torch.inf

    for ids in PROMPTS:
        answer = model.generate(ids, 30, regex="|".join(choices), details=True)
        assert answer.text in choices and answer.finish_reason == "stop"
        assert answer.token_ids[:1] == best_allowed(eager, ids, 1, change)
    assert model.generate(TEXT, 30, regex=r"a/\d{3}\n", details=True, temperature=1.0).text[:2] == "a/"
    assert model.generate(TEXT, 2, regex="[0-9]{40}", details=True).finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "last"),
    [({}, END), ({"stop_token_ids": [70]}, 70), ({"eos_token_id": 70}, 70), ({"ignore_eos": True}, None)],
)
def test_an_answer_may_end_only_where_it_matches(options, last, model):
    bias = {END: 50, 70: 60}
    answer = model.generate(TEXT, 9, regex="[0-9]{4,}", logit_bias=bias, details=True, **options)
    assert re.fullmatch("[0-9]{4}" if last else "[0-9]{9}", answer.text)
    assert answer.token_ids[len(answer.text) :] == ([last] if last else [])


def test_sampled_answers_fit_their_schema(model):
    torch.manual_seed(0)
    texts = model.generate([TEXT] * 8, 110, json_schema=SCHEMA, temperature=1.0)
    for text in texts:
        assert_fits_schema(text)
    assert len(set(texts)) > 1


CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(4000)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "river"}}, "json_schema cannot be used: Invalid type"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#"}}, "json_schema cannot be used"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {"enum": list(range(20_000))}}, "more than 10000 values"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "too many definitions"),
        ({"json_schema": {"pattern": "a?" * 9000}}, "a pattern of more than"),
        ({"regex": "("}, "regex cannot be used"),
        ({"regex": "a", "json_schema": {}}, "both"),
        ({"stop": [""]}, "stop must be"),
        ({"stop": ["a"] * 65}, "stop must be"),
        ({"logprobs": 21, "details": True}, "from 0 to 20"),
        ({"logprobs": 1}, "details=True"),
        ({"logit_bias": {WIDTH: 1}}, "logit_bias holds 320"),
        ({"logit_bias": {"river": 1}}, "logit_bias must be"),
        ({"stop_token_ids": [-1]}, "stop_token_ids holds -1"),
    ],
)
def test_a_bad_option_is_refused_before_anything_runs(options, message, model):
    with pytest.raises(aotc.Error, match=message):
        model.stream(TEXT, **options)


MIXED = [
    {"temperature": 1.0, "top_p": 0.9, "seed": 1, "logprobs": 2},
    {"json_schema": SCHEMA, "temperature": 1.0, "seed": 2},
    {"logit_bias": WORDS, "frequency_penalty": 3.0, "stop": "ver"},
    {"prompt_logprobs": 1},
    {},
]


def test_astreams_with_different_options_share_steps_and_get_what_they_get_alone(model):
    alone = [model.generate(TEXT, 20, details=True, **options) for options in MIXED]
    steps_alone = aotc.stats(model)["steps"]

    async def main():
        driver = Driver(model.client())
        prepared = [model.prepare_request(TEXT, 20, **options) for options in MIXED]
        feeds = model.client().lock.run(lambda: [driver.submit(each) for each in prepared])
        wholes = [await feed.whole() for feed in feeds]
        assert aotc.stats(model)["steps"] - steps_alone < 25 < steps_alone

        async def join(options):
            parts = [part async for part in model.astream(TEXT, 20, details=True, **options)]
            return "".join(part.text for part in parts), parts[-1].finish_reason

        return wholes, await asyncio.gather(*map(join, MIXED))

    wholes, joined = asyncio.run(main())
    assert [each.token_ids for each in wholes] == [each.token_ids for each in alone]
    assert joined == [(each.text, each.finish_reason) for each in alone]
    assert [len(each.logprobs or ()) for each in wholes] == [len(alone[0].token_ids), 0, 0, 0, 0]


def test_an_astream_that_is_left_is_aborted_and_the_model_can_be_freed(built, eager, monkeypatch):
    model = aotc.load(built[0] / "model", cache_dir=built[0] / "cache")
    step, may_go_on = Engine.step, threading.Semaphore(1)
    monkeypatch.setattr(Engine, "step", lambda self: may_go_on.acquire() and step(self))

    async def main():
        stream = model.astream(PROMPTS[0], 100, ignore_eos=True)
        first = await anext(stream)
        await stream.aclose()
        may_go_on.release(200)
        return first, [token async for token in model.astream(PROMPTS[1], 5, ignore_eos=True)]

    assert asyncio.run(main()) == (greedy(eager, PROMPTS[0], 1)[0], greedy(eager, PROMPTS[1], 5))
    assert aotc.stats(model)["steps"] <= 2 + 5
    client = weakref.ref(model.client())
    model.close()
    gc.collect()
    assert client() is None


def test_a_failed_step_is_reported_to_every_reader_and_the_next_request_runs(model, eager, monkeypatch):
    async def main():
        failures = []
        driver = Driver(model.client(), on_failure=failures.append)
        prepared = model.prepare_request(PROMPTS[0], 4, ignore_eos=True)
        with monkeypatch.context() as patch:
            patch.setattr(Engine, "step", lambda self: 1 / 0)
            feeds = [driver.submit(prepared), driver.submit(prepared)]
            for reading in (feeds[0].whole(), anext(feeds[1])):
                with pytest.raises(aotc.Error, match="the engine failed: ZeroDivisionError"):
                    await reading
        answer = await driver.submit(prepared).whole()
        assert isinstance(failures[0], ZeroDivisionError)
        return answer.token_ids

    assert asyncio.run(main()) == greedy(eager, PROMPTS[0], 4)


@pytest.mark.parametrize("options", MIXED[:3], ids=["logprobs", "schema", "stop"])
def test_an_answer_is_the_same_if_a_step_loses_the_token_that_was_watched(options, model, monkeypatch):
    options = {"logprobs": 0, "stop": "\0\0", "details": True, "max_new_tokens": 20, **options}
    expected = model.generate(TEXT, **options)
    stream, watch = model.stream(TEXT, **options), RequestState.watch
    parts = [next(stream)]
    with monkeypatch.context() as patch:
        patch.setattr(RequestState, "watch", lambda self, update: watch(self, update) and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.generate(PROMPTS[0], 3)
    parts += stream
    assert "".join(part.text for part in parts) == expected.text
    assert [entry.token_id for part in parts for entry in part.logprobs] == expected.token_ids


def test_the_command_leaves_a_stop_string_out_and_prints_logprobs(built, model):
    options = {"logit_bias": WORDS, "frequency_penalty": 1.0, "logprobs": 1}
    free = model.generate(TEXT, 12, details=True, **options)
    stop = free.text[7:12]
    settings = [f"--set={name}={json.dumps(value)}" for name, value in (options | {"stop": stop}).items()]
    words = ["--model", built[0] / "model", "--cache-dir", built[0] / "cache", "--prompt", TEXT, "--json"]
    printed = json.loads(aotc_command("run", *words, *settings).stdout)
    assert printed["text"] == free.text[: free.text.index(stop)]
    assert [entry["token_id"] for entry in printed["logprobs"]] == printed["token_ids"]


def test_a_request_that_is_preempted_gives_the_same_answer(built, model):
    options = {"json_schema": {"type": "array", "items": SCHEMA, "minItems": 9}, "stop": "\0", "seed": 3}
    options |= {"temperature": 1.0, "logprobs": 1, "prompt_logprobs": 1, "presence_penalty": 1.0}
    prompts = [LONG[:20], LONG[1:30], LONG[:20] + PROMPTS[0]]
    small = aotc.load(built[0] / "model", cache_dir=built[0] / "cache", kv_cache_bytes=384 * 96)
    answers, roomy = (each.generate(prompts, 40, details=True, **options) for each in (small, model))
    assert small.usage().preemptions > 0
    assert [(each.token_ids, each.text) for each in answers] == [
        (each.token_ids, each.text) for each in roomy
    ]
    for ids, answer in zip(prompts, answers, strict=True):
        assert_all_scored(answer, built[1], ids, 1)


ON_RANKS = """
    import asyncio, dataclasses
    model = aotc.load(given["model"], cache_dir=given["cache"], device="cpu", tp=2, pp=2)
    scored = model.generate(given["long"], 3, details=True, logprobs=2, prompt_logprobs=2)
    async def read(options):
        parts = model.astream(given["text"], 20, details=True, **options)
        return "".join([part.text async for part in parts])
    async def main():
        return await asyncio.gather(*map(read, given["mixed"]))
    result = {"scored": dataclasses.asdict(scored), "texts": asyncio.run(main())}
"""


def test_ranks_agree_on_every_option(built, model, eager):
    root = built[0]
    aotc.build(root / "model", cache_dir=root / "ranks", level=0, target="cpu", tp=2, pp=2)
    given = {"model": root / "model", "cache": root / "ranks", "long": LONG, "text": TEXT, "mixed": MIXED}
    first, *others = run_ranks(4, ON_RANKS, given)
    assert others == [first] * 3
    assert first["texts"] == [model.generate(TEXT, 20, details=True, **options).text for options in MIXED]
    scored = first["scored"]
    for name in ("logprobs", "prompt_logprobs"):
        scored[name] = [
            each
            and aotc.Logprob(each["token_id"], each["logprob"], {int(k): v for k, v in each["top"].items()})
            for each in scored[name]
        ]
    assert_all_scored(aotc.Completion(**scored), eager, LONG, 2)
