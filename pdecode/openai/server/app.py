"""The routes, and the guard before them."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import pdecode
from pdecode.errors import PdecodeError
from pdecode.openai.bodies import BODIES
from pdecode.openai.errors import StatusError
from pdecode.openai.server.access import Access
from pdecode.openai.server.exchange import Exchange, Reception, refusal
from pdecode.openai.server.metrics import Metrics
from pdecode.openai.server.service import Service

_HEALTH = "/health"
_SCHEMAS = "#/components/schemas/{model}"


class Guard:
    """Lets through only the requests that `Access` allows, and counts every response. The health needs no key."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def counting(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            return send(message)

        app, headers = self._app, Headers(scope=scope)
        try:
            self._access.check_source(headers)
            scope["caller"] = None if scope["path"] == _HEALTH else self._access.caller(headers)
        except StatusError as error:
            app = refusal(error)
        await app(scope, receive, counting)


def make_app(service: Service, access: Access) -> FastAPI:
    """The pages that FastAPI makes of its schema are left out, since they load scripts from elsewhere."""
    app = FastAPI(title="pdecode", version=pdecode.__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    metrics = Metrics(service.engine)
    reception = Reception(service, metrics)
    app.add_middleware(Guard, access=access, metrics=metrics)
    if access.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    for kind in (HTTPException, PdecodeError):
        app.add_exception_handler(kind, _as_an_error_body)

    async def answer(request: Request) -> Response:
        return Exchange(reception, request.scope["path"], request.scope["caller"])

    for url, body in BODIES.items():
        content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=body.__name__)}}}
        app.post(url, name=body.__name__, openapi_extra={"requestBody": {"required": True, "content": content}})(answer)
    app.openapi = functools.partial(_with_the_bodies, app.openapi)  # type: ignore[method-assign]

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": service.models()}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return service.model(name)

    @app.get(_HEALTH)
    async def health() -> dict[str, str]:
        service.check_ready()
        return {"status": "ok"}

    @app.get("/metrics")
    async def figures() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


async def _as_an_error_body(_: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return refusal(error)
    code = error.detail.lower().replace(" ", "_")
    response = refusal(StatusError(error.status_code, code, f"{error.detail}. /openapi.json lists the routes."))
    response.headers.update(error.headers or {})
    return response


def _with_the_bodies(describe: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Returns the OpenAPI description with the schemas of the bodies, which FastAPI does not parse itself."""
    _, schemas = models_json_schema([(body, "validation") for body in BODIES.values()], ref_template=_SCHEMAS)
    description = describe()
    description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return description
