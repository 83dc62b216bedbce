"""Remove annotation marks from transcripts: keep spoken words, drop markup, and record what was dropped."""

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import regex

from buzzasr.corpus.mark_labels import (
    ANGLE_BRACKETS,
    BRACKETED,
    PARENTHESISED,
    PAUSE_CODES,
    UNCLEAR,
    MarkKind,
    MarkPatterns,
    MarkUsage,
    describe_ambiguity,
    has_event_word,
    is_known_label,
)
from buzzasr.corpus.options import ReadOptions
from buzzasr.corpus.types import Fault, Utterance
from buzzasr.text.normalization import SPOKEN_CHARACTER, normalize_whitespace
from buzzasr.text.scripts import UNSPACED
from buzzasr.utils.logging import log

NO_SPEECH = "no speech"
UNCLEAR_SPEECH = "unclear speech"

_MAX_NESTING = 4
_LISTED_MARK_COUNT = 5
_MARK_CHARACTER = regex.compile(r"[<>\[{(＜［（【*%!@♪♫]")
_TAG_PAIR = regex.compile(r"(<([A-Za-z][\w-]*)(?: [^<>]*)?>)([^<>]*)(</\2>)")
# SayMore's %ignore%, Kaldi's !SIL, the pulses of laughter in discourse transcription, and music.
_MARKUP = regex.compile(r"(?<!\S)(?:%[A-Za-z_]+%|!SIL|@@+)(?!\w)|[♪♫]+")
# A change of speaker, or one of a pair whose other half is in the previous or next annotation.
_UNPAIRED_ANGLE = regex.compile(
    r"(?<!\S)(?:<<+|>>+)(?!\S)|(?<!\S)[<>]+(?=\p{L})|(?<=[\p{L}\p{M}\p{Sk}.,!?…])[<>]+(?![^\s\p{P}])"
)
_ABBREVIATION = regex.compile(r"[A-Za-z]{1,3}")
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}")
_TOKEN = regex.compile(r"[^\s\0]+")
# Replaces a dropped mark. `normalize_whitespace` has removed this character from the text.
_PLACEHOLDER = "\0"
_PLACEHOLDER_CLEANUP = regex.compile(
    r"^ ?\0[ \0]*[,;:]?|(?<=\p{Term}) ?\0\p{Term}+| ?\0(?=\p{Term})|"
    rf"(?<=[{UNSPACED}。、，！？])\0(?=[{UNSPACED}])"
)


class Context(enum.Enum):
    """The kind of annotation that a transcript is, which changes what its marks can mean."""

    CLIP = enum.auto()
    SUBTITLE = enum.auto()
    ADJACENT_INTERVAL = enum.auto()
    """An interval that touches another of its tier, as a pause between them would."""
    ISOLATED_INTERVAL = enum.auto()


@dataclass
class _MarkResults:
    """The dropped marks and the fault of one transcript."""

    is_subtitle: bool
    dropped_marks: list[str] = field(default_factory=list)
    fault: Fault | None = None

    def drop_mark(self, mark: str) -> str:
        self.dropped_marks.append(normalize_whitespace(mark.replace(_PLACEHOLDER, " ")))
        return _PLACEHOLDER


def remove_marks(splits: Mapping[str, Sequence[Utterance]], options: ReadOptions) -> dict[str, list[Utterance]]:
    """Return the `splits` of one corpus, with the marks removed from each utterance that `is_marked`."""
    texts = [utterance.text for utterances in splits.values() for utterance in utterances if utterance.is_marked]
    mark_filter = MarkFilter(texts, options)
    result = {
        split: [mark_filter.clean_utterance(row, _get_context(row)) if row.is_marked else row for row in utterances]
        for split, utterances in splits.items()
    }
    mark_filter.log_summary()
    return result


def _get_context(utterance: Utterance) -> Context:
    """Treat a row with an offset as an interval: its table can be the export of a tier, including the pauses."""
    return Context.CLIP if utterance.offset is None else Context.ISOLATED_INTERVAL


def has_no_speech(utterance: Utterance) -> bool:
    """Return whether `utterance` has only marks for other sounds, even if `remove_marks` has not run yet."""
    if utterance.is_marked and _MARK_CHARACTER.match(utterance.text):
        utterance = MarkFilter([utterance.text], {}).clean_utterance(utterance)
    return bool(utterance.fault and utterance.fault[0] == NO_SPEECH)


def describe_unclear_speech(mark: str) -> Fault:
    """Return the fault of an utterance in which `mark` stands for words."""
    return UNCLEAR_SPEECH, f"{mark} stands for words. Transcribe them."


class MarkFilter:
    """Removes marks from utterances, using the statistics of `texts`, which are all transcripts of the corpus."""

    def __init__(self, texts: Sequence[str], options: ReadOptions) -> None:
        self._usage = MarkUsage(texts)
        self._patterns = MarkPatterns(options)
        self._keeps_marks = options.get("keep_marks", False)
        self._dropped_counts: Counter[str] = Counter()
        self._wordlike_counts: Counter[str] = Counter()

    def clean_utterance(self, utterance: Utterance, context: Context = Context.CLIP) -> Utterance:
        """Return `utterance` without marks, or with a fault if its text cannot be trusted."""
        if self._keeps_marks:
            return replace(utterance, is_marked=False)
        results = _MarkResults(context is Context.SUBTITLE, list(utterance.dropped_marks))
        match self._classify_whole_text(utterance.text, context):
            case MarkKind.LABEL:
                text = results.drop_mark(utterance.text)
            case MarkKind.AMBIGUOUS:
                results.fault = describe_ambiguity(utterance.text)
            case MarkKind.SPEECH:
                text = self._clean_text(utterance.text, results)
        if results.fault:
            return replace(utterance, fault=utterance.fault or results.fault, is_marked=False)
        if results.dropped_marks:
            text = normalize_whitespace(_PLACEHOLDER_CLEANUP.sub("", text).replace(_PLACEHOLDER, " "))
        else:
            text = utterance.text
        fault = utterance.fault
        if results.dropped_marks and not SPOKEN_CHARACTER.search(text):
            text = utterance.text or " ".join(results.dropped_marks)
            # NO_SPEECH overrides other faults, such as invalid times, so that the row does not count as rejected.
            if not fault or fault[0] != UNCLEAR_SPEECH:
                fault = (NO_SPEECH, f"it reads only {text}. If that is speech, give it to --spoken-mark.")
        self._dropped_counts.update(results.dropped_marks)
        return replace(utterance, text=text, fault=fault, dropped_marks=tuple(results.dropped_marks), is_marked=False)

    def log_summary(self) -> None:
        if self._dropped_counts:
            log.info("Dropped %s. `buzzasr data check` lists them all.", _summarize_marks(self._dropped_counts))
        if self._wordlike_counts:
            log.warning(
                "Dropped as not spoken, although the transcripts use the same words outside brackets: %s. "
                "If they were spoken, give --spoken-mark with a pattern such as '[*]'.",
                _summarize_marks(self._wordlike_counts),
            )

    def _classify_whole_text(self, text: str, context: Context) -> MarkKind:
        """Return whether `text` is the label of a pause. A clip is never a pause, but it can be one word."""
        if kind := self._patterns.get_exact_kind(text):
            return kind
        if not text or context is Context.CLIP:
            return MarkKind.SPEECH
        if not SPOKEN_CHARACTER.search(text) and not UNCLEAR.search(text):
            return MarkKind.LABEL
        if " " in text or _MARK_CHARACTER.search(text) or context is Context.SUBTITLE:
            return MarkKind.SPEECH
        return self._usage.classify_single_word(text, context is Context.ADJACENT_INTERVAL)

    def _clean_text(self, text: str, results: _MarkResults) -> str:
        """Return `text` with `_PLACEHOLDER` for each dropped mark."""
        has_marks = bool(_MARK_CHARACTER.search(text))
        if has_marks:
            text = _TAG_PAIR.sub(lambda tags: results.drop_mark(tags[1]) + tags[3] + results.drop_mark(tags[4]), text)
        for match in UNCLEAR.finditer(text):
            if not self._patterns.get_exact_kind(match[0]):
                results.fault = describe_unclear_speech(match[0])
                return text
        if has_marks:
            for _ in range(_MAX_NESTING):
                text = BRACKETED.sub(lambda match: self._replace_bracketed(match, results), text)
            text = PARENTHESISED.sub(lambda match: self._replace_parenthesised(match, results), text)
            text = _MARKUP.sub(lambda match: self._replace_markup(match[0], results), text)
            text = _UNPAIRED_ANGLE.sub(lambda match: self._replace_markup(match[0], results), text)
        if self._patterns or self._usage.has_inline_pause_codes:
            text = _TOKEN.sub(lambda match: self._replace_token(match[0], results), text)
        return text

    def _replace_markup(self, mark: str, results: _MarkResults) -> str:
        return mark if self._patterns.get_exact_kind(mark) is MarkKind.SPEECH else results.drop_mark(mark)

    def _replace_token(self, token: str, results: _MarkResults) -> str:
        kind = self._patterns.get_kind(token)
        is_pause = kind is None and token.casefold() in PAUSE_CODES and self._usage.has_inline_pause_codes
        return results.drop_mark(token) if is_pause or kind is MarkKind.LABEL else token

    def _replace_bracketed(self, match: regex.Match[str], results: _MarkResults) -> str:
        kind = self._get_override(match) or self._classify_bracketed(match, results.is_subtitle)
        if kind is not MarkKind.SPEECH:
            return _replace_label(match, kind, results)
        start, end = match.span("content")
        results.drop_mark(f"{match.string[match.start() : start]} {match.string[end : match.end()]}")
        return match["content"].strip()

    def _replace_parenthesised(self, match: regex.Match[str], results: _MarkResults) -> str:
        kind = self._get_override(match) or self._classify_parenthesised(match, results.is_subtitle)
        return match[0] if kind is MarkKind.SPEECH else _replace_label(match, kind, results)

    def _get_override(self, match: regex.Match[str]) -> MarkKind | None:
        """Return the kind that the user's patterns assign. A --spoken-mark wildcard does not match known labels."""
        kind = self._patterns.get_kind(match[0])
        if kind is MarkKind.SPEECH and is_known_label(match["content"]):
            return self._patterns.get_exact_kind(match[0])
        return kind

    def _classify_bracketed(self, match: regex.Match[str], is_subtitle: bool) -> MarkKind:
        mark = match[0]
        content = match["content"]
        if mark.startswith(ANGLE_BRACKETS):
            return self._usage.classify_angle_brackets(mark, content)
        if is_subtitle or is_known_label(content):
            return MarkKind.LABEL
        if mark == match.string and self._usage.is_mostly_bracketed:
            return MarkKind.SPEECH
        if has_event_word(content) or not self._usage.has_corpus_words(mark, content):
            return MarkKind.LABEL
        # The LDC puts uncertain words in (( )), and conversation analysts put comments there.
        if mark.startswith("((") or (mark == match.string and not self._usage.is_recurrent(mark)):
            return MarkKind.AMBIGUOUS
        # Square brackets usually hold what an editor added, but they can also delimit overlapping speech.
        self._wordlike_counts[mark] += 1
        return MarkKind.LABEL

    def _classify_parenthesised(self, match: regex.Match[str], is_subtitle: bool) -> MarkKind:
        content = match["content"]
        if is_known_label(content) and not _ABBREVIATION.fullmatch(content):
            return MarkKind.LABEL
        if not is_subtitle:
            return MarkKind.SPEECH
        if content.isupper() or has_event_word(content) or self._usage.is_recurrent(match[0]):
            return MarkKind.LABEL
        preceding_text = match.string[: match.start()].strip(" \0")
        following_text = match.string[match.end() :].strip(" \0")
        if following_text[:1].islower() or (preceding_text and not _SENTENCE_END.match(preceding_text[-1])):
            return MarkKind.SPEECH
        # Outside a sentence, parentheses usually describe a sound or name the speaker, but they can hold an aside.
        return MarkKind.AMBIGUOUS if self._usage.has_corpus_words(match[0], content) else MarkKind.LABEL


def _replace_label(match: regex.Match[str], kind: MarkKind, results: _MarkResults) -> str:
    if kind is MarkKind.AMBIGUOUS:
        results.fault = results.fault or describe_ambiguity(match[0])
    placeholder = results.drop_mark(match[0])
    # An editor's addition to a word, as in go[ing]s, must not split the word.
    neighbours = match.string[max(0, match.start() - 1) : match.start()] + match.string[match.end() : match.end() + 1]
    is_inside_word = len(SPOKEN_CHARACTER.findall(neighbours)) == 2 and " " not in match[0]
    return "" if is_inside_word and not is_known_label(match["content"]) else placeholder


def _summarize_marks(counts: Counter[str]) -> str:
    examples = ", ".join(f"{mark[:40]} ({count:,})" for mark, count in counts.most_common(_LISTED_MARK_COUNT))
    other_count = len(counts) - _LISTED_MARK_COUNT
    return f"the marks {examples}" + (f" and {other_count:,} others" if other_count > 0 else "")
