"""Time feature extraction with the pretrained transformers in minidl, PyTorch, ONNX Runtime and OpenVINO.

Beside each time in int8 or int16 is the relative error of the features.

python benchmarks/features.py
python benchmarks/features.py --precision int8 --threads 1
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import (
    Worker,
    add_timing_options,
    compute_speedup,
    format_measurements,
    measure_step_times,
    print_table_header,
    print_table_row,
    read_processor_name,
)

DINOV2 = "facebook/dinov2-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# The model, the batch size, and an image's height and width or a text's minimum and maximum token count.
CASES = {
    "DINOv2, 224x224": (DINOV2, 8, (224, 224)),
    "DINOv2, 476x364": (DINOV2, 1, (364, 476)),
    "MiniLM, 6 to 40 tokens": (MINILM, 32, (6, 40)),
    "MiniLM, 128 tokens": (MINILM, 8, (128, 128)),
    "MiniLM, 16 tokens": (MINILM, 1, (16, 16)),
}
# No reference implementation has int16, so it is compared with their float32.
ENGINE_NAMES = {
    "float32": ["minidl", "pytorch", "onnxruntime", "openvino"],
    "int16": ["minidl", "onnxruntime", "openvino"],
    "int8": ["minidl", "onnxruntime", "openvino"],
}
# The relative error that rounding may cause in float32.
FEATURE_TOLERANCE = 1e-3


def load_case(worker: Worker, case_name: str, precision: str) -> np.ndarray:
    """Load the step of a case in `worker`, and return its features."""
    model_name, batch_size, sizes = CASES[case_name]
    with tempfile.TemporaryDirectory() as directory:
        features_path = str(Path(directory, "features.npy"))
        worker.call_method(
            "load_step",
            step_name="extraction",
            engine_name=worker.engine_name,
            model_name=model_name,
            batch_size=batch_size,
            sizes=sizes,
            thread_count=worker.options.threads,
            precision=precision,
            features_path=features_path,
        )
        return np.load(features_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--precision", choices=ENGINE_NAMES, default="float32")
    parser.add_argument("--engines", nargs="+", help="default: all that suit the precision")
    parser.add_argument("--case", default="", help="run only the rows whose names contain this text")
    add_timing_options(parser)
    options = parser.parse_args()
    engine_names = options.engines or ENGINE_NAMES[options.precision]
    print(f"ms per batch; {options.precision}; {read_processor_name()}; threads: {options.threads}\n")
    print_table_header("model", "batch", *engine_names, "best reference / minidl")
    workers = [Worker(name, "feature_extraction", options) for name in engine_names]
    for case_name, (_, batch_size, _) in CASES.items():
        if options.case not in case_name:
            continue
        expected = load_case(workers[0], case_name, "float32")
        errors = [
            np.linalg.norm(load_case(worker, case_name, options.precision) - expected)
            / np.linalg.norm(expected)
            for worker in workers
        ]
        if options.precision != "int8" and max(errors) > FEATURE_TOLERANCE:
            sys.exit(f"the engines disagree on {case_name}; their relative errors are {errors}")
        step_times = measure_step_times(workers, options.rounds)
        cells = format_measurements(step_times)
        if options.precision != "float32":
            cells = [f"{cell} ({error:.2%})" for cell, error in zip(cells, errors, strict=True)]
        print_table_row(case_name, batch_size, *cells, f"{compute_speedup(step_times):.2f}")
    for worker in workers:
        worker.close()


if __name__ == "__main__":
    main()
