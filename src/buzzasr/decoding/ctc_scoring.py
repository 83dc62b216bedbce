"""The CTC forward algorithm: the probability of a text, summed over all of its alignments."""

from collections.abc import Sequence

import numpy as np

from buzzasr.decoding.types import BLANK, IMPOSSIBLE_SCORE
from buzzasr.utils.arrays import Floats

# The attention decoder can produce characters that the CTC head lacks. Any non-blank matches one, at this cost in nats.
UNKNOWN_CHARACTER_COST = 3.0

# Probabilities are multiplied in float64, which this many frames cannot underflow.
_FRAMES_BETWEEN_RESCALING = 8
_MIN_SCALE = np.finfo(np.float64).tiny


def compute_ctc_scores(log_probs: Floats, targets: Sequence[Sequence[int]]) -> Floats:
    """Return the log probability of each of `targets`, which are columns of `log_probs` (frames x columns)."""
    lengths = np.array([len(target) for target in targets])
    probabilities = np.pad(np.exp(log_probs.astype(np.float64)), ((0, 0), (0, 1)))
    # Labels x targets. Row 0 and the rows after a target's end have the padding column, whose probability is 0.
    columns = np.full((lengths.max() + 1, len(targets)), -1)
    for index, target in enumerate(targets):
        columns[1 : len(target) + 1, index] = target
    # A label can follow the previous one without a blank only if they differ.
    can_skip = (columns[1:] != columns[:-1]).astype(np.float64)

    # Row n has the alignments of the first n labels: those that end in a label, and those that end in a blank.
    label_ends, blank_ends = forward = np.zeros((2, *columns.shape))
    blank_ends[0] = 1
    log_scales = np.zeros(len(targets))
    for start in range(0, len(probabilities), _FRAMES_BETWEEN_RESCALING):
        frames = probabilities[start : start + _FRAMES_BETWEEN_RESCALING]
        for blank_probability, emissions in zip(frames[:, BLANK], frames[:, columns], strict=True):
            entering = label_ends[:-1] * can_skip + blank_ends[:-1]
            blank_ends += label_ends
            blank_ends *= blank_probability
            label_ends[1:] += entering
            label_ends *= emissions
        scales = forward.max(axis=(0, 1)).clip(min=_MIN_SCALE)
        forward /= scales
        log_scales += np.log(scales)
    with np.errstate(divide="ignore"):
        scores: Floats = np.log(forward[:, lengths, np.arange(len(targets))].sum(axis=0)) + log_scales
    return scores.clip(min=IMPOSSIBLE_SCORE)
