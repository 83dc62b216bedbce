"""Build an ONNX graph from torch modules, operator by operator.

torch's exporter takes longer than a transcription, and supports neither complex spectra nor int8 matrices.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from buzzasr.errors import BuzzError
from buzzasr.models.quantization import quantize_weight

# Both are those of ONNX Runtime 1.14, so that older mobile builds load the graph.
_OPSET_VERSION = 17
_IR_VERSION = 8
# A protobuf message is limited to 2 GB.
_MAX_INLINE_BYTES = 2**31 - 2**26
_MIN_ROW_SCALE = 1e-10
_END = np.iinfo(np.int64).max

type Operand = Value | Tensor | ArrayLike


@dataclass(frozen=True)
class Value:
    """A tensor of a graph. Each operation on it appends a node."""

    graph: GraphBuilder
    name: str

    def apply(self, operator: str, *operands: Operand, **attributes: Any) -> Value:
        [output] = self.graph.add_node(operator, [self, *operands], 1, **attributes)
        return output

    def __add__(self, other: Operand) -> Value:
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Value:
        """Integers are truncated."""
        return self.apply("Div", other)

    def __matmul__(self, other: Operand) -> Value:
        return self.apply("MatMul", other)

    def divide_up(self, divisor: Value | int) -> Value:
        return (self + divisor - 1) / divisor

    def get_size(self, axis: int) -> Value:
        """Return the length of `axis`, as a vector of one element."""
        return self.apply("Shape", start=axis, end=axis + 1)

    def create_range(self) -> Value:
        """Return 0, 1, ... up to this vector's only element."""
        [indices] = self.graph.add_node("Range", [0, self.apply("Squeeze"), 1], 1)
        return indices

    def reshape(self, *shape: Value | int) -> Value:
        """A size of 0 keeps that of the axis."""
        return self.apply("Reshape", self.graph.create_vector(shape))

    def transpose(self, *axes: int) -> Value:
        return self.apply("Transpose", perm=axes)

    def slice_axis(self, axis: int, start: int, stop: Value | int = _END) -> Value:
        return self.apply("Slice", [start], self.graph.create_vector([stop]), [axis])

    def split_last_axis(self, part_count: int) -> list[Value]:
        return self.graph.add_node("Split", [self], part_count, axis=-1)

    def pad_samples(self, before: int, after: Value | int, mode: str = "constant") -> Value:
        """Pad the second of two axes."""
        return self.apply("Pad", self.graph.create_vector([0, before, 0, after]), mode=mode)


class GraphBuilder:
    """Appends to `proto`. With `use_int8`, linear layers have int8 weights, and quantise their inputs dynamically."""

    def __init__(self, proto: onnx.GraphProto, use_int8: bool, names: Iterator[str] | None = None) -> None:
        self.proto = proto
        self.use_int8 = use_int8
        self._names = names or (f"value{index}" for index in count())
        proto.name = next(self._names)

    def add_input(self, name: str, dtype: type[np.generic], shape: Sequence[int | str]) -> Value:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.proto.input.append(helper.make_tensor_value_info(name, element_type, shape))
        return Value(self, name)

    def add_output(self, name: str, value: Value, shape: Sequence[int | str]) -> None:
        self.proto.node.append(helper.make_node("Identity", [value.name], [name]))
        self.proto.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def add_node(self, operator: str, operands: Sequence[Operand], output_count: int, **attributes: Any) -> list[Value]:
        inputs = [self.to_value(operand).name for operand in operands]
        outputs = [next(self._names) for _ in range(output_count)]
        self.proto.node.append(helper.make_node(operator, inputs, outputs, **attributes))
        return [Value(self, name) for name in outputs]

    def add_scan(self, rows: Value) -> tuple[GraphBuilder, Value]:
        """Return the empty body of a loop over `rows`, and its stacked output."""
        [output] = self.add_node("Scan", [rows], 1, num_scan_inputs=1)
        # The body is filled in place, because protobuf cannot copy a message of over 2 GB.
        body = self.proto.node[-1].attribute.add(name="body", type=onnx.AttributeProto.GRAPH)
        return GraphBuilder(body.g, self.use_int8, self._names), output

    def to_value(self, operand: Operand) -> Value:
        """Return `operand`, as an initializer if it is a constant. Floating-point constants become float32."""
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Tensor) and operand.is_floating_point():
            operand = operand.detach().float()
        array = np.asarray(operand)
        if array.dtype.kind == "f":
            array = array.astype(np.float32, copy=False)
        name = next(self._names)
        self.proto.initializer.append(numpy_helper.from_array(array, name))
        return Value(self, name)

    def create_vector(self, elements: Sequence[Value | int]) -> Value:
        """Concatenate integers and vectors."""
        constants = [element for element in elements if isinstance(element, int)]
        if len(constants) == len(elements):
            return self.to_value(constants)
        parts = [element if isinstance(element, Value) else [element] for element in elements]
        return self.add_node("Concat", parts, 1, axis=0)[0]


def create_model() -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", _OPSET_VERSION)]
    return onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets, producer_name="buzzasr")


def save_model(model: onnx.ModelProto, path: Path, weight_bytes: int) -> None:
    """Write `model`. If `weight_bytes` exceeds protobuf's limit, the weights go to `<path>.data`."""
    is_large = weight_bytes > _MAX_INLINE_BYTES
    onnx.save_model(model, path, save_as_external_data=is_large, location=f"{path.name}.data")


def apply_matrix(states: Value, weight: Tensor, bias: Tensor | None, scale_rows: bool = False) -> Value:
    """Apply a linear layer, whose `weight` is outputs x inputs.

    In int8, all of `states` shares one scale, or with `scale_rows` each row has its own, which tolerates outliers.
    """
    graph = states.graph
    if not graph.use_int8:
        product = states @ weight.T
        return product if bias is None else product + bias
    row_scales = states.apply("Abs").apply("ReduceMax", axes=[-1]) + _MIN_ROW_SCALE if scale_rows else None
    quantized_weight, weight_scales = quantize_weight(weight.detach())
    # ONNX Runtime fuses these five nodes and the bias into one kernel.
    quantized, scale, zero_point = graph.add_node(
        "DynamicQuantizeLinear", [states / row_scales if row_scales else states], 3
    )
    integers = quantized.apply("MatMulInteger", quantized_weight.T, zero_point)
    product = integers.apply("Cast", to=TensorProto.FLOAT) * (scale * weight_scales)
    if row_scales:
        product *= row_scales
    return product if bias is None else product + bias


def apply_linear(states: Value, linear: nn.Linear, scale_rows: bool = False) -> Value:
    return apply_matrix(states, linear.weight, linear.bias, scale_rows)


def apply_linears(states: Value, linears: Sequence[nn.Linear], scale_rows: bool = False) -> list[Value]:
    """Apply layers of equal size to the same `states`, in one product."""
    weight = torch.cat([linear.weight.detach() for linear in linears])
    biases: list[Tensor] = [
        torch.zeros(linear.out_features) if linear.bias is None else linear.bias for linear in linears
    ]
    return apply_matrix(states, weight, torch.cat(biases), scale_rows).split_last_axis(len(linears))


def apply_layer_norm(states: Value, norm: nn.LayerNorm) -> Value:
    return states.apply("LayerNormalization", norm.weight, norm.bias, axis=-1, epsilon=norm.eps)


def apply_convolution(features: Value, convolution: nn.Conv1d, padding: Sequence[int] | None = None) -> Value:
    """Map 1 x channels x frames to the same layout. `padding` replaces the module's frames before and after."""
    bias = [] if convolution.bias is None else [convolution.bias]
    pads = padding or 2 * convolution.padding
    return features.apply(
        "Conv", convolution.weight, *bias, strides=convolution.stride, pads=pads, group=convolution.groups
    )


def apply_activation(states: Value, name: str) -> Value:
    """Apply the activation function that transformers calls `name`."""
    if name == "gelu":
        return states * ((states / 2**0.5).apply("Erf") + 1.0) * 0.5
    if name in ("swish", "silu"):
        return states * states.apply("Sigmoid")
    if name == "relu":
        return states.apply("Relu")
    raise BuzzError(f"The activation function {name} cannot be exported to ONNX. Use --to transformers.")


def split_heads(states: Value, head_count: int) -> Value:
    """Map 1 x positions x width to 1 x heads x positions x head_dim."""
    return states.reshape(0, 0, head_count, -1).transpose(0, 2, 1, 3)


def compute_attention(projections: Sequence[Value], head_count: int, head_dim: int, bias: Value | None = None) -> Value:
    """Return the context for `projections`: the queries, keys and values, each 1 x positions x width."""
    queries, keys, values = (split_heads(projection, head_count) for projection in projections)
    scores: Value = (queries * head_dim**-0.5) @ keys.transpose(0, 1, 3, 2)
    if bias:
        scores += bias
    context = scores.apply("Softmax", axis=-1) @ values
    return context.transpose(0, 2, 1, 3).reshape(0, 0, head_count * head_dim)


def compute_power_spectrum(audio: Value, frame_transform: Tensor, fft_size: int, hop_samples: int) -> Value:
    """Map 1 x samples to 1 x frames x frequencies, by a convolution.

    `frame_transform` (frame samples x frame samples) multiplies each frame before its Fourier transform.
    """
    basis = torch.fft.rfft(frame_transform.double(), fft_size).T
    kernels = torch.cat([basis.real, basis.imag])[:, None]
    parts = audio.apply("Unsqueeze", [1]).apply("Conv", kernels, strides=[hop_samples])
    real_power, imaginary_power = (parts * parts).transpose(0, 2, 1).split_last_axis(2)
    return real_power + imaginary_power
