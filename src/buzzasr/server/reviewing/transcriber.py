"""Open or transcribe the recordings of a review in a background thread, while the page is in use."""

import threading
from collections.abc import Generator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress

from buzzasr.errors import BuzzError
from buzzasr.inference.recognizer import Recognizer
from buzzasr.server.reviewing.session import ReviewSession
from buzzasr.utils.logging import create_progress_bar, log


class BackgroundTranscriber:
    def __init__(self, session: ReviewSession, recognizer: Recognizer) -> None:
        self._session = session
        self._recognizer = recognizer
        self._stop_event = threading.Event()
        self.is_running = True
        self.finished_count = 0.0
        """The number of recordings that need no more work, with the fraction of the current one."""
        self.errors: list[str] = []

    @contextmanager
    def run_thread(self) -> Generator[None]:
        thread = threading.Thread(target=self._run, name="review-transcriber")
        thread.start()
        try:
            yield
        finally:
            self._stop_event.set()
            thread.join()

    def _run(self) -> None:
        try:
            with suppress(CancelledError):
                self._transcribe_recordings(self._open_recordings())
        except Exception as error:
            # The transcripts that exist can still be corrected.
            self._report_error(f"Transcription has stopped ({error}). Repeat the command to continue it.")
        finally:
            self.is_running = False

    def _open_recordings(self) -> list[int]:
        """Import the existing transcripts. Return the recordings to transcribe, those without a transcript first."""
        new_ids = []
        outdated_ids = []
        for recording_id, plan in self._session.plans.items():
            self._check_cancellation()
            if plan.pending_formats:
                new_ids.append(recording_id)
                continue
            try:
                if plan.error:
                    raise BuzzError(plan.error.removesuffix(", or give --overwrite."))
                plan.repair_outputs()
                self._session.import_transcript(recording_id)
                if self._session.is_from_other_model(recording_id):
                    outdated_ids.append(recording_id)
                    continue
            except BuzzError as error:
                self._report_error(str(error))
            self.finished_count += 1
        if outdated_ids:
            log.info("Transcripts of another model: %d. Their untouched segments are replaced.", len(outdated_ids))
        return new_ids + outdated_ids

    def _transcribe_recordings(self, recording_ids: list[int]) -> None:
        if not recording_ids:
            return
        opened_count = self.finished_count
        with create_progress_bar() as progress_bar:
            task = progress_bar.add_task("Transcribing", total=len(recording_ids))

            def report_progress(completed: float) -> None:
                self._check_cancellation()
                self.finished_count = opened_count + completed
                progress_bar.update(task, completed=completed)

            sources = [self._session.plans[recording_id].source for recording_id in recording_ids]
            with closing(self._recognizer.transcribe_sources(sources, on_progress=report_progress)) as results:
                for count, (recording_id, result) in enumerate(zip(recording_ids, results, strict=True), 1):
                    for warning in result.warnings:
                        log.warning("%s", warning)
                    if result.error:
                        self._report_error(result.error)
                    else:
                        self._session.add_transcription(recording_id, result)
                    report_progress(count)
        log.info("Transcription has finished.")

    def _check_cancellation(self) -> None:
        if self._stop_event.is_set():
            raise CancelledError

    def _report_error(self, message: str) -> None:
        log.warning("%s", message)
        self.errors.append(message)
