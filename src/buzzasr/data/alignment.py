"""The `data align` command as a function."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from buzzasr.audio import SAMPLE_RATE, open_audio
from buzzasr.corpus.readers.manifest import INFO_FILE
from buzzasr.corpus.types import Problem, Utterance
from buzzasr.corpus.validation import DAMAGED_AUDIO, report_problems
from buzzasr.corpus.writing import WrittenCorpus, write_corpus
from buzzasr.data.segmentation import align_text
from buzzasr.errors import BuzzError
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.evaluate import resolve_language_code
from buzzasr.text.normalization import normalize_whitespace
from buzzasr.transcripts.index import IndexEntry, append_entry, make_relative_path
from buzzasr.transcripts.tiers import name_channel
from buzzasr.transcripts.types import Transcript, Transcription
from buzzasr.transcripts.writers import SUFFIXES, list_output_formats, render_file_status, render_transcription
from buzzasr.utils.io import StrPath, read_lines, write_text
from buzzasr.utils.outputs import stage_directory

_MAX_RECORDING_HOURS = 10
_MAX_TRANSCRIPT_CHARACTERS = 2_000_000
_DEFAULT_FORMATS = ("srt", "eaf", "jsonl")
_TRANSCRIPT_DIRECTORY = "transcripts"


@dataclass(frozen=True)
class AlignedCorpus(WrittenCorpus):
    """The result of `data align`."""

    transcripts: list[str]
    """The paths of the files with the whole text and its times."""


def align(
    model: StrPath,
    audio: StrPath,
    transcript: StrPath,
    *,
    out: StrPath,
    language: str | None = None,
    format: str | Iterable[str] | None = None,
    keep_doubtful: bool = False,
    channel: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> AlignedCorpus:
    """Align the plain text in `transcript` with `audio`, and write the clips as a corpus to the new directory `out`.

    The whole text is written with its word times to `out/transcripts`, in each `format` (by default `srt`, `eaf` and
    `jsonl`). `keep_doubtful` keeps the clips whose text differs from the model's hypothesis.
    """
    formats = list_output_formats(_DEFAULT_FORMATS if format is None else format)
    audio = Path(audio)
    text = _read_transcript(Path(transcript))
    with (
        stage_directory(Path(out), INFO_FILE, overwrite, [audio, Path(transcript)]) as staging_directory,
        tempfile.TemporaryFile(dir=staging_directory.parent) as pcm_file,
    ):
        driver = DecodingDriver.load(model, device=device)
        language_code = resolve_language_code(driver, language, model)
        utterance = Utterance(audio, text, language_code, audio.stem, str(audio), channel=channel)
        gap_warning = _decode_to_file(audio, channel, pcm_file)
        if not pcm_file.tell():
            raise BuzzError(f"{audio} contains no audio samples. Give the recording of {transcript}.")
        samples = np.memmap(pcm_file, np.float32, "r")
        alignment = align_text(driver, utterance, samples, keep_doubtful)
        clips = alignment.clips
        problems = alignment.problems
        if gap_warning:
            problems.append(Problem(str(audio), DAMAGED_AUDIO, gap_warning, left_out=False))
        if not clips:
            raise BuzzError(
                f"No part of {transcript} could be aligned with {audio}. Check that they belong together, and give a "
                "model that was trained on their language."
            )
        report_problems(problems)
        splits = {"train": [clip_utterance for clip_utterance, _ in clips]}
        written = write_corpus(staging_directory, Path(out), splits, {utterance.source: None}, problems)
        speaker = name_channel(channel) if channel else None
        segments = [replace(segment, speaker=speaker) for segment in alignment.segments]
        whole_text = Transcript.from_segments(segments).text
        result = Transcription(str(audio), whole_text, segments, duration=round(len(samples) / SAMPLE_RATE, 3))
        paths = [_write_transcript(result, name, staging_directory, Path(out)) for name in formats]
        return AlignedCorpus(**vars(written), transcripts=list(map(str, paths)))


def _write_transcript(result: Transcription, format: str, staging_directory: Path, out: Path) -> Path:
    """Write `result` and its index entry to `staging_directory`, and return the path that it will have in `out`."""
    audio = Path(result.file)
    path = out / _TRANSCRIPT_DIRECTORY / f"{audio.stem}{SUFFIXES[format]}"
    staged_path = staging_directory / path.relative_to(out)
    write_text(staged_path, render_transcription(result, format, path.parent))
    link = make_relative_path(audio, path.parent)
    append_entry(staged_path.parent, IndexEntry(path.name, link, link, unchecked=render_file_status(result, format)))
    return path


def _decode_to_file(audio: Path, channel: int | None, pcm_file: IO[bytes]) -> str | None:
    """Write the samples of `audio` to `pcm_file`, and return the description of its gaps, if it has any."""
    with open_audio(audio) as track:
        for block in track.read_blocks(channel=channel):
            pcm_file.write(block.tobytes())
            decoded_seconds = pcm_file.tell() / block.itemsize / SAMPLE_RATE
            if max(track.stated_seconds, decoded_seconds) > 3600 * _MAX_RECORDING_HOURS:
                raise BuzzError(f"{audio} is longer than {_MAX_RECORDING_HOURS} hours. Split it, with its transcript.")
        pcm_file.flush()
        return track.describe_gaps()


def _read_transcript(path: Path) -> str:
    lines = []
    character_count = 0
    for _, line in read_lines(path):
        lines.append(normalize_whitespace(line))
        character_count += len(line)
        if character_count > _MAX_TRANSCRIPT_CHARACTERS:
            raise BuzzError(f"{path} has over {_MAX_TRANSCRIPT_CHARACTERS:,} characters. Split it, with its recording.")
    if not any(lines):
        raise BuzzError(f"{path} is empty. Give the transcript as plain text.")
    # Words are delimited by spaces, so one follows each line break.
    return "\n ".join(filter(None, lines))
