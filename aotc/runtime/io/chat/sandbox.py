"""Compiles a model's chat template as transformers does.

Importing transformers' function for this takes 0.7 s after torch, a quarter of a small model's start-up.
"""

import json
from datetime import datetime
from typing import TYPE_CHECKING, NoReturn

from aotc.errors import UsageError

if TYPE_CHECKING:
    from jinja2 import Template


def compile_template(source: str, model: str) -> "Template":
    """`source` in a sandbox that has what transformers offers to templates."""
    import jinja2
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """`{% generation %}` marks the assistant's words for training, and renders as its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> jinja2.nodes.Node:
            next(parser.stream)
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(
        value: object,
        ensure_ascii: bool = False,
        indent: int | str | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        # Jinja's own filter escapes for HTML.
        return json.dumps(
            value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals.update(
        raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
    )
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateError as error:
        raise UsageError(
            f"the chat template of {model} is not valid: {error}",
            "correct it, or pass plain text without chat",
        ) from None
