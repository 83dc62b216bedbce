"""The SQLite database beside the transcripts: the queue, the drafts and the undo history.

The transcripts are the primary copy of all other data. A segment's row never changes its text or times: an edit
deactivates some rows and adds others, so undo is a swap, and a stale tab names an inactive row.
"""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from buzzasr.errors import BuzzError
from buzzasr.server.reviewing.edits import compute_priority
from buzzasr.transcripts.types import Segment, Word
from buzzasr.utils.io import check_format_version

DATABASE_NAME = ".buzzasr-review.sqlite"
REVIEW_FORMAT = 1

_IS_QUEUED = "is_active AND (NOT is_checked OR draft IS NOT NULL)"
_QUEUE_ORDER = "skip_time, is_edited DESC, priority DESC"
_IS_OPEN = "+recording_id IN (SELECT id FROM open_recordings)"
_SCHEMA = f"""
BEGIN;
CREATE TABLE recordings (id INTEGER PRIMARY KEY, transcript BLOB UNIQUE NOT NULL, sha256 TEXT, model TEXT);
CREATE TABLE segments (
    id INTEGER PRIMARY KEY, recording_id INTEGER NOT NULL, is_active INTEGER NOT NULL DEFAULT 1,
    is_checked INTEGER NOT NULL, is_edited INTEGER NOT NULL, start REAL NOT NULL, end REAL NOT NULL,
    priority REAL NOT NULL, skip_time REAL NOT NULL DEFAULT 0, revision INTEGER NOT NULL DEFAULT 0, draft TEXT,
    text TEXT NOT NULL, confidence REAL, speaker TEXT, words TEXT NOT NULL
);
CREATE TABLE changes (
    id INTEGER PRIMARY KEY, recording_id INTEGER NOT NULL, removed TEXT NOT NULL, added TEXT NOT NULL,
    is_undone INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX timeline ON segments (recording_id, is_active, start, end, is_checked);
CREATE INDEX queue ON segments ({_QUEUE_ORDER}, recording_id) WHERE {_IS_QUEUED};
PRAGMA user_version = {REVIEW_FORMAT};
COMMIT;
"""


@dataclass(frozen=True)
class StoredSegment:
    id: int
    recording_id: int
    segment: Segment
    draft: str | None
    """Text that was typed and not confirmed. It is in no transcript."""
    revision: int
    """The number of times that `draft` has changed."""
    is_edited: bool
    """Whether a person has worked on it. It then leads the queue, and a new model does not replace it."""
    is_active: bool

    @property
    def current_text(self) -> str:
        return self.segment.text if self.draft is None else self.draft


@dataclass(frozen=True)
class StoredRecording:
    id: int
    sha256: str | None
    """Of the transcript that its active segments equal. None if it has not been read yet."""
    model: str | None
    """The digest of the model that wrote its machine text."""


@dataclass(frozen=True)
class Change:
    id: int
    recording_id: int
    removed_ids: list[int]
    added_ids: list[int]
    is_undone: bool


@dataclass(frozen=True)
class ReviewTotals:
    segment_count: int
    checked_count: int
    checked_seconds: float


class ReviewDatabase:
    """All other methods must be called inside `begin_transaction`, which also excludes other threads."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / DATABASE_NAME
        self._lock = threading.Lock()
        with self._translate_errors():
            self._connection = sqlite3.connect(self._path, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            try:
                [version] = self._connection.execute("PRAGMA user_version").fetchone()
                check_format_version(self._path, version, REVIEW_FORMAT)
                if not version:
                    self._connection.executescript(_SCHEMA)
                self._connection.execute("CREATE TEMP TABLE open_recordings (id INTEGER PRIMARY KEY)")
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def begin_transaction(self) -> Generator[None]:
        with self._lock, self._translate_errors(), self._connection:
            yield

    def register_recording(self, transcript: str) -> int:
        """Return the id of the recording whose transcript has that relative path."""
        key = [os.fsencode(transcript)]
        self._connection.execute("INSERT OR IGNORE INTO recordings (transcript) VALUES (?)", key)
        return int(self._connection.execute("SELECT id FROM recordings WHERE transcript = ?", key).fetchone()[0])

    def open_recording(self, recording_id: int) -> None:
        """Include the recording in the queue, the totals and the history, until the database is closed."""
        self._connection.execute("INSERT OR IGNORE INTO open_recordings VALUES (?)", [recording_id])

    def get_recording(self, recording_id: int) -> StoredRecording:
        query = "SELECT id, sha256, model FROM recordings WHERE id = ?"
        return StoredRecording(*self._connection.execute(query, [recording_id]).fetchone())

    def update_recording(self, recording_id: int, sha256: str, model: str | None = None) -> None:
        query = "UPDATE recordings SET sha256 = ?, model = coalesce(?, model) WHERE id = ?"
        self._connection.execute(query, [sha256, model, recording_id])

    def add_segments(self, recording_id: int, segments: Iterable[Segment], is_edited: bool = False) -> list[int]:
        query = """INSERT INTO segments
            (recording_id, is_edited, is_checked, start, end, priority, text, confidence, speaker, words)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING id"""
        ids = []
        for segment in segments:
            words = [[word.start, word.end, word.text, word.confidence] for word in segment.words]
            values: list[object] = [recording_id, is_edited, segment.is_checked, segment.start, segment.end]
            values += [compute_priority(segment), segment.text, segment.confidence, segment.speaker]
            ids.append(self._connection.execute(query, [*values, json.dumps(words, ensure_ascii=False)]).fetchone()[0])
        return ids

    def set_active(self, segment_ids: Iterable[int], is_active: bool) -> None:
        query = "UPDATE segments SET is_active = ? WHERE id = ?"
        self._connection.executemany(query, [(is_active, segment_id) for segment_id in segment_ids])

    def set_draft(self, segment_id: int, draft: str | None) -> None:
        query = "UPDATE segments SET draft = ?, is_edited = 1, revision = revision + 1 WHERE id = ?"
        self._connection.execute(query, [draft, segment_id])

    def skip_segment(self, segment_id: int) -> None:
        self._connection.execute("UPDATE segments SET skip_time = ? WHERE id = ?", [time.time(), segment_id])

    def find_segment(self, segment_id: int) -> StoredSegment | None:
        return next(iter(self._select_segments(f"id = ? AND {_IS_OPEN}", [segment_id])), None)

    def list_segments(self, recording_id: int) -> list[StoredSegment]:
        """Return the active segments of a recording, in order of time."""
        return self._select_segments("recording_id = ? AND is_active = 1 ORDER BY start, id", [recording_id])

    def list_queue(self, max_count: int) -> list[StoredSegment]:
        return self._select_segments(f"{_IS_QUEUED} AND {_IS_OPEN} ORDER BY {_QUEUE_ORDER} LIMIT ?", [max_count])

    def find_neighbor(self, stored: StoredSegment, is_next: bool) -> StoredSegment | None:
        comparison, order = (">", "ASC") if is_next else ("<", "DESC")
        condition = f"recording_id = ? AND is_active = 1 AND (start, id) {comparison} (?, ?)"
        parameters = [stored.recording_id, stored.segment.start, stored.id]
        matches = self._select_segments(f"{condition} ORDER BY start {order}, id {order} LIMIT 1", parameters)
        return next(iter(matches), None)

    def find_replacement(self, stored: StoredSegment) -> StoredSegment | None:
        """Return the active segment that overlaps `stored` most, or else the nearest."""
        condition = "recording_id = ? AND is_active = 1 ORDER BY min(end, ?) - max(start, ?) DESC LIMIT 1"
        parameters = [stored.recording_id, stored.segment.end, stored.segment.start]
        return next(iter(self._select_segments(condition, parameters)), None)

    def compute_totals(self) -> ReviewTotals:
        query = """SELECT count(*), count(*) FILTER (WHERE is_checked), total(end - start) FILTER (WHERE is_checked)
            FROM segments WHERE is_active = 1 AND recording_id IN (SELECT id FROM open_recordings)"""
        return ReviewTotals(*self._connection.execute(query).fetchone())

    def add_change(self, recording_id: int, removed_ids: Sequence[int], added_ids: Sequence[int]) -> Change:
        query = "INSERT INTO changes (recording_id, removed, added) VALUES (?, ?, ?) RETURNING *"
        parameters = [recording_id, json.dumps(removed_ids), json.dumps(added_ids)]
        return _parse_change(self._connection.execute(query, parameters).fetchone())

    def find_change(self, change_id: int) -> Change | None:
        row = self._connection.execute(f"SELECT * FROM changes WHERE id = ? AND {_IS_OPEN}", [change_id]).fetchone()
        return _parse_change(row) if row else None

    def set_undone(self, change_id: int, is_undone: bool) -> None:
        self._connection.execute("UPDATE changes SET is_undone = ? WHERE id = ?", [is_undone, change_id])

    def list_change_ids(self, max_count: int) -> list[int]:
        """Return the latest changes that are not undone, the oldest first."""
        query = f"SELECT id FROM changes WHERE NOT is_undone AND {_IS_OPEN} ORDER BY id DESC LIMIT ?"
        return sorted(row[0] for row in self._connection.execute(query, [max_count]))

    def _select_segments(self, condition: str, parameters: Sequence[object]) -> list[StoredSegment]:
        rows = self._connection.execute(f"SELECT * FROM segments WHERE {condition}", parameters)
        return list(map(_parse_segment, rows))

    @contextmanager
    def _translate_errors(self) -> Generator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise BuzzError(
                f"{self._path} cannot be used ({error}). Check its permissions and the free disk space. "
                "If it is damaged, delete it: that loses only the undo history and unconfirmed drafts."
            ) from error


def _parse_segment(row: sqlite3.Row) -> StoredSegment:
    words = [Word(*fields) for fields in json.loads(row["words"])]
    segment = Segment(
        row["start"], row["end"], row["text"], row["confidence"], words, row["speaker"], bool(row["is_checked"])
    )
    flags = {name: bool(row[name]) for name in ("is_edited", "is_active")}
    return StoredSegment(row["id"], row["recording_id"], segment, row["draft"], row["revision"], **flags)


def _parse_change(row: sqlite3.Row) -> Change:
    removed_ids = json.loads(row["removed"])
    return Change(row["id"], row["recording_id"], removed_ids, json.loads(row["added"]), bool(row["is_undone"]))
