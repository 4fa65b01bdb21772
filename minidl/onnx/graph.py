"""Collects the nodes and constants of an ONNX graph, and serializes it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl.layers import Exporter, TensorSpec
from minidl.layers.trace_properties import PROBE_BATCH_SIZES
from minidl.tracing import Trace, Tracer, call_traced
from minidl.tracing.onnx_export import OnnxTranslator
from minidl.utils.extras import import_extra
from minidl.utils.shapes import Shape

# ONNX Runtime rejects versions newer than itself. These run on every release since 1.13.
OPSET_VERSION = 17
ML_OPSET_VERSION = 2
IR_VERSION = 8


class OnnxGraph(Exporter):
    """A graph under construction. Its values are known by name."""

    def __init__(self) -> None:
        self.onnx = import_extra("onnx", "onnx", "Exporting")
        self.scope = ""  # the prefix of new names: the layer that is being exported
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def op_with_outputs(self, count: int, kind: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add the operator `kind`, and return the names of its `count` outputs. See `Exporter.op`."""
        input_names = list(map(self._convert_input, inputs))
        name = f"{self.scope}/{kind}_{len(self._nodes)}"
        output_names = [name, *(f"{name}.{index}" for index in range(1, count))]
        self._nodes.append(
            self.onnx.helper.make_node(kind, input_names, output_names, name=name, **attributes)
        )
        return output_names

    def _convert_input(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        return self.add_constant(array, np.float32 if array.dtype.kind == "f" else np.int64)

    def add_constant(self, value: ArrayLike, dtype: DTypeLike) -> str:
        """Add `value` as a constant of `dtype`, and return its name."""
        name = f"{self.scope}/constant_{len(self._constants)}"
        self._constants.append(self.onnx.numpy_helper.from_array(np.asarray(value).astype(dtype), name))
        return name

    def add_float64_constant(self, value: ArrayLike) -> str:
        """Add `value` as a float64 constant, and return its name."""
        return self.add_constant(value, np.float64)

    def add_cast(self, value: str, dtype: DTypeLike) -> str:
        """Return `value` converted to `dtype`."""
        return self.op("Cast", value, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_subgraph(self, model: Any, prefix: str, inputs: dict[str, str]) -> dict[str, str]:
        """Add the ModelProto `model` under `prefix`, given its `inputs`. Return its outputs by name."""
        graph = self.onnx.compose.add_prefix_graph(model.graph, prefix)
        for name, value in inputs.items():
            self._nodes.append(self.onnx.helper.make_node("Identity", [value], [prefix + name]))
        self._nodes += graph.node
        self._constants += graph.initializer
        return {output.name: prefix + output.name for output in model.graph.output}

    def add_function(self, function: Callable[[Any], Any], value: str, sample_shape: Shape) -> str:
        """Add the trace of a NumPy `function` of the float32 batch `value`, and return its result's name."""
        outputs = []
        for batch_size in PROBE_BATCH_SIZES:
            trace = Trace(np.dtype(np.float32))
            outputs.append(
                call_traced(function, Tracer(trace, trace.add_input(0, (batch_size, *sample_shape)))).node
            )
        return OnnxTranslator(self.op, {0: value}, value, PROBE_BATCH_SIZES).translate_output(*outputs)

    def serialize(
        self, inputs: dict[str, TensorSpec], outputs: dict[str, tuple[str, Any]], metadata: dict[str, str]
    ) -> bytes:
        """Return the ONNX file, with only the nodes that lead to an output.

        `outputs` maps each public name to its value and to its TensorSpec, or the shape of float32 samples.
        """
        helper = self.onnx.helper
        nodes = []
        output_infos = []
        required_values = set()
        for name, (value, spec) in outputs.items():
            nodes.append(helper.make_node("Identity", [value], [name]))
            output_infos.append(
                self._declare_value(name, spec if isinstance(spec, TensorSpec) else TensorSpec(spec))
            )
            required_values.add(value)
        for node in reversed(self._nodes):
            if required_values.intersection(node.output):
                required_values.update(node.input)
                nodes.append(node)
        input_infos = [self._declare_value(name, spec) for name, spec in inputs.items()]
        constants = [constant for constant in self._constants if constant.name in required_values]
        graph = helper.make_graph(nodes[::-1], "minidl", input_infos, output_infos, constants)
        domains = sorted({"", *(node.domain for node in nodes)})
        opsets = [helper.make_opsetid(name, ML_OPSET_VERSION if name else OPSET_VERSION) for name in domains]
        model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets, producer_name="minidl")
        helper.set_model_props(model, metadata)
        return model.SerializeToString()

    def _declare_value(self, name: str, spec: TensorSpec) -> Any:
        """Return the type of a graph input or output. The batch axis and axes of size -1 are dynamic."""
        element_type = self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
        sizes = [f"{name}_{axis}" if size < 0 else size for axis, size in enumerate(spec.shape, 1)]
        return self.onnx.helper.make_tensor_value_info(name, element_type, ["batch", *sizes])
