"""Corpus statistics that need no model: speaking rates, clip durations, rare characters and look-alikes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from buzzasr.audio import WINDOW_SECONDS
from buzzasr.corpus.spelling import LOOK_ALIKE_GROUPS
from buzzasr.corpus.types import Problem, Utterance
from buzzasr.corpus.validation import MeasuredUtterance

LONGER_THAN_TRAIN = "clips longer than train's"

_MIN_ROW_COUNT = 8
_MIN_Z_SCORE = 3
# Of the log rate. Read speech has 0.2 to 0.3; without a floor, synthetic speech would be full of outliers.
_MIN_STANDARD_DEVIATION = 0.1
_MAD_TO_STANDARD_DEVIATION = 1.4826
# A held-out clip is long at this multiple of train's 95th percentile, and a split at this share of long clips.
_LONG_CLIP_RATIO = 1.5
_LONG_CLIP_SHARE = 0.2

# A character is rare below the larger of this count and this share of all characters.
_RARE_COUNT = 5
_RARE_SHARE = 1e-5


@dataclass(frozen=True)
class RowAudio:
    """A row, with all that is needed to play it."""

    origin: str
    audio_filepath: str
    offset: float | None
    text: str
    seconds: float
    channel: int | None
    language: str

    @classmethod
    def from_utterance(cls, utterance: Utterance, seconds: float) -> RowAudio:
        return RowAudio(
            origin=utterance.origin,
            audio_filepath=str(utterance.audio),
            offset=utterance.offset,
            text=utterance.text,
            seconds=round(seconds, 3),
            channel=utterance.channel,
            language=utterance.language,
        )


@dataclass(frozen=True)
class RateOutlier(RowAudio):
    characters_per_second: float
    median_characters_per_second: float
    """Of all rows in its language."""
    z_score: float
    """Of the log rate, by the median and the median absolute deviation. Above 0, the text is too long for the audio."""

    def describe(self) -> str:
        return (
            f"{'much' if self.z_score > 0 else 'little'} text for {self.seconds:.1f} s "
            f"({self.characters_per_second:.1f} characters a second; "
            f"the median is {self.median_characters_per_second:.1f})"
        )


def find_rate_outliers(rows: Iterable[MeasuredUtterance]) -> list[RateOutlier]:
    """Return the rows whose speaking rate is far from their language's median, the farthest first."""
    rows_by_language = defaultdict[str, list[MeasuredUtterance]](list)
    for utterance, seconds in rows:
        if utterance.text and not utterance.fault:
            rows_by_language[utterance.language].append((utterance, seconds))
    outliers = [outlier for language_rows in rows_by_language.values() for outlier in _find_outliers(language_rows)]
    return sorted(outliers, key=lambda outlier: -abs(outlier.z_score))


def _find_outliers(rows: Sequence[MeasuredUtterance]) -> Iterator[RateOutlier]:
    if len(rows) < _MIN_ROW_COUNT:
        return
    rates = np.array([len(utterance.text) / seconds for utterance, seconds in rows])
    median_rate = float(np.median(rates))
    log_ratios = np.log(rates / median_rate)
    standard_deviation = _MAD_TO_STANDARD_DEVIATION * float(np.median(np.abs(log_ratios)))
    z_scores = log_ratios / max(standard_deviation, _MIN_STANDARD_DEVIATION)
    for index in np.flatnonzero(np.abs(z_scores) > _MIN_Z_SCORE).tolist():
        yield RateOutlier(
            **vars(RowAudio.from_utterance(*rows[index])),
            characters_per_second=round(float(rates[index]), 2),
            median_characters_per_second=round(median_rate, 2),
            z_score=round(float(z_scores[index]), 2),
        )


def compare_durations(splits: Mapping[str, Sequence[MeasuredUtterance]]) -> Iterator[Problem]:
    """Yield a problem for each held-out split that has many clips far longer than nearly all of train's."""
    if not splits["train"]:
        return
    train_seconds = float(np.percentile([seconds for _, seconds in splits["train"]], 95))
    threshold = _LONG_CLIP_RATIO * train_seconds
    for split in ("dev", "test"):
        long_count = sum(seconds > threshold for _, seconds in splits[split])
        if long_count and long_count >= _LONG_CLIP_SHARE * len(splits[split]):
            detail = (
                f"{long_count:,} of its {len(splits[split]):,} clips are over {threshold:.1f} s long, and 95% of "
                f"train's are at most {train_seconds:.1f} s. A model does worse on lengths that it was not trained "
                "on. Add longer clips to train, or segment all splits alike."
            )
            yield Problem(split, LONGER_THAN_TRAIN, detail, left_out=False)


def count_durations(seconds: Sequence[float]) -> list[int]:
    """Return the number of clips in each bin of 1 s up to `WINDOW_SECONDS`, and then the number of longer ones."""
    indices = np.clip(np.ceil(seconds).astype(int) - 1, 0, WINDOW_SECONDS)
    counts: list[int] = np.bincount(indices, minlength=WINDOW_SECONDS + 1).tolist()
    return counts


@dataclass(frozen=True)
class CharacterUsage:
    """The frequency of one character in the transcripts."""

    character: str
    count: int
    """In all splits."""
    train_count: int
    origin: str
    """Of the first row that has it."""


def find_rare_characters(
    splits: Mapping[str, list[Utterance]], alphabets: Mapping[str, Mapping[str, int]]
) -> list[CharacterUsage]:
    """Return the characters that train lacks or rarely has in either case, the rarest first.

    `alphabets` has the character counts of each split. If train is empty, all splits count.
    """
    total_counts = sum(map(Counter, alphabets.values()), Counter[str]())
    caseless_counts: Counter[str] = Counter()
    for character, count in (alphabets["train"] or total_counts).items():
        caseless_counts[character.lower()] += count
    threshold = max(_RARE_COUNT, _RARE_SHARE * caseless_counts.total())
    pending = {character for character in total_counts if caseless_counts[character.lower()] < threshold} - {" "}
    usages = []
    for utterance in (utterance for utterances in splits.values() for utterance in utterances):
        if not pending:
            break
        for character in pending.intersection(utterance.text):
            pending.remove(character)
            train_count = alphabets["train"].get(character, 0)
            usages.append(CharacterUsage(character, total_counts[character], train_count, utterance.origin))
    return sorted(usages, key=lambda usage: (usage.train_count, usage.count, usage.character))


def find_look_alikes(
    splits: Mapping[str, list[Utterance]], alphabets: Mapping[str, Mapping[str, int]]
) -> list[list[CharacterUsage]]:
    """Return each group of look-alikes of which the transcripts use several, with its most frequent variant first."""
    caseless_alphabet = {character.lower() for alphabet in alphabets.values() for character in alphabet}
    groups = []
    for group in LOOK_ALIKE_GROUPS:
        candidates = [variant for variant in group if caseless_alphabet.issuperset(variant)]
        if len(candidates) < 2:
            continue
        usages = [usage for variant in candidates if (usage := _measure_usage(variant, splits))]
        if len(usages) > 1:
            groups.append(sorted(usages, key=lambda usage: -usage.count))
    return groups


def _measure_usage(variant: str, splits: Mapping[str, list[Utterance]]) -> CharacterUsage | None:
    """Count `variant`, which may be a sequence of characters, in both cases."""
    counts: Counter[str] = Counter()
    origin = None
    for spelling in dict.fromkeys([variant, variant.upper()]):
        for split, utterances in splits.items():
            matching = [utterance for utterance in utterances if spelling in utterance.text]
            counts[split] += sum(utterance.text.count(spelling) for utterance in matching)
            if matching and not origin:
                origin = matching[0].origin
    return CharacterUsage(variant, counts.total(), counts["train"], origin) if origin else None
