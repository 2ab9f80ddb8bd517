"""Bad requests, limits, and the guards. Each is refused in OpenAI's shape, and the server goes on."""

import http.client
import json
import socket

import pytest
from starlette.responses import Response

from aotc.server import limits
from aotc.server.guards import guarded
from aotc.server.settings import Settings
from tests.support.bundles import aotc_command
from tests.support.processes import wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": [{"role": "user", "content": "Hi"}]}, TEXT: {"prompt": "Hi"}}


def showing(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("path", "changes", "named"),
    [
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 3}, "best_of"),
        (TEXT, {"guided_choice": ["a"]}, "guided_choice"),
        (TEXT, {"prompt": None}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
        (TEXT, {"prompt": [10**30]}, "prompt"),
        (TEXT, {"prompt": [999]}, "999"),
        (TEXT, {"prompt": "\ud800"}, "Unicode"),
        (TEXT, {"prompt": "a" * 513}, "context length"),
        (TEXT, {"prompt": "a" * (limits.LEAST_CHARACTERS + 1)}, "characters"),
        (TEXT, {"prompt": ["a"] * 9, "n": limits.CHOICES}, "sequences"),
        (TEXT, {"n": limits.CHOICES + 1}, "n must"),
        (TEXT, {"temperature": "hot"}, "temperature"),
        (TEXT, {"temperature": -1, "stream": True}, "temperature"),
        (TEXT, {"max_tokens": True}, "max_tokens"),
        (TEXT, {"logprobs": limits.TOP_LOGPROBS + 1}, "logprobs"),
        (TEXT, {"stop": [str(number) for number in range(65)]}, "stop"),
        (TEXT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": dict.fromkeys(range(limits.TOKEN_IDS + 1), 1)}, "token ids in logit_bias"),
        (TEXT, {"stop_token_ids": [5] * (limits.TOKEN_IDS + 1)}, "token ids in stop_token_ids"),
        (TEXT, {"stop_token_ids": list(range(259)), "min_tokens": 1}, "no token can come next"),
        (CHAT, {"chat_template_kwargs": {"opening": "a" * limits.LEAST_CHARACTERS}}, "characters"),
        (CHAT, {"messages": [{"role": "user", "content": "Hi", "images": ["AAAA"]}]}, "messages[0].images"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"tools": [5]}, "tool"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}},
            "schema",
        ),
        (CHAT, showing("cat.png"), "data URL"),
        (CHAT, showing("data:image/png;base64,AAAA"), "text alone"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_a_400_that_names_it(path, changes, named, server):
    status, text, _ = server.fetch(path, GOOD[path] | changes)
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error") and named in error["message"]
    assert (error["code"] == "context_length_exceeded") == (named == "context length")
    assert error.keys() == {"message", "type", "param", "code"}


def test_fields_that_change_nothing_are_taken(server):
    idle = {"user": "a", "suffix": "", "best_of": 1, "stop": [], "seed": None, "anything": None, "top_p": 0}
    assert server.fetch(TEXT, GOOD[TEXT] | idle | {"max_tokens": 1.0})[0] == 200
    returned = {"role": "assistant", "content": "Hi", "images": [], "thinking_blocks": []}
    assert server.fetch(CHAT, {"messages": [returned], "max_tokens": 1})[0] == 200


def test_a_body_that_is_no_json_object_or_is_too_large_is_refused(server):
    for body in (b"", b"{", b"[]", b"\xff", b'{"prompt": "a", "temperature": NaN}', b"[" * 100_000):
        assert server.fetch(TEXT, body)[0] == 400
    nested = b"[" * limits.JSON_DEPTH + b"]" * limits.JSON_DEPTH
    assert "levels" in server.fetch(TEXT, b'{"prompt": "a", "metadata": %s}' % nested)[1]
    assert server.fetch(TEXT, b"[" + b"1," * limits.JSON_VALUES + b"1]")[0] == 413
    # The answer comes before any of the body is sent.
    assert server.fetch(TEXT, b"", {"content-length": limits.BODY_BYTES + 1})[0] == 413
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    megabytes = (b" " * (1 << 20) for _ in range((limits.BODY_BYTES >> 20) + 1))
    connection.request("POST", TEXT, megabytes, {"authorization": f"Bearer {server.key}"})
    assert connection.getresponse().status == 413
    connection.close()


def test_a_route_that_the_model_lacks_names_those_that_it_has(server):
    status, text, _ = server.fetch("/v1/embeddings", {"input": "a"})
    assert status == 404 and CHAT in json.loads(text)["error"]["message"]
    assert server.fetch(CHAT)[0] == 405


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_its_client_leaves(stream, server):
    before = server.metrics()["aotc_generated_tokens_total"]
    body = {"prompt": "a", "n": 40, "max_tokens": 500, "ignore_eos": True, "stream": stream}
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", TEXT, json.dumps(body), {"authorization": f"Bearer {server.key}"})
    wait_until(lambda: server.metrics()["aotc_sequences_running"] == 40)
    status, _, headers = server.fetch(TEXT, GOOD[TEXT])
    assert (status, headers["retry-after"]) == (429, "1")
    logged = server.log().count(" 499 ")
    connection.close()
    wait_until(lambda: not any(map(server.metrics().get, ("aotc_queue_length", "aotc_kv_pages_in_use"))))
    assert server.log().count(" 499 ") == logged + 1
    assert server.metrics()["aotc_generated_tokens_total"] - before < 40 * 500
    assert server.fetch(TEXT, GOOD[TEXT])[0] == 200


def test_a_client_that_does_not_read_holds_nobody_up(server):
    body = {"prompt": "a", "n": 40, "max_tokens": 120, "ignore_eos": True, "stream": True, "logprobs": 20}
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.sock.connect(("127.0.0.1", server.port))
    connection.request("POST", TEXT, json.dumps(body), {"authorization": f"Bearer {server.key}"})
    answer = connection.getresponse()
    wait_until(lambda: server.metrics()["aotc_queue_length"] == 0)
    assert server.fetch(TEXT, GOOD[TEXT])[0] == 200
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
    *events, done, _ = answer.read().split(b"\n\n")
    tokens = [json.loads(event[6:])["choices"][0]["logprobs"]["tokens"] for event in events]
    assert (sum(map(len, tokens)), done) == (40 * 120, b"data: [DONE]")
    connection.close()


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/health", {"authorization": ""}, 200),
        ("/metrics", {"authorization": ""}, 401),
        ("/v1/models", {"authorization": "Bearer open-sesamé"}, 401),
        ("/v1/models", {"host": "localhost:1"}, 200),
        ("/v1/models", {"host": "LLM.example.com:443"}, 200),
        ("/v1/models", {"host": "127.0.0.1.example.com"}, 403),
        ("/health", {"host": "other.example.com"}, 403),
        ("/v1/models", {"origin": "https://chat.example.com"}, 200),
        ("/v1/models", {"origin": "https://other.example.com"}, 403),
        ("/v1/models", {"origin": "http://localhost:3000"}, 403),
        ("/v1/models", {"origin": "null"}, 403),
    ],
)
def test_the_key_the_host_and_the_origin_are_checked(path, headers, status, server):
    assert server.fetch(path, headers=headers)[0] == status


def test_an_allowed_page_passes_its_preflight_with_no_key(server):
    page = {
        "origin": "https://chat.example.com",
        "authorization": "",
        "access-control-request-method": "POST",
    }
    status, _, headers = server.fetch(CHAT, headers=page, method="OPTIONS")
    assert (status, headers["access-control-allow-origin"]) == (200, page["origin"])


@pytest.mark.parametrize(
    ("settings", "path", "headers", "status"),
    [
        ({}, "/v1/models", {}, 200),
        ({}, "/v1/models", {"origin": "http://other.example.com:8000"}, 403),
        ({"allowed_hosts": ["llm.example.com"]}, "/v1/models", {}, 403),
        ({"allowed_hosts": ["llm.example.com"]}, "/health", {}, 200),
    ],
)
def test_on_an_outward_address_any_host_is_admitted_unless_some_are_listed(settings, path, headers, status):
    app, sent = guarded(Response(), Settings("tiny", "0.0.0.0", **settings)), []

    async def send(message):
        sent.append(message)

    raw = [
        (name.encode(), value.encode()) for name, value in {"host": "other.example.com", **headers}.items()
    ]
    with pytest.raises(StopIteration):
        app({"type": "http", "path": path, "headers": raw, "server": ("", 8000)}, None, send).send(None)
    assert sent[0]["status"] == status


def test_the_log_has_a_line_for_each_request_and_no_prompt_or_key(server):
    _, _, headers = server.fetch(f"{TEXT}?key={server.key}", {"prompt": "my secret", "max_tokens": 2})
    server.fetch(TEXT, {"prompt": "my secret", "stop": [["my secret"]]})
    _, _, last = server.fetch(f"/{server.key}")
    wait_until(lambda: last["x-request-id"] in server.log())
    log = server.log()
    (line,) = [line for line in log.splitlines() if headers["x-request-id"] in line]
    assert f"POST {TEXT} 200" in line and "prompt=9" in line
    assert not [word for word in ("my secret", server.key, "Traceback") if word in log]


def test_the_metrics_count_what_a_request_did(server):
    body = {"prompt": "b" * 100, "max_tokens": 3, "ignore_eos": True}
    server.fetch(TEXT, body)
    before, usage = server.metrics(), json.loads(server.fetch(TEXT, body)[1])["usage"]
    gained = {name: value - before[name] for name, value in server.metrics().items()}
    assert (
        gained["aotc_time_to_first_token_seconds_count"]
        == gained["aotc_time_between_tokens_seconds_count"]
        == 1
    )
    assert (gained["aotc_prompt_tokens_total"], gained["aotc_generated_tokens_total"]) == (100, 3)
    assert gained["aotc_prefix_cache_hits_total"] == usage["prompt_tokens_details"]["cached_tokens"] > 0


def test_the_server_has_imported_no_compiler(server):
    assert server.fetch(CHAT, GOOD[CHAT] | {"max_tokens": 1})[0] == 200
    imported = {line.rpartition("|")[2].strip() for line in server.log().splitlines()}
    assert "uvicorn" in imported
    assert not imported & {"transformers", "triton", "torch._dynamo", "torch._inductor"}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--api-key", ""], "empty"),
        (["--api-key", "a", "--no-api-key"], "both"),
        (["--allowed-origin", "chat.example.com"], "--allowed-origin"),
        (["--allowed-host", "https://llm.example.com"], "--allowed-host"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_looked_for(flags, named):
    result = aotc_command("serve", "--model", "absent", *flags)
    assert result.exit_code == 2 and named in result.output


def test_a_taken_port_is_refused_before_the_model_is_looked_for(server):
    result = aotc_command("serve", "--model", "absent", "--port", server.port)
    assert result.exit_code == 1 and f"port {server.port}: Address already in use" in result.output
