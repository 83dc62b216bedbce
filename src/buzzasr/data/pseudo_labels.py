"""Transcribe untranscribed recordings with teacher models, resumably, and select the labels to train on."""

import math
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import batched, dropwhile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from buzzasr.audio import SAMPLE_RATE, open_audio
from buzzasr.audio.segmentation import AudioChunk, get_max_chunk_samples
from buzzasr.corpus.audio_search import AudioSearchIndex
from buzzasr.corpus.types import Corpus, Span
from buzzasr.errors import BuzzError
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.evaluate import select_language_token
from buzzasr.inference.recordings import Recording
from buzzasr.inference.sources import find_sources
from buzzasr.text.normalization import compute_sentence_key
from buzzasr.utils.concurrency import prefetch
from buzzasr.utils.io import StrPath, read_json_lines, to_paths, write_json_lines
from buzzasr.utils.logging import create_progress_bar, log

MAX_HOURS_PER_ROUND = 100

_CHUNKS_PER_BATCH = {"cpu": 8, "mps": 32, "cuda": 256}
_MIN_CHUNK_SAMPLES = SAMPLE_RATE // 2
# A label's characters per second may differ from the median by this factor. Others loop or omit speech.
_MAX_RATE_FACTOR = 2.5


class PseudoLabel(NamedTuple):
    """A span of a recording, in seconds. The field names are stored in unfinished runs."""

    file_index: int
    offset: float
    duration: float
    text: str
    """Empty if the teacher recognised nothing, or if the span is held out."""
    confidence: float
    is_held_out: bool


def list_recordings(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """Return the files that `paths` name or contain. Raises `BuzzError` if a named one is missing or not audio."""
    given_paths = to_paths(paths)
    for path in given_paths:
        if not path.exists():
            raise BuzzError(f"--unlabeled {path} does not exist. Give a recording, or a directory of recordings.")
        if path.is_file():
            with open_audio(path):
                pass
    files = {Path(source.name).resolve(): Path(source.name) for source in find_sources(given_paths)}
    return list(files.values())


def select_unlabeled_audio(corpus: Corpus, recordings: Sequence[Path]) -> tuple[list[Path], dict[Path, list[Span]]]:
    """Return the files to label, and the spans of those among them for which `corpus` has unchecked machine text."""
    spans = corpus.list_unlabeled_spans()
    return [*(path for path in recordings if path.resolve() not in spans), *spans], spans


@dataclass(frozen=True)
class PseudoLabeler:
    """The first of `teachers` writes the labels. Disagreement with any other one lowers their confidence."""

    teachers: Sequence[DecodingDriver]
    language: str
    held_out_audio: AudioSearchIndex
    spans: Mapping[Path, Sequence[Span]] = field(default_factory=dict)
    """The parts to label of those files that are not labelled whole."""
    _language_tokens: dict[DecodingDriver, str] = field(default_factory=dict, init=False)

    def label_recordings(self, files: Sequence[tuple[int, Path]], directory: Path, deadline: float) -> None:
        """Label `files`, pairs of an index and a path, in order and until `deadline` or `MAX_HOURS_PER_ROUND`.

        Each batch is stored in `directory`, and a repeated call continues after the last one.
        """
        batch_count = len(list(directory.glob("*.jsonl")))
        labels = read_labels(directory)
        labeled_seconds = sum(label.duration for label in labels)
        file_numbers = {file_index: number for number, (file_index, _) in enumerate(files)}
        batch_size = _CHUNKS_PER_BATCH[self.teachers[0].info.device_type]
        with (
            self.teachers[0].backend.create_worker_pool() as pool,
            create_progress_bar() as progress_bar,
            closing(_generate_chunks(files, self.spans, labels[-1] if labels else None)) as chunks,
        ):
            task = progress_bar.add_task("Transcribing unlabelled audio", total=len(files))
            futures = (pool.submit(self._label_batch, batch) for batch in batched(chunks, batch_size, strict=False))
            for future in prefetch(futures, pool.worker_count - 1):
                batch_labels = future.result()
                write_json_lines(directory / f"{batch_count}.jsonl", (label._asdict() for label in batch_labels))
                batch_count += 1
                labeled_seconds += sum(label.duration for label in batch_labels)
                progress_bar.update(task, completed=file_numbers[batch_labels[-1].file_index])
                if time.monotonic() >= deadline or labeled_seconds >= 3600 * MAX_HOURS_PER_ROUND:
                    log.info("This round's limit of time or of %d hours is reached.", MAX_HOURS_PER_ROUND)
                    break

    def _label_batch(self, batch: Sequence[tuple[int, AudioChunk]]) -> list[PseudoLabel]:
        is_held_out = [self.held_out_audio.overlaps(chunk.samples) for _, chunk in batch]
        chunks = [chunk for (_, chunk), is_excluded in zip(batch, is_held_out, strict=True) if not is_excluded]
        hypotheses = zip(*(self._transcribe_chunks(teacher, chunks) for teacher in self.teachers), strict=True)
        labels = []
        for (file_index, chunk), is_excluded in zip(batch, is_held_out, strict=True):
            (text, confidence), *others = [("", 0.0)] if is_excluded else next(hypotheses)
            for other_text, _ in others:
                keys = (compute_sentence_key(hypothesis, self.language) for hypothesis in (text, other_text))
                confidence *= Levenshtein.normalized_similarity(*keys)
            span = (chunk.start / SAMPLE_RATE, len(chunk.samples) / SAMPLE_RATE)
            labels.append(PseudoLabel(file_index, *span, text, confidence, is_excluded))
        return labels

    def _transcribe_chunks(self, teacher: DecodingDriver, chunks: Sequence[AudioChunk]) -> list[tuple[str, float]]:
        """Return the text and the mean word confidence of each chunk. One that had to be split gets no text."""
        if not chunks:
            return []
        if teacher not in self._language_tokens:
            clips = (chunk.samples for chunk in chunks)
            self._language_tokens[teacher] = select_language_token(teacher, self.language, clips)
        token = self._language_tokens[teacher]
        hypotheses = []
        for results in teacher.decode_chunks(chunks, [token] * len(chunks), [True] * len(chunks)):
            segment = results[0].segment if len(results) == 1 else None
            hypotheses.append((segment.text, segment.confidence or 0.0) if segment else ("", 0.0))
        return hypotheses


def select_labels(labels: Sequence[PseudoLabel], kept_fraction: float) -> list[PseudoLabel]:
    """Return the most confident `kept_fraction` of the labels that have a plausible length, in their order."""
    candidates = [label for label in labels if label.text]
    if not candidates:
        return []
    median_rate = median(len(label.text) / label.duration for label in candidates)
    candidates = [
        label
        for label in candidates
        if 1 / _MAX_RATE_FACTOR <= len(label.text) / label.duration / median_rate <= _MAX_RATE_FACTOR
    ]
    candidates.sort(key=lambda label: -label.confidence)
    return sorted(candidates[: math.ceil(kept_fraction * len(candidates))])


def read_labels(directory: Path) -> list[PseudoLabel]:
    """Return the labels that `PseudoLabeler.label_recordings` has stored in `directory`."""
    paths = sorted(directory.glob("*.jsonl"), key=lambda path: int(path.stem))
    return [PseudoLabel(**row) for path in paths for row in read_json_lines(path)]


def _generate_chunks(
    files: Sequence[tuple[int, Path]], spans: Mapping[Path, Sequence[Span]], last_label: PseudoLabel | None
) -> Generator[tuple[int, AudioChunk]]:
    """Yield the chunks of speech that follow `last_label`. A file that cannot be read is skipped with a warning."""
    for file_index, path in dropwhile(lambda file: last_label and file[0] != last_label.file_index, files):
        last_offset = last_label.offset if last_label and file_index == last_label.file_index else -1
        for span in spans.get(path, [Span()]):
            if span.end <= last_offset:
                continue
            seconds = span.end - span.start if span.end < math.inf else None
            recording = Recording(path, str(path), span.start, seconds, max_hours=math.inf)
            for chunk in recording.generate_chunks(get_max_chunk_samples(short_context=True)):
                start = round(span.start * SAMPLE_RATE) + chunk.start
                if start / SAMPLE_RATE > last_offset and len(chunk.samples) >= _MIN_CHUNK_SAMPLES:
                    yield file_index, AudioChunk(start, chunk.samples)
            if recording.error:
                log.warning("%s", recording.error)
                break
