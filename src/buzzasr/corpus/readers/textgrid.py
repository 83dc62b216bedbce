"""Praat TextGrids in the long, short and chronological text forms.

Like Praat, this reads the numbers and quoted strings in order, and ignores the labels and comments between them.
"""

import codecs
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from buzzasr.corpus.readers.base import AnnotationFile, Interval
from buzzasr.errors import BuzzError

_TOKEN = re.compile(r'"(?P<string>(?:[^"]++|"")*+)"|!.*|(?P<number>[-+]?\.?\d\S*)|=|\[[^\]\n]{0,20}\]|[^\s=]+')
_CHRONOLOGICAL = "Praat chronological TextGrid text file"
_REMEDY = 'Open it in Praat, and choose "Save as text file".'

# Praat's backslash trigraphs, such as \ng for ŋ, as its command "Convert to Unicode" reads them (version 6.3).
# Each entry is the two characters after the backslash, followed by the symbol.
_ENTRIES = (
    "!d¡ \"l“ \"p″ \"r” '1ˈ '2ˌ '^\u0301 'a' 'p′ +-± +v\u031f --– ->→ -^\u0304 -h\u00ad -m− -v\u0320 ..⋯ .3∴ "
    ".c· .fˑ /d∕ 0^\u030a 0v\u0325 3v\u0339 9+\u05e2 9-ʢ 9eʕ :-÷ :^\u0308 :fː :v\u0324 <-← <<« <=⇐ <>↔ <_≤ =/≠ "
    "=3≡ =>⇒ =~≅ >>» >_≥ ?+\u05d0 ?-ʡ ?d¿ ?gʔ A\"Ä A'Á A;Ą A^Â A`À AeÆ AlΑ AoÅ At∀ A~Ã B+\u05d1 BeΒ C%\u05e5 "
    "C'Ć C+\u05e6 C,Ç C<Č CiΧ D+\u05d3 D-Đ D<Ď DeΔ Dv\u033b E\"Ë E'É E;Ę E<Ě E^Ê E`È EpΕ Er∃ EtΗ FIﬁ FLﬂ FiΦ "
    "G+\u05d2 G<Ǧ G^ʛ GaΓ H+\u05d4 I\"Ï I'Í I^Î I`Ì IoΙ J+\u05d9 K%\u05da K+\u05db KaΚ L+\u05dc L/Ł LaΛ Lp£ "
    "M%\u05dd M+\u05de MuΜ N%\u05df N'Ń N+\u05e0 N<Ň N^\u0306 NuΝ Nv\u032a N~Ñ O\"Ö O'Ó O.ʘ O/Ø O:Ő O^Ô O`Ò "
    "Oeɶ OmΩ OnΟ O|∅ O~Õ P%\u05e3 P+\u05e4 PiΠ PsΨ Q+\u05e7 R+\u05e8 R<Ř RoΡ S'Ś S+\u05e1 S<Š SS§ SiΣ T(\u0318 "
    "T)\u0319 T+\u05ea T<Ť TM™ T^\u031d TaΤ TeΘ ThÞ Tt⊥ Tv\u031e U\"Ü U'Ú U:Ű U^Û U`Ù UoŮ UpΥ Uv\u033a "
    "V+\u05d5 Vr√ W+\u05e9 X+\u05d7 XiΞ Y\"Ÿ Y'Ý Y+\u05d8 Y=¥ Z!Ż Z'Ź Z+\u05d6 Z<Ž ZeΖ [f[ ]f] ^#⇑ ^9ˁ ^?ˀ ^Gᶭ "
    "^Hʱ ^Mᵚ ^Nᵑ ^Yᶣ ^^\u0302 ^fᶠ ^gˠ ^hʰ ^jʲ ^lˡ ^mᵐ ^nⁿ ^sˢ ^wʷ ^xˣ ^yʸ ^|↑ _#⇓ _u‿ _|↓ `^\u0300 a\"ä a'á "
    "a;ą a^â a_ª a`à abɒ aeæ alα an∧ aoå apʼ asɑ atɐ ayɒ a~ã b^ɓ bcʙ beβ bfβ bs\\ bu• c'ć c,ç c/¢ c<č c=⊂ "
    'cE\u05b5 ccɕ cfχ ciχ cl♣ cn\u031a co© ctɔ cu¤ cv\u031c d-đ d.ɖ d<ď d^ɗ dd∂ deδ dg° dhð di♦ dq\u05bc e"ë '
    "e'é e-ɘ e;ę e<ě e=∈ e^ê e`è efɛ epε eq⇔ erɜ etη eu€ f.ɽ f2ϕ f5❀ fdƒ ffɸ fhɾ fiφ g<ǧ g^ɠ gaγ gcɢ gfɣ gsɡ "
    "h-ħ hI\u05b4 hO\u05b9 h^ɦ hcʜ he♥ hjɧ hr˞ hsʊ htɥ i\"ï i'í i-ɨ i^î i`ì icɪ idɿ in∫ ioι irʅ j-ɟ j^ʄ jcʝ "
    "kaκ kbɞ l-ɬ l.ɭ l/ł laλ lcʟ li\u0361 lzɮ l~ɫ mjɱ mlɰ mtɯ muμ n'ń n.ɳ n<ň ncɴ ngŋ ni∩ njɲ no¬ nuν nv\u032f "
    "n~ñ o\"ö o'ó o+⊕ o-ɵ o/ø o2ϖ o:ő o^ô o_º o`ò oc∝ oeœ omω onο oo∞ or∨ ox⊗ o~õ pA\u05b7 pf☞ piπ psψ "
    "qA\u05b8 qU\u05bb r.ɻ r<ř rcʀ re® rhɤ riʁ rlɺ roρ rtɹ s'ś s.ʂ s2ς s<š sE\u05b6 sU\ufb35 shʃ siσ sp♠ srɚ "
    "ssß su∑ swə t.ʈ t2ϑ t<ť tSʧ taτ teθ tfθ thþ tm™ tsʦ u\"ü u'ú u-ʉ u:ű u^û u`ù un_ uoů upυ uu∪ vO\ufb4b "
    "v^\u030c vsʋ vtʌ wtʍ x^\u033d xiξ xx× y\"ÿ y'ý ycʏ ytʎ z!ż z'ź z.ʐ z<ž zcʑ zeζ zhʒ |-ǂ |1ǀ |2ǁ |f| "
    "|v\u0329 ||¶ ~<\u0334 ~^\u0303 ~v\u0330 ~~≈ "
)
_SYMBOLS = {
    # A character followed by a space stands for itself, which is how Praat escapes its style characters.
    **{f"{chr(code)} ": chr(code) for code in range(ord("!"), ord("~") + 1) if chr(code) != "\\"},
    "' ": "’",
    "` ": "‘",
    **{entry[:2]: entry[2:] for entry in _ENTRIES.split()},
}
_TRIGRAPH = re.compile(rf"\\({'|'.join(map(re.escape, _SYMBOLS))})")


def read_textgrid(path: Path) -> AnnotationFile:
    """Return the interval tiers. A repeated tier name gets the suffix _2, _3 and so on."""
    tokens = _Tokens(path, _read_text(path))
    file_type = tokens.read_string("the file type")
    is_chronological = file_type == _CHRONOLOGICAL
    is_text_file = file_type.startswith("ooTextFile") and tokens.read_string("the class") == "TextGrid"
    if not is_chronological and not is_text_file:
        raise BuzzError(f"{path} is not a TextGrid. {_REMEDY}")
    tokens.read_span()
    tier_count = tokens.read_count("the number of tiers") if tokens.has_next() else 0
    tiers: list[tuple[str, bool, list[Interval]]] = []
    for _ in range(tier_count):
        tier_class = tokens.read_string("a tier's class")
        if tier_class not in ("IntervalTier", "TextTier"):
            raise tokens.create_error(f"the tier class {tier_class[:40]!r} is unknown")
        is_interval_tier = tier_class == "IntervalTier"
        name = decode_trigraphs(tokens.read_string("a tier's name"))
        tokens.read_span()
        item_count = 0 if is_chronological else tokens.read_count("the size of a tier")
        tiers.append((name, is_interval_tier, [_read_item(tokens, is_interval_tier) for _ in range(item_count)]))
    while is_chronological and tokens.has_next():
        tier_number = tokens.read_count("a tier number")
        if not 1 <= tier_number <= len(tiers):
            raise tokens.create_error(f"there is no tier {tier_number}")
        _, is_interval_tier, items = tiers[tier_number - 1]
        items.append(_read_item(tokens, is_interval_tier))
    if tokens.has_next():
        raise tokens.create_error("more intervals or tiers follow than its `size` lines state")

    interval_tiers: dict[str, list[Interval]] = {}
    for name, is_interval_tier, items in tiers:
        if is_interval_tier:
            candidates = chain([name], (f"{name}_{number}" for number in count(2)))
            interval_tiers[next(candidate for candidate in candidates if candidate not in interval_tiers)] = items
    return AnnotationFile(interval_tiers)


def _read_item(tokens: _Tokens, is_interval_tier: bool) -> Interval:
    start = tokens.read_number("a time")
    end = tokens.read_number("an end time") if is_interval_tier else start
    return Interval(start, end, decode_trigraphs(tokens.read_string("a text in double quotes")))


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BuzzError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    if content.startswith(b"ooBinaryFile"):
        raise BuzzError(f"{path} is a binary TextGrid. {_REMEDY}")
    # By default, Praat saves any text that is not ASCII as UTF-16.
    is_utf16 = content.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise BuzzError(f"{path}, line {line_number}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error


class _Tokens:
    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._text = text
        self._matches: Iterator[re.Match[str]] = (match for match in _TOKEN.finditer(text) if match.lastgroup)
        self._next = next(self._matches, None)
        self._offset = 0

    def has_next(self) -> bool:
        return self._next is not None

    def read_string(self, description: str) -> str:
        value = self._read_token("string", description)
        if self._text[self._offset : self._offset + 1].strip():
            raise self.create_error('a double quote inside a text must be doubled ("")')
        return value.replace('""', '"')

    def read_number(self, description: str) -> float:
        value = self._read_token("number", description)
        with suppress(ValueError):
            if math.isfinite(number := float(value)):
                return number
        raise self.create_error(f"{description} is {value[:40]!r}, not a number such as 2.5")

    def read_count(self, description: str) -> int:
        number = self.read_number(description)
        if number < 0 or not number.is_integer():
            raise self.create_error(f"{description} is {number:g}, not a whole number")
        return int(number)

    def read_span(self) -> tuple[float, float]:
        return self.read_number("xmin"), self.read_number("xmax")

    def create_error(self, cause: str) -> BuzzError:
        line_number = self._text.count("\n", 0, self._offset) + 1
        return BuzzError(f"{self._path}, line {line_number}: {cause}. Correct it, or save it again from Praat.")

    def _read_token(self, kind: str, description: str) -> str:
        match = self._next
        if match is None:
            raise self.create_error(f"the file ends where {description} is expected")
        self._offset = match.end()
        if match.lastgroup != kind:
            raise self.create_error(f"{description} is expected, not {match[0][:40]!r}")
        self._next = next(self._matches, None)
        return match[kind]


def decode_trigraphs(text: str) -> str:
    """Replace each trigraph by its symbol. Any other backslash stays, as it does in Praat."""
    return _TRIGRAPH.sub(lambda match: _SYMBOLS[match[1]], text)
