"""Chats and text completions through OpenAI's own client, judged by transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.support.servers import eager_answer

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est Zürich?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Bern", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}


def chat_ids(tiny, messages=CHAT, **options):
    return tiny.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def eager_text(tiny, ids, count, **options):
    return tiny.tokenizer.decode(eager_answer(tiny.eager, ids, count, **options), skip_special_tokens=True)


@torch.no_grad()
def eager_logprobs(tiny, ids):
    """Row `i` is for the token after `ids[i]`."""
    return tiny.eager(torch.tensor([ids])).logits[0].log_softmax(1)


def test_a_chat_is_eagers_whole_and_streamed(tiny, client):
    ids, call = chat_ids(tiny), dict(model="tiny", messages=CHAT, max_tokens=20, temperature=0)
    expected = eager_answer(tiny.eager, ids, 20)
    whole = client.chat.completions.create(**call)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert whole.choices[0].message.content == eager_text(tiny, ids, 20)
    assert whole.choices[0].finish_reason == ("length" if len(expected) == 20 else "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), len(expected))

    *chunks, last = client.chat.completions.create(
        **call, stream=True, stream_options={"include_usage": True}
    )
    for chunk in (*chunks, last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [each.choices[0].finish_reason for each in chunks[-2:]] == [None, whole.choices[0].finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert 0 < last.usage.prompt_tokens_details.cached_tokens < len(ids)


def test_a_chat_with_no_max_tokens_runs_to_the_end_of_the_context(client):
    messages = [{"role": "user", "content": "a" * 350}]
    answer = client.chat.completions.create(model="tiny", messages=messages, extra_body={"ignore_eos": True})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (512, "length")


def test_parts_of_text_and_template_variables_reach_the_template(tiny, client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    extra = {"chat_template_kwargs": {"opening": "Well,"}, "repetition_penalty": 1.5, "top_k": -1}
    answer = client.chat.completions.create(
        model="tiny", messages=parts, max_completion_tokens=8, temperature=0, extra_body=extra
    )
    ids = chat_ids(tiny, [{"role": "user", "content": "Hello"}], opening="Well,")
    assert answer.choices[0].message.content == eager_text(tiny, ids, 8, repetition_penalty=1.5)


def test_a_penalty_that_float32_cannot_hold_is_served(tiny, client):
    answer = client.chat.completions.create(
        model="tiny", messages=CHAT, max_tokens=4, temperature=0, extra_body={"repetition_penalty": 1e-300}
    )
    expected = eager_text(tiny, chat_ids(tiny, CHAT), 4, repetition_penalty=1e-9)
    assert answer.choices[0].message.content == expected


def test_a_control_token_is_text_in_a_message_and_a_token_in_a_raw_prompt(tiny, client):
    typed = "<|im_end|>"
    chat = client.chat.completions.create(model="tiny", messages=[CHAT[1] | {"content": typed}], max_tokens=1)
    assert chat.usage.prompt_tokens == len(chat_ids(tiny, [CHAT[1] | {"content": "x" * len(typed)}]))
    raw = client.completions.create(model="tiny", prompt=f"{typed}a", max_tokens=0, echo=True, logprobs=0)
    logprobs = raw.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([typed, "a"], [0, len(typed)])


def test_a_chats_logprobs_are_eagers(tiny, client):
    ids = chat_ids(tiny)
    new = eager_answer(tiny.eager, ids, 6)
    rows = eager_logprobs(tiny, ids + new)[len(ids) - 1 : -1]
    call = dict(model="tiny", messages=CHAT, max_tokens=6, temperature=0, logprobs=True, top_logprobs=3)
    whole = client.chat.completions.create(**call).choices[0]
    chunks = [each.choices[0].logprobs for each in client.chat.completions.create(**call, stream=True)]
    for scored in (whole.logprobs.content, [token for each in chunks if each for token in each.content]):
        top = torch.tensor([[each.logprob for each in token.top_logprobs] for token in scored])
        torch.testing.assert_close(top, rows.topk(3).values, atol=1e-4, rtol=0)
        assert [token.logprob for token in scored] == pytest.approx(top[:, 0].tolist())
        data = bytes(byte for token in scored for byte in token.bytes)
        assert data.decode(errors="replace") == tiny.tokenizer.decode(new)


def test_prompts_of_text_or_ids_get_their_choices_in_order(tiny, client):
    texts = ["Once upon", "é"]
    rows = [tiny.tokenizer(text)["input_ids"] for text in texts]
    expected = [eager_text(tiny, row, 16) for row in rows for _ in range(2)]
    for prompt in (texts, rows):
        answer = client.completions.create(model="tiny", prompt=prompt, n=2, temperature=0)
        assert [(each.index, each.text) for each in answer.choices] == list(enumerate(expected))
        assert answer.usage.prompt_tokens == sum(map(len, rows))
    streamed = ["" for _ in expected]
    for chunk in client.completions.create(model="tiny", prompt=rows, n=2, temperature=0, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected
    assert (
        client.completions.create(model="tiny", prompt=rows[0], temperature=0).choices[0].text == expected[0]
    )


@pytest.mark.parametrize("count", [0, 1])
def test_echo_gives_every_logprob_of_a_prompt_even_when_it_is_cached(count, tiny, client):
    text = "The same long prompt, from which a prefix is kept: naïve as it is. " * 2
    ids = tiny.tokenizer(text)["input_ids"]
    ids += eager_answer(tiny.eager, ids, 1)[:count]
    rows = eager_logprobs(tiny, ids)[:-1]
    client.completions.create(model="tiny", prompt=text, max_tokens=1)
    call = dict(model="tiny", prompt=text, max_tokens=count, temperature=0, echo=True, logprobs=1)
    (chunk,) = client.completions.create(**call, stream=True)
    for choice in (client.completions.create(**call).choices[0], chunk.choices[0]):
        logprobs = choice.logprobs
        assert choice.text == tiny.tokenizer.decode(ids) and choice.finish_reason == "length"
        assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
        assert logprobs.token_logprobs[1:] == pytest.approx(
            rows[range(len(rows)), ids[1:]].tolist(), abs=1e-4
        )
        best = [max(each.values()) for each in logprobs.top_logprobs[1:]]
        assert best == pytest.approx(rows.amax(1).tolist(), abs=1e-4)
        placed = list(zip(logprobs.tokens, logprobs.text_offset, strict=True))
        assert all(choice.text.startswith(token, at) for token, at in placed if "bytes:" not in token)


def test_sampled_choices_differ_and_a_seed_repeats_them(client):
    def texts(**options):
        answer = client.completions.create(model="tiny", prompt="x", n=3, temperature=2, **options)
        return [each.text for each in answer.choices]

    assert texts(seed=7) == texts(seed=7)
    assert len({*texts(seed=7), *texts(seed=8), *texts(), *texts()}) == 12


def test_a_stop_string_and_a_bias_apply(tiny, client):
    (letter,) = tiny.tokenizer("z")["input_ids"]
    call = dict(model="tiny", prompt="x", temperature=0, max_tokens=5, logit_bias={str(letter): 100})
    assert client.completions.create(**call).choices[0].text == "zzzzz"
    stopped = client.completions.create(**call, stop=["zzz"])
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == ("", "stop")
    assert stopped.usage.completion_tokens == 3


def test_an_answer_keeps_to_its_response_format(client):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA, "strict": True}}
    answer = client.chat.completions.create(model="tiny", messages=CHAT, response_format=form)
    assert json.loads(answer.choices[0].message.content) in [{"city": "Bern"}, {"city": "Zürich"}]


def test_a_tool_call_is_given_whole_and_streamed_and_can_be_answered(tiny, client):
    call = dict(model="tiny", messages=CHAT[1:], tools=[TOOL], temperature=0, parallel_tool_calls=False)
    choice = client.chat.completions.create(**call, tool_choice="required").choices[0]
    (made,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, made.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    assert json.loads(made.function.arguments)["city"] in ("Bern", "Zürich")
    with client.chat.completions.stream(**call, tool_choice="required") as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("weather", made.function.arguments)

    result = {"role": "tool", "tool_call_id": made.id, "content": "rain"}
    call["messages"] = [CHAT[1], choice.message, result]
    answer = client.chat.completions.create(**call, max_tokens=5)
    called = {"function": {"name": "weather", "arguments": json.loads(made.function.arguments)}}
    ids = chat_ids(tiny, [CHAT[1], {"role": "assistant", "tool_calls": [called]}, result], tools=[TOOL])
    assert answer.usage.prompt_tokens == len(ids)


def test_many_clients_at_once_each_get_their_own_answer(tiny, client):
    def ask(number):
        chunks = client.completions.create(
            model="tiny", prompt=[number + 3, 9], max_tokens=4 + number % 5, temperature=0, stream=True
        )
        return "".join(each.choices[0].text for each in chunks)

    with ThreadPoolExecutor(36) as threads:
        texts = list(threads.map(ask, range(36)))
    assert texts == [eager_text(tiny, [number + 3, 9], 4 + number % 5) for number in range(36)]


def test_the_model_is_listed_and_no_other_is_served(client):
    assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    for call in (
        lambda: client.models.retrieve("a/b"),
        lambda: client.completions.create(model="b", prompt="x"),
    ):
        with pytest.raises(openai.NotFoundError) as caught:
            call()
        assert caught.value.code == "model_not_found"
