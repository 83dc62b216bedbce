import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from buzzasr.models.device import Hardware
from buzzasr.training.ctc_loss import CtcTargets, compute_ctc_loss

# Frames and labels. With three characters, labels often repeat, and many examples have no alignment.
EXAMPLES = st.lists(st.tuples(st.integers(1, 12), st.lists(st.integers(1, 3), max_size=7)), min_size=1, max_size=3)
EDGE_CASES = [(1, []), (1, [2]), (2, [1, 1]), (3, [1, 1]), (9, [])]


def assert_matches_torch(compute_loss, examples, device, tolerance=1e-4):
    width = max(1, *(len(labels) for _, labels in examples))
    targets = CtcTargets(
        torch.tensor([labels + [0] * (width - len(labels)) for _, labels in examples]),
        torch.tensor([len(labels) for _, labels in examples]),
        torch.tensor([frame_count for frame_count, _ in examples]),
    )
    shape = (len(examples), int(targets.frame_counts.max()) + 1, 4)
    logits = (3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).requires_grad_()
    log_probs = logits.double().log_softmax(2).transpose(0, 1)
    expected = F.ctc_loss(log_probs, targets.labels, targets.frame_counts, targets.label_counts, 0, "sum", True)
    actual = compute_loss(logits.to(device).log_softmax(2), targets)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
    gradients = [torch.autograd.grad(loss, logits)[0] for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=0)


def test_loss_and_gradient_match_torch_in_double_precision(device):
    @given(EXAMPLES)
    @example(EDGE_CASES)
    def check_examples(examples):
        assert_matches_torch(lambda *inputs: compute_ctc_loss(*inputs, Hardware.detect(device)), examples, device)

    check_examples()


def test_a_full_window_with_a_long_transcript_matches_torch(device):
    labels = torch.randint(1, 4, (700,), generator=torch.Generator().manual_seed(0)).tolist()
    examples = [(1500, labels), (1400, labels[:200])]
    assert_matches_torch(lambda *inputs: compute_ctc_loss(*inputs, Hardware.detect(device)), examples, device, 1e-2)


@pytest.mark.slow
def test_the_cuda_kernel_matches_torch_in_the_triton_interpreter():
    pytest.importorskip("triton")
    # Triton reads TRITON_INTERPRET when it is imported, so this needs a process of its own.
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, Path(__file__)], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    from buzzasr.training.ctc_kernel import compute_negative_log_likelihood

    def run_kernel(log_probs, targets):
        return compute_negative_log_likelihood(log_probs, *vars(targets).values()).sum()

    @settings(derandomize=True, max_examples=20, deadline=None, database=None)
    @given(EXAMPLES)
    @example(EDGE_CASES)
    def check_kernel(examples):
        assert_matches_torch(run_kernel, examples, "cpu")

    check_kernel()
