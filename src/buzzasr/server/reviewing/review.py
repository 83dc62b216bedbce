"""The `review` command as a function."""

import shlex
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from buzzasr.errors import BuzzError
from buzzasr.inference.output_files import plan_outputs
from buzzasr.inference.recognizer import load
from buzzasr.inference.sources import Source, find_sources
from buzzasr.server.listening import bind_socket, format_url, require_server_extra, validate_api_key
from buzzasr.server.reviewing.database import ReviewDatabase
from buzzasr.server.reviewing.session import TRANSCRIPT_FORMAT, ReviewSession
from buzzasr.server.reviewing.transcriber import BackgroundTranscriber
from buzzasr.storage.identity import compute_digest
from buzzasr.transcripts.index import is_elan
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.io import StrPath, lock_directory, to_list
from buzzasr.utils.logging import log

_DIGEST_BLOCK_BYTES = 2**20


def review(
    model: StrPath,
    audio: StrPath | Iterable[StrPath],
    *,
    out: StrPath = "corrections",
    language: str | None = None,
    letters: str = "",
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    hotwords: StrPath | Iterable[str] | None = None,
    text: StrPath | Iterable[StrPath] = (),
    decoding: str = "auto",
    device: str = "auto",
    precision: str = "auto",
) -> None:
    """Transcribe the files or directories `audio`, and serve a page for correcting them until interrupted.

    `out` gets a transcript for each recording, and is a corpus of the confirmed segments. A repeated call resumes, and
    with another `model` it replaces only the untouched segments. `letters` get buttons in addition to the model's
    alphabet. `host`, `port` and `api_key` are as in `serve`, and the other options as in `load`.
    """
    require_server_extra()
    from buzzasr.server.app import create_app_server
    from buzzasr.server.reviewing.routes import create_review_app

    api_key = validate_api_key(host, api_key)
    sources = _find_recordings(audio)
    directory = Path(out)
    with (
        bind_socket(host, port) as listener,
        load(
            model,
            language=language,
            hotwords=hotwords,
            text=text,
            decoding=decoding,
            device=device,
            precision=precision,
        ) as recognizer,
        lock_directory(directory, "Another review is running"),
        closing(ReviewDatabase(directory)) as database,
    ):
        plans = plan_outputs(sources, directory, [TRANSCRIPT_FORMAT], overwrite=False)
        session = ReviewSession(database, directory, plans, _compute_model_digest(resolve_model_directory(model)))
        transcriber = BackgroundTranscriber(session, recognizer)
        server = create_app_server(create_review_app(session, transcriber, recognizer, api_key, letters))
        log.info("Review at %s", format_url(host, listener))
        log.info("Edits are saved in %s at once. Press Ctrl+C to stop, and repeat the command to resume.", directory)
        try:
            with transcriber.run_thread():
                server.run([listener])
        finally:
            _log_totals(database, directory, model)


def _find_recordings(audio: StrPath | Iterable[StrPath]) -> list[Source]:
    sources = find_sources(to_list(audio))
    if not sources:
        raise BuzzError("audio is empty. Give at least one recording, or a directory of them.")
    for source in sources:
        if is_elan(source.name):
            raise BuzzError(f"{source.name} is an ELAN document. Give its recording.")
        if source.content is not None or not Path(source.name).is_file():
            raise BuzzError(f"{source.name} is not a file or a directory. Check the path.")
    unique_sources: dict[Path, Source] = {}
    for source in sources:
        unique_sources.setdefault(Path(source.name).resolve(), source)
    return list(unique_sources.values())


def _compute_model_digest(directory: Path) -> str:
    """Hash the name, the size and the middle of each file, so that a large model is not read and a copy is equal."""
    items: list[object] = []
    for path in sorted(path for path in directory.glob("[!.]*") if path.is_file() and path.suffix != ".md"):
        size = path.stat().st_size
        with path.open("rb") as file:
            file.seek(max(0, (size - _DIGEST_BLOCK_BYTES) // 2))
            items += [path.name, size, file.read(_DIGEST_BLOCK_BYTES)]
    return compute_digest(items)


def _log_totals(database: ReviewDatabase, directory: Path, model: StrPath) -> None:
    with database.begin_transaction():
        totals = database.compute_totals()
    minutes = totals.checked_seconds / 60
    log.info("Checked: %d of %d segments, %.1f minutes.", totals.checked_count, totals.segment_count, minutes)
    if totals.checked_count:
        arguments = f"{shlex.quote(str(directory))} --language LANGUAGE --base {shlex.quote(str(model))}"
        log.info("To train on them and on the earlier corpus: buzzasr train CORPUS %s", arguments)
