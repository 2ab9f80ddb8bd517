"""The tokens that start a Whisper transcript: its language, its task, and that it has no timestamps."""

from collections.abc import Mapping
from typing import Any

from aotc.bundle.errors import UsageError


def transcript_start(config: Mapping[str, Any], language: str | None, task: str | None) -> list[int | None]:
    """What follows the decoder's start token. `None` stands for a language that is to be detected."""
    language, task = language or config.get("language"), task or config.get("task")
    languages, tasks = config.get("lang_to_id") or {}, config.get("task_to_id") or {}
    tokens: list[int | None] = []
    if language is None and task is None:
        for place, token in config.get("forced_decoder_ids") or ():
            tokens += [token] if place == len(tokens) + 1 else []
    if language is not None:
        codes = {name.strip("<|>"): token for name, token in languages.items()}
        tokens = [_choose(codes, "language", language)]
    elif languages and not tokens:
        tokens = [None]
    if task is not None or (language is not None and tasks):
        tokens.append(_choose(tasks, "task", task or "transcribe"))
    if (plain := config.get("no_timestamps_token_id")) is not None and tokens[-1:] != [plain]:
        tokens.append(plain)
    return [token for place, token in enumerate(tokens) if token is not None or (languages and place == 0)]


def _choose(tokens: Mapping[str, int], setting: str, value: Any) -> int:
    name = str(value).strip("<|> ").lower()
    if name not in tokens:
        raise UsageError(
            f"this model has no {setting} {value!r}",
            f"choose from {', '.join(sorted(tokens))}" if tokens else f"leave {setting} out",
        )
    return tokens[name]
