"""The CTC loss on any device. torch's CUDA operator synchronises with the host, so CUDA has a kernel of its own."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from buzzasr.models.device import Hardware, is_out_of_memory
from buzzasr.utils.logging import log


@dataclass(frozen=True)
class CtcTargets:
    """int64 tensors on the host, with one row for each example."""

    labels: Tensor
    """Padded with the blank."""
    label_counts: Tensor
    frame_counts: Tensor


def compute_ctc_loss(log_probs: Tensor, targets: CtcTargets, hardware: Hardware) -> Tensor:
    """Return the sum over examples, given `log_probs` of examples x frames x classes.

    An example with too few frames for its labels adds no loss and no gradient.
    """
    if hardware.is_cuda and _can_run_triton(hardware):
        return _compute_with_triton(log_probs, targets, hardware)
    # MPS has no CTC loss.
    inputs = log_probs.cpu() if log_probs.is_mps else log_probs
    loss = F.ctc_loss(
        inputs.transpose(0, 1),
        targets.labels.to(inputs.device),
        targets.frame_counts,
        targets.label_counts,
        reduction="sum",
        zero_infinity=True,
    )
    return loss.to(log_probs.device)


def _compute_with_triton(log_probs: Tensor, targets: CtcTargets, hardware: Hardware) -> Tensor:
    from buzzasr.training.ctc_kernel import compute_negative_log_likelihood

    tensors = map(hardware.to_device, (targets.labels, targets.label_counts, targets.frame_counts))
    # Triton launches on the current device.
    with torch.cuda.device(hardware.device):
        return compute_negative_log_likelihood(log_probs, *tensors).sum()


@cache
def _can_run_triton(hardware: Hardware) -> bool:
    """Triton is absent on Windows, and needs a C compiler and a recent GPU."""
    ones = torch.ones(1, dtype=torch.int64)
    try:
        _compute_with_triton(torch.zeros(1, 1, 2, device=hardware.device), CtcTargets(ones[None], ones, ones), hardware)
    except Exception as error:  # Triton's errors have no common base class.
        if is_out_of_memory(error):
            raise
        log.info("Triton is unavailable (%s). Using torch's CTC loss.", str(error).partition("\n")[0])
        return False
    return True
