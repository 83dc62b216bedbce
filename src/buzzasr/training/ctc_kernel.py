"""The CTC forward-backward algorithm (Graves et al., 2006) in Triton, with the lengths on the device."""

# Triton has no type annotations, and reads those of a kernel as its own types.
# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from buzzasr.decoding.types import BLANK

# Each block size is compiled separately.
_MIN_BLOCK_SIZE = 512
# Stands for log(0). Unlike -inf, it can be subtracted from itself.
_LOG_ZERO = tl.constexpr(-1e30)


def compute_negative_log_likelihood(
    log_probs: Tensor, labels: Tensor, label_counts: Tensor, frame_counts: Tensor
) -> Tensor:
    """Return one differentiable value for each example, or 0 where no alignment exists.

    `log_probs` is examples x frames x classes, and `labels` is examples x labels.
    """
    # The states are: blank, label 0, blank, label 1, ..., blank.
    state_labels = F.pad(F.pad(labels[..., None], (1, 0), value=BLANK).flatten(1), (0, 1), value=BLANK)
    emissions = log_probs.gather(2, state_labels[:, None].expand(-1, log_probs.shape[1], -1))
    example_count, frame_count, state_count = emissions.shape
    with torch.no_grad():
        scores = emissions.new_full((2, *emissions.shape), _LOG_ZERO.value)
        block_size = max(_MIN_BLOCK_SIZE, triton.next_power_of_2(state_count))
        _run_recursions[example_count, 2](
            emissions,
            state_labels,
            label_counts,
            frame_counts,
            scores,
            frame_count,
            state_count,
            block_size,
            # Triton 3.9 warns unless this is stated.
            enable_fp_fusion=True,
        )
        # Alpha and beta both include the emission of their own frame.
        path_scores = scores[0] + scores[1] - emissions
        log_likelihood = path_scores[:, 0].logsumexp(dim=1)
        is_feasible = log_likelihood > _LOG_ZERO.value / 2
        # Normalising each frame by itself cancels the rounding error that the recursions accumulate.
        occupancy = torch.where(path_scores > _LOG_ZERO.value / 2, path_scores.softmax(dim=2), 0)
    # Its value is 0, and its gradient with respect to the emissions is that of the log-likelihood.
    surrogate = (occupancy * (emissions - emissions.detach())).sum(dim=(1, 2))
    return -torch.where(is_feasible, log_likelihood, 0) - surrogate


@triton.jit(do_not_specialize=["max_frame_count", "max_state_count"])
def _run_recursions(
    emissions, state_labels, label_counts, frame_counts, scores, max_frame_count, max_state_count, BLOCK: tl.constexpr
):
    """Program (example, 0) writes alpha to `scores[0]`. Program (example, 1) runs in reverse, for beta."""
    example = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1).to(tl.int64)
    is_reversed = direction == 1
    state_count = 2 * tl.load(label_counts + example) + 1
    frame_count = tl.load(frame_counts + example)
    emissions += example * max_frame_count * max_state_count
    scores += (direction * tl.num_programs(0) + example) * max_frame_count * max_state_count

    lane = tl.arange(0, BLOCK)
    is_active = lane < state_count
    state = tl.where(is_reversed, state_count - 1 - lane, lane)
    one_back = tl.maximum(lane - 1, 0)
    two_back = tl.maximum(lane - 2, 0)
    label = tl.load(state_labels + example * max_state_count + state, is_active, other=0).to(tl.int32)
    can_skip = (lane >= 2) & (label != tl.gather(label, two_back, 0))

    # Starting in the first blank makes the first two states reachable in the first frame.
    score = tl.where(lane == 0, 0.0, _LOG_ZERO)
    step = 0
    while step < frame_count:
        offsets = tl.where(is_reversed, frame_count - 1 - step, step) * max_state_count + state
        emission = tl.load(emissions + offsets, is_active, other=0.0)
        advance = tl.where(lane >= 1, tl.gather(score, one_back, 0), _LOG_ZERO)
        skip = tl.where(can_skip, tl.gather(score, two_back, 0), _LOG_ZERO)
        peak = tl.maximum(score, tl.maximum(advance, skip))
        score = emission + peak + tl.log(tl.exp(score - peak) + tl.exp(advance - peak) + tl.exp(skip - peak))
        tl.store(scores + offsets, score, is_active)
        step += 1
