"""`/v1/chat/completions`."""

import time
from collections.abc import Mapping, Sequence
from functools import partial

from aotc.runtime.io.chat.calls import ToolCall
from aotc.runtime.io.completion import Completion, Logprob
from aotc.server import limits
from aotc.server.endpoints import Answer, to_json
from aotc.server.fields import Fields
from aotc.server.generation import Generation
from aotc.server.messages import read_messages
from aotc.server.options import IGNORED, OFF, read_delivery, read_options
from aotc.server.prompts import Prompts
from aotc.server.refusals import check_limit
from aotc.server.replies import reply
from aotc.server.tokens import TokenTexts, finite
from aotc.server.visits import Visit

_OFF = {
    **OFF, "modalities": ["text"], "verbosity": "medium", "functions": [], "function_call": "none",
    "echo": False, "add_special_tokens": False,
}  # fmt: skip


async def chat(generation: Generation, fields: Fields, visit: Visit) -> Answer:
    """Answers a chat."""
    delivery = read_delivery(fields)
    messages, images = read_messages(fields, generation.takes_images)
    options = read_options(fields) | _read_template_options(fields, generation)
    most, legacy = fields.count("max_completion_tokens", 1), fields.count("max_tokens", 1)
    options["max_new_tokens"] = most or legacy or generation.context
    top = fields.count("top_logprobs", 0, limits.TOP_LOGPROBS)
    if fields.take("logprobs", bool):
        options["logprobs"] = top or 0
    elif top:
        raise fields.refusal("top_logprobs", "needs logprobs to be true")
    fields.finish(IGNORED, _OFF)
    generation.check_text(messages, "messages")
    generation.check_text(options.get("chat_template_kwargs", ""), "chat_template_kwargs")
    feeds, _ = await generation.start(Prompts([messages], options, images), delivery.choices, visit)
    head = {
        "id": f"chatcmpl-{visit.id}",
        "object": "chat.completion.chunk" if delivery.stream else "chat.completion",
        "created": int(time.time()),
        "model": generation.name,
    }
    choices = [_Choice(index, generation.tokens) for index in range(len(feeds))]
    return await reply(generation, feeds, choices, head, delivery, visit)


def _read_template_options(fields: Fields, generation: Generation) -> dict[str, object]:
    tools = fields.take("tools", list) or None
    options = {
        "tool_choice": fields.take("tool_choice", (str, dict)),
        "parallel_tool_calls": fields.take("parallel_tool_calls", bool),
    }
    if tools:
        check_limit(len(tools), limits.TOOLS, "tools", "tools")
        check_limit(len(to_json(tools)), limits.TOOLS_BYTES, "bytes of tools", "tools")
    elif options["tool_choice"] in (None, "none", "auto"):
        options = {}
    else:
        raise fields.refusal("tool_choice", "asks for a call, but there are no tools")
    variables = fields.take("chat_template_kwargs", dict) or {}
    if effort := fields.take("reasoning_effort", str):
        meant = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if effort != "none" and not any(map(generation.model.tokenizer.chat.reads, meant)):
            raise fields.refusal("reasoning_effort", "is not read by this model's chat template")
        variables = meant | variables
    continues = fields.take("continue_final_message", bool) or None
    if fields.take("add_generation_prompt", bool) is False and not continues:
        raise fields.refusal("add_generation_prompt", "can be false only with continue_final_message")
    options |= {
        "tools": tools,
        "chat_template_kwargs": variables or None,
        "continue_final_message": continues,
    }
    return {name: value for name, value in options.items() if value is not None}


class _Choice:
    """Writes one choice of a chat."""

    def __init__(self, index: int, tokens: TokenTexts) -> None:
        self._index, self._tokens = index, tokens
        self._calls_sent = 0
        self._started = False

    def whole(self, answer: Completion) -> Mapping[str, object]:
        content = answer.text or (None if answer.tool_calls else "")
        message: dict[str, object] = {"role": "assistant", "content": content, "refusal": None}
        message |= _reasoning(answer)
        if answer.tool_calls:
            message["tool_calls"] = list(map(_tool_call, answer.tool_calls))
        return self._choice("message", message, answer.logprobs, answer.finish_reason)

    def chunks(self, part: Completion) -> list[str]:
        delta: dict[str, object] = {}
        if part.text:
            delta["content"] = part.text
        if not self._started:
            self._started = True
            delta.update(role="assistant", content=part.text)
        elif not (part.finish_reason or part.logprobs or part.reasoning or part.tool_calls):
            # Nearly every token comes this way, which takes a tenth of the time.
            rest = '"logprobs":null,"finish_reason":null'
            text = to_json(part.text)
            return [f'{{"index":{self._index},"delta":{{"content":{text}}},{rest}}}'] if delta else []
        delta |= _reasoning(part)
        if calls := part.tool_calls:
            numbered = enumerate(calls, self._calls_sent)
            delta["tool_calls"] = [{"index": number, **_tool_call(call)} for number, call in numbered]
            self._calls_sent += len(calls)
        choice = partial(self._choice, "delta")
        chunks = [choice(delta, part.logprobs, None)] if delta or part.logprobs else []
        # Some clients read nothing else of the chunk that has the reason.
        if part.finish_reason:
            chunks.append(choice({}, None, part.finish_reason))
        return list(map(to_json, chunks))

    def _choice(
        self, name: str, message: Mapping[str, object], logprobs: Sequence[Logprob] | None, reason: str | None
    ) -> Mapping[str, object]:
        scored = None if logprobs is None else {"content": list(map(self._scored, logprobs)), "refusal": None}
        return {"index": self._index, name: message, "logprobs": scored, "finish_reason": reason}

    def _scored(self, chosen: Logprob) -> Mapping[str, object]:
        top = [self._token(token, logprob) for token, logprob in chosen.top.items()]
        return {**self._token(chosen.token_id, chosen.logprob), "top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Mapping[str, object]:
        text, data = self._tokens[token]
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}


def _reasoning(answer: Completion) -> Mapping[str, str]:
    # OpenAI has no such field, and clients know one or the other of these.
    return {"reasoning": answer.reasoning, "reasoning_content": answer.reasoning} if answer.reasoning else {}


def _tool_call(call: ToolCall) -> Mapping[str, object]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
