"""Time `model.predict` on one input beside ONNX Runtime on the exported graph, preprocessing included.

python benchmarks/latency.py RUN INPUT [--calls N]

INPUT is a CSV file, whose rows are passed one at a time as dicts, or a directory of images. Both engines
start from the same dict, text or file, use one thread, and end with the probabilities or values.
"""

import argparse
import csv
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import minidl
from minidl import kernels
from minidl.diagnostics import collect_diagnostics
from minidl.utils.extras import import_extra

INPUT_COUNT = 20  # the distinct inputs, which each engine predicts in one turn


def parse_cell(text: str) -> float | str | None:
    try:
        return float(text)
    except ValueError:
        return None if text in ("", "NA") else text


def read_inputs(path: Path) -> list[Any]:
    if path.is_dir():
        return sorted(map(str, [*path.rglob("*.jpg"), *path.rglob("*.png")]))[:INPUT_COUNT]
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))[:INPUT_COUNT]
    return [{name: parse_cell(text) for name, text in row.items()} for row in rows]


def convert_record(is_text_by_name: dict[str, bool], record: dict[str, Any]) -> dict[str, np.ndarray]:
    return {
        name: np.array([record[name] or ""], object) if is_text else np.array([record[name]], np.float64)
        for name, is_text in is_text_by_name.items()
    }


def convert_text(tokenizer: Any, length: int, text: str) -> dict[str, np.ndarray]:
    token_ids = tokenizer.encode(" ".join(text.split())).ids
    tokens = np.full((1, length), -1, np.int32)
    tokens[0, : len(token_ids)] = token_ids
    return {"input": tokens}


def convert_image(mode: str, white: float, path: str) -> dict[str, np.ndarray]:
    image = ImageOps.exif_transpose(Image.open(path)).convert(mode)
    pixels = np.atleast_3d(np.asarray(image, np.float32))[None]
    return {"input": pixels if white == 255 else pixels * (white / 255)}


def create_onnx_predictor(model: minidl.Model) -> Callable[[Any], np.ndarray]:
    """Export `model`, and return a function that prepares one input as docs/export.md says and runs it."""
    runtime = import_extra("onnxruntime", "onnx", "This benchmark")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as directory:
        minidl.export_onnx(model, Path(directory, "model.onnx"))
        session = runtime.InferenceSession(Path(directory, "model.onnx"), options)
    client_steps = json.loads(session.get_modelmeta().custom_metadata_map["outside_steps"])
    graph_inputs = session.get_inputs()
    last_size = graph_inputs[0].shape[-1]
    if "tokenize" in client_steps:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(client_steps["tokenize"]["tokenizer"])
        create_inputs = functools.partial(convert_text, tokenizer, last_size)
    elif "decode" in client_steps:
        white = client_steps.get("framing", {}).get("white", 255)
        create_inputs = functools.partial(convert_image, "RGB" if last_size == 3 else "L", white)
    else:
        create_inputs = functools.partial(
            convert_record, {entry.name: entry.type == "tensor(string)" for entry in graph_inputs}
        )
    output_names = [session.get_outputs()[0].name]
    return lambda item: session.run(output_names, create_inputs(item))[0]


def predict_values(model: minidl.Model, item: Any) -> np.ndarray:
    result = model.predict([item], force=True)
    return result.predictions if result.probabilities is None else result.probabilities


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("input", type=Path)
    parser.add_argument("--calls", type=int, default=1000)
    options = parser.parse_args()
    kernels.set_threads(1)
    model = minidl.load(options.run)
    items = read_inputs(options.input)
    first_encoder = next(iter(model.pipeline.encoders.values()))
    if first_encoder.type == "sentences":
        items = [record[first_encoder.column] for record in items]
    engines = {
        "minidl": functools.partial(predict_values, model),
        "ONNX Runtime": create_onnx_predictor(model),
    }
    difference = max(np.abs(engines["minidl"](item) - engines["ONNX Runtime"](item)).max() for item in items)
    durations: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(max(1, options.calls // len(items))):
        for name, predict in engines.items():
            start_time = time.process_time()
            for item in items:
                predict(item)
            durations[name].append((time.process_time() - start_time) / len(items))
    medians = {name: statistics.median(seconds) for name, seconds in durations.items()}
    times = ", ".join(f"{name} {seconds * 1e6:,.0f} us" for name, seconds in medians.items())
    speedup = medians["ONNX Runtime"] / medians["minidl"]
    print(f"{options.run}: {times}; speedup {speedup:.2f}; largest difference {difference:.2g}")


if __name__ == "__main__":
    with collect_diagnostics():
        main()
