"""CTC forced alignment: the Viterbi path of a known label sequence, for a batch of clips."""

from collections.abc import Sequence

import numpy as np

from buzzasr.decoding.types import BLANK
from buzzasr.utils.arrays import Floats, Ints


def force_align(log_probs: Sequence[Floats], targets: Sequence[Sequence[int]]) -> list[Ints | None]:
    """Align each clip's `targets` (columns) to its `log_probs` (frames x columns).

    Returns each clip's labels x 2 array of start and stop frames, or None if the clip has too few frames.
    """
    # The states of a clip are its labels, with a blank before, between and after them.
    state_columns = np.full((len(targets), 2 * max(map(len, targets)) + 1), BLANK)
    emissions = np.zeros((max(map(len, log_probs)), *state_columns.shape), np.float32)
    for index, (frames, target) in enumerate(zip(log_probs, targets, strict=True)):
        state_columns[index, 1 : 2 * len(target) : 2] = target
        emissions[: len(frames), index] = frames[:, state_columns[index]]
    # A blank can be skipped only between two different labels.
    skip_scores = np.where(state_columns[:, 2:] != state_columns[:, :-2], 0, -np.inf)

    # Row n has the score of entering each state from n states before it.
    transitions = np.full((3, *state_columns.shape), -np.inf, np.float32)
    transitions[0, :, :2] = 0
    backpointers = np.zeros(emissions.shape, np.int8)
    scores = np.empty_like(emissions)
    for frame in range(len(emissions)):
        backpointers[frame] = transitions.argmax(axis=0)
        scores[frame] = transitions.max(axis=0) + emissions[frame]
        transitions[0] = scores[frame]
        transitions[1, :, 1:] = scores[frame, :, :-1]
        transitions[2, :, 2:] = scores[frame, :, :-2] + skip_scores
    return [
        _backtrack_spans(backpointers[: len(frames), index], scores[len(frames) - 1, index, : 2 * len(target) + 1])
        for index, (frames, target) in enumerate(zip(log_probs, targets, strict=True))
    ]


def _backtrack_spans(backpointers: Ints, final_scores: Floats) -> Ints | None:
    # The path ends in the last blank or in the last label.
    state = len(final_scores) - 1 - int(final_scores[::-1][:2].argmax())
    if not np.isfinite(final_scores[state]):
        return None
    path = np.empty(len(backpointers), np.int64)
    for frame in reversed(range(len(backpointers))):
        path[frame] = state
        state -= int(backpointers[frame, state])
    label_states = np.arange(1, len(final_scores), 2)
    return np.stack([np.searchsorted(path, label_states, side) for side in ("left", "right")], axis=1)
