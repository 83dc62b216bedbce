"""Load a model for inference, with its matrices converted for the device: int8 or packed float32 on x86 CPUs."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from buzzasr.models.base import AsrModel, ModelBundle
from buzzasr.models.device import Hardware
from buzzasr.models.invariance import PackedMatrix, create_aligned_projection, disable_gemv
from buzzasr.models.serialization import load_bundle

# Without VNNI, two products are added in 16 bits, which a full 8-bit weight would overflow.
_MAX_WEIGHT = 63
_MAX_INPUT = 127
_INPUT_ZERO_POINT = 128
# oneDNN builds and caches a kernel for each row count.
_ROW_MULTIPLE = 25
_BENCHMARK_WIDTH = 2048
_BENCHMARK_ROWS = 250

type _Projection = Callable[[Tensor], Tensor]


def load_inference_bundle(directory: Path, hardware: Hardware, allow_int8: bool) -> ModelBundle:
    """Load a model onto the device of `hardware`. The result can be neither trained nor saved."""
    has_onednn = hardware.device.type == "cpu" and is_int8_available()
    use_int8 = allow_int8 and has_onednn
    bundle = load_bundle(directory, keep_stored_dtype=use_int8 or hardware.is_cuda)
    model = bundle.model
    if use_int8:
        quantize_model(model)
    elif has_onednn:
        _convert_matrices(model, PackedMatrix.from_weight)
    # Autocast would convert these again at every step.
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d):
            module.to(hardware.compute_dtype)
    with hardware.translate_oom_errors():
        model.to(hardware.device)
        if hardware.is_cuda:
            disable_gemv(model)
        if hardware.is_cuda and model.decoder:
            embedding = model.decoder.embedding.detach().to(hardware.compute_dtype)
            model.decoder.output_projection = create_aligned_projection(embedding)
    return bundle


def is_int8_available() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@torch.no_grad()
def measure_inference_flops() -> float:
    """Return the operations per second of a CPU in a linear layer, with the kernels that recognition uses."""
    weight = torch.ones(_BENCHMARK_WIDTH, _BENCHMARK_WIDTH)
    states = torch.ones(_BENCHMARK_ROWS, _BENCHMARK_WIDTH)
    project = _Int8Matrix.from_weight(weight) if is_int8_available() else partial(F.linear, weight=weight)
    seconds = median(timeit.repeat(lambda: project(states), repeat=5, number=1))
    return 2 * weight.numel() * _BENCHMARK_ROWS / seconds


def quantize_model(model: AsrModel) -> None:
    """Convert the matrices of the encoder and decoder to int8, in place, so that each is freed as it is converted."""
    _convert_matrices(model, _Int8Matrix.from_weight)


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `weight` (outputs x inputs) in int8, and the scale of each output."""
    weight = weight.to(torch.float32, copy=True)
    scales = _compute_row_maxima(weight) / _MAX_WEIGHT
    quantized = weight.div_(scales).round_().numpy().astype(np.int8)
    return torch.from_numpy(quantized), scales.flatten()


@torch.no_grad()
def _convert_matrices(model: AsrModel, convert: Callable[[Tensor], _Projection]) -> None:
    # A list of the modules, rather than their names, would keep every original matrix in memory until the end.
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    for name in names:
        if not name.startswith("head."):
            linear = cast(nn.Linear, model.get_submodule(name))
            model.set_submodule(name, _ConvertedLinear(convert(linear.weight), linear.bias))
    if model.decoder:
        model.decoder.output_projection = convert(model.decoder.embedding)


class _ConvertedLinear(nn.Module):
    """A linear layer whose matrix is in the layout of an inference kernel."""

    def __init__(self, project: _Projection, bias: Tensor | None) -> None:
        super().__init__()
        self._project = project
        self.bias = bias

    def forward(self, states: Tensor) -> Tensor:
        product = self._project(states)
        return product if self.bias is None else product.add_(self.bias)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        raise NotImplementedError("A model that is converted for inference cannot be saved. Load it with load_bundle.")


@dataclass(frozen=True)
class _Int8Matrix:
    """A matrix with one scale for each output channel. Inputs are quantized dynamically."""

    packed: Tensor
    scales: Tensor
    zero_points: Tensor

    @classmethod
    def from_weight(cls, weight: Tensor) -> _Int8Matrix:
        quantized, scales = quantize_weight(weight)
        packed = torch.ops.onednn.qlinear_prepack(quantized, None)
        return cls(packed, scales, torch.zeros(len(weight), dtype=torch.long))

    def __call__(self, states: Tensor) -> Tensor:
        # One scale for each row, so that no clip's result depends on its batch.
        rows = states.reshape(-1, states.shape[-1])
        row_count, width = rows.shape
        scales = _compute_row_maxima(rows) / _MAX_INPUT
        padding_count = -row_count % _ROW_MULTIPLE if row_count > _ROW_MULTIPLE else 0
        quantized = np.empty((row_count + padding_count, width), np.uint8)
        # NumPy converts six times as fast as torch does.
        quantized[:row_count] = (rows * scales.reciprocal()).add_(_INPUT_ZERO_POINT + 0.5).numpy()
        inputs = (torch.from_numpy(quantized), 1.0, _INPUT_ZERO_POINT)
        weights = (self.packed, self.scales, self.zero_points)
        # No bias, unscaled float32 output, and no fused activation.
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            *inputs, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product[:row_count].mul_(scales).view(*states.shape[:-1], -1)


def _compute_row_maxima(rows: Tensor) -> Tensor:
    """Return the largest magnitude in each row, as rows x 1."""
    return torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True)).clamp_(min=1e-20)
