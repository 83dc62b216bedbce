"""Compare the spelling of a text corpus with that of the transcripts, and unify look-alike characters."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import regex

from buzzasr.text.normalization import JOINER_SPELLINGS, to_lowercase
from buzzasr.text.scripts import MODIFIER_SYMBOLS, describe_character

DIGITS = "0-9"
SPELLING_ADVICE = "The output may mix both spellings. If these are spelling conventions, convert the text."

# Letters, digits, joiners, and apostrophes inside a word. Other punctuation varies with the genre.
_SPELLING_CHARACTER = regex.compile(
    rf"[\p{{L}}\p{{M}}\p{{Nd}}{MODIFIER_SYMBOLS}\u200c\u200d]|(?<=[\p{{L}}\p{{M}}])['’‘`´](?=\p{{L}})"
)
# A difference of genre alone gave ratios of up to 8, between Malayalam conversation and Wikipedia.
_MIN_FREQUENCY_RATIO = 10
# At the higher of the two frequencies, the smaller sample would have at least so many occurrences.
_MIN_EXPECTED_COUNT = 15
_SAMPLE_CHARACTERS = 500_000

# In lower case. Unicode's table of confusables serves security, and also pairs distinct letters such as m and rn.
_LOOK_ALIKES = (
    # Apostrophes, glottal stops, hyphens, length marks and clicks.
    "'’‘`´ʼʻʽʾʿʹ′ꞌ׳ \"״ˮ -‐‑−˗ :꞉ː∶։ =꞊ !ǃ |ǀ। ǁ‖ ǂ≠ ʔɂˀ "
    # Latin letters, with their substitutes from Latin, Greek and Cyrillic.
    "şș ţț ăǎӑ đðɖ əǝә ɛεєԑ ɔͻↄ ŋηƞ ɣγ ɩι ʋυ ɑα "
    # Latin and Cyrillic.
    "aа cс eе hһ iіӏ jј kк mм oоο pр qԛ sѕ tт wԝ xх yу æӕ çҫ ëё ĕӗ ïї äӓ öӧ ÿӳ ɵө èѐ "
    # Arabic and Persian forms.
    "يیى كک هہ"
)
LOOK_ALIKE_GROUPS = (*map(tuple, _LOOK_ALIKES.split()), *JOINER_SPELLINGS.items())

_GROUP_BY_VARIANT = {variant: group for group in LOOK_ALIKE_GROUPS for variant in group}
_VARIANT_CHARACTERS = regex.escape("".join(_GROUP_BY_VARIANT) + "".join(_GROUP_BY_VARIANT).upper())
_VARIANT = regex.compile("|".join([*JOINER_SPELLINGS, f"[{_VARIANT_CHARACTERS}]"]))
_LETTER = regex.compile(rf"[\p{{L}}\p{{M}}{MODIFIER_SYMBOLS}]")
_WORD = regex.compile(rf"[\p{{L}}\p{{M}}{MODIFIER_SYMBOLS}\u200c{_VARIANT_CHARACTERS}]+")
# A variant is replaced if its share of its group is this many times as high in the text as in the transcripts.
_MIN_SHARE_RATIO = 10
_CACHED_WORD_COUNT = 100_000


@dataclass(frozen=True)
class Replacement:
    """A look-alike character of the text that was rewritten as the transcripts spell it."""

    source: str
    target: str
    count: int


@dataclass(frozen=True)
class FrequencyMismatch:
    """A character that is far more frequent on one side, after look-alikes were replaced."""

    character: str
    """In lower case. `DIGITS` stands for all digits."""
    transcripts_percent: float
    text_percent: float

    @property
    def label(self) -> str:
        return DIGITS if self.character == DIGITS else describe_character(self.character)

    def describe(self) -> str:
        """Return a phrase such as "19 times as frequent in the text"."""
        low, high = sorted([self.transcripts_percent, self.text_percent])
        side = "text" if high == self.text_percent else "transcripts"
        return f"{high / low:.0f} times as frequent in the {side}" if low else f"only in the {side}"


@dataclass(frozen=True)
class SpellingComparison:
    line_count: int
    """Of the cleaned text."""
    replacements: list[Replacement]
    """The most frequent first."""
    mismatches: list[FrequencyMismatch]
    """The largest difference first."""

    def describe_replacements(self) -> list[str]:
        return [
            f"{describe_character(replacement.source)} was replaced by {describe_character(replacement.target)}: "
            f"{replacement.count:,}"
            for replacement in self.replacements
        ]

    def describe_mismatches(self) -> list[str]:
        return [
            f"{mismatch.label} is {mismatch.describe()} "
            f"({mismatch.transcripts_percent:.2f}% of the transcripts' letters, "
            f"{mismatch.text_percent:.2f}% of the text's)"
            for mismatch in self.mismatches
        ]


def sample_lines(lines: Sequence[str]) -> Sequence[str]:
    """Return evenly spaced `lines`, enough to estimate character frequencies."""
    return lines[:: 1 + sum(map(len, lines)) // _SAMPLE_CHARACTERS]


def find_frequency_mismatches(
    transcripts: Sequence[str], lines: Sequence[str], language: str
) -> list[FrequencyMismatch]:
    # A sentence that many speakers read is one observation.
    transcript_counts = _count_characters(list(dict.fromkeys(transcripts)), language)
    text_counts = _count_characters(lines, language)
    transcript_total = transcript_counts.total()
    text_total = text_counts.total()
    sample_size = min(transcript_total, text_total)
    if not sample_size:
        return []
    mismatches = []
    for character in transcript_counts | text_counts:
        transcript_share = transcript_counts[character] / transcript_total
        text_share = text_counts[character] / text_total
        low, high = sorted([transcript_share, text_share])
        if high * sample_size >= _MIN_EXPECTED_COUNT and high >= _MIN_FREQUENCY_RATIO * low:
            mismatches.append(FrequencyMismatch(character, 100 * transcript_share, 100 * text_share))
    return sorted(mismatches, key=lambda mismatch: -abs(mismatch.transcripts_percent - mismatch.text_percent))


def _count_characters(lines: Sequence[str], language: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    characters = _SPELLING_CHARACTER.findall(to_lowercase(" ".join(sample_lines(lines)), language))
    for character, count in Counter(characters).items():
        counts[DIGITS if character.isdecimal() else character] += count
    return counts


class _Position(NamedTuple):
    """The position of a character in its word."""

    follows_letter: bool
    precedes_letter: bool


_MEDIAL = _Position(follows_letter=True, precedes_letter=True)


class LookAlikeMapper:
    """Rewrites lines with the variant that the transcripts use, in each group of look-alike characters.

    A variant that the transcripts use too is left alone, and so is a word in another script than `scripts`.
    """

    def __init__(self, transcripts: Iterable[str], text_sample: Iterable[str], scripts: frozenset[str]) -> None:
        native = "".join(rf"\p{{sc={script}}}" for script in sorted(scripts))
        self._native_letter = regex.compile(f"[{native}]" if native else r"\p{L}")
        self._foreign_letter = regex.compile(rf"[^\P{{L}}\p{{Lm}}{native}{_VARIANT_CHARACTERS}]")
        self._transcript_counts = self._count_variants(transcripts)
        self._text_counts = self._count_variants(text_sample)
        self._targets = {
            (variant, position): target
            for variant in _GROUP_BY_VARIANT
            for position in (_Position(follows, precedes) for follows in (False, True) for precedes in (False, True))
            if (target := self._choose_target(variant, position))
        }
        sources = {case for variant, _ in self._targets for case in (variant, variant.upper())}
        self._source = regex.compile("|".join(map(regex.escape, sorted(sources))) or "(?!)")
        self._map_word = lru_cache(_CACHED_WORD_COUNT)(self._compute_mapped_word)
        self.replacement_counts: Counter[tuple[str, str]] = Counter()
        """How often `map_line` has replaced each (source, target) pair."""

    def map_line(self, line: str) -> str:
        if not self._source.search(line):
            return line
        return _WORD.sub(self._replace_word, line)

    def _replace_word(self, match: regex.Match[str]) -> str:
        word, replacements = self._map_word(match[0])
        for replacement in replacements:
            self.replacement_counts[replacement] += 1
        return word

    def _compute_mapped_word(self, word: str) -> tuple[str, list[tuple[str, str]]]:
        """Return the rewritten word and its (source, target) pairs."""
        replacements: list[tuple[str, str]] = []
        if not self._source.search(word):
            return word, replacements
        for match, position in reversed(list(self._find_variants(word))):
            source = match[0].lower()
            if target := self._targets.get((source, position)):
                cased_target = target if source == match[0] else target.upper()
                word = word[: match.start()] + cased_target + word[match.end() :]
                replacements.append((source, target))
        return word, replacements

    def _find_variants(self, word: str) -> Iterator[tuple[regex.Match[str], _Position]]:
        is_foreign = len(word) > 1 and (self._foreign_letter.search(word) or not self._native_letter.search(word))
        for match in _VARIANT.finditer(word):
            if is_foreign and match[0].lower() != match[0].upper():
                continue
            follows_letter = match.start() > 0 and bool(_LETTER.match(word, match.start() - 1))
            precedes_letter = bool(_LETTER.match(word, match.end()))
            yield match, _Position(follows_letter, precedes_letter)

    def _count_variants(self, lines: Iterable[str]) -> dict[str, Counter[_Position]]:
        counts = {variant: Counter[_Position]() for variant in _GROUP_BY_VARIANT}
        for word, word_count in Counter(_WORD.findall(" ".join(lines).lower())).items():
            for match, position in self._find_variants(word):
                if match[0] in counts:
                    counts[match[0]][position] += word_count
        return counts

    def _choose_target(self, variant: str, position: _Position) -> str | None:
        """Return the transcripts' spelling of `variant` at `position`, or None to keep it."""
        counts = self._transcript_counts
        group = _GROUP_BY_VARIANT[variant]
        # Letters are compared over all positions. Punctuation differs by position: an apostrophe or a quote.
        is_letter = bool(_LETTER.match(variant))
        transcript_counts = _select_counts(counts, group, None if is_letter else position)
        text_counts = _select_counts(self._text_counts, group, None if is_letter else position)
        if not transcript_counts:
            return None
        transcript_share = transcript_counts[variant] / transcript_counts.total()
        text_share = text_counts[variant] / max(1, text_counts.total())
        if transcript_share * _MIN_SHARE_RATIO > text_share:
            return None
        target = max(transcript_counts, key=lambda other: (counts[other][position], transcript_counts[other]))
        # At a word boundary, the variant is real punctuation if the text mostly uses the letter itself.
        is_ambiguous = not is_letter and position != _MEDIAL and _LETTER.match(target)
        if target == variant or (is_ambiguous and text_counts[target] > text_counts[variant]):
            return None
        return target


def _select_counts(
    counts: dict[str, Counter[_Position]], group: tuple[str, ...], position: _Position | None
) -> Counter[str]:
    """Return the non-zero counts of the variants in `group` at `position`, or at any position if it is None."""
    return +Counter({variant: counts[variant][position] if position else counts[variant].total() for variant in group})
