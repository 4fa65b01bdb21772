"""`minidl import`."""

import re
from pathlib import Path

from minidl.errors import UserError
from minidl.utils.extras import import_extra
from minidl.utils.formatting import format_count
from minidl.utils.terminal import print_info


def run(path: Path, out: Path, shape: list[str] | None, output: list[str] | None, overwrite: bool) -> None:
    shapes = dict(map(_parse_shape, shape or []))
    for module in ("onnxruntime", "onnx"):
        import_extra(module, "onnx", "Importing")
    from minidl.onnx.importing.importer import import_onnx

    result = import_onnx(path, out, shapes, output or [], overwrite)
    graph = result.model.graph
    layers = format_count(len(graph.nodes_by_layer), "layer")
    parameters = format_count(sum(node.parameter_count for node in graph.nodes), "parameter")
    print_info(f"wrote {out} and {result.weights_path}: {layers}, {parameters}")
    print_info(
        f"largest difference between ONNX Runtime and minidl: {result.difference:.2g} of the largest output"
    )


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    """Return the input's name, or "" if it is omitted, and the sizes."""
    name, _, sizes = text.rpartition("=")
    if not re.fullmatch(r"[1-9][0-9]{0,8}([,x][1-9][0-9]{0,8})*", sizes):
        raise UserError(f"--shape is {text!r}, expected positive sizes such as 3,224,224 or pixels=3,224,224")
    return name, tuple(map(int, re.split("[,x]", sizes)))
