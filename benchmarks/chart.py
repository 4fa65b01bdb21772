"""Draw the README's bar chart from the file that `steps.py --json` writes.

python benchmarks/chart.py steps.json docs/speed.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

# Midtones, which are legible on light and dark backgrounds.
TEXT_COLOR = "#7d8590"
MINIDL_COLOR = "#1f8f6b"
REFERENCE_COLOR = "#aab2bd"
ENGINE_LABELS = {
    "pytorch": "PyTorch",
    "tensorflow": "TensorFlow",
    "xla": "TensorFlow",
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
}


def format_milliseconds(value: float) -> str:
    return f"{value:.0f} ms" if value >= 10 else f"{value:#.2g} ms"


def draw_bars(axes: Axes, row_index: int, step_times: dict[str, float]) -> None:
    """Draw the speed of minidl and of the fastest other engine, given milliseconds by engine name."""
    reference_times = dict(step_times)
    minidl_time = reference_times.pop("minidl")
    reference_name = min(reference_times, key=reference_times.__getitem__)
    reference_time = reference_times[reference_name]
    speedup = reference_time / minidl_time
    bars = axes.barh(
        [row_index - 0.19, row_index + 0.19], [speedup, 1], height=0.36, color=[MINIDL_COLOR, REFERENCE_COLOR]
    )
    labels = [
        f"minidl {speedup:.1f}x, {format_milliseconds(minidl_time)}",
        f"{ENGINE_LABELS.get(reference_name, reference_name)}, {format_milliseconds(reference_time)}",
    ]
    minidl_label, _ = axes.bar_label(bars, labels, padding=4)
    minidl_label.set(color=MINIDL_COLOR, weight="bold")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results_path", type=Path)
    parser.add_argument("output_path", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results_path.read_text())
    networks = results["networks"]

    plt.rcParams.update(
        {"text.color": TEXT_COLOR, "ytick.color": TEXT_COLOR, "font.size": 10, "svg.hashsalt": "minidl"}
    )
    figure, axes = plt.subplots(figsize=(7.5, 0.9 + 0.52 * len(networks)), layout="constrained")
    for row_index, step_times in enumerate(networks.values()):
        draw_bars(axes, row_index, step_times)
    axes.set_yticks(range(len(networks)), list(networks))
    axes.invert_yaxis()
    axes.margins(x=0.36, y=0.02)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    hardware = f"{results['processor']}, {results['threads']} threads"
    axes.set_title(f"Training speed against the fastest other framework ({hardware})", loc="left", size=11)
    figure.savefig(options.output_path, transparent=True, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
