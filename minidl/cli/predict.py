"""`minidl predict`."""

import os
from pathlib import Path

from minidl.api import load
from minidl.cli.arguments import apply_data_overrides, get_precision_override, select_status_printer
from minidl.errors import UserError
from minidl.inference.writing import write_predictions


def run(
    run_path: Path,
    arguments: list[str],
    output_path: Path | None,
    keep: list[str] | None,
    threshold: float | None,
    interval: float | None,
    layer: str | None,
    overlays: Path | None,
    probabilities: Path | None,
    force: bool,
    overwrite: bool,
) -> None:
    model = load(run_path, get_precision_override(arguments))
    input_paths = apply_data_overrides(arguments, model.config)
    if not input_paths:
        raise UserError("there is no INPUT to predict for")
    for path in input_paths:
        if not os.path.exists(path):  # a text model would otherwise predict for the mistyped name itself
            raise UserError(f"{path} does not exist")
    stream = model.stream_predictions(input_paths, layer, force, keep or (), threshold, interval)
    options = {"overlays": overlays, "probabilities": probabilities}
    extra_directories = {kind: directory for kind, directory in options.items() if directory}
    print_message = select_status_printer(output_path)
    for message in write_predictions(stream, input_paths, output_path, overwrite, extra_directories):
        print_message(message)
