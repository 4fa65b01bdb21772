"""`minidl compare`: runs ranked by their primary metric, with the settings in which they differ."""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from minidl.config import load_config
from minidl.data import Split
from minidl.data.samples import hash_arrays
from minidl.errors import UserError
from minidl.serialization.model_file import read_model_file
from minidl.serialization.run_directory import METRICS_LOG, RunDirectory
from minidl.tasks import METRICS, TASKS, Task
from minidl.training.evaluation import get_metric_key
from minidl.utils.formatting import format_duration, format_metric_name, format_metric_value
from minidl.utils.terminal import print_info, print_table

MAX_SETTINGS_PER_RUN = 8
_MAX_VALUE_LENGTH = 60


@dataclass(eq=False)
class RunResult:
    """What is compared of one run."""

    name: str
    summary: dict[str, Any]
    settings: dict[str, Any]
    """The config's values by dotted key."""
    split_name: str = ""
    metric_values: dict[str, float | None] = field(default_factory=dict)
    """Each output's primary metric, by its key. Empty if the run has no held-out result."""
    metric_definitions: list[tuple[str, int | None]] = field(default_factory=list)
    """For each output, its primary metric and the index of the background class that this excludes."""
    fingerprints: frozenset[str] = frozenset()
    """Runs that have one in common were evaluated on the same samples."""


def compute_split_fingerprints(split: Split, data_path: object) -> list[str]:
    """Return hashes that identify the samples of `split`.

    One hashes the targets with the inputs. Another hashes them with the path and the row numbers, so that
    the same rows match when they are preprocessed differently.
    """
    target_hashes = hash_arrays(split.samples.targets)[split.rows].tobytes()
    identities = [split.samples.input_hashes[split.rows].tobytes()]
    if isinstance(data_path, str | os.PathLike) and os.path.exists(data_path):
        identities.append(os.fsencode(os.path.realpath(data_path)) + split.rows.tobytes())
    return [hashlib.sha256(target_hashes + identity).hexdigest()[:32] for identity in identities]


def read_run_result(run: RunDirectory) -> RunResult:
    """Read `run`. An unfinished run has the validation metrics of its best epoch so far."""
    summary = run.read_summary()
    config = load_config(run.config).to_dict()
    config["layers"] = {layer["name"]: layer for layer in config["layers"]}
    result = RunResult(str(run.path), summary, dict(_flatten_config(config)))
    if not run.best.exists():
        return result
    pipeline = read_model_file(run.best).description["pipeline"]
    tasks = {task.name: task for task in map(TASKS.create, pipeline["outputs"])}
    result.fingerprints = frozenset([pipeline["fingerprint"], *summary.get("scored_on", [])])
    result.metric_definitions = [_get_metric_definition(task, summary) for task in tasks.values()]
    # Sizes that follow from the data are not settings.
    for encoder in pipeline["inputs"]:
        result.settings.pop(f"layers.{encoder['name']}.size", None)
        result.settings.pop(f"layers.{encoder['name']}.token_conf.vocabulary", None)
    for name, task in tasks.items():
        for option in task.get_fitted_layer_options():
            result.settings.pop(f"layers.{name}.{option}", None)
    metric_keys = [get_metric_key(tasks, name, task.primary_metric) for name, task in tasks.items()]
    try:
        result.split_name, result.metric_values = _read_metric_values(run, summary, metric_keys)
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"a log or the summary in {run.path} is damaged ({error!r})") from None
    return result


def _get_metric_definition(task: Task, summary: dict[str, Any]) -> tuple[str, int | None]:
    """Return the primary metric of `task`, and the index of the class that it excluded in this run."""
    is_format_1 = "evaluation" in summary
    if is_format_1 and task.primary_metric == "dice":  # which always excluded the first class
        return "dice", 0
    return task.primary_metric, task.get_background_index()


def _read_metric_values(
    run: RunDirectory, summary: dict[str, Any], metric_keys: list[str]
) -> tuple[str, dict[str, float | None]]:
    """Return the name of the evaluated split, and the value of each of `metric_keys` that the run has."""
    evaluations = summary["evaluations"]
    if evaluations:
        values = [evaluation["scores"][evaluation["headline"]] for evaluation in evaluations]
        return evaluations[0]["split"], dict(zip(metric_keys, values, strict=True))
    records = [json.loads(line) for line in run.iterate_log_lines(METRICS_LOG)]
    best_record: dict[str, Any] = next(
        (record for record in records if record["epoch"] == summary["best_epoch"]), {}
    )
    sample_counts = summary["samples"]
    is_cross_validated = summary.get("members", 1) > 1 and sample_counts.get("val") == sample_counts["train"]
    split_name = "out-of-fold" if is_cross_validated else "validation"
    return split_name, {key: best_record[f"val_{key}"] for key in metric_keys if f"val_{key}" in best_record}


def _flatten_config(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf of nested dicts that is not None."""
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _flatten_config(child, f"{key}.{name}".lstrip("."))
    elif value is not None:
        yield key, value


def _explain_incomparable(run: RunResult, other: RunResult) -> str:
    """Return why `run` cannot be ranked against `other`, or "" if it can."""
    if run.metric_definitions != other.metric_definitions:
        return "another metric"
    has_same_samples = bool(run.fingerprints & other.fingerprints)
    has_same_path = run.settings.get("data.path") == other.settings.get("data.path")
    if run.split_name != other.split_name and (has_same_samples or has_same_path):
        return f"{run.split_name} samples, not {other.split_name} ones"
    return "" if has_same_samples else "other data, or another split of it"


def _get_sort_key(run: RunResult) -> float:
    """Return a number that is lowest for the best value of the first output's primary metric."""
    value = next(iter(run.metric_values.values()))
    if value is None:
        return math.inf
    metric_name, _ = run.metric_definitions[0]
    return -value if METRICS[metric_name].higher_is_better else value


def _describe_differences(runs: list[RunResult]) -> list[str]:
    """Return each run's settings that differ among `runs`. Other architectures show a layer count."""
    all_settings = [run.settings for run in runs]
    architectures = {tuple(_list_layer_keys(settings, ".type")) for settings in all_settings}
    if len(architectures) > 1:
        all_settings = [_replace_layers_with_count(settings) for settings in all_settings]
    differing_keys = [
        key
        for key in dict.fromkeys(key for settings in all_settings for key in settings)
        if any(settings.get(key) != all_settings[0].get(key) for settings in all_settings)
    ]
    descriptions = []
    for settings in all_settings:
        assignments = [f"{key}={_format_setting(settings[key])}" for key in differing_keys if key in settings]
        description = " ".join(assignments[:MAX_SETTINGS_PER_RUN])
        if len(assignments) > MAX_SETTINGS_PER_RUN:
            description += f" and {len(assignments) - MAX_SETTINGS_PER_RUN} more"
        descriptions.append(description)
    return descriptions


def _list_layer_keys(settings: dict[str, Any], suffix: str) -> list[str]:
    return [key for key in settings if key.startswith("layers.") and key.endswith(suffix)]


def _replace_layers_with_count(settings: dict[str, Any]) -> dict[str, Any]:
    other_settings = {key: value for key, value in settings.items() if not key.startswith("layers.")}
    return other_settings | {"layers": len(_list_layer_keys(settings, ".name"))}


def _format_setting(value: Any) -> str:
    """Return `value` as on the command line, shortened to its end if it is long."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text if len(text) <= _MAX_VALUE_LENGTH else f"...{text[-_MAX_VALUE_LENGTH:]}"


def _group_comparable_runs(runs: list[RunResult]) -> list[list[RunResult]]:
    """Return the connected groups of comparable runs, largest first."""
    groups: list[list[RunResult]] = []
    for run in runs:
        linked = [group for group in groups if any(not _explain_incomparable(run, other) for other in group)]
        groups = [group for group in groups if group not in linked]
        groups.append([*(other for group in linked for other in group), run])
    return sorted(groups, key=lambda group: (-len(group), runs.index(group[0])))


def print_comparison(runs: list[RunResult]) -> None:
    """Print a table for each group of comparable runs, then the runs that have no held-out metric."""
    groups = _group_comparable_runs([run for run in runs if run.metric_values])
    for group in groups:
        if group is not groups[0]:
            reference = groups[0][0]
            print_info(
                f"\nNot comparable with {reference.name}: {_explain_incomparable(group[0], reference)}."
            )
        _print_group(group, other_runs=[other[0] for other in groups if other is not group])
    for run in runs:
        if not run.metric_values:
            print_info(f"{run.name}{_format_status(run)} has no held-out metric.")


def _print_group(group: list[RunResult], other_runs: list[RunResult]) -> None:
    """Print the table of `group`. A single run's settings are compared with the first of `other_runs`."""
    first = group[0]
    if len(group) > 1:
        print_info(f"Evaluated on the same {first.split_name} samples, the best first:")
        compared_runs = group
    else:
        print_info(f"Evaluated on {first.split_name} samples:")
        compared_runs = [first, *other_runs[:1]]
    differences = dict(zip(compared_runs, _describe_differences(compared_runs), strict=True))
    headers = ["run", *map(format_metric_name, first.metric_values), "epoch", "time", "settings that differ"]
    rows = []
    for run in sorted(group, key=_get_sort_key):
        values = [format_metric_value(key, value) for key, value in run.metric_values.items()]
        epoch = f"{run.summary['best_epoch']} of {run.summary['epochs']}{_format_status(run)}"
        rows.append([run.name, *values, epoch, format_duration(run.summary["seconds"]), differences[run]])
    print_table(headers, rows, len(headers))


def _format_status(run: RunResult) -> str:
    status = run.summary["status"]
    return {"finished": "", "running": " (unfinished)"}.get(status, f" ({status})")
