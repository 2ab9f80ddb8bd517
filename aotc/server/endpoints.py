"""Carries a request to a route's handler and its answer back, until the client leaves or the server stops."""

import asyncio
import json
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeAlias

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aotc.errors import Error
from aotc.server import limits
from aotc.server.fields import Fields
from aotc.server.refusals import Refusal, check_limit, refusal_of
from aotc.server.visits import CLIENT_LEFT, Visit, log

# A whole answer, or the server-sent events of a stream. Each string of those is sent in one write.
Answer: TypeAlias = Response | AsyncGenerator[str, None]
Handler: TypeAlias = Callable[[Fields, Visit], Awaitable[Answer]]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]

# All ASCII, so that no client takes U+2028 in a token for the end of a line.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(data: object) -> Response:
    """A whole answer in JSON."""
    return Response(to_json(data), media_type="application/json")


def event(data: object) -> str:
    """One event of a stream."""
    return f"data: {to_json(data)}\n\n"


class Traffic:
    """The requests that are open."""

    def __init__(self) -> None:
        self.body_bytes = 0
        self.tasks: set[asyncio.Task[None]] = set()
        self.ending: Refusal | None = None

    def end(self, refusal: Refusal) -> None:
        """Gives this answer to each open request, and to any later one."""
        if self.ending is None:
            self.ending = refusal
            for task in self.tasks:
                task.cancel()


@dataclass(frozen=True)
class Endpoint:
    """A route that runs the model `name`. `parse` takes a body and its content type."""

    handler: Handler
    parse: Callable[[bytes, str], Fields]
    name: str
    traffic: Traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit, traffic = scope["visit"], self.traffic
        work = asyncio.create_task(self._answer(scope, receive, send))
        traffic.tasks.add(work)
        try:
            await asyncio.wait([work])
        finally:
            traffic.tasks.discard(work)
            work.cancel()
        if work.cancelled():
            refusal = traffic.ending
        elif (error := work.exception()) is None:
            return
        else:
            refusal = _refusal_for(error, visit)
        # The engine should not work on while a slow client is told.
        visit.cleanup.close()
        if refusal is None:
            visit.status = CLIENT_LEFT
        elif visit.status == CLIENT_LEFT:
            await refusal.response()(scope, receive, send)
        else:
            visit.status = refusal.status
            await send({"type": "http.response.body", "body": f"data: {refusal.as_json()}\n\n".encode()})

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.traffic.ending:
            raise asyncio.CancelledError
        headers, visit = Headers(scope=scope), scope["visit"]
        fields = self.parse(await self._read(headers, receive, visit), headers.get("content-type", ""))
        check_model(fields.take("model", str), self.name)
        work = asyncio.current_task()
        assert work is not None
        watcher = asyncio.create_task(_cancel_on_leaving(receive, work))
        try:
            answer = await self.handler(fields, visit)
            if not isinstance(answer, Response):
                await _stream(answer, send)
        finally:
            watcher.cancel()
        if isinstance(answer, Response):
            await answer(scope, receive, send)
        else:
            await send({"type": "http.response.body"})

    async def _read(self, headers: Headers, receive: Receive, visit: Visit) -> bytes:
        check_limit(int(headers.get("content-length", 0)), limits.BODY_BYTES, "bytes", None, 413)
        traffic, chunks, size, more = self.traffic, [], 0, True

        @visit.cleanup.callback
        def release() -> None:
            traffic.body_bytes -= size

        while more:
            try:
                async with asyncio.timeout(limits.BODY_PAUSE_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise Refusal("the rest of the body did not come", status=408) from None
            if message["type"] == "http.disconnect":
                raise asyncio.CancelledError
            chunk, more = message["body"], message["more_body"]
            chunks.append(chunk)
            size += len(chunk)
            traffic.body_bytes += len(chunk)
            check_limit(size, limits.BODY_BYTES, "bytes or more", None, 413)
            # Small requests go on, whatever the large ones hold.
            if more and traffic.body_bytes > limits.ALL_BODY_BYTES:
                raise Refusal("the server holds too many large requests; try again soon", status=429)
        return b"".join(chunks)


def check_model(asked: str | None, name: str) -> None:
    """Refuses a request for another model. One that names none gets the server's."""
    if asked and asked != name:
        message = f"the model {asked!r:.200} does not exist; this server has {name!r}"
        raise Refusal(message, "model", 404, "model_not_found")


def check_queue(unfinished: int, wanted: int, most: int) -> None:
    """Refuses a request for which the queue has no room."""
    check_limit(wanted, most, "sequences", "n")
    if unfinished + wanted > most:
        message = f"the queue is full, at its limit of {most:,}; try again soon"
        raise Refusal(message, status=429, code="rate_limit_exceeded")


async def _cancel_on_leaving(receive: Receive, work: "asyncio.Task[object]") -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()


async def _stream(events: AsyncGenerator[str, None], send: Send) -> None:
    async with aclosing(events):
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for text in events:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})


def _refusal_for(error: BaseException, visit: Visit) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, Error):
        return refusal_of(error)
    # An exception's own text may quote the prompt.
    kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    log.error(f"request {visit.id} failed with {kind}:\n{frames.rstrip()}")
    return Refusal(f"the server failed with {kind}: {error}", status=500)
