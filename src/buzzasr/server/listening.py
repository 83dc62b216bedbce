"""The address that a server listens on, and the rule that only loopback may be served without an API key."""

import socket

from buzzasr.errors import BuzzError
from buzzasr.utils.extras import require_extra


def require_server_extra() -> None:
    require_extra("serve", "fastapi", "prometheus_client", "python_multipart", "uvicorn", "websockets")


def validate_api_key(host: str, api_key: str | None) -> str | None:
    """Return `api_key` as a client sends it. Raises `BuzzError` if `host` needs one and there is none."""
    from buzzasr.server.guard import is_loopback

    # HTTP strips the whitespace around a header's value.
    api_key = api_key and api_key.strip()
    if not api_key and not is_loopback(host):
        raise BuzzError(f"Other machines could reach {host or 'every address'}. Set BUZZASR_API_KEY to a long secret.")
    return api_key


def format_url(host: str, listener: socket.socket) -> str:
    address = f"[{host}]" if ":" in host else host
    return f"http://{address}:{listener.getsockname()[1]}"


def bind_socket(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BuzzError(
            f"{host}, port {port}, cannot be used ({error.strerror}). Give another --host or --port."
        ) from error
    # Nagle's algorithm would delay each response by 40 ms. asyncio disables it only for its own listeners.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
