"""One start of a decoder, in a process of its own. `starts` runs it, and reads its JSON lines."""

import importlib
import json
import sys
import time
from typing import Any

import aotc
from aotc.bench import answers
from aotc.platform.parent import end_with_parent


def _start(options: dict[str, Any], prompt: list[int], cold: bool) -> None:
    # A cold start leaves the import to the load, which reads the checkpoint meanwhile.
    if not cold:
        importlib.import_module("torch")
    started = time.perf_counter()
    model = aotc.load(**options)
    loaded = time.perf_counter()
    model.generate(prompt, 1, temperature=0)
    first = time.perf_counter()
    answer = {"load": loaded - started, "first_token": first - started}
    if not cold:
        before = _steps(model)
        model.warmup()
        answer |= {"warmup": time.perf_counter() - first, "warmup_steps": _steps(model) - before}
    answers.send(**answer)


def _steps(model: object) -> int:
    counts = aotc.stats(model)
    return sum(counts.get(name, 0) for name in ("steps", "graph_captures", "prompt_graph_captures"))


if __name__ == "__main__":
    end_with_parent()
    try:
        _start(*json.loads(sys.argv[1]))
    except aotc.Error as error:
        answers.send(error=error.message, hint=error.hint)
