"""Detect the scripts of a text, and format single characters for display."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

import regex
from fontTools.unicodedata import script as get_script

_UNSPACED_SCRIPTS = "Hani Hira Kana Yiii Thai Laoo Khmr Mymr Tibt Java Bali Lana Talu"
# Scripts that put no spaces between words, and the kana length mark, as the inside of a character class.
UNSPACED = "".join(rf"\p{{sc={script}}}" for script in _UNSPACED_SCRIPTS.split()) + "ー"
# Unicode classes these as symbols (Sk), but orthographies use them as letters: tone letters (˥), and marks of length,
# tone and articulation (꞉ ꞊ ˗ ˞). The gap is U+02DA to U+02DD, which are typed for a degree sign or a quotation mark.
# This too is the inside of a character class.
MODIFIER_SYMBOLS = r"\u02c2-\u02d9\u02de-\u02ff\u0888\ua700-\ua721\ua789\ua78a\uab5b\uab6a\uab6b"

_JAPANESE_SCRIPTS = frozenset({"Hani", "Hira", "Kana"})
_SHARED_SCRIPTS = ("Zyyy", "Zinh", "Zzzz")
_MAIN_SCRIPT_SHARE = 0.2
_SCRIPT_GROUPS = {
    "Sino-Japanese": "Hani Hira Kana Hang",
    "Brahmic": "Deva Beng Guru Gujr Orya Taml Telu Knda Mlym Sinh Thai Laoo Khmr Mymr Tibt",
    "Arabic": "Arab",
    "Cyrillic": "Cyrl",
    "Latin": "Latn",
}


def find_main_scripts(texts: Iterable[str]) -> frozenset[str]:
    """Return the ISO 15924 codes of the scripts that each cover at least 20% of the letters of `texts`."""
    letter_counts: Counter[str] = Counter()
    for character, count in Counter("".join(texts)).items():
        if (script := get_script(character)) not in _SHARED_SCRIPTS:
            letter_counts[script] += count
    min_count = _MAIN_SCRIPT_SHARE * letter_counts.total()
    scripts = frozenset(script for script, count in letter_counts.items() if count >= min_count)
    return scripts | _JAPANESE_SCRIPTS if scripts & {"Hira", "Kana"} else scripts


def get_script_group(texts: Iterable[str]) -> str:
    """Return the script group of `texts`, as defined in the paper's Table 5."""
    scripts = find_main_scripts(texts)
    return next((name for name, members in _SCRIPT_GROUPS.items() if scripts & set(members.split())), "Other")


def format_character(character: str) -> str:
    """Return a visible form: a dotted circle carries a combining mark, and an invisible character is its code point."""
    if not character[0].isprintable() or character.isspace():
        return format_code_points(character)
    return f"◌{character}" if unicodedata.category(character[0]).startswith("M") else character


def format_code_points(characters: str) -> str:
    return " ".join(f"U+{ord(character):04X}" for character in characters)


def describe_character(character: str) -> str:
    """Return the visible form with the code points, which tell look-alikes apart."""
    return " ".join(dict.fromkeys([format_character(character), format_code_points(character)]))


class ScriptShare:
    """The share of a line's letters and digits that are in the given scripts."""

    def __init__(self, scripts: frozenset[str]) -> None:
        character_class = "".join(rf"\p{{scx={script}}}" for script in sorted(scripts))
        # Modifier letters (ː) and superscript tone numbers (⁵) are used with any script.
        self._uncounted = regex.compile(r"[^\p{L}\p{M}\p{N}]+|[\u02b9-\u02ff\ua717-\ua71f⁰¹²³⁴-⁹]+")
        self._foreign = regex.compile(rf"[^{character_class}\p{{sc=Zinh}}]+")

    def __call__(self, line: str) -> float:
        counted = self._uncounted.sub("", line)
        return len(self._foreign.sub("", counted)) / max(1, len(counted))
