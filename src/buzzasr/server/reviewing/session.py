"""Apply edits to the transcripts of an output directory and to its database.

An edit replaces the transcript atomically, and then commits. If a transcript differs from the database, because of a
crash between the two or because another program has changed it, the difference is imported as one more change.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from buzzasr.corpus.transcript_files import read_transcripts
from buzzasr.errors import BuzzError
from buzzasr.inference.output_files import OutputFiles
from buzzasr.server.reviewing import edits
from buzzasr.server.reviewing.database import Change, ReviewDatabase, StoredSegment
from buzzasr.transcripts.media_search import MediaSearch
from buzzasr.transcripts.types import Segment, Transcript, Transcription
from buzzasr.transcripts.writers import render_transcription
from buzzasr.utils.io import hash_file, write_text

TRANSCRIPT_FORMAT = "jsonl"


class EditConflictError(BuzzError):
    """The edit is based on a state that no longer exists."""

    def __init__(self) -> None:
        super().__init__("This segment has been changed elsewhere, such as in another tab.")


class ReviewSession:
    """The recordings of one command. It is thread-safe. `model_digest` identifies the model that transcribes them."""

    def __init__(
        self, database: ReviewDatabase, directory: Path, plans: Sequence[OutputFiles], model_digest: str
    ) -> None:
        self.database = database
        self.plans: dict[int, OutputFiles] = {}
        """By recording id."""
        self._model_digest = model_digest
        with database.begin_transaction():
            for plan in plans:
                relative_path = plan.paths[TRANSCRIPT_FORMAT].relative_to(directory)
                recording_id = database.register_recording(relative_path.as_posix())
                self.plans[recording_id] = plan
                if not plan.pending_formats and not plan.error:
                    database.open_recording(recording_id)

    def import_transcript(self, recording_id: int) -> None:
        """Update the database if the recording's transcript differs from it."""
        path = self._get_path(recording_id)
        if not path.is_file():
            raise BuzzError(f"{path} is missing. Restore it, or repeat the command to transcribe its recording again.")
        with self.database.begin_transaction():
            recording = self.database.get_recording(recording_id)
        sha256 = hash_file(path)
        if sha256 == recording.sha256:
            return
        # A long transcript takes seconds to read, so the database stays unlocked.
        segments = _read_segments(path)
        with self.database.begin_transaction():
            if self.database.get_recording(recording_id) != recording:
                return
            stored_segments = self.database.list_segments(recording_id)
            stored_keys = {_get_key(stored.segment) for stored in stored_segments}
            keys = set(map(_get_key, segments))
            removed_ids = [stored.id for stored in stored_segments if _get_key(stored.segment) not in keys]
            self.database.set_active(removed_ids, False)
            new_segments = [segment for segment in segments if _get_key(segment) not in stored_keys]
            added_ids = self.database.add_segments(recording_id, new_segments)
            if recording.sha256 and (removed_ids or added_ids):
                self.database.add_change(recording_id, removed_ids, added_ids)
            self.database.update_recording(recording_id, sha256, recording.model or self._model_digest)

    def is_from_other_model(self, recording_id: int) -> bool:
        with self.database.begin_transaction():
            return self.database.get_recording(recording_id).model != self._model_digest

    def add_transcription(self, recording_id: int, result: Transcription) -> None:
        """Store the first transcript of a recording, or replace the untouched segments of an earlier one."""
        plan = self.plans[recording_id]
        is_new = bool(plan.pending_formats) and not plan.write_result(result).skipped
        if not is_new:
            self.import_transcript(recording_id)
        with self.database.begin_transaction():
            stored_segments = self.database.list_segments(recording_id)
            kept = [stored for stored in stored_segments if stored.is_edited or stored.segment.is_checked]
            # The user has deleted any earlier transcript of a new recording.
            kept = [] if is_new else kept
            self.database.set_active({stored.id for stored in stored_segments} - {stored.id for stored in kept}, False)
            segments = edits.exclude_spans(result.segments, [stored.segment for stored in kept])
            self.database.add_segments(recording_id, segments)
            if not is_new:
                self._write_transcript(recording_id)
            self.database.update_recording(recording_id, hash_file(self._get_path(recording_id)), self._model_digest)
            self.database.open_recording(recording_id)

    def get_segment(self, segment_id: int) -> StoredSegment:
        """Return the segment, even if it is no longer active."""
        with self.database.begin_transaction():
            if stored := self.database.find_segment(segment_id):
                return stored
        raise BuzzError(f"There is no segment {segment_id}. Reload the page.")

    def save_draft(self, segment_id: int, revision: int, text: str) -> None:
        with self.database.begin_transaction():
            stored = self._require_active(segment_id, revision)
            self.database.set_draft(segment_id, None if text == stored.segment.text else text)

    def confirm_segment(self, segment_id: int, revision: int, text: str) -> Change:
        return self._apply_edit(
            segment_id, revision, lambda stored: ([stored], [edits.confirm_segment(stored.segment, text)])
        )

    def split_segment(self, segment_id: int, revision: int, first_text: str, second_text: str) -> Change:
        def split(stored: StoredSegment) -> tuple[list[StoredSegment], list[Segment]]:
            return [stored], edits.split_segment_text(stored.segment, first_text, second_text)

        return self._apply_edit(segment_id, revision, split)

    def merge_segment(self, segment_id: int, revision: int, is_next: bool) -> Change:
        """Merge a segment with the next or the previous one of its recording, including the drafts of both."""

        def merge(stored: StoredSegment) -> tuple[list[StoredSegment], list[Segment]]:
            if not (neighbor := self.database.find_neighbor(stored, is_next)):
                raise BuzzError(f"This is the {'last' if is_next else 'first'} segment of its recording.")
            pair = [stored, neighbor] if is_next else [neighbor, stored]
            first, second = (edits.replace_text(item.segment, item.current_text) for item in pair)
            return pair, [edits.merge_segments(first, second)]

        return self._apply_edit(segment_id, revision, merge)

    def set_undone(self, change_id: int, is_undone: bool) -> list[int]:
        """Undo or redo a change, and return the segments that it restores. Later work on them is a conflict."""
        with self.database.begin_transaction():
            change = self.database.find_change(change_id)
        if not change:
            raise BuzzError(f"There is no change {change_id}. Reload the page.")
        self.import_transcript(change.recording_id)
        removed_ids = change.added_ids if is_undone else change.removed_ids
        restored_ids = change.removed_ids if is_undone else change.added_ids
        with self.database.begin_transaction():
            is_stale = change.is_undone == is_undone or self.database.find_change(change_id) != change
            drafts = [self._require_active(segment_id).draft for segment_id in removed_ids]
            if is_stale or (is_undone and any(draft is not None for draft in drafts)):
                raise EditConflictError
            self.database.set_active(removed_ids, False)
            self.database.set_active(restored_ids, True)
            self.database.set_undone(change_id, is_undone)
            self._write_transcript(change.recording_id)
        return restored_ids

    def _apply_edit(
        self, segment_id: int, revision: int, edit: Callable[[StoredSegment], tuple[list[StoredSegment], list[Segment]]]
    ) -> Change:
        """`edit` returns the segments to remove, and those to add."""
        recording_id = self.get_segment(segment_id).recording_id
        self.import_transcript(recording_id)
        with self.database.begin_transaction():
            removed, added = edit(self._require_active(segment_id, revision))
            removed_ids = [stored.id for stored in removed]
            if added[0].is_checked:
                # Undo restores the text from before the draft. After a split or a merge, it restores the drafts.
                self.database.set_draft(segment_id, None)
            self.database.set_active(removed_ids, False)
            added_ids = self.database.add_segments(recording_id, added, is_edited=True)
            self._write_transcript(recording_id)
            return self.database.add_change(recording_id, removed_ids, added_ids)

    def _require_active(self, segment_id: int, revision: int | None = None) -> StoredSegment:
        stored = self.database.find_segment(segment_id)
        if not stored or not stored.is_active or revision not in (None, stored.revision):
            raise EditConflictError
        return stored

    def _write_transcript(self, recording_id: int) -> None:
        """`OutputFiles.write_result` would append the checksums of the whole recording to the index at each edit."""
        transcript = Transcript.from_segments(stored.segment for stored in self.database.list_segments(recording_id))
        result = Transcription(self.plans[recording_id].source.file, transcript.text, transcript.segments)
        path = self._get_path(recording_id).resolve()
        write_text(path, render_transcription(result, TRANSCRIPT_FORMAT))
        self.database.update_recording(recording_id, hash_file(path))

    def _get_path(self, recording_id: int) -> Path:
        return self.plans[recording_id].paths[TRANSCRIPT_FORMAT]


def _read_segments(path: Path) -> list[Segment]:
    transcript, *others = read_transcripts(path, (), MediaSearch())
    if others:
        raise BuzzError(f"{path} has the transcripts of several recordings. Move it, or give another --out.")
    return transcript.segments


def _get_key(segment: Segment) -> tuple[object, ...]:
    return segment.start, segment.end, segment.text, segment.speaker, segment.is_checked
