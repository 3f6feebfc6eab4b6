"""From a PyTorch network to the ONNX graph that analysis runs."""

import io
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import numpy_helper
from onnxruntime.quantization import QuantType, quant_pre_process, quantize_dynamic, quantize_static
from torch import nn

from algorithms.training.networks.loop import DEVICE

CALIBRATION_IMAGE_COUNT = 24


def export_float_graph(network: nn.Module, *input_shapes: tuple[int, ...]) -> bytes:
    """Large weights are stored in float16, which halves the file; the graph computes in float32."""
    model = _trace_network(network, input_shapes)
    for weights in model.graph.initializer:
        values, name = numpy_helper.to_array(weights), weights.name
        if values.dtype == np.float32 and values.size > 10_000:
            weights.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}.half"))
            model.graph.node.insert(0, onnx.helper.make_node("Cast", [weights.name], [name], to=onnx.TensorProto.FLOAT))
    graph: bytes = model.SerializeToString()
    return graph


def export_resnet_graph(network: nn.Module, calibration_images: Sequence[NDArray[Any]]) -> bytes:
    """Quantise the trunk statically, with scales from `calibration_images`. The heads stay float32."""
    model = _trace_network(network, [(1, 1, *calibration_images[0].shape)])
    feeds = ({model.graph.input[0].name: image[None, None].astype(np.float32)} for image in calibration_images)
    return _quantise_model(
        model,
        quantize_static,
        calibration_data_reader=SimpleNamespace(get_next=lambda: next(feeds, None)),
        activation_type=QuantType.QUInt8,
        nodes_to_quantize=[node.name for node in model.graph.node if node.name.startswith("/trunk/")],
    )


def export_convnext_graph(network: nn.Module, *input_shapes: tuple[int, ...]) -> bytes:
    """Quantise the linear layers dynamically, since each normalisation between them needs float32."""
    return _quantise_model(_trace_network(network, input_shapes), quantize_dynamic, op_types_to_quantize=["MatMul"])


def _quantise_model(model: onnx.ModelProto, quantise: Callable[..., None], **options: Any) -> bytes:
    """Weights get 7 bits. With 8, processors without VNNI overflow, and results would depend on the machine."""
    with tempfile.TemporaryDirectory() as directory:
        prepared, path = Path(directory, "prepared.onnx"), Path(directory, "quantised.onnx")
        quant_pre_process(model, prepared, skip_optimization=True, skip_symbolic_shape=True)
        quantise(prepared, path, per_channel=True, reduce_range=True, **options)
        return path.read_bytes()


def _trace_network(network: nn.Module, input_shapes: Iterable[tuple[int, ...]]) -> onnx.ModelProto:
    examples = tuple(torch.zeros(shape, device=DEVICE) for shape in input_shapes)
    free_axes = {0: "batch", 2: "rows", 3: "columns"}
    inputs = {
        f"input{index}": {axis: name for axis, name in free_axes.items() if axis < example.ndim}
        for index, example in enumerate(examples)
    }
    stream: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(network.eval(), examples, stream, input_names=list(inputs), dynamic_axes=inputs, dynamo=False)
    return onnx.load_from_string(stream.getvalue())
