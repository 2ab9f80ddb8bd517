"""Decides whom the server answers, by a request's Host, Origin and key."""

import hmac

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from aotc.server.refusals import Refusal
from aotc.server.settings import Settings, host_name, is_loopback

HEALTH = "/health"


def guarded(app: ASGIApp, settings: Settings) -> ASGIApp:
    """`app` behind every guard. A browser's preflight has no key, so CORS comes before that check."""
    if settings.key:
        app = _KeyGuard(app, settings.key)
    if origins := settings.allowed_origins:
        app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=["x-request-id"])
    return _SiteGuard(app, settings)


class _SiteGuard:
    """Keeps web pages out: one may post to any address, and may give its own name to 127.0.0.1."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._is_local = is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._admits_host(host, scope["path"]):
            message = f"the Host {host!r:.80} is not allowed; start the server with --allowed-host"
            app = Refusal(message, status=403).response()
        elif origin is not None and not self._admits_origin(origin, scope["server"][1]):
            message = f"the Origin {origin!r:.80} is not allowed; start the server with --allowed-origin"
            app = Refusal(message, status=403).response()
        await app(scope, receive, send)

    def _admits_host(self, header: str, path: str) -> bool:
        allowed = self._settings.allowed_hosts
        # A cluster's probes name a machine by an address that nobody can list beforehand.
        if "*" in allowed or (not self._is_local and (not allowed or path == HEALTH)):
            return True
        name = host_name(header)
        return name is not None and (name in allowed or is_loopback(name))

    def _admits_origin(self, origin: str, port: int) -> bool:
        allowed = self._settings.allowed_origins
        if "*" in allowed or origin in allowed or (self._settings.key and not self._is_local):
            return True
        site, _, its_port = origin.removeprefix("http://").rpartition(":")
        return is_loopback(site) and its_port == str(port)


class _KeyGuard:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self._key)
        app = self._app
        if not has_key and scope["path"] != HEALTH:
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            app = Refusal(message, status=401, code="invalid_api_key").response()
        await app(scope, receive, send)
