"""CTC beam search by token passing, with shallow fusion, vectorised over the tokens of many clips.

A token is a text with the label of its last frame, which is a character or the blank. Tokens with the same label and
the same state of the `FusionScorer` are recombined. The run time is that of about 80 NumPy calls for each frame, so
this module prefers array methods to the slower functions, and compound sort keys to several sorts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from buzzasr.decoding.fusion import HASH_MULTIPLIER, NO_BIAS, ContextBias, FusionScorer, TransitionCache
from buzzasr.decoding.lattice import Lattice
from buzzasr.decoding.types import BLANK, RescoringWeights
from buzzasr.lm.ngram import NgramLM
from buzzasr.utils.arrays import Floats, Ints
from buzzasr.utils.batching import batch_by_length

TOP_K_CHARACTERS = 10

_MIN_LOG_PROB = -11.0
# Bounds the memory of the lattice, and the number of tokens, whose indices must fit in `_INDEX_BITS`.
_MAX_FRAMES_PER_BATCH = 40_000
_MAX_CLIPS_PER_BATCH = 128
# The 63 bits of a sort key are 7 for the clip, a part of the hash of the token's state, its cost and its index.
_SORTED_HASH_BITS = 21
_COST_BITS = 17
_INDEX_BITS = 18
# Groups are told apart by a longer hash, so a collision in the sort key can only prevent a recombination.
_HASH_BITS = 56
# A cost is a score between -96 and 32 nats, in fixed point.
_MAX_SCORE = 32
_COSTS_PER_NAT = 1024


@dataclass(frozen=True)
class CtcFrames:
    """The pruned CTC posteriors of one clip."""

    blank_log_probs: Floats
    """One for each frame."""
    columns: Ints
    """Frames x k: the most probable characters, in descending order."""
    log_probs: Floats
    """Frames x k: the log probabilities of `columns`."""

    @classmethod
    def from_top_k(cls, blank_log_probs: Floats, columns: Ints, log_probs: Floats) -> CtcFrames:
        """Prune improbable characters, and reduce each run of frames that have only the blank left to one frame."""
        log_probs = np.where(log_probs < _MIN_LOG_PROB, -np.inf, log_probs)
        has_character = np.isfinite(log_probs[:, 0])
        is_kept = has_character | np.roll(has_character, 1)
        return cls(blank_log_probs[is_kept], columns[is_kept], log_probs[is_kept])


@dataclass(frozen=True)
class _Pruning:
    """Each gap is in nats below the best label of the frame, or the best token of the clip."""

    beam_size: int
    min_frame_log_prob: float
    """A frame in which no character is this probable counts as a blank."""
    max_label_gap: float
    max_acoustic_gap: float
    """Of an extended token, before the scorer is applied."""
    max_score_gap: float


_DEFAULT_PRUNING = _Pruning(96, -5.0, 8.0, 9.0, 8.0)
# A hotword's reward makes up for much less probable labels.
_HOTWORD_PRUNING = _Pruning(128, -7.0, 11.0, 13.0, 9.0)


class _Tokens(NamedTuple):
    """Parallel arrays with one element for each token."""

    clip_index: Ints
    label: Ints
    state: Ints
    text_hash: Ints
    score: Floats
    """The log probability of the token's alignments, plus the scorer's scores, relative to the clip's best token."""


class CtcBeamSearch:
    """A thread-safe search over the alphabet `characters`, with the `search_*` and `rarity` fields of `weights`."""

    def __init__(
        self, characters: str, lm: NgramLM | None, weights: RescoringWeights, bias: ContextBias = NO_BIAS
    ) -> None:
        self._scorer = FusionScorer(characters, lm, weights, bias)
        self._cache = TransitionCache(self._scorer.advance_states)
        self._pruning = _HOTWORD_PRUNING if bias.hotwords else _DEFAULT_PRUNING
        self._label_texts = ["", *characters, ""]

    def decode_clips(self, clips: Sequence[CtcFrames], with_alternatives: bool = True) -> list[Iterator[str]]:
        """Return the distinct texts of each of `clips`, the best first. Alternatives are traced only on demand."""
        frames = [self._prune_frames(clip) for clip in clips]
        frame_counts = [len(labels) for labels, _ in frames]

        def has_capacity(batch: Sequence[int], index: int) -> bool:
            return len(batch) < min(_MAX_CLIPS_PER_BATCH, _MAX_FRAMES_PER_BATCH // frame_counts[index])

        texts: dict[int, Iterator[str]] = {}
        for batch in batch_by_length(range(len(clips)), frame_counts.__getitem__, has_capacity):
            lattice = self._build_lattice([frames[index] for index in batch], with_alternatives)
            texts.update(zip(batch, lattice.extract_texts(self._label_texts), strict=True))
        return [texts[index] for index in range(len(clips))]

    def _prune_frames(self, clip: CtcFrames) -> tuple[Ints, Floats]:
        """Return frames x labels: the blank and the characters, and their log probabilities relative to the best one.

        Two frames are appended. A blank merges the tokens of each text, and the end label then leaves a single token.
        """
        has_character = clip.log_probs[:, 0] > self._pruning.min_frame_log_prob
        is_kept = has_character | np.roll(has_character, 1)
        shape = (np.count_nonzero(is_kept) + 2, 1 + clip.columns.shape[1])
        labels = np.full(shape, BLANK)
        labels[:-2, 1:] = clip.columns[is_kept]
        labels[-1, 0] = self._scorer.end_label
        log_probs = np.full(shape, -np.inf, np.float32)
        log_probs[:-2, 0] = clip.blank_log_probs[is_kept]
        log_probs[:-2, 1:] = np.where(has_character[is_kept, None], clip.log_probs[is_kept], -np.inf)
        log_probs[-2:, 0] = 0
        log_probs -= log_probs.max(axis=1, keepdims=True)
        log_probs[log_probs < -self._pruning.max_label_gap] = -np.inf
        return labels, log_probs

    def _build_lattice(self, clips: Sequence[tuple[Ints, Floats]], with_alternatives: bool) -> Lattice:
        clip_indices = np.arange(len(clips))
        tokens = _Tokens(
            clip_index=clip_indices,
            label=np.full(len(clips), BLANK),
            state=np.full(len(clips), self._scorer.initial_state),
            text_hash=np.zeros(len(clips), np.int64),
            score=np.zeros(len(clips), np.float32),
        )
        lattice = Lattice(len(clips))
        for labels, log_probs in zip(*_pad_frames(clips), strict=True):
            candidates, parents, emitted_labels = self._extend_tokens(tokens, labels, log_probs)
            groups = _recombine_tokens(candidates)
            kept_groups, scores = self._prune_tokens(candidates.clip_index[groups.winners], groups.scores)
            kept = groups.winners[kept_groups]
            clip_index, label, state, text_hash, _ = candidates
            tokens = _Tokens(clip_index[kept], label[kept], state[kept], text_hash[kept], scores)
            lattice.add_frame(parents[kept], emitted_labels[kept])
            if with_alternatives:
                losers, survivors, score_gaps = groups.find_losers(kept_groups, candidates.score)
                lattice.add_recombined_paths(survivors, parents[losers], emitted_labels[losers], score_gaps)
        return lattice

    def _extend_tokens(self, tokens: _Tokens, labels: Ints, log_probs: Floats) -> tuple[_Tokens, Ints, Ints]:
        """Consume a frame of each clip. Return the new tokens, their parents, and the label or blank each emits."""
        label_count = labels.shape[1]
        score_table = log_probs.take(tokens.clip_index, axis=0)
        score_table += tokens.score[:, None]
        [cells] = (score_table > -self._pruning.max_acoustic_gap).ravel().nonzero()
        parents = cells // label_count
        clip_index = tokens.clip_index[parents]
        label = labels.take(cells + (clip_index - parents) * label_count)
        score = score_table.take(cells)
        state = tokens.state[parents]
        text_hash = tokens.text_hash[parents]

        emitted_labels = label.copy()
        emitted_labels[label == tokens.label[parents]] = BLANK
        [extended] = (emitted_labels != BLANK).nonzero()
        if len(extended):
            new_labels = label[extended]
            state[extended], fusion_scores = self._cache.advance_states(state[extended], new_labels)
            score[extended] += fusion_scores
            text_hash[extended] = (text_hash[extended] + new_labels) * HASH_MULTIPLIER
        return _Tokens(clip_index, label, state, text_hash, score), parents, emitted_labels

    def _prune_tokens(self, clip_indices: Ints, scores: Floats) -> tuple[Ints, Floats]:
        """Return the indices of each clip's best tokens, clip by clip, and their scores relative to its best one."""
        order = _sort_tokens(clip_indices, scores)
        scores = scores[order]
        token_counts = np.bincount(clip_indices)
        best_indices = (token_counts.cumsum() - token_counts).repeat(token_counts)
        scores -= scores[best_indices]
        is_in_beam = np.arange(len(order)) - best_indices < self._pruning.beam_size
        [kept] = (is_in_beam & (scores > -self._pruning.max_score_gap)).nonzero()
        return order[kept], scores[kept]


class _Groups(NamedTuple):
    """The result of recombination: each group of tokens continues as its best one."""

    winners: Ints
    scores: Floats
    """Of each winner, summed over the tokens of its group that have its text."""
    sorted_tokens: Ints
    sorted_groups: Ints
    """The group of each of `sorted_tokens`."""
    is_loser: NDArray[np.bool_]
    """Whether each of `sorted_tokens` has another text than its winner."""

    def find_losers(self, kept_groups: Ints, token_scores: Floats) -> tuple[Ints, Ints, Floats]:
        """Return the losers of `kept_groups`, the index of each one's group among those, and its score gap."""
        kept_indices = np.full(len(self.winners), -1)
        kept_indices[kept_groups] = np.arange(len(kept_groups))
        [positions] = (self.is_loser & (kept_indices[self.sorted_groups] >= 0)).nonzero()
        losers = self.sorted_tokens[positions]
        groups = self.sorted_groups[positions]
        return losers, kept_indices[groups], self.scores[groups] - token_scores[losers]


def _recombine_tokens(tokens: _Tokens) -> _Groups:
    """Group the tokens that have the same clip, state and label."""
    hashes = (tokens.state * HASH_MULTIPLIER + tokens.label) * HASH_MULTIPLIER
    keys = tokens.clip_index << _HASH_BITS | (hashes.view(np.uint64) >> 64 - _HASH_BITS).view(np.int64)
    order = _sort_tokens(keys >> _HASH_BITS - _SORTED_HASH_BITS, tokens.score)
    keys = keys[order]
    is_winner = np.empty(len(order), bool)
    is_winner[0] = True
    np.not_equal(keys[1:], keys[:-1], out=is_winner[1:])
    winners = order[is_winner.nonzero()]
    groups = is_winner.cumsum() - 1
    is_loser = tokens.text_hash[order] != tokens.text_hash[winners][groups]
    winner_scores = tokens.score[winners]
    probability_ratios = np.exp(tokens.score[order] - winner_scores[groups])
    probability_ratios *= ~is_loser
    scores = winner_scores + np.log(np.bincount(groups, probability_ratios).astype(np.float32))
    return _Groups(winners, scores, order, groups, is_loser)


def _sort_tokens(group_keys: Ints, scores: Floats) -> Ints:
    """Return the indices in the order of `group_keys`, and then of descending `scores`.

    Ties keep their order, so that no clip's result depends on its batch. This is faster than a stable `argsort`.
    """
    costs = np.maximum(np.minimum((_MAX_SCORE - scores) * _COSTS_PER_NAT, 2**_COST_BITS - 1), 0)
    keys: NDArray[np.int64] = group_keys << _COST_BITS | costs.astype(np.int64)
    keys <<= _INDEX_BITS
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= 2**_INDEX_BITS - 1
    return keys


def _pad_frames(clips: Sequence[tuple[Ints, Floats]]) -> tuple[Ints, Floats]:
    """Stack labels and log probabilities as frames x clips x labels. Padding frames have only the blank."""
    shape = (max(len(labels) for labels, _ in clips), len(clips), clips[0][0].shape[1])
    padded_labels = np.full(shape, BLANK)
    padded_log_probs = np.full(shape, -np.inf, np.float32)
    padded_log_probs[:, :, 0] = 0
    for index, (labels, log_probs) in enumerate(clips):
        padded_labels[: len(labels), index] = labels
        padded_log_probs[: len(labels), index] = log_probs
    return padded_labels, padded_log_probs
