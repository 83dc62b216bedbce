import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from buzzasr.decoding.ctc_scoring import compute_ctc_scores
from buzzasr.decoding.types import IMPOSSIBLE_SCORE

TARGETS = st.lists(st.lists(st.integers(1, 3), max_size=12), min_size=1, max_size=4)


@given(TARGETS, st.sampled_from([1, 5, 17, 400]), st.sampled_from([1, 10]))
def test_scores_equal_those_of_torch(targets, frame_count, logit_scale):
    logits = logit_scale * np.random.default_rng(0).normal(size=(frame_count, 4))
    log_probs = torch.from_numpy(logits).log_softmax(dim=1)
    losses = torch.nn.functional.ctc_loss(
        log_probs[:, None].expand(-1, len(targets), -1),
        torch.tensor([column for target in targets for column in target], dtype=torch.long),
        [frame_count] * len(targets),
        [len(target) for target in targets],
        reduction="none",
    )
    expected = (-losses).clamp(min=IMPOSSIBLE_SCORE).numpy()
    np.testing.assert_allclose(compute_ctc_scores(log_probs.numpy(), targets), expected, atol=1e-6)
