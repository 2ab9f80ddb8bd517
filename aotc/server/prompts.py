"""A request's prompts as plain data, which every rank can turn into the same requests of its engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aotc.runtime.engine.reader import Prepared
from aotc.runtime.io.chat.template import is_chat
from aotc.runtime.locks import end_openmp_threads
from aotc.server.images import open_images
from aotc.server.refusals import check_limit


@dataclass(frozen=True)
class Prompts:
    """Each of `items` is text, token ids or messages. `images` are in base64, and belong to a lone chat."""

    items: Sequence[object]
    options: Mapping[str, object]
    images: Sequence[str] = ()


def check_lengths(model: Any, prompts: Prompts, most: int) -> None:
    """Refuses a prompt or an answer of more than `most` tokens, before an encoder has read any."""
    if isinstance(asked := prompts.options.get("max_new_tokens"), int):
        check_limit(asked, most, "tokens to generate", "max_tokens")
    for item in prompts.items:
        ids = item if isinstance(item, list) and not is_chat(item) else model.encode(item)
        check_limit(len(ids), most, "tokens in one prompt", "prompt")


def prepare(model: Any, prompts: Prompts) -> list[Prepared]:
    """Checks and tokenizes every prompt, and runs the tower on any images."""
    images = {"images": open_images(prompts.images)} if prompts.images else {}
    prepared = [model.prepare_request(item, **images, **prompts.options) for item in prompts.items]
    if "logprobs" in prompts.options:
        model.token_bytes(0)  # The first call reads the whole vocabulary, which the event loop should not do.
    if prepared[0].request.inputs is not None:
        # A tower or an encoder has left this thread a pool, beside which the engine's works more slowly.
        end_openmp_threads()
    return prepared


def seeded(prepared: Prepared, seed: int | None) -> Prepared:
    """The request with this seed, or as it is for None."""
    return prepared if seed is None else prepared.with_seed(seed)
