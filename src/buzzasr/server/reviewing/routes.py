"""The HTTP routes of the review page. They are private to it, and may change in any release."""

from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, FastAPI, Path, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError
from starlette.responses import JSONResponse, Response

from buzzasr.audio import WINDOW_SAMPLES
from buzzasr.errors import BuzzError
from buzzasr.inference.recognizer import Recognizer
from buzzasr.server.app import create_page_app
from buzzasr.server.errors import ApiError
from buzzasr.server.guard import RequestGuard
from buzzasr.server.reviewing import views
from buzzasr.server.reviewing.database import Change
from buzzasr.server.reviewing.session import EditConflictError, ReviewSession
from buzzasr.server.reviewing.transcriber import BackgroundTranscriber
from buzzasr.server.reviewing.views import JsonObject

MAX_TEXT_CHARACTERS = 5000

_MAX_REQUESTS = 32
_MAX_BODY_BYTES = 2**18
_MAX_UNDO_COUNT = 1000
_MAX_LISTED_ERRORS = 20
_LISTED_QUEUE_COUNT = 8
_ALTERNATIVE_COUNT = 5
# The texts that stand in for the alphabet of a model without a CTC head.
_ALPHABET_SAMPLE_COUNT = 1000

_RowId = Annotated[int, Path(ge=1, lt=2**63)]


class _EditForm(BaseModel):
    revision: int
    text: str = Field("", max_length=MAX_TEXT_CHARACTERS)
    second_text: str = Field("", max_length=MAX_TEXT_CHARACTERS)
    neighbor: Literal["previous", "next"] = "next"


def create_review_app(
    session: ReviewSession,
    transcriber: BackgroundTranscriber,
    recognizer: Recognizer,
    api_key: str | None,
    extra_letters: str,
) -> FastAPI:
    """Return the ASGI application. Only the page's own files and `/health` need no authorisation."""
    guard = RequestGuard(api_key, _MAX_REQUESTS, max_streams=0, max_upload_bytes=_MAX_BODY_BYTES)
    database = session.database

    async def acquire_slot() -> AsyncIterator[None]:
        with guard.request_slots.acquire_slot():
            yield

    async def read_edit_form(request: Request) -> _EditForm:
        try:
            return _EditForm.model_validate(dict(await guard.read_form(request)))
        except ValidationError as error:
            raise RequestValidationError(error.errors()) from error

    form_dependency = Depends(read_edit_form)
    router = APIRouter(prefix="/review", dependencies=[Depends(guard.authorize_request), Depends(acquire_slot)])

    def describe_change(change: Change) -> JsonObject:
        return {"change_id": change.id, "segment_id": change.added_ids[0]}

    @router.get("/status")
    def get_status() -> JsonObject:
        # Read first: once it is false, the queue has every recording.
        is_transcribing = transcriber.is_running
        with database.begin_transaction():
            totals = database.compute_totals()
            queue = database.list_queue(_LISTED_QUEUE_COUNT)
        return asdict(totals) | {
            "queue": [views.summarize_segment(session, stored) for stored in queue],
            "is_transcribing": is_transcribing,
            "recording_count": len(session.plans),
            "finished_count": transcriber.finished_count,
            "error_count": len(transcriber.errors),
            "errors": list(map(views.replace_surrogates, transcriber.errors[:_MAX_LISTED_ERRORS])),
        }

    @router.get("/letters")
    def list_letters() -> JsonObject:
        if not (alphabet := recognizer.get_alphabet()):
            with database.begin_transaction():
                alphabet = "".join(stored.segment.text for stored in database.list_queue(_ALPHABET_SAMPLE_COUNT))
        return {"letters": views.describe_letters(alphabet, extra_letters)}

    @router.get("/changes")
    def list_changes() -> JsonObject:
        with database.begin_transaction():
            return {"change_ids": database.list_change_ids(_MAX_UNDO_COUNT)}

    @router.post("/changes/{change_id}/{action}")
    def undo_or_redo(change_id: _RowId, action: Literal["undo", "redo"]) -> JsonObject:
        return {"segment_id": next(iter(session.set_undone(change_id, action == "undo")), None)}

    @router.get("/segments/{segment_id}")
    def get_segment(segment_id: _RowId) -> JsonObject:
        return views.describe_segment(session, segment_id)

    @router.get("/segments/{segment_id}/audio")
    def get_audio(segment_id: _RowId) -> JsonObject:
        return views.describe_clip(*views.read_clip(session, segment_id))

    @router.get("/segments/{segment_id}/alternatives")
    def list_alternatives(segment_id: _RowId) -> JsonObject:
        _, samples = views.read_clip(session, segment_id)
        texts = recognizer.generate_alternatives(samples) if 0 < len(samples) <= WINDOW_SAMPLES else []
        stored_text = session.get_segment(segment_id).segment.text
        return {"alternatives": [text for text in texts if text and text != stored_text][:_ALTERNATIVE_COUNT]}

    @router.post("/segments/{segment_id}/skip")
    def skip_segment(segment_id: _RowId) -> JsonObject:
        with database.begin_transaction():
            database.skip_segment(segment_id)
        return {}

    @router.post("/segments/{segment_id}/draft")
    def save_draft(segment_id: _RowId, form: Annotated[_EditForm, form_dependency]) -> JsonObject:
        session.save_draft(segment_id, form.revision, form.text)
        return {"revision": form.revision + 1}

    @router.post("/segments/{segment_id}/confirm")
    def confirm_segment(segment_id: _RowId, form: Annotated[_EditForm, form_dependency]) -> JsonObject:
        return describe_change(session.confirm_segment(segment_id, form.revision, form.text))

    @router.post("/segments/{segment_id}/split")
    def split_segment(segment_id: _RowId, form: Annotated[_EditForm, form_dependency]) -> JsonObject:
        return describe_change(session.split_segment(segment_id, form.revision, form.text, form.second_text))

    @router.post("/segments/{segment_id}/merge")
    def merge_segment(segment_id: _RowId, form: Annotated[_EditForm, form_dependency]) -> JsonObject:
        return describe_change(session.merge_segment(segment_id, form.revision, form.neighbor == "next"))

    app = create_page_app("review/index.html")
    for exception_type in (BuzzError, OSError, RequestValidationError):
        app.add_exception_handler(exception_type, _handle_error)
    app.include_router(router)
    return app


async def _handle_error(_: Request, error: Exception) -> Response:
    status = 409 if isinstance(error, EditConflictError) else 400
    message = str(error)
    if isinstance(error, RequestValidationError):
        message = " ".join(f"{item['loc'][-1]}: {item['msg']}." for item in error.errors())
    elif isinstance(error, OSError):
        status = 507
        message = f"The server could not save this ({error.strerror}). Check the permissions and the free disk space."
    return JSONResponse(ApiError(status, views.replace_surrogates(message)).to_json(), status)
