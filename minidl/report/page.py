"""Renders report.html from the files of a run directory, during or after the run."""

import contextlib
import importlib.util
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from minidl import __version__
from minidl.config.section import Origin
from minidl.config.yaml_text import parse_yaml
from minidl.diagnostics import collect_diagnostics
from minidl.errors import UserError
from minidl.report import charts
from minidl.report.graph_drawing import lay_out_graph
from minidl.report.histograms import LogRecord
from minidl.report.training_checks import check_overfitting
from minidl.serialization.run_directory import HISTOGRAMS_LOG, LOSSES_LOG, METRICS_LOG, RunDirectory
from minidl.utils import formatting

MAX_RIDGES_PER_TENSOR = 10
MAX_HISTOGRAMS_PER_PAGE = 1500  # keeps rendering under a second


class _TemplateCache(jinja2.FileSystemBytecodeCache):
    """Keeps compiled templates beside this module's bytecode. Compiling them takes longer than rendering."""

    def __init__(self) -> None:
        directory = os.path.dirname(importlib.util.cache_from_source(__file__))
        super().__init__(directory, f"%s.minidl-{__version__}.jinja-{jinja2.__version__}.cache")

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with contextlib.suppress(OSError):  # a read-only installation, as Python does for bytecode
            super().dump_bytecode(bucket)


def write_report(run: RunDirectory, summary: dict[str, Any]) -> None:
    """Write the report of `run`. `summary` is the contents of its summary.json."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, bytecode_cache=_TemplateCache(), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(
        format_duration=formatting.format_duration,
        format_number=formatting.format_number,
        get_metric_label=_get_metric_label,
        format_metric_value=formatting.format_metric_value,
    )
    try:
        page = environment.get_template("report.html").render(_create_template_context(run, summary))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, jinja2.UndefinedError) as error:
        raise UserError(f"a log or the summary in {run.path} is damaged ({error!r})") from None
    run.write_file(run.report, page)


def _get_metric_label(evaluation: dict[str, Any], metric_name: str) -> str:
    """Return the label that the task of one output's `evaluation` gave the metric, or else the usual one."""
    return evaluation.get("metric_labels", {}).get(metric_name) or formatting.format_metric_name(metric_name)


def _create_template_context(run: RunDirectory, summary: dict[str, Any]) -> dict[str, Any]:
    """Return the variables of report.html: `summary`, with the config, the charts and the warnings."""
    epoch_records = [json.loads(line) for line in run.iterate_log_lines(METRICS_LOG)]
    step_records = [json.loads(line) for line in run.iterate_log_lines(LOSSES_LOG)]
    with collect_diagnostics(propagate=True) as diagnostics:
        check_overfitting(epoch_records)
    warnings = dict.fromkeys([*summary["findings"], *map(str, diagnostics)])
    config_text = run.config.read_text("utf-8", "replace")
    directories = _find_parent_directories(parse_yaml(config_text.encode(), Origin(str(run.config)))[0])
    return summary | {
        "name": run.path.resolve().name,
        "config": _remove_directories(config_text, directories),
        "epoch": epoch_records[-1]["epoch"] if epoch_records else 0,
        "warnings": [_remove_directories(warning, directories) for warning in warnings],
        "charts": _create_learning_curves(epoch_records, step_records, summary["steps_per_epoch"]),
        "evaluations": [_lay_out_evaluation(evaluation) for evaluation in summary["evaluations"]],
        "graph": lay_out_graph(summary["network"]),
        "histograms": _create_histogram_charts(run),
    }


def _find_parent_directories(config: Any) -> list[str]:
    """Return the parent directory of each absolute path in `config`, longest first, with a final slash."""
    parents = {os.path.dirname(text) for text in _iterate_strings(config) if os.path.isabs(text)}
    return sorted((parent + os.sep for parent in parents - {os.sep}), key=len, reverse=True)


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield the strings in nested dicts and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _remove_directories(text: str, directories: list[str]) -> str:
    """Return `text` without `directories`: a report is shared, and absolute paths can name their user."""
    for directory in directories:
        text = text.replace(directory, "")
    return text


def _create_learning_curves(
    epoch_records: list[LogRecord], step_records: list[LogRecord], steps_per_epoch: int
) -> list[charts.Chart]:
    """Return charts of the loss, of each validation metric and, if it varies, of the learning rate."""

    def get_points(records: list[LogRecord], key: str) -> charts.Points:
        return [
            (record["step"] / steps_per_epoch, record[key])
            for record in records
            if record.get(key) is not None
        ]

    if len(step_records) > 2 * len(epoch_records):
        training_losses = get_points(step_records, "loss")
        learning_rates = get_points(step_records, "lr")
    else:
        training_losses = get_points(epoch_records, "train_loss")
        learning_rates = get_points(epoch_records, "lr")
    losses = {"training": training_losses, "validation": get_points(epoch_records, "val_loss")}
    curves = [charts.create_line_chart("loss", losses, allow_log=True)]
    for key in epoch_records[-1] if epoch_records else []:
        if key.startswith("val_") and key != "val_loss":
            title = formatting.format_metric_name(key.removeprefix("val_"))
            curves.append(charts.create_line_chart(title, {"validation": get_points(epoch_records, key)}))
    if len({rate for _, rate in learning_rates}) > 1:
        curves.append(charts.create_line_chart("learning rate", {"training": learning_rates}))
    return [curve for curve in curves if curve]


def _lay_out_evaluation(evaluation: dict[str, Any]) -> dict[str, Any]:
    """Return one output's `evaluation` with its charts laid out, and without its samples' directory."""
    evaluation_charts = [charts.create_unit_chart(curve) for curve in evaluation.get("charts", [])]
    # A row of `points` has the actual value of each target, then the predicted ones.
    rows = evaluation.get("points", [])
    target_names = evaluation.get("targets", [""]) if rows else []
    for index, name in enumerate(target_names):
        points = [row[index :: len(target_names)] for row in rows]
        title_prefix = f"{name}: " if len(target_names) > 1 else ""
        evaluation_charts.append(charts.create_scatter_chart(points, title_prefix))
    prefix = os.path.commonprefix([sample["name"] for sample in evaluation["worst"]])  # noqa: RUF071
    directory_length = prefix.replace(os.sep, "/").rfind("/") + 1
    worst_samples = [sample | {"name": sample["name"][directory_length:]} for sample in evaluation["worst"]]
    return evaluation | {"charts": evaluation_charts, "worst": worst_samples}


def _create_histogram_charts(run: RunDirectory) -> dict[str, dict[str, charts.Chart]]:
    """Return ridgeline charts by layer and tensor, for evenly spaced steps. The log may exceed memory."""
    line_counts = Counter(map(_get_step_prefix, run.iterate_log_lines(HISTOGRAMS_LOG)))
    if not line_counts:
        return {}
    steps = list(line_counts)
    ridge_count = max(2, min(MAX_RIDGES_PER_TENSOR, MAX_HISTOGRAMS_PER_PAGE // max(line_counts.values())))
    spacing = (len(steps) - 1) / (ridge_count - 1)
    shown_steps = {steps[min(math.ceil(index * spacing), len(steps) - 1)] for index in range(ridge_count)}
    records_by_tensor: dict[tuple[str, str], list[LogRecord]] = defaultdict(list)
    for line in run.iterate_log_lines(HISTOGRAMS_LOG):
        if _get_step_prefix(line) in shown_steps:
            record = json.loads(line)
            records_by_tensor[record["layer"], record["tensor"]].append(record)
    charts_by_layer: dict[str, dict[str, charts.Chart]] = defaultdict(dict)
    for (layer_name, tensor_name), records in records_by_tensor.items():
        charts_by_layer[layer_name][tensor_name] = charts.create_ridgeline_chart(records)
    return charts_by_layer


def _get_step_prefix(line: bytes) -> bytes:
    """Return the start of a histogram record's JSON, which holds its step, without parsing the rest."""
    return line[: line.index(b",")]
