"""Build the ONNX graphs of the built-in models from their published weights."""

from collections.abc import Mapping
from math import isqrt
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

Weights = Mapping[str, NDArray[np.float32]]
Tensor = str  # the name of a value in the graph

_INPUT: Tensor = "images"
_OPSET = helper.make_opsetid("", 20)  # the first with Gelu

_PATCH_SIZE = 14  # pixels
_HEAD_DIMENSION = 64
_LAYER_NORM_EPSILON = 1e-6
_MAX_ACTIVATION_LEVEL = 127
_MAX_WEIGHT_LEVEL = 63  # 7 bits: with 8, x86 processors without VNNI overflow

_BATCH_NORM_EPSILON = 1e-5


class _MobileNetStage(NamedTuple):
    block_count: int
    first_stride: int
    activation: str


_MOBILENET_STAGES = (
    _MobileNetStage(1, 1, "Relu"),
    _MobileNetStage(2, 2, "Relu"),
    _MobileNetStage(3, 2, "Relu"),
    _MobileNetStage(4, 2, "HardSwish"),
    _MobileNetStage(2, 1, "HardSwish"),
    _MobileNetStage(3, 2, "HardSwish"),
)


class _GraphBuilder:
    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._initializers: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: Tensor | NDArray[Any], **attributes: Any) -> Tensor:
        """Apply an `operator` that has one output. Arrays among `inputs` become initializers."""
        output = f"{operator}_{len(self._nodes)}"
        names = [value if isinstance(value, str) else self._add_initializer(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_reshape(self, tensor: Tensor, *shape: int) -> Tensor:
        """In `shape`, 0 keeps the size of that axis and -1 infers it."""
        return self.add_node("Reshape", tensor, np.array(shape, np.int64))

    def serialize_model(self, image_size: int, output: Tensor) -> bytes:
        """Return the model that maps an input of shape (n, 3, image_size, image_size) to `output`."""
        graph = helper.make_graph(
            self._nodes,
            "embedder",
            [helper.make_tensor_value_info(_INPUT, TensorProto.FLOAT, ["n", 3, image_size, image_size])],
            [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["n", "width"])],
            self._initializers,
        )
        # Use the oldest IR version that supports the opset: ONNX Runtime often lags behind onnx.
        return bytes(helper.make_model_gen_version(graph, opset_imports=[_OPSET]).SerializeToString())

    def _add_initializer(self, value: NDArray[Any]) -> Tensor:
        name = f"constant_{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(value, name))
        return name


def build_dinov2(weights: Weights, image_size: int, *, quantized: bool) -> bytes:
    """Return DINOv2 (Oquab et al., 2023) as a serialized model. `weights` has the transformers layout.

    The output, of shape (n, 2 * hidden_size), is the class token followed by the mean patch token.
    With `quantized`, the linear layers use integer arithmetic.
    """
    if "embeddings.register_tokens" in weights:
        raise ValueError("register tokens are not supported")
    graph = _GraphBuilder()
    tokens = _add_encoder(graph, weights, _add_patch_embedding(graph, weights, image_size), quantized)
    class_token = graph.add_node("Gather", tokens, np.array(0, np.int64), axis=1)
    patch_count = (image_size // _PATCH_SIZE) ** 2
    patch_tokens = graph.add_node("Gather", tokens, np.arange(1, patch_count + 1, dtype=np.int64), axis=1)
    mean_patch_token = graph.add_node("ReduceMean", patch_tokens, np.array([1], np.int64), keepdims=0)
    return graph.serialize_model(image_size, graph.add_node("Concat", class_token, mean_patch_token, axis=1))


def _add_patch_embedding(graph: _GraphBuilder, weights: Weights, image_size: int) -> Tensor:
    """Return tokens of shape (n, 1 + n_patches, hidden_size), the class token first."""
    kernel = weights["embeddings.patch_embeddings.projection.weight"]
    bias = weights["embeddings.patch_embeddings.projection.bias"]
    x = graph.add_node("Conv", _INPUT, kernel, bias, strides=[_PATCH_SIZE] * 2)
    x = graph.add_node("Transpose", graph.add_reshape(x, 0, 0, -1), perm=[0, 2, 1])
    # Pad with a zero token. The class token's value is folded into its position embedding.
    x = graph.add_node("Pad", x, np.array([0, 1, 0, 0, 0, 0], np.int64))
    grid_size = image_size // _PATCH_SIZE
    position_embeddings = _interpolate_positions(weights["embeddings.position_embeddings"][0], grid_size)
    position_embeddings[0] += weights["embeddings.cls_token"][0, 0]
    return graph.add_node("Add", x, position_embeddings)


def _interpolate_positions(embeddings: NDArray[np.float32], grid_size: int) -> NDArray[np.float32]:
    """Resample position `embeddings` to shape (1 + grid_size**2, hidden_size), as PyTorch's bicubic does."""
    trained_size = isqrt(len(embeddings) - 1)
    channels = embeddings[1:].T.reshape(-1, trained_size, trained_size)
    resized = [
        cv2.resize(channel, (grid_size, grid_size), interpolation=cv2.INTER_CUBIC).ravel()
        for channel in channels
    ]
    return np.vstack([embeddings[0], np.transpose(resized)])


def _add_encoder(graph: _GraphBuilder, weights: Weights, x: Tensor, quantized: bool) -> Tensor:
    layer_count = sum(key.endswith(".norm1.weight") for key in weights)
    for layer_index in range(layer_count):
        prefix = f"encoder.layer.{layer_index}"
        y = _add_layer_norm(graph, weights, x, f"{prefix}.norm1")
        y = _add_attention(graph, weights, y, prefix, quantized)
        x = graph.add_node("Add", x, graph.add_node("Mul", y, weights[f"{prefix}.layer_scale1.lambda1"]))
        y = _add_layer_norm(graph, weights, x, f"{prefix}.norm2")
        y = graph.add_node("Gelu", _add_linear(graph, weights, y, f"{prefix}.mlp.fc1", quantized))
        y = _add_linear(graph, weights, y, f"{prefix}.mlp.fc2", quantized)
        x = graph.add_node("Add", x, graph.add_node("Mul", y, weights[f"{prefix}.layer_scale2.lambda1"]))
    return _add_layer_norm(graph, weights, x, "layernorm")


def _add_attention(graph: _GraphBuilder, weights: Weights, x: Tensor, prefix: str, quantized: bool) -> Tensor:
    """Add multi-head scaled dot-product attention."""
    head_count = len(weights["layernorm.weight"]) // _HEAD_DIMENSION

    def project_heads(name: str, axis_order: list[int]) -> Tensor:
        y = _add_linear(graph, weights, x, f"{prefix}.attention.attention.{name}", quantized)
        y = graph.add_reshape(y, 0, 0, head_count, _HEAD_DIMENSION)
        return graph.add_node("Transpose", y, perm=axis_order)

    y = graph.add_node("MatMul", project_heads("query", [0, 2, 1, 3]), project_heads("key", [0, 2, 3, 1]))
    y = graph.add_node("Softmax", graph.add_node("Mul", y, np.array(_HEAD_DIMENSION**-0.5, np.float32)))
    y = graph.add_node("MatMul", y, project_heads("value", [0, 2, 1, 3]))
    y = graph.add_reshape(graph.add_node("Transpose", y, perm=[0, 2, 1, 3]), 0, 0, -1)
    return _add_linear(graph, weights, y, f"{prefix}.attention.output.dense", quantized)


def _add_layer_norm(graph: _GraphBuilder, weights: Weights, x: Tensor, prefix: str) -> Tensor:
    scale, bias = weights[f"{prefix}.weight"], weights[f"{prefix}.bias"]
    return graph.add_node("LayerNormalization", x, scale, bias, epsilon=_LAYER_NORM_EPSILON)


def _add_linear(graph: _GraphBuilder, weights: Weights, x: Tensor, prefix: str, quantized: bool) -> Tensor:
    matrix = weights[f"{prefix}.weight"].T
    product = _add_quantized_matmul(graph, x, matrix) if quantized else graph.add_node("MatMul", x, matrix)
    return graph.add_node("Add", product, weights[f"{prefix}.bias"])


def _add_quantized_matmul(graph: _GraphBuilder, x: Tensor, matrix: NDArray[np.float32]) -> Tensor:
    """Add `x @ matrix` with symmetric dynamic quantization: one scale per token and one per column.

    DINOv2 has a few outlier tokens, so a per-tensor scale would round the other tokens to zero.
    """
    epsilon, zero_point = np.array(1e-12, np.float32), np.array(128, np.uint8)
    column_scales = np.maximum(np.abs(matrix).max(axis=0), epsilon) / _MAX_WEIGHT_LEVEL
    quantized_matrix = np.rint(matrix / column_scales).astype(np.int8)

    token_maxima = graph.add_node("ReduceMax", graph.add_node("Abs", x), np.array([-1], np.int64))
    token_maxima = graph.add_node("Max", token_maxima, epsilon)
    activation_scale = np.array(1 / _MAX_ACTIVATION_LEVEL, np.float32)
    y = graph.add_node("QuantizeLinear", graph.add_node("Div", x, token_maxima), activation_scale, zero_point)
    y = graph.add_node("MatMulInteger", y, quantized_matrix, zero_point)
    y = graph.add_node("Cast", y, to=TensorProto.FLOAT)
    y = graph.add_node("Mul", y, column_scales / _MAX_ACTIVATION_LEVEL)
    return graph.add_node("Mul", y, token_maxima)


def build_mobilenet(weights: Weights, image_size: int) -> bytes:
    """Return MobileNetV3-Large (Howard et al., 2019) as a serialized model. `weights` has timm's layout.

    The output, of shape (n, 1280), is the input of the classification layer.
    """
    graph = _GraphBuilder()
    x = graph.add_node("HardSwish", _add_conv_bn(graph, weights, _INPUT, "conv_stem", "bn1", stride=2))
    for stage_index, stage in enumerate(_MOBILENET_STAGES):
        for block_index in range(stage.block_count):
            prefix = f"blocks.{stage_index}.{block_index}"
            if stage_index == 0:
                y = _add_separable_conv(graph, weights, x, prefix)
            else:
                stride = stage.first_stride if block_index == 0 else 1
                y = _add_inverted_residual(graph, weights, x, prefix, stride, stage.activation)
            changes_shape = stage_index > 0 and block_index == 0
            x = y if changes_shape else graph.add_node("Add", x, y)
    x = graph.add_node("HardSwish", _add_conv_bn(graph, weights, x, "blocks.6.0.conv", "blocks.6.0.bn1"))
    x = graph.add_node("GlobalAveragePool", x)
    x = graph.add_node("HardSwish", _add_conv(graph, weights, x, "conv_head"))
    return graph.serialize_model(image_size, graph.add_node("Flatten", x))


def _add_separable_conv(graph: _GraphBuilder, weights: Weights, x: Tensor, prefix: str) -> Tensor:
    x = graph.add_node("Relu", _add_conv_bn(graph, weights, x, f"{prefix}.conv_dw", f"{prefix}.bn1"))
    return _add_conv_bn(graph, weights, x, f"{prefix}.conv_pw", f"{prefix}.bn2")


def _add_inverted_residual(
    graph: _GraphBuilder, weights: Weights, x: Tensor, prefix: str, stride: int, activation: str
) -> Tensor:
    """Add an inverted residual block without its skip connection."""
    x = _add_conv_bn(graph, weights, x, f"{prefix}.conv_pw", f"{prefix}.bn1")
    x = graph.add_node(activation, x)
    x = _add_conv_bn(graph, weights, x, f"{prefix}.conv_dw", f"{prefix}.bn2", stride)
    x = graph.add_node(activation, x)
    if f"{prefix}.se.conv_reduce.weight" in weights:  # squeeze-and-excitation
        gate = graph.add_node("GlobalAveragePool", x)
        gate = graph.add_node("Relu", _add_conv(graph, weights, gate, f"{prefix}.se.conv_reduce"))
        gate = _add_conv(graph, weights, gate, f"{prefix}.se.conv_expand")
        x = graph.add_node("Mul", x, graph.add_node("HardSigmoid", gate, alpha=1 / 6, beta=0.5))
    return _add_conv_bn(graph, weights, x, f"{prefix}.conv_pwl", f"{prefix}.bn3")


def _add_conv(graph: _GraphBuilder, weights: Weights, x: Tensor, prefix: str) -> Tensor:
    return graph.add_node("Conv", x, weights[f"{prefix}.weight"], weights[f"{prefix}.bias"])


def _add_conv_bn(
    graph: _GraphBuilder, weights: Weights, x: Tensor, conv_prefix: str, bn_prefix: str, stride: int = 1
) -> Tensor:
    """Add a convolution with its batch normalization folded into the kernel and the bias."""
    kernel = weights[f"{conv_prefix}.weight"]
    std = np.sqrt(weights[f"{bn_prefix}.running_var"] + _BATCH_NORM_EPSILON)
    scale = weights[f"{bn_prefix}.weight"] / std
    is_depthwise = conv_prefix.endswith("conv_dw")
    return graph.add_node(
        "Conv",
        x,
        kernel * scale[:, None, None, None],
        weights[f"{bn_prefix}.bias"] - weights[f"{bn_prefix}.running_mean"] * scale,
        strides=[stride] * 2,
        pads=[kernel.shape[-1] // 2] * 4,
        group=len(kernel) if is_depthwise else 1,
    )
