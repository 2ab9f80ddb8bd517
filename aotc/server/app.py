"""Makes the ASGI application: the routes that a model can serve, behind the guards and the log."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from aotc.errors import UsageError
from aotc.server.bodies import form_fields, json_fields
from aotc.server.chat import chat
from aotc.server.completions import completions
from aotc.server.encoders import embeddings, rerank
from aotc.server.endpoints import Endpoint, Handler, Traffic, check_model, json_response
from aotc.server.generation import Generation
from aotc.server.guards import HEALTH, guarded
from aotc.server.metrics import Metrics
from aotc.server.ranks import Leader
from aotc.server.refusals import Refusal
from aotc.server.settings import Settings
from aotc.server.transcriptions import transcriptions
from aotc.server.visits import Logged
from aotc.server.worker import Worker

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_EMBEDDINGS, _RERANK, _TRANSCRIPTIONS = "/v1/embeddings", "/v1/rerank", "/v1/audio/transcriptions"
_MODELS, _METRICS = "/v1/models", "/metrics"
_PATHS = (_CHAT, _COMPLETIONS, _EMBEDDINGS, _RERANK, _TRANSCRIPTIONS, _MODELS, _METRICS, HEALTH)


def handlers_for(
    model: Any,
    settings: Settings,
    metrics: Metrics,
    on_failure: Callable[[BaseException], None],
    leader: Leader | None,
) -> tuple[dict[str, Handler], Generation | Worker]:
    """The handler of each route that the model serves, and what runs the model for them."""
    if getattr(model, "takes_audio", hasattr(model, "transcribe")):
        path, handler = _TRANSCRIPTIONS, transcriptions
    elif hasattr(model, "prepare_request"):
        generation = Generation(model, settings, metrics, on_failure, leader)
        return {_CHAT: partial(chat, generation), _COMPLETIONS: partial(completions, generation)}, generation
    elif not hasattr(model, "count_tokens") or any(
        getattr(model, name, False) for name in ("takes_images", "finds_answers", "finds_entities")
    ):
        raise UsageError(
            f"no route serves {settings.name}, which does not generate, embed or rank text, or transcribe",
            "use aotc run, or call it after aotc.load",
        )
    else:
        path, handler = (_RERANK, rerank) if model.manifest.task == "classify" else (_EMBEDDINGS, embeddings)
        model.count_tokens(["a"])  # A missing tokenizer should stop the server, and not each request.
    worker = Worker(settings.max_queue, metrics)
    return {path: partial(handler, model, settings.name, worker)}, worker


def make_app(
    model: Any, handlers: Mapping[str, Handler], settings: Settings, metrics: Metrics, traffic: Traffic
) -> ASGIApp:
    """The application that serves these handlers."""
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "aotc"}
    if context := getattr(model, "max_model_len", None):
        card["max_model_len"] = context

    async def models(request: Request) -> Response:
        check_model(asked := request.path_params.get("name"), settings.name)
        return json_response(card if asked else {"object": "list", "data": [card]})

    async def health(request: Request) -> Response:
        return traffic.ending.response() if traffic.ending else json_response({"status": "ok"})

    async def measures(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), headers={"content-type": CONTENT_TYPE_LATEST})

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, Refusal):
            return error.response()
        assert isinstance(error, HTTPException)
        message = f"there is no route {request.method} {request.scope['path']!r:.200}"
        message += f"; {settings.name} is served by POST {' and '.join(handlers)}"
        response = Refusal(message, status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response

    def route(path: str) -> Route:
        parse = form_fields if path == _TRANSCRIPTIONS else json_fields
        return Route(path, Endpoint(handlers[path], parse, settings.name, traffic), methods=["POST"])

    routes = [
        *map(route, handlers),
        Route(HEALTH, health),
        Route(_METRICS, measures),
        Route(_MODELS, models),
        Route(_MODELS + "/{name:path}", models),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: refuse, Refusal: refuse})
    return Logged(guarded(app, settings), metrics, _PATHS)
