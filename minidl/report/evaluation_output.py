"""Prints an evaluation: the tables and the JSON object of `eval`, and the lines that end a training run."""

from typing import Any

from minidl.tasks import Details
from minidl.training.evaluation import Evaluation, OutputEvaluation
from minidl.utils.formatting import format_metric_name, format_metric_value, format_number, to_json_number
from minidl.utils.terminal import print_info, print_table

# Limits of what fits a terminal.
MAX_MATRIX_CLASSES = 20
MAX_MATRIX_HEADING_CHARACTERS = 50
MAX_CLASS_ROWS = 200
MAX_IMPORTANT_COLUMNS = 3


def format_result_lines(summary: dict[str, Any]) -> list[str]:
    """Return the lines that end a training run, from the contents of its summary.json."""
    lines = []
    for result in summary["evaluations"]:
        lines += _format_summary_result(result, summary["best_epoch"])
    return lines


def _format_summary_result(result: dict[str, Any], best_epoch: int) -> list[str]:
    """Return the lines that describe `result`, one of the evaluations in summary.json."""
    metric_name = result["headline"]
    labels = result.get("metric_labels", {})
    metrics = ", ".join(
        f"{labels.get(name) or format_metric_name(name)} {format_metric_value(name, value)}"
        for name, value in result["scores"].items()
    )
    output = f"{result['output']}: " if result["output"] else ""
    samples = f"{result['samples']:,} {result['split']} samples"
    lines = [f"best model (epoch {best_epoch}) on {samples}: {output}{metrics}"]
    lines += [f"  {line}" for line in _format_breakdown(result, metric_name)]
    baseline = format_metric_value(metric_name, result["baseline"])
    if result["baseline_name"]:
        lines.append(f"  baseline: {baseline}, by predicting {result['baseline_name']}")
    if "linear_baseline" in result:
        linear_baseline = format_metric_value(metric_name, result["linear_baseline"])
        lines.append(f"  linear baseline: {linear_baseline}, by {result['linear_baseline_name']}")
    if result["folds"]:
        lines.append(
            f"  each fold: {', '.join(format_metric_value(metric_name, value) for value in result['folds'])}"
        )
    columns = result["importance"]["columns"] if result["importance"] else []
    if names := [column["name"] for column in columns[:MAX_IMPORTANT_COLUMNS] if (column["loss"] or 0) > 0]:
        lines.append(f"  most important columns: {', '.join(names)}")
    return lines


def _format_breakdown(details: Details, metric_name: str) -> list[str]:
    """Return lines on the confidence interval and the subsets of the primary metric, `metric_name`."""
    label = details.get("metric_labels", {}).get(metric_name, metric_name)
    lines = []
    if "interval" in details:
        low, high = (format_metric_value(metric_name, bound) for bound in details["interval"])
        lines.append(f"95% confidence interval of the {label}: {low} to {high}")
    for subset in details.get("subsets", []):
        value = format_metric_value(metric_name, subset[metric_name])
        lines.append(f"{label} for {subset['name']}: {value}, on {subset['samples']:,} samples")
    return lines


def convert_to_json(evaluation: Evaluation) -> dict[str, Any]:
    """Return the object that `eval --json` prints. Several outputs' results are under "outputs"."""
    outputs = {name: _convert_output_to_json(result) for name, result in evaluation.outputs.items()}
    totals = {"samples": evaluation.sample_count, "loss": evaluation.loss}
    totals |= {f"{name}.loss": value for name, value in evaluation.auxiliary_losses.items()}
    return totals | ({"outputs": outputs} if len(outputs) > 1 else outputs.popitem()[1])


def _convert_metrics(metrics: dict[str, float]) -> dict[str, Any]:
    return {name: to_json_number(value) for name, value in metrics.items()}


def _convert_output_to_json(result: OutputEvaluation) -> dict[str, Any]:
    """Return one output's metrics, baseline and details under the keys of `eval --json`."""
    values = _convert_metrics(result.metrics)
    values["baseline"] = {"name": result.baseline_name, **_convert_metrics(result.baseline)}
    if result.linear_baseline:
        values["linear_baseline"] = {
            "name": result.linear_baseline_name,
            **_convert_metrics(result.linear_baseline),
        }
    if "interval" in result.details:
        values[f"{result.task.primary_metric}_interval"] = result.details["interval"]
    for key in ("subsets", "classes", "confusion"):
        if key in result.details:
            values[key] = result.details[key]
    if result.fold_metrics:
        values["folds"] = list(map(to_json_number, result.fold_metrics))
    values["findings"] = result.warnings
    return values


def _format_cell(value: float | None) -> str:
    """Return `value` with four decimals, which aligns a column, unless its magnitude needs another form."""
    if value is None:
        return "-"
    if value == 0 or 1e-2 <= abs(value) < 10:
        return f"{value:.4f}"
    return format_number(value, 5)


def print_evaluation(evaluation: Evaluation) -> None:
    """Print each output's metrics beside the baseline's, then its per-class tables."""
    for name, result in evaluation.outputs.items():
        print_info(f"\noutput {name!r}\n" if len(evaluation.outputs) > 1 else "")
        labels = result.details["metric_labels"]
        columns = {"model": result.metrics}
        if result.linear_baseline:
            columns["linear baseline"] = result.linear_baseline
        if result.baseline_name:
            columns[f"baseline: {result.baseline_name}"] = result.baseline
        rows = [
            [label, *(_format_cell(values[key]) for values in columns.values())]
            for key, label in labels.items()
        ]
        loss = _format_cell(result.metrics.get("loss", evaluation.loss))
        print_table(["", *columns], [*rows, ["loss", loss, *[""] * (len(columns) - 1)]])
        metric_name = result.task.primary_metric
        lines = _format_breakdown(result.details, metric_name)
        if result.linear_baseline:
            lines.append(f"linear baseline: {result.linear_baseline_name}")
        if result.fold_metrics:
            lines.append(
                f"{labels[metric_name]} of each fold: {', '.join(map(_format_cell, result.fold_metrics))}"
            )
        if lines:
            print_info("\n".join(["", *lines]))
        if "classes" in result.details:
            _print_class_table(result.details)
        if "confusion" in result.details:
            _print_confusion_matrix(result.details)
    for name, value in evaluation.auxiliary_losses.items():
        print_info(f"\nloss of {name!r}, before its weight: {_format_cell(value)}")


def _print_class_table(details: Details) -> None:
    """Print each class's count and metrics, up to MAX_CLASS_ROWS."""
    headings = details["class_scores"]
    rows = []
    for row in details["classes"][:MAX_CLASS_ROWS]:
        rows.append([row["name"], f"{row['count']:,}", *(_format_cell(row[key]) for key in headings)])
    print_info()
    print_table(["class", details["unit"], *headings.values()], rows)
    if omitted_count := len(details["classes"]) - len(rows):
        print_info(f"and {omitted_count:,} more; --json has them all.")


def _print_confusion_matrix(details: Details) -> None:
    """Print the confusion matrix, with a row for each true class, unless it is too wide."""
    names = [row["name"] for row in details["classes"]]
    if len(names) > MAX_MATRIX_CLASSES:
        print_info("\nThe confusion matrix is too wide to show; --json has it.")
        return
    column_labels = row_labels = names
    if sum(map(len, names)) > MAX_MATRIX_HEADING_CHARACTERS:
        column_labels = [f"#{number}" for number in range(1, len(names) + 1)]
        row_labels = [f"{label} {name}" for label, name in zip(column_labels, names, strict=True)]
    rows = [
        [label, *map("{:,}".format, counts)]
        for label, counts in zip(row_labels, details["confusion"], strict=True)
    ]
    print_info()
    print_table(["true \\ predicted", *column_labels], rows)
