"""Classify an annotation mark as speech or as a label: by its form, by user patterns, and by corpus statistics."""

import enum
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import regex

from buzzasr.corpus.options import ReadOptions, list_patterns
from buzzasr.corpus.types import Fault
from buzzasr.text.normalization import SPOKEN_CHARACTER, normalize_whitespace, split_words
from buzzasr.text.scripts import ScriptShare, find_main_scripts

PAUSE_CODES = frozenset({"sil", "sp", "spn", "pau"})
"""What forced aligners write for a pause or a noise. Each is also a word in some language."""

PAUSE_LABELS = PAUSE_CODES | {"silence", "silent", "pause", "noise", "nsn", "h#", "ssil", "dummy"}
"""Labels that fill a whole interval of a tier."""

UNCLEAR = regex.compile(
    r"\b(?:xxx+|XXX+(?= *(?:$|\p{P}| [^X])))\b|(?<!\S)(?:\?{3,}|[*#]{3,}(?![\w*#]))|\[ __ \]|\(\(\s*\)\)|"
    r"[\[<{(]\s*(?i:unk|oov|\?+|x{2,}|foreign(?: language)?|cross-?talk|speak(?:s|ing) in [\w ]{1,30}|"
    r"(?:unintelligible|inintelligible|ininteligible|inaudible|unclear|indistinct|incomprehensible|incompréhensible|"
    r"inaudível|unverständlich|неразборчиво|нрзб\.?)(?: speech)?[ \d:.]*)\s*[\]>})]"
)
"""Marks that stand for words which were spoken but not transcribed. YouTube censors a word as `[ __ ]`."""

_ENGLISH_EVENTS = (
    "applau(?:se|d) bark beep breathe? chuckle clap(?:p)? cheer click cough cry cries exhale gasp giggle groan grunt "
    "hiccup humm inhale knock laugh laughter lipsmack music noise nonspeech pause scream scoff sigh silence slam(?:m)? "
    "smack sneeze sniff sniffle snort sob(?:b)? static throat whisper whistle yawn"
)
_OTHER_EVENTS = (
    "sil sp spn nsn eps usb nib fil spk "
    # Spanish and Portuguese
    "aplausos barulho música pausa respiración risa risada risadas risas risos ríe ruido ruído silencio silêncio "
    "suspiro tos tosse "
    # French and Italian
    "applaudissements applausi bruit bruits musica musique respiration rire rires risata risate rumore soupir toux "
    # German and Dutch
    "applaus gelach gelächter geräusch husten hustet lachen lacht musik muziek räuspern seufzt "
    # Slavic
    "hudba muzyka potlesk smích śmiech аплодисменты вздох кашель музыка пауза смеется смеётся смех шум "
    # Indonesian, Turkish and Swahili
    "alkış kicheko makofi müzik muziki tertawa "
    # Arabic and Hindi
    "تصفيق ضحك موسيقى संगीत हंसी हँसी "
    # Chinese, Japanese and Korean
    "咳 咳嗽 噪音 拍手 掌声 掌聲 笑 笑い 笑声 笑聲 音乐 音楽 音樂 박수 웃음 음악"
)
# These occur in labels, but make no label on their own.
_MODIFIERS = (
    "all audience baby background both clear continue crowd deep dog door heavily in lip long loud loudly no non out "
    "phone play quietly short softly speaker speech spoken vocal vocalized"
)
_EVENT = regex.compile("|".join(f"{stem.removesuffix('e')}(?:e|e?s|ed|ing)?" for stem in _ENGLISH_EVENTS.split()))
_OTHER_EVENT_WORDS = frozenset(_OTHER_EVENTS.split())
_MODIFIER = regex.compile(rf"(?:{'|'.join(_MODIFIERS.split())})(?:s|ing)?|\d+")
# A pause length, a self-closing tag, a tag with attributes, or a label with no event word.
_LABEL_FORM = regex.compile(
    r"\d*[.,]\d+ ?(?:s|sec)?|p:?|/?s|/\w+|[\w -]+/|\w+ \w+=\".*|lang:\w+|(?:no|non)[ _-]speech|phone ring(?:s|ing)|"
    # The tags of IARPA Babel and GigaSpeech.
    r"hes|int|sta|dtmf|overlap|v-noise|(?:fe)?male-to-(?:fe)?male|(?-i:COMMA|PERIOD|QUESTIONMARK|EXCLAMATIONPOINT)",
    regex.I,
)
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")

BRACKETED = regex.compile(
    r"<<(?P<content>[^<>]*)>>|\(\((?P<content>[^()]*)\)\)|<(?P<content>[^<>]*)>|＜(?P<content>[^＜＞]*)＞|"
    r"\[(?P<content>[^\[\]]*)\]|［(?P<content>[^［］]*)］|\{(?P<content>[^{}]*)\}"
)
"""Brackets that ordinary prose does not use."""

PARENTHESISED = regex.compile(
    r"\((?P<content>[^()]*)\)|（(?P<content>[^（）]*)）|【(?P<content>[^【】]*)】|(?<!\S)\*(?P<content>[^*]+)\*(?!\w)"
)
"""Brackets that are also ordinary punctuation."""

ANGLE_BRACKETS = ("<", "＜")

_MIN_RECURRENCE = 3
_MAX_LABEL_WORDS = 2
# Pauses that alternate with speech are about half of a tier's intervals.
_MIN_GAP_SHARE = 0.4
_MAX_GAP_SHARE = 0.7
_MIN_WORD_LEVEL_PAUSE_SHARE = 0.05


class MarkKind(enum.Enum):
    SPEECH = enum.auto()
    LABEL = enum.auto()
    AMBIGUOUS = enum.auto()


class MarkPatterns:
    """The patterns of --spoken-mark and --drop-mark. Only `*` is a wildcard, since marks contain `[` and `?`."""

    def __init__(self, options: ReadOptions) -> None:
        self._kinds: dict[str, MarkKind] = {}
        self._wildcards: list[tuple[regex.Pattern[str], MarkKind]] = []
        patterns_by_kind = {
            MarkKind.SPEECH: options.get("spoken_mark", ()),
            MarkKind.LABEL: options.get("drop_mark", ()),
        }
        for kind, patterns in patterns_by_kind.items():
            for pattern in list_patterns(patterns):
                folded_pattern = normalize_whitespace(pattern).casefold()
                self._kinds[folded_pattern] = kind
                if "*" in folded_pattern:
                    expression = ".*".join(map(regex.escape, folded_pattern.split("*")))
                    self._wildcards.append((regex.compile(expression), kind))

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def get_exact_kind(self, mark: str) -> MarkKind | None:
        return self._kinds.get(mark.casefold())

    def get_kind(self, mark: str) -> MarkKind | None:
        matches = (kind for expression, kind in self._wildcards if expression.fullmatch(mark.casefold()))
        return self.get_exact_kind(mark) or next(matches, None)


def list_words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _is_event_word(word: str) -> bool:
    return word in _OTHER_EVENT_WORDS or bool(_EVENT.fullmatch(word))


def has_event_word(content: str) -> bool:
    return any(map(_is_event_word, list_words(content)))


def is_known_label(content: str) -> bool:
    """Return whether `content`, the inside of a pair of brackets, is a usual label for something that is not speech."""
    if not SPOKEN_CHARACTER.search(content) or _LABEL_FORM.fullmatch(content.strip()):
        return True
    words = list_words(content)
    other_words = [word for word in words if not _is_event_word(word)]
    return len(other_words) < len(words) and all(_MODIFIER.fullmatch(word) for word in other_words)


def describe_ambiguity(mark: str) -> Fault:
    """Return the fault of an utterance that contains `mark`."""
    remedy = "Give --spoken-mark or --drop-mark with that text; * is a wildcard."
    return "ambiguous mark", f"{mark} could be spoken words or a label. {remedy}"


class MarkUsage:
    """Statistics of the transcripts of one corpus. Each is computed when a mark first needs it."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = texts

    def has_corpus_words(self, mark: str, content: str) -> bool:
        """Return whether each word of `content` occurs outside brackets at least as often as `mark` occurs."""
        mark_count = max(1, self._mark_counts[mark.casefold()])
        words = _split_content(content)
        return bool(words) and all(self._word_counts[word] >= mark_count for word in words)

    def is_recurrent(self, mark: str) -> bool:
        return self._mark_counts[mark.casefold()] >= _MIN_RECURRENCE

    def classify_single_word(self, text: str, is_adjacent: bool) -> MarkKind:
        """Return whether `text`, which fills an interval, labels a pause. `is_adjacent` if it touches another."""
        word = text.casefold()
        whole_count = self._text_counts[word]
        share = whole_count / len(self._texts)
        is_recurrent = whole_count >= _MIN_RECURRENCE
        fills_gaps = is_adjacent and is_recurrent and _MIN_GAP_SHARE <= share <= _MAX_GAP_SHARE
        if word not in PAUSE_LABELS and not fills_gaps:
            return MarkKind.SPEECH
        inner_count = self._word_counts[word] - whole_count
        if inner_count >= whole_count and not self.has_inline_pause_codes:
            return MarkKind.SPEECH
        if word not in PAUSE_LABELS:
            return MarkKind.LABEL if is_known_label(word) else MarkKind.AMBIGUOUS
        # Where each interval is one word, no word can occur among others.
        if self._is_word_level and share < _MIN_WORD_LEVEL_PAUSE_SHARE and not (is_recurrent and word in PAUSE_CODES):
            return MarkKind.AMBIGUOUS if word in PAUSE_CODES else MarkKind.SPEECH
        return MarkKind.LABEL if is_adjacent or is_recurrent else MarkKind.AMBIGUOUS

    def classify_angle_brackets(self, mark: str, content: str) -> MarkKind:
        """Classify `mark`. Angle brackets hold loanwords and fillers in fieldwork, and noises in Kaldi recipes."""
        if is_known_label(content):
            # Double brackets hold words of a contact language, which can have the form of a label.
            may_be_word = (mark.startswith("<<") and has_event_word(content)) or self.has_corpus_words(mark, content)
            is_also_word = may_be_word and self._has_speech_in_angle_brackets
            return MarkKind.AMBIGUOUS if is_also_word else MarkKind.LABEL
        if mark.startswith("<<") or self._has_attested_word(content):
            return MarkKind.SPEECH
        label_evidence = [
            has_event_word(content) and len(list_words(content)) <= _MAX_LABEL_WORDS,
            content.isupper() and len(content) > 1 and not self.is_upper_case,
        ]
        if not self._has_speech_in_angle_brackets:
            label_evidence += [self.is_recurrent(mark), self._is_foreign_ascii(content)]
        return {0: MarkKind.SPEECH, 1: MarkKind.AMBIGUOUS}.get(label_evidence.count(True), MarkKind.LABEL)

    @cached_property
    def is_upper_case(self) -> bool:
        return 2 * sum(text.isupper() for text in self._unbracketed_texts) > sum(map(bool, self._unbracketed_texts))

    @cached_property
    def is_mostly_bracketed(self) -> bool:
        """Whether brackets enclose most transcripts whole, as they do phonetic ones."""
        matches = filter(None, map(BRACKETED.fullmatch, set(self._texts)))
        count = sum(not is_known_label(match["content"]) for match in matches)
        return count >= _MIN_RECURRENCE and 2 * count > len(set(self._texts))

    @cached_property
    def has_inline_pause_codes(self) -> bool:
        """Whether most transcripts start and end with a code such as `sil`, as a forced aligner's do."""
        token_lists = [tokens for text in self._texts if len(tokens := text.casefold().split()) > 2]
        count = sum(tokens[0] in PAUSE_CODES and tokens[-1] in PAUSE_CODES for tokens in token_lists)
        return count > 1 and 2 * count > len(token_lists)

    def _has_attested_word(self, content: str) -> bool:
        return any(self._word_counts[word] for word in _split_content(content))

    def _is_foreign_ascii(self, content: str) -> bool:
        """Return whether `content` is ASCII in a non-Latin corpus. Words in a third script are code-switching."""
        has_ascii_letters = content.isascii() and any(map(str.isalpha, content))
        return bool(has_ascii_letters and self._script_share and not self._script_share(content))

    @cached_property
    def _has_speech_in_angle_brackets(self) -> bool:
        single_use_count = 0
        for mark, count in self._mark_counts.items():
            match = BRACKETED.fullmatch(mark)
            if match and mark.startswith(ANGLE_BRACKETS) and not is_known_label(content := match["content"]):
                is_phrase = " " in content.strip() and not has_event_word(content)
                if is_phrase or self._has_attested_word(content):
                    return True
                if count == 1 and not has_event_word(content):
                    single_use_count += 1
        # Labels are a closed set, so few of them occur only once.
        return single_use_count >= _MIN_RECURRENCE

    @cached_property
    def _is_word_level(self) -> bool:
        return all(len(split_words(text)) <= 1 for text in self._unbracketed_texts)

    @cached_property
    def _unbracketed_texts(self) -> list[str]:
        return [PARENTHESISED.sub(" ", BRACKETED.sub(" ", text)).strip() for text in self._texts]

    @cached_property
    def _word_counts(self) -> Counter[str]:
        return Counter(word for text in self._unbracketed_texts for word in _split_content(text))

    @cached_property
    def _text_counts(self) -> Counter[str]:
        return Counter(text.casefold() for text in self._texts)

    @cached_property
    def _mark_counts(self) -> Counter[str]:
        patterns = (BRACKETED, PARENTHESISED)
        matches = (match for text in self._texts for pattern in patterns for match in pattern.finditer(text))
        return Counter(match[0].casefold() for match in matches)

    @cached_property
    def _script_share(self) -> ScriptShare | None:
        scripts = find_main_scripts(self._unbracketed_texts)
        return ScriptShare(scripts) if scripts else None


def _split_content(text: str) -> list[str]:
    return split_words(" ".join(list_words(text)))
