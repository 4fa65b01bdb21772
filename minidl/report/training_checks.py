"""Detects dead units, vanishing gradients and overfitting, and reports them as diagnostics."""

import numpy as np

from minidl.diagnostics import report_critical
from minidl.network import Node
from minidl.report.histograms import LogRecord
from minidl.training.model import Model
from minidl.utils.formatting import format_number
from minidl.utils.names import format_names
from minidl.utils.shapes import Arrays

MIN_DEAD_UNIT_FRACTION = 0.9
VANISHING_GRADIENT_RATIO = 1e-9  # relative to the gradient at the output
OVERFITTING_LOSS_RATIO = 1.15  # of the validation loss to its minimum
# The rise must also be this fraction of the first validation loss; less is noise in a solved task.
MIN_OVERFITTING_RISE = 0.05


def check_layers(model: Model, inputs: Arrays, targets: Arrays) -> None:
    """Report the layers of `model` that have dead units or get no gradient on one batch."""
    dead_fractions: dict[str, float] = {}
    max_gradients: dict[str, float] = {}

    def record_tensor(node: Node, tensor_name: str, array: np.ndarray) -> None:
        if tensor_name == "gradient":
            max_gradients[node.name] = float(max(array.max(), -array.min()))
        elif node.layer.activation:
            dead_fractions[node.name] = 1 - array.reshape(-1, array.shape[-1]).any(0).mean()

    model.inspect_batch(inputs, targets, record_tensor, input_gradient=False)
    dead_layers = [name for name, fraction in dead_fractions.items() if fraction >= MIN_DEAD_UNIT_FRACTION]
    if dead_layers:
        fraction = min(dead_fractions[name] for name in dead_layers)
        sample_count = len(next(iter(inputs.values())))
        report_critical(
            "dead-units",
            f"Dead units in {format_names(dead_layers)}: {fraction:.0%} output zero for each of "
            f"{sample_count} samples. Try a lower optimizer.lr, batch norm or leaky_relu.",
        )
    output_gradient = max(max_gradients.get(node.name, 0) for node in model.network.output_nodes.values())
    threshold = VANISHING_GRADIENT_RATIO * output_gradient
    trainable_layers = [
        node.name for node in model.graph.nodes if node.layer.parameters and not node.layer.frozen
    ]
    stalled_layers = [name for name in trainable_layers if max_gradients.get(name, np.inf) < threshold]
    if stalled_layers:
        message = f"Vanishing gradient in {format_names(stalled_layers)}: the parameters there do not learn."
        report_critical("vanishing-gradient", message)


def check_overfitting(epoch_records: list[LogRecord]) -> None:
    """Report a validation loss that stayed well above its minimum while the training loss fell.

    `epoch_records` are the lines of metrics.jsonl.
    """
    records = [
        record for record in epoch_records if None not in (record.get("val_loss"), record["train_loss"])
    ]
    if len(records) < 3:
        return
    best = min(records, key=lambda record: record["val_loss"])
    last = records[-1]
    recent_loss = min(record["val_loss"] for record in records[-2:])
    threshold = max(
        OVERFITTING_LOSS_RATIO * best["val_loss"],
        best["val_loss"] + MIN_OVERFITTING_RISE * records[0]["val_loss"],
    )
    if recent_loss <= threshold or last["train_loss"] >= min(best["train_loss"], last["val_loss"]):
        return
    report_critical(
        "overfitting",
        f"The model overfits: after epoch {best['epoch']} the validation loss rose from "
        f"{format_number(best['val_loss'], 3)} to {format_number(last['val_loss'], 3)}, while the training "
        f"loss fell to {format_number(last['train_loss'], 3)}. The best epoch was kept; "
        "more data, augmentation, dropout or weight decay may help.",
    )
