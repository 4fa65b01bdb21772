"""`minidl export`."""

from pathlib import Path

from minidl.api import load
from minidl.cli.arguments import select_status_printer
from minidl.onnx.export import export_onnx


def run(run_path: Path, output_path: Path, int8: bool, overwrite: bool) -> None:
    result = export_onnx(load(run_path), output_path, overwrite, int8)
    print_message = select_status_printer(output_path)
    print_message(f"wrote {output_path}: {_format_shapes(result.inputs)} -> {_format_shapes(result.outputs)}")
    if result.quantization is None:
        print_message(f"largest difference between ONNX Runtime and minidl: {result.difference:.2g}")
        return
    print_message(f"evaluated on {result.quantization.split_description}")
    for change in result.quantization.changes:
        print_message(str(change))


def _format_shapes(sample_shapes: dict[str, tuple[int, ...]]) -> str:
    """Return text such as "input (N, any, any, 3), age (N,)". A size of -1 is any size."""
    entries = []
    for name, shape in sample_shapes.items():
        sizes = ", ".join("any" if size < 0 else str(size) for size in shape)
        entries.append(f"{name} (N, {sizes})" if shape else f"{name} (N,)")
    return ", ".join(entries)
