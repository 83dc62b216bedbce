"""Transcriber files (.trs), as trans-14.dtd defines them. Each speaker becomes a tier."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

from buzzasr.corpus.mark_labels import UNCLEAR
from buzzasr.corpus.marks import describe_unclear_speech
from buzzasr.corpus.readers.base import AnnotationFile, Interval
from buzzasr.corpus.readers.times import parse_seconds
from buzzasr.corpus.types import Fault
from buzzasr.errors import BuzzError
from buzzasr.text.normalization import join_texts
from buzzasr.transcripts.elan import read_xml
from buzzasr.utils.io import prefix_errors

# Transcriber's own codes for unintelligible and for faint, unintelligible speech.
_UNINTELLIGIBLE_CODES = ("pi", "pif")


@dataclass
class _Speech:
    """What one speaker says between two Sync elements."""

    parts: list[str] = field(default_factory=list)
    dropped_marks: list[str] = field(default_factory=list)
    fault: Fault | None = None


def read_transcriber(path: Path) -> AnnotationFile:
    root = read_xml(path, "Transcriber")
    if root.tag != "Trans":
        raise BuzzError(f"{path} is not a Transcriber file. Save it again from Transcriber.")
    names = {speaker.get("id", ""): speaker.get("name", "").strip() for speaker in root.iter("Speaker")}
    tiers: dict[str, list[Interval]] = defaultdict(list)
    for turn_number, turn in enumerate(root.iter("Turn"), 1):
        with prefix_errors(f"{path}, turn {turn_number}"):
            for interval in _read_turn(turn, [names.get(key) or key for key in turn.get("speaker", "").split()]):
                tiers[interval.speaker or "no speaker"].append(interval)
    return AnnotationFile(dict(tiers), root.get("audio_filename"))


def _read_turn(turn: Element, speakers: list[str]) -> Iterator[Interval]:
    times = [parse_seconds(turn.get("startTime", ""), "startTime")]
    segments: list[dict[int, _Speech]] = [defaultdict(_Speech)]
    speaker_index = 0
    segments[-1][speaker_index].parts.append(turn.text or "")
    for element in turn:
        if element.tag == "Sync":
            times.append(parse_seconds(element.get("time", ""), "time"))
            segments.append(defaultdict(_Speech))
        elif element.tag == "Who":
            numbers = [str(index + 1) for index in range(len(speakers))]
            if (number := element.get("nb", "")) not in numbers:
                raise BuzzError(f'<Who nb="{number}"> is not one of its {len(speakers)} speakers. Correct it.')
            speaker_index = numbers.index(number)
        elif description := element.get("desc"):
            _add_event(segments[-1][speaker_index], element, f"[{description}]")
        segments[-1][speaker_index].parts.append(element.tail or "")
    times.append(parse_seconds(turn.get("endTime", ""), "endTime"))
    for (start, end), segment in zip(pairwise(times), segments, strict=True):
        for index, speech in segment.items():
            text = join_texts([part.strip() for part in speech.parts if part.strip()])
            speaker = speakers[index] if speakers else None
            yield Interval(start, end, text, speaker, dropped_marks=tuple(speech.dropped_marks), fault=speech.fault)


def _add_event(speech: _Speech, element: Element, mark: str) -> None:
    # An event with an extent describes words that are transcribed. One without it replaces them.
    replaces_words = element.tag != "Comment" and element.get("extent", "instantaneous") == "instantaneous"
    is_unintelligible = element.get("desc") in _UNINTELLIGIBLE_CODES or UNCLEAR.fullmatch(mark)
    if replaces_words and (is_unintelligible or element.get("type") == "language"):
        speech.fault = describe_unclear_speech(mark)
    else:
        speech.dropped_marks.append(mark)
