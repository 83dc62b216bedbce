from itertools import groupby, product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from buzzasr.decoding.ctc_alignment import force_align
from buzzasr.decoding.types import BLANK


def find_best_spans(scores, target):
    """Return the label spans of the best path that collapses to `target`, by enumerating all paths."""
    candidates = []
    for path in product(range(scores.shape[1]), repeat=len(scores)):
        runs = [(column, list(frames)) for column, frames in groupby(range(len(path)), path.__getitem__)]
        if [column for column, _ in runs if column != BLANK] == target:
            spans = [[frames[0], frames[-1] + 1] for column, frames in runs if column != BLANK]
            candidates.append((scores[range(len(path)), path].sum(), spans))
    return max(candidates)[1] if candidates else None


@given(st.integers(0, 999), st.integers(1, 5), st.lists(st.integers(1, 2), max_size=4))
def test_alignment_equals_that_of_exhaustive_search(seed, frame_count, target):
    generator = np.random.default_rng(seed)
    scores = generator.normal(size=(frame_count, 3)).astype(np.float32)
    longer_scores = generator.normal(size=(7, 3)).astype(np.float32)
    spans, _ = force_align([scores, longer_scores], [target, [1, 2, 1, 2, 1]])
    assert (None if spans is None else spans.tolist()) == find_best_spans(scores, target)
