"""Small chat templates in the formats of well-known models, and a tokenizer for each."""

from dataclasses import dataclass

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "unit": {"enum": ["C", "F"]},
        "hours": {"type": "array", "items": {"type": "integer"}},
    },
    "required": ["city", "unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now", "parameters": {"additionalProperties": False}}},
]
_FRAME = """
{%- if tools %}<|turn|>system {{ tools | tojson }}<|done|>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}{{ ' ' }}
{%- if m.reasoning_content %}REASONING{% endif %}{{ m.content }}
{%- if m.tool_calls %}CALLS{% endif %}<|done|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant {{ opening }}{% endif %}"""
_EACH = "{% for call in m.tool_calls %}{% set f = call.function %}"
_QUOTED = """{% macro put(v) %}
{%- if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}
{%- for k in v %}{{ k }}:{{ put(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}
{%- elif v is iterable %}[{% for item in v %}{{ put(item) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


@dataclass(frozen=True)
class Format:
    """`answer` is how such a model writes REASONED and then the calls in CALLED."""

    template: str
    answer: str
    special: tuple = ()
    ordinary: tuple = ()
    calls: int = 2
    reasons: bool = True


def _template(calls, reasoning=("", "")):
    return _FRAME.replace("CALLS", calls).replace("REASONING", "{{ m.reasoning_content }}".join(reasoning))


REASONED = "It is a\nquestion < of weather."
CALLED = [("weather", {"city": "007", "days": 3, "unit": "C", "hours": [1, 2]}), ("now", {})]
_ARGUMENTS = '{"city": "007", "days": 3, "unit": "C", "hours": [1, 2]}'
_THINK = ("<think>", "</think>")
FORMATS = {
    "qwen": Format(
        _template(_EACH + '<tool_call>\n{{ f | tojson }}\n</tool_call>{{ "\\n" }}{% endfor %}', _THINK),
        f'<think>\n{REASONED}\n</think>\n\n<tool_call>\n{{"arguments": {_ARGUMENTS}, "name": "weather"}}\n'
        '</tool_call>\n<tool_call>{"name": "now", "arguments": {}}</tool_call>',
        ordinary=(*_THINK, "<tool_call>", "</tool_call>"),
    ),
    "qwen with tags": Format(
        _template(
            _EACH + "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
            "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>\n{% endfor %}",
            _THINK,
        ),
        f"<think>{REASONED}</think><tool_call>\n<function=weather>\n<parameter=city>\n007\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n<parameter=unit>C</parameter>\n<parameter=hours>\n[1, 2]\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        ordinary=(*_THINK, "<tool_call>", "</tool_call>"),
    ),
    "hermes with no tokens": Format(
        _template(_EACH + "<tool_call>{{ f | tojson }}</tool_call>{% endfor %}", _THINK),
        f'<think>{REASONED}</think><tool_call>{{"name": "weather", "arguments": {_ARGUMENTS}}}</tool_call>'
        '<tool_call>{"name": "now"}</tool_call>',
    ),
    "llama": Format(
        _template(
            "{% if m.tool_calls[1] %}{{ raise_exception('one call') }}{% endif %}"
            + _EACH
            + "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}{% endfor %}"
        ),
        f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {_ARGUMENTS}}}',
        special=("<|python_tag|>",),
        calls=1,
        reasons=False,
    ),
    "mistral with a list": Format(
        _template(
            "[TOOL_CALLS] ["
            + _EACH
            + "{{ dict(f, id=call.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]"
        ),
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {_ARGUMENTS}}},{{"name": "now"}}]',
        special=("[TOOL_CALLS]",),
        reasons=False,
    ),
    "mistral": Format(
        _template(
            _EACH + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}{% endfor %}",
            ("[THINK]", "[/THINK]"),
        ),
        f"[THINK]{REASONED}[/THINK][TOOL_CALLS]weather[ARGS]{_ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
        special=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    "gemma": Format(
        _QUOTED
        + _template(
            _EACH + "<|tool_call>call:{{ f.name }}{{ put(f.arguments) }}<tool_call|>{% endfor %}",
            ("<|channel>thought\n", "\n<channel|>"),
        ),
        f'<|channel>thought\n{REASONED}\n<channel|><|tool_call>call:weather{{city:<|"|>007<|"|>,days:3,'
        'unit:<|"|>C<|"|>,hours:[1,2]}<tool_call|><|tool_call>call:now{}<tool_call|>',
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "gpt-oss": Format(
        "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}<|channel|>final<|message|>"
        "{{ m.content }}<|end|>{% endfor %}<|start|>assistant",
        f"<|channel|>analysis<|message|>{REASONED}<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.weather <|constrain|>json<|message|>{_ARGUMENTS}",
        special=("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"),
        calls=1,
    ),
}


def save_chat_tokenizer(folder, format):
    """A byte-level tokenizer of under 320 tokens, whose end token is 0."""
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    special = ["<|done|>", "<|turn|>", *format.special]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=special, initial_alphabet=alphabet)
    inner.train_from_iterator(["a <|done|> a <|turn|> the weather of the city"], trainer)
    inner.add_tokens([AddedToken(token, normalized=True) for token in format.ordinary])
    saved = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|done|>")
    saved.chat_template = format.template
    saved.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama", "eos_token_id": 0}')
    return str(folder)
