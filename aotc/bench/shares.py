"""Times a loaded decoder through `generate`, and sets each time beside a limit from the same run."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from aotc.bench.limits import Machine
from aotc.bench.starts import PROMPT, WarmStart
from aotc.bench.timing import in_turns, seconds_per_call
from aotc.bench.work import Work
from aotc.cache.manifest import read_program
from aotc.runtime.tasks.decoder.model import Decoder
from cache_store import Store

# A step takes the difference between calls that make so many new tokens, over the tokens between them.
FEW, MANY = 24, 88
HEADER = ("", "batch", "tokens in", "ms", "limit, ms", "share of it", "the limit is")
USUAL_LENGTHS = (128, 2048)
_TOP_P = {"temperature": 1.0, "top_p": 0.9}


class Share(NamedTuple):
    """A measurement for `batch` prompts of `tokens` each, and the time of what it is `limited_by`."""

    name: str
    batch: int
    tokens: int
    seconds: float
    limit_seconds: float
    limited_by: str

    def cells(self) -> tuple[object, ...]:
        """The row under `HEADER`."""
        times = [f"{seconds * 1e3:.2f}" for seconds in (self.seconds, self.limit_seconds)]
        return (
            self.name,
            self.batch,
            self.tokens,
            *times,
            f"{self.limit_seconds / self.seconds:.0%}",
            self.limited_by,
        )


class Shares:
    """Measures one model. Every time is the least of `rounds`, in which it takes turns with its limit."""

    def __init__(self, model: Decoder, store: Store, machine: Machine, rounds: int) -> None:
        self._model, self._machine, self._rounds = model, machine, rounds
        self._work = Work(read_program(store, model.manifest, 0, "backbone"), model.weight_types())
        self._draw = random.Random(0)

    def step(self, batch: int, tokens: int, top_p: bool = False) -> list[Share]:
        """A greedy decode step, and with `top_p` also one that samples."""
        # Every call has the same prompts, so that all but the first find them cached.
        call = partial(self.generate, self.prompts(batch, tokens))
        moved = self._work.step_bytes(batch, tokens + (FEW + MANY) // 2)
        measures: dict[str, Callable[[], float]] = {
            "memory": lambda: moved / self._machine.bandwidth(),
            "matmuls": lambda: self._work.step_operations(batch) / self._machine.matmul_rate(),
        }
        kinds = {"step": {}, "top_p step": _TOP_P} if top_p else {"step": {}}
        for name, options in kinds.items():
            call(FEW, **options)
            measures |= {f"{name} {new}": partial(call, new, **options) for new in (FEW, MANY)}
        least = in_turns(measures, self._rounds, min)
        step, *sampled = [(least[f"{name} {MANY}"] - least[f"{name} {FEW}"]) / (MANY - FEW) for name in kinds]
        limit = max("memory", "matmuls", key=least.__getitem__)
        return [
            Share("step", batch, tokens, step, least[limit], limit),
            *[Share("top_p step", batch, tokens, seconds, step, "a greedy step") for seconds in sampled],
        ]

    def prompt(self, tokens: int) -> Share:
        """The time to the first token."""
        measures: dict[str, Callable[[], float]] = {
            "prompt": lambda: self.generate(self.prompts(1, tokens), 1),
            "matmuls": partial(self._machine.matmul_seconds, self._work.prompt_rows(tokens)),
        }
        # The first call of each pays for what it keeps.
        least = in_turns(measures, self._rounds + 1, min)
        return Share("prompt", 1, tokens, least["prompt"], least["matmuls"], "matmuls")

    def arrival(self, batch: int, tokens: int) -> Share:
        """The time to the first token of a prompt that joins `batch` running requests."""

        def least(length: int) -> float:
            # The first call is padded and the second is captured.
            return min(self.generate(self.prompts(1, length), 1) for _ in range(self._rounds + 2))

        alone = least(tokens + batch)
        running, new = self.prompts(batch, USUAL_LENGTHS[0]), batch + self._rounds + FEW
        streams = [self._model.stream(prompt, new, temperature=0, ignore_eos=True) for prompt in running]
        for stream in streams:
            next(stream)
        return Share("arrival", batch, tokens, least(tokens), alone, "a prompt of as many rows")

    def warmup(self, start: WarmStart) -> Share:
        """Another process's `warmup()`, beside one pass over the weights for each of its steps."""
        bandwidth = max(self._machine.bandwidth() for _ in range(self._rounds))
        limit = start.warmup_steps * self._work.step_bytes(1, len(PROMPT)) / bandwidth
        return Share(
            "warmup()", 1, len(PROMPT), start.warmup, limit, f"memory, for {start.warmup_steps} steps"
        )

    def prompts(self, batch: int, tokens: int) -> list[list[int]]:
        """Random prompts, which start as no earlier one did."""
        return [self._draw.choices(range(self._model.vocab_size), k=tokens) for _ in range(batch)]

    def generate(self, prompts: list[list[int]], new: int, **options: Any) -> float:
        """The seconds of one call."""
        options = {"temperature": 0, "top_k": 0, **options}
        return seconds_per_call(partial(self._model.generate, prompts, new, ignore_eos=True, **options), 1)
