"""Stream and clean text corpora, as in section 4.1 of the paper."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

import regex
from ahocorasick_rs import AhoCorasick

from buzzasr.corpus.download import HubDataset
from buzzasr.corpus.spelling import (
    SPELLING_ADVICE,
    LookAlikeMapper,
    Replacement,
    SpellingComparison,
    find_frequency_mismatches,
    sample_lines,
)
from buzzasr.errors import BuzzError
from buzzasr.text.languages import Language
from buzzasr.text.normalization import TextStyle, compute_sentence_key, normalize_whitespace
from buzzasr.text.scripts import ScriptShare, find_main_scripts
from buzzasr.transcripts.index import find_checksums
from buzzasr.transcripts.status import has_unchecked_passage, is_file_confirmed, remove_confirmation
from buzzasr.utils.io import StrPath, read_lines, to_paths
from buzzasr.utils.logging import log, track_progress

FISH_FOOD = "fish-food"
FISH_FOOD_LICENCE = "fish-food (goldfish-models/fish-food): CC BY-NC-SA 4.0, for non-commercial use only"
DEFAULT_MAX_LINES = 500_000
MIN_SCRIPT_SHARE = 0.7
# A token is at least a byte, so such a line fits Whisper's 448 positions with any vocabulary.
MAX_LINE_BYTES = 440

_SENTENCE_BOUNDARY = regex.compile(r"(?<=\p{Sentence_Terminal}) |(?<=[。！？])")
# Shorter held-out sentences occur inside other lines by chance.
_MIN_SUBSTRING_LENGTH = 16
# The first lines of the text show which look-alike characters it uses.
_PREVIEW_LINE_COUNT = 5000
_MAX_LOGGED_CHARACTERS = 8


@dataclass(frozen=True)
class FishFood:
    """One language of fish-food, the text corpus of the Goldfish models, streamed from the hub."""

    language: Language

    @property
    def name(self) -> str:
        return FISH_FOOD

    def __str__(self) -> str:
        return FISH_FOOD

    def iterate_lines(self) -> Iterator[str]:
        dataset = HubDataset("goldfish-models/fish-food")
        log.warning("The text is %s. The model card will state this.", FISH_FOOD_LICENCE)
        partial_line = b""
        for chunk in dataset.stream_file(self._select_file(dataset.file_sizes)):
            *lines, partial_line = (partial_line + chunk).split(b"\n")
            yield from (line.decode(errors="replace") for line in lines)
        yield partial_line.decode(errors="replace")

    def _select_file(self, names: Iterable[str]) -> str:
        if self.language.fish_food:
            return f"{self.language.fish_food}.txt"
        candidates = [name for name in names if name.startswith(f"{self.language.code}_")]
        if len(candidates) != 1:
            cause = f"is in several scripts ({', '.join(candidates)})" if candidates else "has no text"
            raise BuzzError(f"For {self.language.name}, fish-food {cause}. Give --text a file of your own.")
        return candidates[0]


TextSource = Path | FishFood


def resolve_text_sources(text: StrPath | Iterable[StrPath], language: Language) -> list[TextSource]:
    """Return the source for each value of --text: a path, or the name fish-food if no such file exists."""
    return [FishFood(language) if str(path) == FISH_FOOD and not path.exists() else path for path in to_paths(text)]


def interleave_lines(sources: Sequence[TextSource]) -> Iterator[str]:
    """Yield the non-blank lines of `sources` in round-robin order, so that a line cap omits no source."""
    streams = [_read_checked_lines(item) if isinstance(item, Path) else item.iterate_lines() for item in sources]
    for lines in zip_longest(*streams):
        yield from (line for line in lines if line and line.strip())


def _read_checked_lines(path: Path) -> Iterator[str]:
    """Yield the lines of `path`, except those in which `transcribe` wrote text that nobody has checked."""
    lines = (line for _, line in read_lines(path))
    if not (checksums := set(find_checksums(path))):
        yield from lines
        return
    all_lines = list(lines)
    if is_file_confirmed(all_lines):
        checksums = set()
    # The text of several recordings has a file's path and a tab before each line.
    texts = [line.rpartition("\t")[2] for line in all_lines]
    checked_texts = [text for text in texts if not has_unchecked_passage(text, checksums)]
    if unchecked_count := len(texts) - len(checked_texts):
        log.warning("%s: %d lines have unchecked machine text, and are not used.", path, unchecked_count)
    yield from map(remove_confirmation, checked_texts)


def read_training_text(
    sources: Sequence[TextSource],
    language: str,
    transcripts: Sequence[str],
    held_out: Iterable[str],
    max_lines: int,
    map_look_alikes: bool = True,
) -> list[str]:
    """Return the lines of `adapt_text`, and log how their spelling differs from that of `transcripts`."""
    lines, comparison = adapt_text(sources, language, transcripts, held_out, max_lines, map_look_alikes)
    if replacements := comparison.describe_replacements():
        log.info("Look-alike characters in the text now follow the transcripts:%s", _format_list(replacements))
    if mismatches := comparison.describe_mismatches():
        details = _format_list(mismatches)
        log.warning("The text is spelled differently from the transcripts. %s%s", SPELLING_ADVICE, details)
    return lines


def _format_list(descriptions: list[str]) -> str:
    listed = descriptions[:_MAX_LOGGED_CHARACTERS]
    if omitted_count := len(descriptions) - len(listed):
        listed.append(f"and {omitted_count} more, which `buzzasr data check --text` lists")
    return "".join(f"\n  {description}" for description in listed)


def adapt_text(
    sources: Sequence[TextSource],
    language: str,
    transcripts: Sequence[str],
    held_out: Iterable[str] = (),
    max_lines: int = DEFAULT_MAX_LINES,
    map_look_alikes: bool = True,
) -> tuple[list[str], SpellingComparison]:
    """Clean text as `clean_text` does, with the scripts, style and look-alike characters of `transcripts`."""
    scripts = find_main_scripts(transcripts)
    raw_lines = map(normalize_whitespace, interleave_lines(sources))
    preview = list(islice(raw_lines, min(max_lines, _PREVIEW_LINE_COUNT)))
    # Without transcripts, the mapper is the identity.
    mapper = LookAlikeMapper(sample_lines(transcripts) if map_look_alikes else [], sample_lines(preview), scripts)
    # A held-out sentence may be in the text's spelling, and must be matched in either.
    held_out = [spelling for sentence in held_out for spelling in (sentence, mapper.map_line(sentence))]
    mapper.replacement_counts.clear()
    style = TextStyle.from_transcripts(transcripts)
    all_lines = chain(preview, raw_lines)
    lines = _clean_lines(all_lines, sources, language, scripts, style, held_out, max_lines, mapper.map_line)
    replacements = [Replacement(*pair, count) for pair, count in mapper.replacement_counts.most_common()]
    mismatches = find_frequency_mismatches(transcripts, lines, language)
    return lines, SpellingComparison(len(lines), replacements, mismatches)


def clean_text(
    sources: Sequence[TextSource],
    language: str,
    scripts: frozenset[str],
    style: TextStyle,
    held_out: Iterable[str] = (),
    max_lines: int = DEFAULT_MAX_LINES,
) -> list[str]:
    """Return the first `max_lines` distinct lines that are in `scripts` and contain no `held_out` sentence.

    Lines are converted to `style`, and split if they exceed `MAX_LINE_BYTES`.
    """
    lines = map(normalize_whitespace, interleave_lines(sources))
    return _clean_lines(lines, sources, language, scripts, style, held_out, max_lines)


class _SentenceMatcher:
    """Finds `sentences` in a text, ignoring case, spaces and punctuation."""

    def __init__(self, sentences: Iterable[str], language: str) -> None:
        self._language = language
        parts = chain.from_iterable([text, *_SENTENCE_BOUNDARY.split(text)] for text in sentences)
        self._keys = {compute_sentence_key(part, language) for part in parts} - {""}
        self._automaton = AhoCorasick([key for key in self._keys if len(key) >= _MIN_SUBSTRING_LENGTH])

    def has_match(self, text: str) -> bool:
        if not self._keys:
            return False
        key = compute_sentence_key(text, self._language)
        return key in self._keys or bool(self._automaton.find_matches_as_indexes(key))


def _clean_lines(
    lines: Iterable[str],
    sources: Sequence[TextSource],
    language: str,
    scripts: frozenset[str],
    style: TextStyle,
    held_out: Iterable[str],
    max_lines: int,
    respell: Callable[[str], str] = str,
) -> list[str]:
    compute_script_share = ScriptShare(scripts)
    held_out_matcher = _SentenceMatcher(held_out, language)
    kept_lines: dict[str, None] = {}
    dropped_counts: Counter[str] = Counter()

    def iterate_candidates() -> Iterator[str]:
        for line in track_progress(lines, "Cleaning text"):
            for passage in [line] if len(line.encode()) <= MAX_LINE_BYTES else _SENTENCE_BOUNDARY.split(line):
                respelled = respell(passage)
                if any(map(held_out_matcher.has_match, {passage, respelled})):
                    dropped_counts["with a dev or test sentence"] += 1
                else:
                    yield from _wrap_sentence(style.convert_text(respelled, language))

    for candidate in iterate_candidates():
        if candidate in kept_lines:
            dropped_counts["duplicates"] += 1
        elif compute_script_share(candidate) < MIN_SCRIPT_SHARE:
            dropped_counts[f"not in the script {'+'.join(sorted(scripts))}"] += 1
        else:
            kept_lines[candidate] = None
            if len(kept_lines) == max_lines:
                break
    reasons = "".join(f"; left out {count:,} {reason}" for reason, count in dropped_counts.items())
    if not kept_lines:
        names = ", ".join(map(str, sources))
        raise BuzzError(f"{names}: no usable line{reasons}. Give text in the language's script.")
    log.info("Text: %s lines%s.", f"{len(kept_lines):,}", reasons)
    return list(kept_lines)


def _wrap_sentence(sentence: str) -> Iterator[str]:
    """Yield lines of at most `MAX_LINE_BYTES`, split at spaces if there are any, and else between graphemes."""
    start = 0
    while start < len(sentence):
        line = sentence[start : start + MAX_LINE_BYTES].encode()[:MAX_LINE_BYTES].decode(errors="ignore")
        if start + len(line) < len(sentence):
            line = line[: line.rfind(" ") + 1] or "".join(regex.findall(r"\X", line)[:-1]) or line
        start += len(line)
        if line.strip():
            yield line.strip()
