"""Read hotwords, prompts and domain text, in the spelling of a model's CTC head."""

from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path

import regex

from buzzasr.errors import BuzzError
from buzzasr.lm.kneser_ney import estimate_ngram_lm
from buzzasr.lm.ngram import BOUNDARY_SYMBOL, FIRST_CHARACTER_SYMBOL, NgramLM
from buzzasr.text.normalization import SPOKEN_CHARACTER, TextStyle, to_lowercase
from buzzasr.text.scripts import describe_character, find_main_scripts
from buzzasr.utils.io import StrPath, read_lines

MAX_HOTWORD_LENGTH = 100
MAX_HOTWORD_CHARACTERS = 100_000
MAX_PROMPT_CHARACTERS = 10_000
MAX_DOMAIN_LINES = 100_000

# With the limits above, the states of a `FusionScorer` fit in 63 bits.
_MAX_DOMAIN_NGRAMS = 800_000
_MAX_LISTED_ERRORS = 5
# Tabs, and the commas, semicolons and sentence ends of all scripts. A full stop may belong to an abbreviation.
_PHRASE_SEPARATOR = regex.compile(r"[\t\n\p{Terminal_Punctuation}](?<!\.)")
_EDGE_PUNCTUATION = regex.compile(r"^[\p{P}\s]+|[\p{P}\s]+$")
_PUNCTUATION = regex.compile(r"[\p{P}\p{S}]")


class ContextReader:
    """Converts text to the style of a model that has the alphabet `characters` and was trained on `language`."""

    def __init__(self, characters: str, lm: NgramLM | None, language: str) -> None:
        self._characters = characters
        self._alphabet = frozenset(characters)
        self._lm = lm
        self._language = language
        marks = "".join(_PUNCTUATION.findall(characters))
        self._style = TextStyle(cased=_is_cased(characters, lm), punctuated=False, keep=marks)

    def read_hotwords(self, source: StrPath | Iterable[str]) -> tuple[str, ...]:
        """Return the spellings of the hotwords in `source`, which is a file with one on each line, or the hotwords."""
        if isinstance(source, str | PathLike):
            name = str(source)
            rows = ((f"{name}, line {number}", line) for number, line in read_lines(Path(source)))
        else:
            name = "hotwords"
            rows = ((f"hotwords[{index}]", line) for index, line in enumerate(source))
        spellings: dict[str, None] = {}
        errors = []
        character_count = 0
        for origin, line in rows:
            character_count += len(line.strip())
            if character_count > MAX_HOTWORD_CHARACTERS:
                remedy = "Shorten the list, or give it as --text."
                raise BuzzError(f"{origin}: the hotwords have over {MAX_HOTWORD_CHARACTERS:,} characters. {remedy}")
            for phrase in self._split_phrases(line):
                if len(phrase) > MAX_HOTWORD_LENGTH:
                    remedy = "Put one name or term on each line, and give sentences as --text."
                    raise BuzzError(f"{origin}: a hotword has over {MAX_HOTWORD_LENGTH} characters. {remedy}")
                phrase_spellings = self._list_spellings(phrase)
                spellings |= dict.fromkeys(phrase_spellings)
                if not phrase_spellings:
                    errors.append(f"{origin}: {self._describe_unknown_characters(phrase)}")
        if errors:
            omitted = [f"And {len(errors) - _MAX_LISTED_ERRORS:,} more."] if len(errors) > _MAX_LISTED_ERRORS else []
            remedy = "Spell each hotword as the training transcripts would, or remove it."
            raise BuzzError("\n".join([*errors[:_MAX_LISTED_ERRORS], *omitted, remedy]))
        if not spellings and isinstance(source, str | PathLike):
            raise BuzzError(f"{name} has no hotwords. Put one name or term on each line.")
        return tuple(spellings)

    def parse_prompt(self, prompt: str, keywords: Sequence[str]) -> tuple[str, ...]:
        """Return the spellings of `keywords` and of the words of `prompt`, except those that the model cannot write."""
        phrases = (phrase for text in (*prompt.split(), *keywords) for phrase in self._split_phrases(text))
        spellings = {spelling for phrase in phrases for spelling in self._list_spellings(phrase)}
        return tuple(sorted(spelling for spelling in spellings if len(spelling) <= MAX_HOTWORD_LENGTH))

    def estimate_domain_lm(self, paths: Sequence[Path]) -> NgramLM:
        """Return an n-gram model of the text in `paths`, which is cleaned as for training."""
        # Its imports would slow the start of every command.
        from buzzasr.corpus.text import clean_text

        scripts = find_main_scripts([self._characters])
        lines = clean_text(paths, self._language, scripts, self._style, max_lines=MAX_DOMAIN_LINES + 1)
        if len(lines) > MAX_DOMAIN_LINES:
            remedy = "Keep the lines closest to the recordings, or give the text to `buzzasr train`."
            raise BuzzError(f"{', '.join(map(str, paths))}: over {MAX_DOMAIN_LINES:,} lines of text. {remedy}")
        includes_spaces = not self._lm or self._lm.includes_spaces
        return estimate_ngram_lm(lines, includes_spaces, _MAX_DOMAIN_NGRAMS, extra_characters=self._characters)

    def _split_phrases(self, line: str) -> Iterator[str]:
        for part in _PHRASE_SEPARATOR.split(line):
            phrase = self._style.convert_text(part, self._language)
            if SPOKEN_CHARACTER.search(phrase):
                yield _EDGE_PUNCTUATION.sub("", phrase)

    def _list_spellings(self, phrase: str) -> list[str]:
        """Return `phrase` as it is and as it begins a sentence, or else in lower case, if the alphabet allows it."""
        spellings = [phrase, phrase[0].title() + phrase[1:]] if self._style.cased else [phrase]
        if not self._alphabet.issuperset(phrase):
            spellings = [to_lowercase(phrase, self._language)]
        return [spelling for spelling in spellings if self._alphabet.issuperset(spelling)]

    def _describe_unknown_characters(self, phrase: str) -> str:
        unknown = dict.fromkeys(c for c in to_lowercase(phrase, self._language) if c not in self._alphabet)
        return f"{phrase!r} has characters outside the model's alphabet: {', '.join(map(describe_character, unknown))}."


def check_prompt_length(prompt: str, keywords: Sequence[str]) -> None:
    # A separator is counted for each keyword, which limits the number of empty ones.
    character_count = len(prompt) + sum(map(len, keywords)) + len(keywords)
    if character_count > MAX_PROMPT_CHARACTERS:
        raise BuzzError(
            f"The prompt and keywords have {character_count:,} characters. Shorten them to {MAX_PROMPT_CHARACTERS:,}."
        )


def _is_cased(characters: str, lm: NgramLM | None) -> bool:
    """The alphabet may have capitals from a few stray transcripts, so they are counted if the model has an LM."""
    if not lm:
        return characters != characters.lower()
    is_capital = [chr(code_point).isupper() for code_point in lm.alphabet.tolist()]
    capital_count = lm.counts[FIRST_CHARACTER_SYMBOL:][is_capital].sum()
    return bool(capital_count > 0.05 * lm.counts[BOUNDARY_SYMBOL])
