"""Audio files, each with a text file of the same name."""

import re
from pathlib import Path

from buzzasr.audio import is_media
from buzzasr.corpus.paths import relocate_files
from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus
from buzzasr.corpus.types import Utterance
from buzzasr.errors import BuzzError
from buzzasr.transcripts.index import find_checksums, find_recording
from buzzasr.transcripts.status import has_unchecked_passage, remove_confirmation
from buzzasr.utils.io import list_visible_files, read_lines

SUFFIXES = (".txt", ".lab")

# Two numbers and a label, as in HTK and Festival files, or a clock time. A transcript can start like this by chance.
_POSSIBLY_TIMED_LINE = re.compile(r"\s*(?:\d+(?:[.,]\d+)?[\s;,]+\d+(?:[.,]\d+)?[\s;,]+\S|\d+:\d\d)")
# TIMIT's sample numbers, a bracketed time stamp, two decimal times or two cells of numbers, or a subtitle's time line.
_TIMED_LINE = re.compile(
    r'^\s*(?:0 \d{4,} |[\[(]\d+:\d\d)|(?:^|\t)"?[\d:]+\.\d+"?[\s;,]"?[\d:]+\.\d+"?[\s;,]|'
    r"(?:^|\t)\d+\t\d+\t|\d --> \d"
)


def read_corpus(source: CorpusSource) -> ParsedCorpus | None:
    return read_files(source, source.list_documents(*SUFFIXES))


def read_files(source: CorpusSource, text_paths: list[Path]) -> ParsedCorpus | None:
    """Return an utterance for each recording of the corpus, with no text if none of `text_paths` has its name."""
    links = {path: link for path in text_paths if (link := find_recording(path))}
    stems = {path: path.with_suffix("") for path in text_paths if path not in links}
    new_paths = relocate_files(stems.values(), [source.root])
    transcripts: dict[Path, Path] = {}
    for path in text_paths:
        audio = (links[path].audio if path in links else new_paths.get(stems[path], stems[path])).resolve()
        if (path in links or is_media(audio)) and transcripts.setdefault(audio, path) != path:
            raise BuzzError(f"{transcripts[audio]} and {path} could both be the transcript of {audio}. Remove one.")
    if not transcripts:
        return None
    media_files = sorted(filter(is_media, list_visible_files(source.root))) if source.path.is_dir() else []
    recordings = [(Path(file), Path(file).resolve()) for file in media_files]
    listed_audio = {resolved_audio for _, resolved_audio in recordings}
    recordings += [(audio, audio) for audio in transcripts if audio not in listed_audio]
    parsed = ParsedCorpus()
    for audio, resolved_audio in recordings:
        transcript = transcripts.get(resolved_audio)
        offset = links[transcript].offset if transcript in links else 0.0
        split = source.get_directory_split(audio) or (transcript and source.get_directory_split(transcript)) or "train"
        parsed.splits[split].append(_create_utterance(source, audio, transcript, offset))
    return parsed


def _create_utterance(source: CorpusSource, audio: Path, transcript: Path | None, offset: float) -> Utterance:
    lines = [line for _, line in read_lines(transcript) if line.strip()] if transcript else []
    fault = None
    if timed_line := _find_timed_line(lines):
        fault = (
            "times in the text",
            f"{timed_line[:60]!r} holds times. Remove them, or write Audacity labels: "
            "a start and an end in decimal seconds and the text, separated by tabs, with no header.",
        )
    origin = str(transcript or audio)
    text = " ".join(lines)
    checksums = find_checksums(transcript) if transcript else []
    return source.create_utterance(
        audio,
        remove_confirmation(text) if checksums else text,
        origin,
        is_marked=True,
        is_unchecked=has_unchecked_passage(text, checksums),
        offset=offset or None,
        fault=fault,
    )


def _find_timed_line(lines: list[str]) -> str | None:
    candidates = list(filter(_POSSIBLY_TIMED_LINE.match, lines))
    if len(candidates) > 1 and 2 * len(candidates) >= len(lines):
        return candidates[0]
    return next(filter(_TIMED_LINE.search, lines), None)
