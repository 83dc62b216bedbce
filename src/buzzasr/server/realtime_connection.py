"""The WebSocket of a Realtime session, with its timeouts and backpressure."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress
from typing import Any
from uuid import uuid4

from starlette.status import WS_1008_POLICY_VIOLATION, WS_1011_INTERNAL_ERROR
from starlette.websockets import WebSocket, WebSocketDisconnect

from buzzasr.server.errors import ApiError

IDLE_TIMEOUT_SECONDS = 300
SEND_TIMEOUT_SECONDS = 30

_BROWSER_SUBPROTOCOL = "realtime"


def create_id(prefix: str) -> str:
    return f"{prefix}_{uuid4().hex}"


class RealtimeConnection:
    """It reads one message ahead, so a client that sends faster than the model decodes has to wait."""

    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket
        self._messages: asyncio.Queue[str | bytes] = asyncio.Queue(1)

    @property
    def has_backlog(self) -> bool:
        return not self._messages.empty()

    @asynccontextmanager
    async def open(self) -> AsyncGenerator[None]:
        """Accept the connection. A disconnection cancels the body, and an `ApiError` in it is sent before closing."""
        is_browser = _BROWSER_SUBPROTOCOL in self._websocket.scope["subprotocols"]
        with suppress(WebSocketDisconnect, TimeoutError):
            await self._websocket.accept(_BROWSER_SUBPROTOCOL if is_browser else None)
            async with asyncio.TaskGroup() as tasks:
                reader = tasks.create_task(self._read_messages())
                try:
                    yield
                except ApiError as error:
                    await self.send_error(error)
                    async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
                        await self._websocket.close(
                            WS_1011_INTERNAL_ERROR if error.status >= 500 else WS_1008_POLICY_VIOLATION
                        )
                reader.cancel()

    async def receive_message(self) -> str | bytes:
        try:
            async with asyncio.timeout(IDLE_TIMEOUT_SECONDS):
                return await self._messages.get()
        except TimeoutError as error:
            message = f"No event arrived for {IDLE_TIMEOUT_SECONDS} s. Connect again."
            raise ApiError(408, message, code="session_expired") from error

    async def send_event(self, type: str, **fields: Any) -> None:
        """Raises `TimeoutError` if the client has stopped reading."""
        async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
            await self._websocket.send_json({"type": type, "event_id": create_id("event"), **fields})

    async def send_error(self, error: ApiError, client_event_id: str | None = None) -> None:
        await self.send_event("error", error=error.to_json()["error"] | {"event_id": client_event_id})

    async def _read_messages(self) -> None:
        while (message := await self._websocket.receive())["type"] == "websocket.receive":
            await self._messages.put(message.get("text") or message.get("bytes") or "")
        raise WebSocketDisconnect
