"""The error response of OpenAI's API, as an exception."""

from dataclasses import dataclass
from typing import Any

from buzzasr.errors import BuzzError
from buzzasr.utils.logging import log


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    """The request field that is invalid."""
    code: str | None = None

    def to_json(self) -> dict[str, Any]:
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": error_type, "param": self.param, "code": self.code}}


def report_model_error(error: BuzzError) -> ApiError:
    """Log `error`, and return a generic error for the client: the message may contain local paths."""
    log.error("%s", error)
    return ApiError(503, "The model could not be run. See the server's log.")
