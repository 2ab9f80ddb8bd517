"""Keeps the ranks of a server in step. Rank 0 answers HTTP, and tells the others all that its engine does."""

import itertools
import json
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from aotc.errors import Error
from aotc.runtime.engine.client import Reply
from aotc.runtime.engine.driver import Feed
from aotc.runtime.engine.reader import Prepared
from aotc.server.prompts import Prompts, prepare, seeded

# A server may be idle for any time. It is the watch that notices a lost rank.
_NO_TIMEOUT = timedelta(days=3650)
_WATCH_TIMEOUT = timedelta(seconds=60)
_WATCH_SECONDS = 0.2
_FAILED = -1


class Ticket:
    """Stands for the prepared prompts of one request. The other ranks keep theirs while it lives."""

    number = 0


@dataclass(frozen=True)
class Note:
    """Says which of a request's prompts a sequence continues, and its seed if that is not the request's."""

    ticket: Ticket
    place: int
    seed: int | None


def _lost_rank(cause: BaseException) -> Error:
    """The error for a collective that failed."""
    return Error(
        f"rank {dist.get_rank()} cannot reach the other ranks: {str(cause).splitlines()[0]}",
        "look in the output of the rank that stopped first",
    )


class _Channel:
    """Carries JSON from rank 0 to the others."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)

    def broadcast(self, message: object = None) -> Any:
        """Rank 0's message. None, which is what most steps send, takes a single small collective."""
        data = bytearray(b"" if message is None else json.dumps(message).encode())
        size = torch.tensor([len(data)])
        try:
            dist.broadcast(size, 0, self._group)
            if not size:
                return None
            data = data or bytearray(int(size))
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._group)
        except RuntimeError as error:
            raise _lost_rank(error) from error
        return message or json.loads(data)

    def prepare(self, model: Any, prompts: Prompts) -> list[Prepared]:
        """Prepares the prompts on every rank. It raises on all of them unless all get the same tokens."""
        digest = _FAILED
        try:
            prepared = prepare(model, prompts)
            digest = zlib.crc32(b"".join(each.request.prompt.tobytes() for each in prepared))
        finally:
            extremes = torch.tensor([digest, -digest])
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
        if extremes.sum():
            raise Error("the ranks made different prompts of this request", "give them all the same files")
        return prepared


class Leader:
    """Rank 0's end. The lock of the model's client keeps its messages and its steps in one order."""

    def __init__(self, model: Any) -> None:
        self._model, self._lock, self._channel = model, model.client().lock, _Channel()
        self._numbers = itertools.count()
        self._expired: deque[int] = deque()

    def prepare(self, ticket: Ticket, prompts: Prompts) -> list[Prepared]:
        """Prepares a request's prompts on every rank."""

        def together() -> list[Prepared]:
            ticket.number = next(self._numbers)
            weakref.finalize(ticket, self._expired.append, ticket.number)
            self._send({"ticket": ticket.number, "prompts": vars(prompts)})
            return self._channel.prepare(self._model, prompts)

        return self._lock.run(together)

    def announce(self, added: Sequence[Feed], aborted: Sequence[Feed]) -> None:
        """Has the other ranks take the turn that this one is about to take."""
        if not added and not aborted:
            self._channel.broadcast()
            return
        notes = {feed.number: cast(Note, feed.note) for feed in added}
        new = [(number, note.ticket.number, note.place, note.seed) for number, note in notes.items()]
        self._send({"added": new, "aborted": [feed.number for feed in aborted]})

    def dismiss(self) -> None:
        """Lets the other ranks return from `follow`."""
        self._lock.run(lambda: self._send({"dismissed": True}))

    def _send(self, message: dict[str, object]) -> None:
        expired = [self._expired.popleft() for _ in range(len(self._expired))]
        self._channel.broadcast({**message, "expired": expired})


class Follower:
    """The end of any other rank."""

    def __init__(self, model: Any) -> None:
        self._model, self._client, self._channel = model, model.client(), _Channel()
        self._prepared: dict[int, list[Prepared]] = {}
        self._replies: dict[int, Reply] = {}

    def follow(self) -> None:
        """Does as rank 0 says, until it is dismissed."""
        while "dismissed" not in (message := self._channel.broadcast() or {}):
            for ticket in message.get("expired", ()):
                self._prepared.pop(ticket, None)
            if "prompts" in message:
                with suppress(Exception):  # Rank 0 raises too, and tells the client.
                    prepared = self._channel.prepare(self._model, Prompts(**message["prompts"]))
                    self._prepared[message["ticket"]] = prepared
            else:
                self._turn(message.get("added", ()), message.get("aborted", ()))

    def _turn(self, added: Sequence[tuple[int, int, int, int | None]], aborted: Sequence[int]) -> None:
        replies, requests = self._replies, []
        for number, ticket, place, seed in added:
            replies[number] = Reply()
            requests.append((seeded(self._prepared[ticket][place], seed).request, replies[number]))
        self._client.turn(requests, [replies.pop(number) for number in aborted])
        self._replies = {number: reply for number, reply in replies.items() if reply.finish_reason is None}


class Watch:
    """Notices a rank that has died or frozen, even while this one is idle or waits for its GPU.

    `on_stop` is called once any rank has called `ask_to_stop`. The callbacks run on the watch's own thread.
    """

    def __init__(self, on_stop: Callable[[], object], on_loss: Callable[[Error], object]) -> None:
        self._group = dist.new_group(backend="gloo", timeout=_WATCH_TIMEOUT)
        self._stopping, self._running = False, True
        self._thread = threading.Thread(target=self._run, args=(on_stop, on_loss), daemon=True)
        self._thread.start()

    def ask_to_stop(self) -> None:
        """Has rank 0 finish its open requests and take no more."""
        self._stopping = True

    def close(self) -> None:
        """Returns once every rank has called it."""
        self._running = False
        self._thread.join()

    def _run(self, on_stop: Callable[[], object], on_loss: Callable[[Error], object]) -> None:
        while True:
            flags = torch.tensor([int(self._stopping), int(self._running)])
            try:
                dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
            except RuntimeError as error:
                on_loss(_lost_rank(error))
                return
            stopping, running = flags.tolist()
            if not running:
                return
            if stopping:
                on_stop()
            time.sleep(_WATCH_SECONDS)
