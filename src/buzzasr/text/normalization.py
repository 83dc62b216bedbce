"""Normalize text for training, which keeps case and punctuation, and for scoring, which merges equivalent spellings."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import regex

from buzzasr.text.scripts import MODIFIER_SYMBOLS, UNSPACED

_DOTLESS_I_LANGUAGES = frozenset({"tur", "azj", "crh", "gag"})
_APOSTROPHES = "'’‘`´"
# Unicode letters, which some orthographies type interchangeably with an apostrophe.
_LETTER_APOSTROPHES = "ʼʻ"
_VARIABLE_APOSTROPHE_LANGUAGES = frozenset({"uzb", "ukr", "bel"})
# These occur inside a word (Armenian intonation, Hebrew geresh, Catalan middle dot), so they leave no space.
_WORD_INTERNAL_MARKS = _APOSTROPHES + "՚՛՜՞׳״·"

_ZWJ = "\u200d"
# Malayalam chillus and Bengali khanda ta have an older spelling with a joiner.
JOINER_SPELLINGS = {
    **{f"{base}്{_ZWJ}": chillu for base, chillu in zip("ണനരലളക", "ൺൻർൽൾൿ", strict=True)},
    f"ত্{_ZWJ}": "ৎ",
}
_EQUIVALENT_SPELLINGS = {
    **JOINER_SPELLINGS,
    "ൌ": "ൗ",
    # NFKC has turned the Armenian ligature into the first of these.
    "եւ": "եվ",
    "ς": "σ",
    "ـ": "",
    # NFKC splits these Thai and Lao vowels in two, which would count their errors twice.
    "ํา": "ำ",
    "ໍາ": "ຳ",
}
_PERSIAN_FORMS = {"ي": "ی", "ى": "ی", "ك": "ک"}
_EQUIVALENT_SPELLINGS_BY_LANGUAGE = {
    "fas": _PERSIAN_FORMS,
    "urd": _PERSIAN_FORMS,
    "ckb": _PERSIAN_FORMS,
    "ron": {"ş": "ș", "ţ": "ț"},
}

SPOKEN_CHARACTER = regex.compile(rf"[\p{{L}}\p{{M}}\p{{N}}{MODIFIER_SYMBOLS}]")
_OPENING_PUNCTUATION = regex.compile(r"[\p{Ps}\p{Pi}]")
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}]+")
_CONTROL_CHARACTERS = regex.compile(r"[\x00-\x08\x0e-\x1b\x7f\xad\ufeff]+")
_PUNCTUATION = regex.compile(r"\p{P}")
# NFKC would turn modifier letters (kʷ, aⁿ) into plain ones, and spacing accents into a space and a mark.
# The modifier letters of half-width katakana do need it.
_COMPATIBLE_RUN = regex.compile(r"[[^\p{Lm}\u1d2c-\u1dbf\p{Sk}™]\uff70\uff9e\uff9f]+", regex.VERSION1)
_UNSPACED_GAP = regex.compile(rf"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])")
_WORD = regex.compile(rf"[{UNSPACED}][\p{{M}}{MODIFIER_SYMBOLS}]*|[^ {UNSPACED}]+")
_ANY_UNSPACED = regex.compile(rf"(?=\p{{L}})[{UNSPACED}]")


def normalize_whitespace(text: str) -> str:
    """Return `text` in NFC with single spaces and no control characters. Zero-width joiners are kept."""
    return " ".join(unicodedata.normalize("NFC", _CONTROL_CHARACTERS.sub("", text)).split())


def fold_name(name: str) -> str:
    """Return a key for a file or tier `name` that ignores letter case and Unicode normalisation form."""
    return unicodedata.normalize("NFC", name).casefold()


def to_lowercase(text: str, language: str) -> str:
    """Return `text` in lower case, with the dotless i of Turkic `language` codes."""
    text = text.replace("İ", "i")
    if language in _DOTLESS_I_LANGUAGES:
        # `str.lower()` of İ, as found in corpora that were lower-cased naively.
        text = text.replace("I", "ı").replace("i\u0307", "i")
    return text.lower()


def strip_punctuation(text: str, keep: str = "") -> str:
    """Remove punctuation and symbols, except `keep` and the modifier symbols that are used as letters."""
    inside_words, between_words = _compile_punctuation_patterns(keep)
    return " ".join(between_words.sub(" ", inside_words.sub("", text)).split())


@cache
def _compile_punctuation_patterns(keep: str) -> tuple[regex.Pattern[str], regex.Pattern[str]]:
    unless_kept = f"(?![{regex.escape(keep)}])" if keep else ""
    inside_words = regex.compile(f"{unless_kept}[{_WORD_INTERNAL_MARKS}]")
    # A lookbehind is tested only after a match, so it costs nothing on letters.
    between_words = regex.compile(rf"{unless_kept}[\p{{P}}\p{{S}}](?<![{MODIFIER_SYMBOLS}])")
    return inside_words, between_words


def split_words(text: str) -> list[str]:
    """Return the words of `text`. In a script without spaces, each letter with its marks is a word."""
    return _WORD.findall(text) if _ANY_UNSPACED.search(text) else text.split()


def find_word_offsets(text: str) -> list[int]:
    """Return the offset of each word. Isolated punctuation joins the previous word, or the next if it is opening."""
    starts = [word.start() for word in _WORD.finditer(text)]
    offsets: list[int] = []
    last_word_is_spoken = False
    for start, stop in pairwise([*starts, len(text)]):
        is_spoken = bool(SPOKEN_CHARACTER.search(text, start, stop))
        if not offsets or (last_word_is_spoken and (is_spoken or _OPENING_PUNCTUATION.match(text, start))):
            offsets.append(start)
            last_word_is_spoken = is_spoken
        elif is_spoken:
            last_word_is_spoken = True
    return offsets


def join_texts(texts: Sequence[str]) -> str:
    """Join the `texts` of consecutive segments, with a space unless the script has none."""
    parts: list[str] = []
    for text in texts:
        is_joined = not any(parts[-1:]) or (_ANY_UNSPACED.match(text) and _ANY_UNSPACED.search(parts[-1][-3:]))
        parts.append(text if is_joined else " " + text)
    return "".join(parts)


@dataclass(frozen=True)
class TextNormalizer:
    """Converts references and hypotheses to the form in which they are compared."""

    language: str
    """ISO 639-3."""
    ignore_spaces: bool = False
    keep: str = ""
    """Characters that the orthography uses as letters."""

    def __call__(self, text: str) -> str:
        if not unicodedata.is_normalized("NFKC", text):
            text = _COMPATIBLE_RUN.sub(lambda run: unicodedata.normalize("NFKC", run[0]), normalize_whitespace(text))
        text = to_lowercase(text, self.language)
        for spelling, canonical in _list_equivalent_spellings(self.language, self.keep):
            text = text.replace(spelling, canonical)
        keep = self.keep + "'" if _keeps_apostrophes(self.keep) else self.keep
        return normalize_whitespace(strip_punctuation(_INVISIBLE.sub("", text), keep))

    def get_cer_characters(self, normalized: str) -> str:
        """Return the characters of normalized text that CER counts."""
        if self.ignore_spaces:
            return normalized.replace(" ", "")
        return _UNSPACED_GAP.sub("", normalized) if _ANY_UNSPACED.search(normalized) else normalized


def _keeps_apostrophes(keep: str) -> bool:
    return any(mark in keep for mark in _APOSTROPHES + _LETTER_APOSTROPHES)


@cache
def _list_equivalent_spellings(language: str, keep: str) -> list[tuple[str, str]]:
    spellings = _EQUIVALENT_SPELLINGS | _EQUIVALENT_SPELLINGS_BY_LANGUAGE.get(language, {})
    if _keeps_apostrophes(keep) or language in _VARIABLE_APOSTROPHE_LANGUAGES:
        spellings |= dict.fromkeys(_APOSTROPHES + _LETTER_APOSTROPHES, "'")
    return list(spellings.items())


def compute_sentence_key(text: str, language: str) -> str:
    """Return a key that is equal for equivalent spellings of one sentence."""
    return TextNormalizer(language)(text).replace(" ", "")


@dataclass(frozen=True)
class TextStyle:
    """Whether text has capitals and punctuation."""

    cased: bool = True
    punctuated: bool = True
    keep: str = ""
    """Punctuation that stays in unpunctuated text."""

    @classmethod
    def from_transcripts(cls, transcripts: Sequence[str]) -> TextStyle:
        # A capital or a full stop in under 5% of the transcripts is treated as an accident.
        min_count = 0.05 * len(transcripts)
        spelling_marks = _APOSTROPHES + "-"
        mark_removal = str.maketrans("", "", spelling_marks)
        return cls(
            cased=sum(text != text.lower() for text in transcripts) > min_count,
            punctuated=sum(bool(_PUNCTUATION.search(text.translate(mark_removal))) for text in transcripts) > min_count,
            keep="".join(mark for mark in spelling_marks if any(mark in text for text in transcripts)),
        )

    def convert_text(self, text: str, language: str) -> str:
        """Remove from `text` the capitals and punctuation that this style lacks."""
        text = normalize_whitespace(text)
        if not self.cased:
            text = to_lowercase(text, language)
        return text if self.punctuated else strip_punctuation(text, self.keep)
