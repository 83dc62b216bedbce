"""A step of the `auto` recipe never synchronises with the host, and CUDA computes the gradient that a CPU does."""

from contextlib import closing

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from training.trainer_helpers import TrainerComponents

from buzzasr.models.device import Hardware

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")


class HostReadRecorder(TorchDispatchMode):
    """Records the operators whose result or output shape depends on tensor values. On a GPU they synchronise."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        is_indexing = operator is torch.ops.aten.index.Tensor
        if is_indexing and any(index is not None and index.dtype == torch.bool for index in arguments[1]):
            self.operators.add("boolean indexing")
        elif not is_indexing and {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}:
            self.operators.add(str(operator))
        return operator(*arguments, **keywords or {})


def train_epoch(components, trainer):
    with closing(trainer.loader.prefetch_batches(components.speech_batches)) as batches:
        losses = [trainer.train_step(examples, 1) for examples in batches]
    return torch.stack([*losses, trainer.train_step(components.text_batch, 1)])


@pytest.mark.parametrize(("lora_rank", "dtype"), [(0, torch.float32), (2, torch.float32), (0, torch.float16)], ids=str)
def test_a_step_reads_no_tensor_on_the_host(random_model_directory, monkeypatch, lora_rank, dtype):
    monkeypatch.setattr(Hardware, "compute_dtype", dtype)
    components = TrainerComponents(random_model_directory, lora_rank=lora_rank)
    trainer = components.create_trainer()
    # These two bypass the dispatcher on a CPU. Collation uses `numpy`, on tensors that are on the host anyway.
    for method in ("tolist", "cpu"):
        monkeypatch.setattr(torch.Tensor, method, None, raising=False)
    with HostReadRecorder() as recorder:
        for examples in (components.build_mixed_length_batch(), components.text_batch):
            trainer.train_step(examples, 1)
    # CUDA has `ctc_kernel` in place of this one.
    assert recorder.operators == {"aten._ctc_loss.Tensor"}


@pytest.mark.gpu
@requires_cuda
@pytest.mark.parametrize(
    ("settings", "dtype"),
    [({}, None), ({"compile": True}, None), ({"lora_rank": 2}, None), ({}, torch.float16)],
    ids=str,
)
def test_a_cuda_step_never_synchronises(random_model_directory, monkeypatch, settings, dtype):
    if dtype:
        monkeypatch.setattr(Hardware, "compute_dtype", dtype)
    torch.compiler.reset()
    components = TrainerComponents(random_model_directory, "cuda", **settings)
    trainer = components.create_trainer()
    train_epoch(components, trainer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = train_epoch(components, trainer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()
    assert trainer.accumulator.is_compiled == components.config.compile


@pytest.mark.gpu
@requires_cuda
@pytest.mark.parametrize(("settings", "dtype"), [({}, None), ({"compile": True}, None), ({}, torch.float16)], ids=str)
@pytest.mark.parametrize("short_context", [True, False])
def test_cuda_approximates_the_gradient_of_a_cpu(random_model_directory, monkeypatch, settings, dtype, short_context):
    # The devices round short windows to different multiples.
    monkeypatch.setattr("buzzasr.training.collation.INFERENCE_FRAME_MULTIPLE", 32)
    cpu_components = TrainerComponents(random_model_directory, short_context=short_context)
    examples = cpu_components.build_mixed_length_batch()
    expected = cpu_components.compute_gradient(examples)
    if dtype:
        monkeypatch.setattr(Hardware, "compute_dtype", dtype)
    torch.compiler.reset()
    cuda_components = TrainerComponents(random_model_directory, "cuda", short_context=short_context, **settings)
    actual = cuda_components.compute_gradient(examples)
    assert (actual - expected).norm() < 0.03 * expected.norm()
