"""The HTTP routes."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, WebSocket
from fastapi.telemetry import TelemetryConfig
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.staticfiles import StaticFiles

from buzzasr.server.errors import ApiError
from buzzasr.server.realtime import RealtimeSession
from buzzasr.server.realtime_connection import RealtimeConnection
from buzzasr.server.registry import ServedModel
from buzzasr.server.service import TranscriptionService
from buzzasr.text.languages import find_language

_PAGE_DIRECTORY = Path(__file__).parent / "page"
_CONTENT_SECURITY_POLICY = "default-src 'self'; media-src blob:; img-src data:; frame-ancestors 'none'"
# By default, FastAPI reports requests and stack traces to any OpenTelemetry provider in the process.
_NO_TELEMETRY = TelemetryConfig(tracing=False, metrics=False, logs=False, auto_configure=False)
_MAX_WEBSOCKET_MESSAGE_BYTES = 16 * 2**20
# A client's pong waits behind all the audio that it has sent.
_PING_TIMEOUT_SECONDS = 60
_SHUTDOWN_TIMEOUT_SECONDS = 10


def create_server(service: TranscriptionService) -> uvicorn.Server:
    return create_app_server(_create_app(service))


def create_app_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        ws_max_size=_MAX_WEBSOCKET_MESSAGE_BYTES,
        ws_ping_timeout=_PING_TIMEOUT_SECONDS,
        # One read of compressed data could expand to any number of messages.
        ws_per_message_deflate=False,
    )
    return uvicorn.Server(config)


def create_page_app(page_name: str, on_error: Callable[[int], None] = lambda _: None) -> FastAPI:
    """Return an application with a web page, `/health` and JSON errors. `on_error` gets the status of each error."""
    # FastAPI's own documentation pages load scripts from a CDN.
    app = FastAPI(openapi_url=None, telemetry=_NO_TELEMETRY)

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/")
    async def get_page() -> Response:
        headers = {"content-security-policy": _CONTENT_SECURITY_POLICY}
        return FileResponse(_PAGE_DIRECTORY / page_name, headers=headers)

    async def handle_error(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        elif not isinstance(error, ApiError):
            error = ApiError(500, "Internal server error. See the server's log.")
        on_error(error.status)
        return JSONResponse(error.to_json(), error.status, {"retry-after": "1"} if error.status == 429 else None)

    for exception_type in (ApiError, HTTPException, Exception):
        app.add_exception_handler(exception_type, handle_error)
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))
    return app


def _create_app(service: TranscriptionService) -> FastAPI:
    """Return the ASGI application. Only the web page and `/health` need no authorisation."""
    app = create_page_app("index.html", lambda status: service.metrics.error_count.labels(status).inc())
    protected_router = APIRouter(dependencies=[Depends(service.guard.authorize_request)])

    @protected_router.post("/v1/audio/transcriptions")
    async def create_transcription(
        request: Request, exit_stack: Annotated[AsyncExitStack, Depends(_provide_exit_stack)]
    ) -> Response:
        return await service.handle_request(request, exit_stack)

    @protected_router.websocket("/v1/realtime")
    async def run_realtime_session(websocket: WebSocket, model: str = "") -> None:
        with service.guard.stream_slots.acquire_slot():
            await RealtimeSession(service, RealtimeConnection(websocket), model).run()

    @protected_router.get("/v1/models")
    def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [_describe_model(model) for model in service.registry.models.values()]}

    @protected_router.get("/v1/models/{name:path}")
    def get_model(name: str) -> dict[str, Any]:
        return _describe_model(service.registry.get_model(name))

    @protected_router.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(protected_router)
    return app


async def _provide_exit_stack() -> AsyncIterator[AsyncExitStack]:
    """FastAPI closes a dependency after it has sent the response, even a streamed one."""
    async with AsyncExitStack() as exit_stack:
        yield exit_stack


def _describe_model(model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.modification_time,
        "owned_by": "buzzasr",
        "languages": [{"code": code, "name": find_language(code).name} for code in model.language_codes],
    }
