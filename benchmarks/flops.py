"""Count the FLOPs of a training step's matrix products, and measure the device's peak FLOP/s."""

import time

import torch
from torch import nn

from buzzasr.models.base import AsrModel
from buzzasr.models.device import Hardware


def read_synchronized_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def count_flops(model: AsrModel, shapes: list[tuple[float, int, int]]) -> float:
    """Count forward and backward, but no recomputation. Each example's shape is its frames, tokens and labels."""
    if not model.decoder:
        return _count_encoder_flops(model, [frames for frames, _, _ in shapes])
    frame_count, token_count, label_count = map(sum, zip(*shapes, strict=True))
    flops = 6 * model.decoder.embedding.numel() * label_count
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv1d):
            # The first convolution runs on twice as many frames, and its input needs no gradient.
            trained_count, frozen_count = (4, 2) if module is model.encoder.conv1 else (3, 1)
            product_count = trained_count if module.weight.requires_grad else frozen_count
            flops += 2 * product_count * module.weight.numel() * frame_count
        elif isinstance(module, nn.Linear):
            runs_on_frames = not name.startswith("decoder.") or "encoder_attn.k_" in name or "encoder_attn.v_" in name
            product_count = 3 if module.weight.requires_grad else 2
            flops += 2 * product_count * module.weight.numel() * (frame_count if runs_on_frames else token_count)
    config = model.encoder.config
    for frames, tokens, _ in shapes:
        pair_count = config.encoder_layers * frames**2 + config.decoder_layers * tokens * (frames + tokens / 2)
        flops += 12 * config.d_model * pair_count
    return flops


def _count_encoder_flops(model: AsrModel, frame_counts: list[float]) -> float:
    """For a Conformer, whose linear layers and depthwise convolutions all run once on each frame."""
    flops = 0
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d):
            product_count = 3 if module.weight.requires_grad else 2
            flops += 2 * product_count * module.weight.numel() * sum(frame_counts)
    pair_count = len(model.encoder.get_layers()) * sum(frames**2 for frames in frame_counts)
    return flops + 12 * model.encoder.width * pair_count


def measure_peak_flops(hardware: Hardware) -> float:
    """Return the best FLOP/s of a large matrix product, in the dtype that training uses."""
    size = 8192 if hardware.is_cuda else 2048
    matrix = torch.randn(size, size, device=hardware.device, dtype=hardware.compute_dtype)
    durations = []
    for _ in range(10 if hardware.is_cuda else 4):
        start_time = read_synchronized_clock()
        matrix @ matrix
        durations.append(read_synchronized_clock() - start_time)
    return 2 * size**3 / min(durations)
