"""TalkBank's CHAT transcripts (.cha). Each speaker becomes a tier, whose text is what was said, not what was meant."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import regex

from buzzasr.corpus.marks import describe_unclear_speech
from buzzasr.corpus.readers.base import AnnotationFile, Interval
from buzzasr.errors import BuzzError
from buzzasr.text.normalization import SPOKEN_CHARACTER, normalize_whitespace
from buzzasr.utils.io import read_lines

_MAX_REPETITIONS = 99
_MAIN_LINE = regex.compile(r"\*([^\s:]+):\s*(.*)")
# Times in milliseconds between two U+0015, which editors show as bullets. Old files name the recording there too.
_BULLET = regex.compile(r'[\x15•](?:%(?:snd|mov):"(?P<media>[^"]*)"_)?(?P<start>\d{1,10})_(?P<end>\d{1,10})-?[\x15•]')
_REPETITION = regex.compile(r"(<[^<>]*>|(?<![^\s<])[^\s<>\[\]]+) ?(\[x (\d{1,9})\])")
_UNTRANSCRIBED = regex.compile(r"(?<![^\s<])(?:xxx|yyy|www|xx|yy)(?![\p{L}\p{N}])")
_WORD_START = r"(?<![^\s<])"
_CODES = [
    # Comments, replacements, error codes and retracing marks, and pauses.
    regex.compile(r"\[[^\[\]]*\]|\((?:\.{1,3}|(?:\d+:)?\d+\.\d*)\)"),
    # Events, long features, omitted words, terminators and linkers.
    regex.compile(rf"{_WORD_START}(?:&[={{}}][^\s>]*|0(?!\d)[^\s>]*|\+[<^,+\"./!?≈≋]+(?!\S))|(?<![.?!])[.?!]++ *$"),
    # The prefixes of fillers, fragments and interposed words; form markers; the unspoken part of a word.
    regex.compile(rf"{_WORD_START}&(?:[-+~]|\*[^\s:]+:)?|[@$][\w:+&$-]+|\([^()\s]*\)"),
    # Group brackets, overlap points, prosody, and the symbols of conversation analysis.
    regex.compile(
        r"[<>‹›〔〕^ˈˌ„‡⁑↑↓↻≠∙∾⤆⤇⁇§⁎°∆∇∬∮▁▔◉☺♋⇗↗→↘⇘∞≈≋≡]|[⌈⌉⌊⌋]\d?|(?<=[\p{L}\p{M}]):+|(?<!\p{Greek})[ἩΫ](?!\p{Greek})"
    ),
]
_WORD_JOINER = regex.compile(r"(?<=\S)[+_](?=\S)|↫")


def read_chat(path: Path, keep_marks: bool) -> AnnotationFile:
    tiers: dict[str, list[Interval]] = defaultdict(list)
    media_names: list[str] = []
    for line_number, line in _read_logical_lines(path):
        if line.startswith("@Media:"):
            media_names.append(line.removeprefix("@Media:").split(",")[0].strip().strip('"'))
        elif main_line := _MAIN_LINE.fullmatch(line):
            speaker, content = main_line.groups()
            bullets = list(_BULLET.finditer(content))
            media_names += [bullet["media"] for bullet in bullets if bullet["media"]]
            tiers[speaker].append(_parse_utterance(content, bullets, speaker, line_number, keep_marks))
        elif not line.startswith(("@", "%")):
            raise BuzzError(
                f"{path}, line {line_number}: {line[:40]!r} is not CHAT. "
                "Start a line with @, with %, with a speaker such as *CHI:, or with a tab if it continues the last."
            )
    if len({Path(name).stem.casefold() for name in set(media_names)}) > 1:
        names = ", ".join(dict.fromkeys(media_names))
        raise BuzzError(f"{path} links several recordings ({names}). Split it into one transcript for each.")
    return AnnotationFile(dict(tiers), next(iter(media_names), None))


def _read_logical_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line joined with its indented continuation lines."""
    first_number = 0
    parts: list[str] = []
    for line_number, line in read_lines(path):
        if not line.strip():
            continue
        if parts and not line[0].isspace():
            yield first_number, " ".join(parts)
            parts = []
        if not parts:
            first_number = line_number
        parts.append(line.strip())
    if parts:
        yield first_number, " ".join(parts)


def _parse_utterance(
    content: str, bullets: list[regex.Match[str]], speaker: str, line_number: int, keep_marks: bool
) -> Interval:
    text = normalize_whitespace(_BULLET.sub(" ", content))
    dropped_marks: list[str] = []
    fault = None
    if not keep_marks:
        text, dropped_marks = _remove_codes(text)
        if untranscribed := _UNTRANSCRIBED.search(text):
            fault = describe_unclear_speech(untranscribed[0])
    has_untimed_words = SPOKEN_CHARACTER.search(_remove_codes(content[bullets[-1].end() :])[0] if bullets else text)
    if has_untimed_words:
        fault = ("no times", "no time bullet follows its last word. Link it to the recording in CLAN.")
    start = int(bullets[0]["start"]) / 1000 if bullets else 0.0
    end = int(bullets[-1]["end"]) / 1000 if bullets else 0.0
    return Interval(start, end, text, speaker, line_number, tuple(dropped_marks), fault)


def _remove_codes(text: str) -> tuple[str, list[str]]:
    """Return the spoken words of a main line, and the codes that were removed."""
    dropped_marks = []

    def drop_code(match: regex.Match[str], replacement: str = "") -> str:
        dropped_marks.append(match[0].strip())
        return replacement

    def expand_repetition(match: regex.Match[str]) -> str:
        return " ".join([match[1]] * min(int(match[3]), _MAX_REPETITIONS) + [match[2]])

    text = _REPETITION.sub(expand_repetition, text)
    for pattern in _CODES:
        text = pattern.sub(drop_code, text)
    text = _WORD_JOINER.sub(lambda match: drop_code(match, " "), text)
    return regex.sub(r" (?=[,;])", "", normalize_whitespace(text)), dropped_marks
