"""Authorisation and request limits. They are checked before an upload is read."""

import asyncio
import hmac
import ipaddress
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes, urlsplit

from starlette.datastructures import FormData
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.types import Message

from buzzasr.server.errors import ApiError

_MAX_FORM_FIELDS = 1000
_READ_TIMEOUT_SECONDS = 30
_KEY_SUBPROTOCOL = "openai-insecure-api-key."


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass
class ConcurrencyLimit:
    description: str
    """What is counted, in the plural."""
    max_count: int
    active_count: int = 0

    @contextmanager
    def acquire_slot(self) -> Generator[None]:
        """Count one more as active, unless `max_count` already are."""
        if self.active_count >= self.max_count:
            message = f"{self.active_count} {self.description} are active, which is the limit. Try again soon."
            raise ApiError(429, message, code="rate_limit_exceeded")
        self.active_count += 1
        try:
            yield
        finally:
            self.active_count -= 1


class RequestGuard:
    """Its methods raise `ApiError` to reject a request. Used from the event loop only."""

    def __init__(self, api_key: str | None, max_requests: int, max_streams: int, max_upload_bytes: int) -> None:
        self._api_key = api_key
        self._max_upload_bytes = max_upload_bytes
        self.request_slots = ConcurrencyLimit("requests", max_requests)
        self.stream_slots = ConcurrencyLimit("Realtime sessions", max_streams)

    async def authorize_request(self, connection: HTTPConnection) -> None:
        """Require `api_key` or, if there is none, a same-origin request to a loopback host."""
        if self._api_key:
            if not any(hmac.compare_digest(key, self._api_key.encode()) for key in _list_keys(connection)):
                raise ApiError(401, "Send this server's API key as a bearer token.", code="invalid_api_key")
        elif not _is_local_request(connection):
            raise ApiError(403, "Without an API key, this server accepts only same-origin requests to a loopback host.")

    async def read_form(self, request: Request) -> FormData:
        """Parse the body, which may have up to `max_upload_bytes` whatever its Content-Length says."""
        received_bytes = 0

        async def receive_message() -> Message:
            nonlocal received_bytes
            message = await asyncio.wait_for(request.receive(), _READ_TIMEOUT_SECONDS)
            received_bytes += len(message.get("body", b""))
            self._check_upload_size(received_bytes)
            return message

        self._check_upload_size(int(request.headers.get("content-length", 0)))
        try:
            return await Request(request.scope, receive_message).form(max_files=1, max_fields=_MAX_FORM_FIELDS)
        except (TimeoutError, ClientDisconnect) as error:
            raise ApiError(408, "The upload timed out or was interrupted. Send it again.", "file") from error

    def _check_upload_size(self, byte_count: int) -> None:
        if byte_count > self._max_upload_bytes:
            message = f"The upload is over {self._max_upload_bytes / 2**20:g} MB. Compress or split it."
            raise ApiError(413, message, "file", "file_too_large")


def _list_keys(connection: HTTPConnection) -> list[bytes]:
    """Return the bearer token, and the key of a browser's WebSocket, which cannot have headers."""
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    keys = [token.encode("latin-1").strip()] if scheme.lower() == "bearer" else []
    subprotocols = [name for name in connection.scope.get("subprotocols", []) if name.startswith(_KEY_SUBPROTOCOL)]
    return keys + [unquote_to_bytes(name.removeprefix(_KEY_SUBPROTOCOL)) for name in subprotocols[:1]]


def _is_local_request(request: HTTPConnection) -> bool:
    """Check the Host header against DNS rebinding, and the Origin header against cross-site requests."""
    host = request.headers.get("host", "")
    origin = request.headers.get("origin")
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "") and (not origin or urlsplit(origin).netloc == host)
    except ValueError:
        return False
