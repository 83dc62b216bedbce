"""Select the rows of splits: hold out a dev or test split from train, and subsample a split to its cap."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from buzzasr.audio import WINDOW_SECONDS, open_audio
from buzzasr.corpus.download import get_cache_directory
from buzzasr.corpus.options import ReadOptions
from buzzasr.corpus.types import Problem, Utterance
from buzzasr.errors import BuzzError
from buzzasr.text.normalization import compute_sentence_key

DEV_SHARE = 0.1
PAPER_CAPS: ReadOptions = {"max_common_voice_hours": 90, "max_hours": 100, "max_test": 2000}

_MAX_HELD_OUT_COUNT = 500
# The share of utterances that may be dropped to make both speakers and sentences disjoint.
_MAX_DROPPED_SHARE = 0.05
_PROBED_FILE_COUNT = 100
# The mean of Common Voice, for clips that are still in their archive.
_DEFAULT_CLIP_SECONDS = 5.0


@dataclass(frozen=True)
class HeldOutSplit:
    """A partition of the training rows into `train`, `held_out` and `dropped`."""

    name: str
    """The split that `held_out` becomes: dev or test."""
    train: list[Utterance]
    held_out: list[Utterance]
    dropped: list[Utterance]
    """Training sentences spoken by a held-out speaker."""
    disjoint_in: tuple[str, ...]
    """Those of "speakers" and "sentences" that `train` and `held_out` do not share."""

    @property
    def problems(self) -> list[Problem]:
        detail = f"a {self.name} speaker says a training sentence. Give a {self.name} split to choose it yourself."
        return [Problem(utterance.origin, f"between train and {self.name}", detail) for utterance in self.dropped]

    @property
    def description(self) -> str:
        method = f"with other {' and '.join(self.disjoint_in)} than train" if self.disjoint_in else "at random"
        return f"There is no {self.name} split, so {len(self.held_out)} utterances are held out, {method}."


def create_held_out_split(utterances: Sequence[Utterance], name: str = "dev", share: float = DEV_SHARE) -> HeldOutSplit:
    """Hold out about `share` of `utterances`, at most about 500, with disjoint speakers and sentences if possible.

    The result does not depend on a run's seed, so that runs on one corpus are comparable.
    """
    if len(utterances) < 2:
        raise BuzzError("One utterance cannot serve for both training and dev. Add more, or give a dev.jsonl.")
    target_count = max(1, min(_MAX_HELD_OUT_COUNT, round(share * len(utterances))))
    sentences = [compute_sentence_key(row.text, row.language) for row in utterances]
    speakers = [(row.source, row.speaker) if row.speaker else index for index, row in enumerate(utterances)]
    has_speakers = all(row.speaker for row in utterances)

    def partition_rows(indices: set[int], dropped_indices: set[int], *disjoint_in: str) -> HeldOutSplit:
        return HeldOutSplit(
            name=name,
            train=[row for index, row in enumerate(utterances) if index not in indices],
            held_out=[utterances[index] for index in sorted(indices - dropped_indices)],
            dropped=[utterances[index] for index in sorted(dropped_indices)],
            disjoint_in=disjoint_in,
        )

    if indices := _sample_groups(_find_connected_components(speakers, sentences), target_count):
        disjoint_in = ("speakers", "sentences") if has_speakers else ("sentences",)
        return partition_rows(indices, set(), *disjoint_in)
    speaker_indices = _sample_groups(speakers, target_count) if has_speakers else set()
    train_sentences = {sentence for index, sentence in enumerate(sentences) if index not in speaker_indices}
    leaked_indices = {index for index in speaker_indices if sentences[index] in train_sentences}
    has_enough_rows = len(speaker_indices - leaked_indices) >= target_count / 2
    if has_enough_rows and len(leaked_indices) <= _MAX_DROPPED_SHARE * len(utterances):
        return partition_rows(speaker_indices, leaked_indices, "speakers", "sentences")
    if indices := _sample_groups(sentences, target_count):
        return partition_rows(indices, set(), "sentences")
    if speaker_indices:
        return partition_rows(speaker_indices, set(), "speakers")
    return partition_rows(_sample_groups(range(len(utterances)), target_count), set())


def _sample_groups(group_keys: Sequence[Hashable], target_count: int) -> set[int]:
    """Return the indices of whole groups with about `target_count` rows in all, or none if the groups are too large."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(group_keys):
        indices_by_key[key].append(index)
    groups = list(indices_by_key.values())
    random.Random(0).shuffle(groups)
    max_count = min(2.5 * target_count, len(group_keys) - 1)
    selected: set[int] = set()
    for indices in groups:
        if len(selected) < target_count and len(selected) + len(indices) <= max_count:
            selected.update(indices)
    return selected if len(selected) >= target_count / 2 else set()


def _find_connected_components(speakers: Sequence[Hashable], sentences: Sequence[str]) -> list[Hashable]:
    """Return each row's component in the bipartite graph of speakers and sentences, by union-find."""
    parents: dict[Hashable, Hashable] = {}

    def find_root(node: Hashable) -> Hashable:
        while parents.setdefault(node, node) != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for speaker, sentence in zip(speakers, sentences, strict=True):
        parents[find_root(sentence)] = find_root(speaker)
    return [find_root(speaker) for speaker in speakers]


def sample_indices(sizes: Sequence[float], max_total: float, seed: int) -> list[int]:
    """Return the sorted indices of a random sample whose `sizes` sum to at most `max_total`."""
    indices = list(range(len(sizes)))
    random.Random(seed).shuffle(indices)
    totals = accumulate(sizes[index] for index in indices)
    return sorted(index for index, total in zip(indices, totals, strict=True) if total <= max_total)


def sample_hours(utterances: list[Utterance], max_hours: float, seed: int) -> list[Utterance]:
    """Return a random sample of `utterances`, in their order, that lasts at most `max_hours`."""
    max_seconds = 3600 * max_hours
    if sum(utterance.duration or WINDOW_SECONDS for utterance in utterances) <= max_seconds:
        return utterances
    return [utterances[index] for index in sample_indices(estimate_durations(utterances), max_seconds, seed)]


def estimate_durations(utterances: Sequence[Utterance]) -> list[float]:
    """Return each utterance's stated duration in seconds, or else the estimated mean of its source."""
    untimed_paths = defaultdict(list)
    for utterance in utterances:
        if utterance.duration is None:
            untimed_paths[utterance.source].append(utterance.audio)
    means = {source: estimate_mean_duration(paths) for source, paths in untimed_paths.items()}
    return [means[row.source] if row.duration is None else row.duration for row in utterances]


def estimate_mean_duration(paths: Sequence[Path]) -> float:
    """Return the mean duration in seconds, from the headers of up to 100 of `paths`."""
    # The set of extracted files changes between commands, and the sample must not depend on it.
    if not paths or paths[0].is_relative_to(get_cache_directory()):
        return _DEFAULT_CLIP_SECONDS
    probed_paths = paths[:: 1 + len(paths) // _PROBED_FILE_COUNT]
    durations = [seconds for seconds in map(probe_duration, probed_paths) if seconds is not None]
    return fmean(durations or [0]) or _DEFAULT_CLIP_SECONDS


def probe_duration(path: Path) -> float | None:
    """Return the duration in seconds that the header of `path` states, or None if it cannot be opened."""
    with suppress(BuzzError), open_audio(path) as track:
        return track.stated_seconds
    return None
