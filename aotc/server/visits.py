"""Keeps the record of each request, and writes its line in the log."""

import logging
import secrets
import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aotc.server.metrics import Metrics

log = logging.getLogger("aotc.server")
CLIENT_LEFT = 499  # nginx's status for it, which only the log and the metrics show


@dataclass(eq=False)
class Visit:
    """One request. `cleanup` runs when it ends, however it ends."""

    id: str = field(default_factory=lambda: secrets.token_hex(12))
    arrived: float = field(default_factory=time.monotonic)
    cleanup: ExitStack = field(default_factory=ExitStack)
    status: int = CLIENT_LEFT
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0


class Logged:
    """Gives each request a `Visit`, as `scope["visit"]`. The log has no header, query or body."""

    def __init__(self, app: ASGIApp, metrics: Metrics, paths: Collection[str]) -> None:
        self._app, self._metrics, self._paths = app, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope["visit"] = Visit()

        async def send_noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", visit.id.encode())]
            await send(message)

        try:
            with visit.cleanup:
                await self._app(scope, receive, send_noting)
        finally:
            self._record(scope, visit)

    def _record(self, scope: Scope, visit: Visit) -> None:
        metrics, seconds = self._metrics, time.monotonic() - visit.arrived
        # Any other path is the client's own text, which may hold a key.
        route = scope["path"] if scope["path"] in self._paths else "other"
        metrics.requests.labels(route, visit.status).inc()
        line = f"{(scope['client'] or '-')[0]} {quote(scope['method'][:16])} {route} {visit.status}"
        line += f" {seconds:.3f}s id={visit.id}"
        if visit.prompt_tokens:
            metrics.prompt_tokens.inc(visit.prompt_tokens)
            metrics.new_tokens.inc(visit.new_tokens)
            line += f" prompt={visit.prompt_tokens} cached={visit.cached_tokens} new={visit.new_tokens}"
        if scope["method"] == "POST" and visit.status == 200:
            metrics.duration.observe(seconds)
        log.info(line)
