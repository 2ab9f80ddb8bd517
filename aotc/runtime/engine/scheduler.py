"""Decides what each step runs: one token of every running sequence, then as much of the prompts as fits."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

from aotc.layers.layout import Span
from aotc.layers.memory import WHOLE, Memory, pages_for
from aotc.runtime.engine.batch import MOST_SCORED_ROWS, Batch, Running
from aotc.runtime.engine.page_keeper import PageKeeper
from aotc.runtime.engine.prefixes import DecoderState, PageNames
from aotc.runtime.engine.usage import Usage
from aotc.runtime.sampling.sampler import Mode


@dataclass(eq=False, slots=True)
class Waiting:
    """A request with no slot. If it has had one, it goes on once `known` tokens have reached the host."""

    state: DecoderState
    resumes: bool = False
    known: int = 0
    names: PageNames | None = None


@dataclass(frozen=True)
class Policy:
    """What a scheduler must know of the model and the device.

    If the model `recomputes` a sequence at `long_rope_from`, a request stops there and is admitted again.
    """

    step_tokens: int
    shares_prefixes: bool
    long_rope_from: int
    recomputes: bool


class Scheduler:
    """First come, first served. When a sequence needs a page and there is none, the newest is preempted.

    Any request fits alone, so the oldest always moves on. A step can be planned before the one ahead of it
    has run. A page is named as soon as a step that fills it is planned, so if a step fails, `restart` must
    follow.
    """

    def __init__(self, memory: Memory, policy: Policy) -> None:
        self._memory, self._policy = memory, policy
        self._counts: Counter[str] = Counter()
        self.restart(())

    def restart(self, states: Iterable[DecoderState]) -> None:
        """Forgets what every page holds, and queues these requests to go on from their outputs."""
        self.waiting = deque(Waiting(state, resumes=bool(state.output)) for state in states)
        self._running: list[Running] = []
        self._keeper = PageKeeper(self._memory.tables, self._memory.page_size)
        self._free_slots = list(range(self._memory.slots, 0, -1))

    def forget_prefixes(self) -> None:
        """Shares nothing that has been computed so far, nor anything that running requests add to it."""
        for running in self._running:
            running.names = None
        for pool in self._keeper.pools:
            pool.forget()

    def usage(self) -> Usage:
        """Any thread may call this, and gets numbers that are at most a step apart."""
        pools = self._keeper.pools
        return Usage(
            pages_total=sum(pool.total for pool in pools),
            pages_in_use=sum(pool.total - pool.available for pool in pools),
            pages_cached=sum(pool.cached for pool in pools),
            waiting=sum(not waiting.state.finished for waiting in self.waiting.copy()),
            running=len(self._running),
            **self._counts,
        )

    def next_batch(self) -> Batch | None:
        """Plans a step and counts it as done. There is none when no request can go on."""
        if unsettled := self._release():
            self._grow(unsettled)
        in_prompt = self._in_prompt()
        batch = _decode_batch(self._running[:-1] if in_prompt else self._running)
        if in_prompt:
            self._add_chunk(self._running[-1], batch)
        while self.waiting and batch.rows < self._policy.step_tokens and not self._in_prompt():
            if not (admitted := self._admit()):
                break
            batch.admitted.append(admitted)
            self._add_chunk(admitted, batch)
        return batch if batch.spans else None

    def release_if_idle(self) -> None:
        """Takes the pages back now if every running request has ended, since no step may follow for long."""
        if all(running.state.finished for running in self._running):
            self._release()

    def _in_prompt(self) -> bool:
        """Whether the newest request is partway through its prompt. No other can be."""
        return bool(self._running) and self._running[-1].computed < len(self._running[-1].prompt)

    def _add_chunk(self, running: Running, batch: Batch) -> None:
        """Adds as much of a prompt as the step and the free pages allow, which may be nothing."""
        start, room = running.computed, self._keeper.room(running.holding)
        stop = min(len(running.prompt), start + self._policy.step_tokens - batch.rows, room)
        if scored := bool(running.state.unscored):
            stop = min(stop, start + MOST_SCORED_ROWS - batch.scored_rows)
        if images := running.state.request.inputs:
            stop = images.chunk_end(stop) if images.chunk_end(stop) <= room else images.chunk_start(stop)
        if stop <= start:
            return
        self._keeper.grow(running.holding, stop)
        running.computed = stop
        self._name_pages(running)
        batch.chunks.append(running.prompt[start:stop])
        batch.spans.append(Span(batch.rows, stop - start, start, running.slot, running.pages))
        batch.rows += stop - start
        batch.scored_rows += stop - start if scored else 0
        if start < self._policy.long_rope_from and self._takes_long_rope(running.state, len(running.prompt)):
            batch.long_spans.append(batch.spans[-1])
        if stop == len(running.prompt):
            batch.sampling[len(batch.spans) - 1] = running
            batch.mode = max(batch.mode, running.mode)

    def _takes_long_rope(self, state: DecoderState, known: int) -> bool:
        """Whether the eager model's pass over the first token would have reached `long_rope_from`."""
        first_pass = known if self._policy.recomputes else len(state.request.prompt)
        return 0 < self._policy.long_rope_from < first_pass

    def _grow(self, decoding: list[Running]) -> None:
        """Gets the pages of the next token of each, oldest first. The newest requests give way if need be."""
        size = self._memory.page_size
        preempted: set[Running] = set()
        for running in decoding:
            while running not in preempted and self._keeper.room(running.holding) <= running.computed:
                preempted.add(newest := self._running.pop())
                self._counts["preemptions"] += 1
                self._free(newest)
                self._requeue(newest)
            if running not in preempted:
                self._keeper.grow(running.holding, running.computed + 1)
                running.settled = min(pages_for(running.computed + 1, size) * size, running.total)

    def _release(self) -> list[Running]:
        """Takes back all that is no longer needed, and lists the decoding sequences that may need a page."""
        unsettled = []
        for running in [r for r in self._running if r.computed >= r.settled or r.state.finished][::-1]:
            if running.computed == running.total or running.state.finished:
                self._running.remove(running)
                self._free(running)
                if running.total < _total(running.state):
                    self._requeue(running)
            else:
                self._name_pages(running)
                self._keeper.trim(running.holding, running.computed)
                if running.computed >= len(running.prompt):
                    unsettled.append(running)
        return unsettled[::-1]

    def _free(self, running: Running) -> None:
        self._name_pages(running)
        self._keeper.release(running.holding)
        self._free_slots.append(running.slot)

    def _requeue(self, running: Running) -> None:
        # Past its prompt, it has a token on the way from the device.
        known = running.computed + 1 if running.computed >= len(running.prompt) else 0
        self.waiting.appendleft(Waiting(running.state, resumes=True, known=known))

    def _name_pages(self, running: Running) -> None:
        if running.names:
            self._keeper.name(running.holding, running.names.between(running.holding.named, running.computed))

    def _admit(self) -> Running | None:
        while self.waiting and self.waiting[0].state.finished:
            self.waiting.popleft()
        if not self.waiting or not self._free_slots:
            return None
        waiting, state = self.waiting[0], self.waiting[0].state
        length = len(state.request.prompt) + len(state.output)
        if length < waiting.known:
            return None
        cached = self._cached_prefix(waiting, length)
        holding = self._keeper.admit(self._free_slots[-1], cached, length, alone=not self._running)
        if holding is None:
            return None
        self.waiting.popleft()
        computed, total = len(cached) * self._memory.page_size, _total(state)
        if self._policy.recomputes and length <= self._policy.long_rope_from:
            total = min(total, self._policy.long_rope_from)
        if not waiting.resumes:
            state.report.cached_tokens = computed
            self._counts["prompt_tokens"] += length
            self._counts["cached_tokens"] += computed
        slot = self._free_slots.pop()
        pages = self._memory.tables[WHOLE].host[slot]
        self._running.append(
            Running(state, slot, pages, holding, waiting.names, state.tokens(), total, state.mode, computed)
        )
        return self._running[-1]

    def _cached_prefix(self, waiting: Waiting, length: int) -> list[bytes]:
        """The names of the pages that a request need not compute. Its last token is always left to it."""
        state, images = waiting.state, waiting.state.request.inputs
        if not self._policy.shares_prefixes:
            return []
        if waiting.names is None:
            waiting.names = PageNames(state, self._memory.page_size, self._takes_long_rope(state, length))
        names = waiting.names.between(0, state.unscored.start if state.unscored else length - 1)
        count = self._keeper.cached_pages(names, lambda start: not images or images.chunk_end(start) == start)
        return names[:count]


def _decode_batch(decoding: list[Running]) -> Batch:
    """A step of one token of each of these sequences, which it counts as computed."""
    spans, mode = [], Mode.GREEDY
    for row, running in enumerate(decoding):
        # `Span(...)` takes twice as long, and this loop is most of what a decode step costs the host.
        spans.append(tuple.__new__(Span, (row, 1, running.computed, running.slot, running.pages)))
        running.computed += 1
        if running.mode > mode:
            mode = running.mode
    return Batch(spans, len(spans), sampling=dict(enumerate(decoding)), mode=mode, rows=len(spans))


def _total(state: DecoderState) -> int:
    # The last new token is never an input.
    return len(state.request.prompt) + state.limit - 1
