"""The classic networks inside the `onnx` package, with random weights in place of their constant ones."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

DIRECTORY = Path(onnx.__file__).parent / "backend/test/data/light"
NAMES = sorted(path.stem.removeprefix("light_") for path in DIRECTORY.glob("*.onnx"))


def write_classic_network(name: str, path: Path) -> None:
    """Write the network `name` to `path`. With equal weights, a wrong channel order would go unnoticed."""
    model = onnx.load(DIRECTORY / f"light_{name}.onnx")
    graph = model.graph
    rng = np.random.default_rng(0)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    factor_names = set()
    for node in reversed(graph.node):
        if node.op_type in ("BatchNormalization", "Mul"):
            factor_names.update(node.input[1::3])  # the scale and the variance
        elif node.op_type == "Unsqueeze" and node.output[0] in factor_names:
            factor_names.add(node.input[0])
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = constants[node.input[0]]
        values = rng.random(shape, np.float32) - np.float32(0.5)
        if len(shape) > 1:
            values *= np.float32((12 / shape[np.argmax(shape > 1) + 1 :].prod()) ** 0.5)  # unit gain
        else:
            values = values * np.float32(0.2) + (node.output[0] in factor_names)
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    model.ir_version = max(model.ir_version, 4)  # from here on, an initializer need not be an input
    onnx.save(model, path)
