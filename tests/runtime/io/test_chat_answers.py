import functools
import json
import random

import numpy as np
import pytest

from aotc.errors import UsageError
from aotc.hf.files import open_model
from aotc.runtime.io.chat.options import ChatOptions
from aotc.runtime.io.text import Tokenizer
from aotc.runtime.sampling.grammar import Matcher, read_vocabulary
from aotc.runtime.tasks.decoder.model import Decoder
from tests.support import toy_decoder
from tests.support.chat_formats import CALLED, FORMATS, REASONED, TOOLS, Format, save_chat_tokenizer

QUESTION = [{"role": "user", "content": "Rain?"}]
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folders = {name: save_chat_tokenizer(tmp_path_factory.mktemp("chat"), f) for name, f in FORMATS.items()}
    return {name: Tokenizer(open_model(folder)) for name, folder in folders.items()}


def reply_of(tokenizer, **given):
    options = ChatOptions.take(given)
    return tokenizer.chat.reply(tokenizer.encode_chat(QUESTION, options=options), options)


def split(tokenizer, reply, answer):
    """The text, reasoning and calls of an answer, which must be the same whole and token by token."""
    ids = tokenizer.encode(answer) if isinstance(answer, str) else answer
    results = []
    for pieces in ([tokenizer.decode(ids, reply.kept)], tokenizer.new_stream(reply.kept).follow(ids)):
        splitter = reply.splitter()
        parts = [*map(splitter.feed, pieces), splitter.finish()]
        calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.tool_calls]
        results.append(("".join(p.text for p in parts), "".join(p.reasoning for p in parts), calls))
    assert results[0] == results[1]
    return results[0]


@functools.cache
def vocabulary_of(tokenizer):
    return read_vocabulary(tokenizer.backend, tokenizer.backend.get_vocab_size(), [0])


def wander(tokenizer, lark, seed):
    """Random tokens that a grammar allows, leaning to those that end something."""
    size = tokenizer.backend.get_vocab_size()
    matcher, ids = Matcher(vocabulary_of(tokenizer).grammar(lark, "tools"), [0]), []
    enders = ['"', "]", "}", "\n</parameter>", "</think>", "<tool_call>"]
    enders = [tokenizer.encode(text) for text in enders] + [
        [n] for n in tokenizer.backend.get_added_tokens_decoder()
    ]
    letters, rng = {n for n in range(size) if tokenizer.decode([n]).isascii()}, random.Random(seed)
    while len(ids) < 2000:
        mask = np.unpackbits(np.frombuffer(matcher.state.compute_bitmask(), np.uint8), bitorder="little")
        fitting = [e for e in enders if mask[e[0]] and matcher.state.validate_tokens(e) == len(e)]
        if mask[0] and rng.random() < 0.3:
            return ids
        allowed = [n for n in np.flatnonzero(mask[:size]).tolist() if n in letters]
        new = rng.choice(fitting) if fitting and rng.random() < 0.4 else [rng.choice(allowed)]
        if new == [0]:
            return ids
        ids += new
        if matcher.completes(new):
            assert matcher.error() is None
            return ids
    raise AssertionError(tokenizer.decode(ids))


@pytest.mark.parametrize("name", FORMATS)
def test_an_answer_is_split_into_reasoning_and_calls(tokenizers, name):
    format, tokenizer = FORMATS[name], tokenizers[name]
    expected = ("", REASONED * format.reasons, CALLED[: format.calls])
    assert split(tokenizer, reply_of(tokenizer, tools=TOOLS), format.answer) == expected
    one = reply_of(tokenizer, tools=TOOLS, parallel_tool_calls=False)
    assert split(tokenizer, one, format.answer)[2] == CALLED[:1]


@pytest.mark.parametrize("name", FORMATS)
def test_an_answer_that_is_cut_short_gives_whole_calls_or_text(tokenizers, name):
    tokenizer = tokenizers[name]
    reply, ids = reply_of(tokenizer, tools=TOOLS), tokenizer.encode(FORMATS[name].answer)
    for stop in range(len(ids)):
        text, _, calls = split(tokenizer, reply, ids[:stop])
        assert calls == CALLED[: len(calls)]
        assert calls or ("007" in text) == ("007" in tokenizer.decode(ids[:stop]))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("text", [" a < b <t \n", '{"name": "Ada", "parameters": {}}', "[1] <tool", "\n"])
def test_plain_text_is_left_as_it_is(tokenizers, name, text):
    tokenizer = tokenizers[name]
    answer = f"<|channel|>final<|message|>{text}" if name == "gpt-oss" else text
    assert split(tokenizer, reply_of(tokenizer, tools=TOOLS), answer) == (text, "", [])


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_names_its_tool_and_fits_its_schema(tokenizers, name):
    tokenizer = tokenizers[name]
    reply = reply_of(
        tokenizer, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}
    )
    for seed in range(6):
        text, _, [(called, arguments)] = split(tokenizer, reply, wander(tokenizer, reply.grammar(None), seed))
        assert (text, called) == ("", "weather")
        assert isinstance(arguments.pop("city"), str) and arguments.pop("unit") in "CF"
        assert all(type(n) is int for n in [arguments.pop("days", 0), *arguments.pop("hours", [])])
        assert not arguments


@pytest.mark.parametrize("name", FORMATS)
def test_a_constrained_answer_may_reason_or_call_first(tokenizers, name):
    tokenizer = tokenizers[name]
    reply = reply_of(tokenizer, tools=TOOLS)
    found = [
        split(tokenizer, reply, wander(tokenizer, reply.grammar("/yes|no/"), seed)) for seed in range(24)
    ]
    assert all(text == "" if calls else text in ("yes", "no") for text, _, calls in found)
    assert {bool(calls) for _, _, calls in found} == {True, False}
    assert any(reasoning for _, reasoning, _ in found) == FORMATS[name].reasons


@pytest.mark.parametrize("name", FORMATS)
def test_strict_tools_leave_text_free_and_hold_calls_to_their_schemas(tokenizers, name):
    tokenizer = tokenizers[name]
    assert reply_of(tokenizer, tools=TOOLS).grammar(None) is None
    reply = reply_of(tokenizer, tools=STRICT)
    found = [split(tokenizer, reply, wander(tokenizer, reply.grammar(None), seed)) for seed in range(24)]
    assert any(text and not calls for text, _, calls in found)
    for called, arguments in (call for _, _, calls in found for call in calls):
        assert arguments == {} if called == "now" else {"city", "unit"} <= arguments.keys()


def test_text_around_calls_and_a_broken_call_are_not_lost(tokenizers):
    tokenizer = tokenizers["qwen"]
    answer = 'Wait.\n<tool_call>{"name": "now"}</tool_call> Done. <tool_call>{"name": now}</tool_call>'
    text, _, calls = split(tokenizer, reply_of(tokenizer, tools=TOOLS), answer)
    assert (text, calls) == ('Wait.\nDone. <tool_call>{"name": now}</tool_call>', [("now", {})])


@pytest.mark.parametrize(
    ("opening", "answer", "expected"),
    [
        ("<think>\n", "a </think>\n\nb", ("b", "a", [])),
        ("<think>\n", "never ends", ("", "never ends", [])),
        ("<think>\n\n</think>\n\n", "a <think>b</think>", ("a <think>b</think>", "", [])),
    ],
)
def test_a_template_may_open_or_close_the_reasoning(tokenizers, opening, answer, expected):
    tokenizer = tokenizers["qwen"]
    assert (
        split(tokenizer, reply_of(tokenizer, chat_template_kwargs={"opening": opening}), answer) == expected
    )


@pytest.mark.parametrize(
    ("template", "says"),
    [
        ("{{ messages[0].content }}", "ignores tools"),
        ("{{ tools | tojson }}{{ messages }}", "in a form that aotc can read"),
    ],
)
def test_tools_are_refused_where_calls_cannot_be_read(tmp_path, template, says):
    tokenizer = Tokenizer(open_model(save_chat_tokenizer(tmp_path, Format(template, ""))))
    with pytest.raises(UsageError, match=says):
        reply_of(tokenizer, tools=TOOLS)
    assert reply_of(tokenizer, tools=TOOLS, tool_choice="none") is None


@pytest.mark.parametrize("name", ["qwen", "gemma", "gpt-oss"])
def test_a_decoder_gives_the_parts_of_its_answer(tmp_path, monkeypatch, name):
    monkeypatch.setattr(toy_decoder, "VOCAB", 320)
    monkeypatch.setattr(toy_decoder, "CONTEXT", 1000)
    rank = toy_decoder.ToyRank(toy_decoder.Toy([toy_decoder.PLAIN]))
    rank.files = open_model(save_chat_tokenizer(tmp_path, FORMATS[name]))
    model = Decoder(rank)
    # The toy's tokens are all but random, and the bias has it open and close its reasoning.
    bias = dict.fromkeys(model.tokenizer.backend.get_added_tokens_decoder(), 100.0)
    sampling = {"temperature": 40.0, "logit_bias": bias}
    options = {"tools": TOOLS, "tool_choice": {"function": {"name": "now"}}, "details": True, **sampling}
    answers = [model.generate(QUESTION, 300, seed=seed, **options) for seed in range(4)]
    for seed, answer in enumerate(answers):
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")
        assert [(call.name, call.arguments) for call in answer.tool_calls] == [("now", "{}")]
        parts = list(model.stream(QUESTION, 300, seed=seed, **options))
        assert "".join(part.reasoning or "" for part in parts) == (answer.reasoning or "")
        assert [len(part.tool_calls) for part in parts] == [0] * (len(parts) - 1) + [1]
        assert model.generate(QUESTION, 300, regex="yes", seed=seed, **sampling) == "yes"
    assert any(answer.reasoning for answer in answers)
    with pytest.raises(UsageError, match="tools needs a chat"):
        model.generate("Rain?", tools=TOOLS)
