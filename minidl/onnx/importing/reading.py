"""Loads an untrusted ONNX file, within size limits and from its own directory."""

import copy
import math
import os
from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from minidl.errors import UserError
from minidl.onnx.layers import MAX_WEIGHT_BYTES

MAX_NODE_COUNT = 50_000  # 25 for each layer that a config may have
MAX_MESSAGE_LENGTH = 400  # a library's message may quote a whole node
MIN_OPSET_VERSION = 7  # ONNX Runtime runs nothing older
_MIN_IR_VERSION = 4  # from here on, an initializer need not be an input
DEFAULT_DOMAINS = ("", "ai.onnx")


def read_model(path: Path) -> onnx.ModelProto:
    """Return the validated model in `path`, with its external data loaded and its functions inlined."""
    if not path.is_file():
        raise UserError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    _check_size(path, path.stat().st_size)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
        if not model.graph.node or not model.graph.output:
            raise ValueError("it has no graph")
        if model.functions:
            _check_node_count(path, _count_inlined_nodes(model))
            model = onnx.inliner.inline_local_functions(model)
        _check_node_count(path, sum(1 for _ in _iterate_nodes(model.graph)))
        _load_external_data(model, path)
        _normalize_model(model)
        onnx.checker.check_model(model)
    except UserError:
        raise
    except (DecodeError, ValueError, LookupError, RuntimeError, onnx.checker.ValidationError) as error:
        raise UserError(f"{path} is damaged, or is not an ONNX model: {format_cause(error)}") from None
    if 0 < get_opset_version(model) < MIN_OPSET_VERSION:
        raise UserError(
            f"{path} has opset {get_opset_version(model)}, expected at least {MIN_OPSET_VERSION}; "
            "upgrade it with onnx.version_converter"
        )
    return model


def get_opset_version(model: onnx.ModelProto) -> int:
    """Return the version of the standard operators that `model` uses."""
    return max((entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS), default=0)


def format_cause(error: Exception) -> str:
    """Return the message of `error` as one line of bounded length."""
    return " ".join(str(error)[:MAX_MESSAGE_LENGTH].split())


def list_input_names(node: onnx.NodeProto) -> list[str]:
    """Return the names that `node` reads, also from inside its subgraphs."""
    names = [name for name in node.input if name]
    for attribute in node.attribute:
        names += [name for inner_node in attribute.g.node for name in list_input_names(inner_node)]
    return names


def _normalize_model(model: onnx.ModelProto) -> None:
    """Fix the common faults that ONNX Runtime tolerates, but ONNX's checker does not."""
    graph = model.graph
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    del graph.value_info[:]
    for info in graph.output:
        if info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape"):
            info.type.tensor_type.shape.SetInParent()
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    dependencies = {
        index: [producers[name] for name in list_input_names(node) if name in producers]
        for index, node in enumerate(nodes)
    }
    if any(source >= index for index, sources in dependencies.items() for source in sources):
        sorted_nodes = [copy.copy(nodes[index]) for index in TopologicalSorter(dependencies).static_order()]
        del graph.node[:]
        graph.node.extend(sorted_nodes)


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_WEIGHT_BYTES:
        raise UserError(f"{path} takes {byte_count:,} bytes, but the limit is {MAX_WEIGHT_BYTES:,}")


def _check_node_count(path: Path, node_count: int) -> None:
    if node_count > MAX_NODE_COUNT:
        raise UserError(f"{path} has {node_count:,} nodes, but the limit is {MAX_NODE_COUNT:,}")


def _iterate_nodes(graph: Any) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of a graph or a function, and of the graphs nested in it."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _iterate_nodes(attribute.g)


def _count_inlined_nodes(model: onnx.ModelProto) -> int:
    """Return the node count after inlining, which can be exponential in the file's size."""
    functions = {(entry.domain, entry.name, entry.overload): entry for entry in model.functions}
    node_counts: dict[tuple[str, str, str], int] = {}

    def count_nodes(graph: Any) -> int:
        total = 0
        for node in _iterate_nodes(graph):
            key = node.domain, node.op_type, node.overload
            if key in functions and key not in node_counts:
                node_counts[key] = count_nodes(functions[key])
            total += node_counts.get(key, 1)
        return total

    return count_nodes(model.graph)


def _list_tensors(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Return every tensor that is stored in `graph`."""
    graphs = [graph]
    tensors = []
    for node in _iterate_nodes(graph):
        for attribute in node.attribute:
            if attribute.graphs or attribute.sparse_tensors or attribute.HasField("sparse_tensor"):
                raise ValueError(f"the attribute {attribute.name!r} has an unsupported type")
            tensors += [attribute.t, *attribute.tensors]
            graphs.append(attribute.g)
    for entry in graphs:
        if entry.sparse_initializer:
            raise ValueError("sparse initializers are not supported")
        tensors += entry.initializer
    return tensors


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    """Read the tensors that are stored in other files, which must be in the directory of `path`."""
    directory = path.parent.resolve()
    external_tensors = list(filter(onnx.external_data_helper.uses_external_data, _list_tensors(model.graph)))
    byte_counts = [
        math.prod(map(abs, tensor.dims)) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in external_tensors
    ]
    _check_size(path, path.stat().st_size + sum(byte_counts))
    for tensor, byte_count in zip(external_tensors, byte_counts, strict=True):
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        data_path = (directory / location).resolve()
        subject = f"{path}: the tensor {tensor.name!r:.80} is stored in {location!r:.200}"
        if os.path.isabs(location) or not data_path.is_relative_to(directory):
            raise UserError(f"{subject}, but external data must be in the model's own directory")
        if not data_path.is_file():
            raise UserError(f"{subject}, which is missing; copy it beside the model")
        with data_path.open("rb") as file:
            file.seek(int(fields.get("offset", 0)))
            tensor.raw_data = file.read(min(byte_count, int(fields.get("length", byte_count)) % 2**63))
        if len(tensor.raw_data) < int(fields.get("length", byte_count)):
            raise UserError(f"{subject}, which is truncated")
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
