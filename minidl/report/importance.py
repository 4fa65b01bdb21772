"""Permutation importance: the increase in held-out loss when one column is shuffled among the rows."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.data import Split
from minidl.data.protocols import iterate_columns
from minidl.report.budget import estimate_forward_cost
from minidl.training.evaluation import evaluate_split, select_evaluation_batch_size
from minidl.training.model import Model
from minidl.utils.formatting import to_json_number
from minidl.utils.shapes import Arrays

MAX_LISTED_COLUMNS = 20  # for each output
MAX_PERMUTATION_COUNT = 5  # of one column
MIN_ROW_COUNT, MAX_ROW_COUNT = 150, 2000
MIN_PASS_COUNT, MAX_PASS_COUNT = 60, 300  # evaluations of those rows
_ENCODING_COST_FACTOR = 30  # encoding a value costs about as much as storing this many

type Column = tuple[str, int | None]
"""An input's name, and an index among its encoder's columns or None for the whole input."""
type OutputMetrics = dict[str, np.ndarray]
"""By output name, the loss and the primary metric, or the changes in them."""


class PermutedSplit(Split):
    """The rows at `indices` of `split`, encoded in advance, in which columns can be permuted."""

    def __init__(self, model: Model, split: Split, indices: np.ndarray) -> None:
        super().__init__(split.samples, split.rows[indices], split.pipeline)
        self.folds = None if split.folds is None else split.folds[indices]
        self.raw_inputs = {
            name: raw[self.rows]
            for name, raw in self.samples.inputs.items()
            if _list_column_names(split, name)
        }
        self.original_inputs, self.targets = split.get_batch(indices)
        # A cached feature can stand for an input only if it depends on that input alone, permuted as a whole.
        self.input_name_by_node = {}
        can_use_features = not model.config.train.mirrored
        for name in self.original_inputs:
            sources = [
                node.name for node in model.graph.find_ancestors([model.graph[name]]) if not node.inputs
            ]
            self.input_name_by_node[name] = sources[0]
            if name != sources[0] and (len(sources) > 1 or sources[0] in self.raw_inputs):
                can_use_features = False
        if not can_use_features:
            self.original_inputs = split.get_inputs(indices)
        self.permuted_inputs = self.original_inputs

    def permute_columns(self, columns: list[Column], permutation: np.ndarray) -> None:
        """Reorder the rows of `columns` by `permutation`, and restore all other columns."""
        selected = set(columns)
        self.permuted_inputs = dict(self.original_inputs)
        for name, array in self.original_inputs.items():
            if (self.input_name_by_node.get(name, name), None) in selected:
                self.permuted_inputs[name] = array[permutation]
        for name in self.raw_inputs.keys() & {name for name, _ in columns}:
            encoder = self.pipeline.encoders[name]
            raw = self.raw_inputs[name].copy()
            for index, (_, values) in enumerate(iterate_columns(encoder, raw)):
                if (name, index) in selected:
                    values[:] = values[permutation]
            self.permuted_inputs[name] = encoder.encode(raw)

    def get_batch(self, indices: np.ndarray, epoch: int | None = None) -> tuple[Arrays, Arrays]:
        inputs = {name: array[indices] for name, array in self.permuted_inputs.items()}
        return inputs, {name: array[indices] for name, array in self.targets.items()}


def _list_column_names(split: Split, input_name: str) -> list[str]:
    first_sample = split.samples.inputs[input_name][:1]
    return [name for name, _ in iterate_columns(split.pipeline.encoders[input_name], first_sample)]


def compute_permutation_importance(model: Model, split: Split, budget: float) -> dict[str, dict[str, Any]]:
    """Return each output's most important columns as JSON data, using about `budget` multiplications.

    An input without named columns, such as an image beside a table, counts as one column.
    """
    column_names = _name_columns(split)
    if len(column_names) < 2 or len(split) < 2:
        return {}
    row_cost = _estimate_row_cost(model, split)
    row_count = min(
        len(split), int(np.clip(budget / row_cost / len(column_names), MIN_ROW_COUNT, MAX_ROW_COUNT))
    )
    affordable_passes = int(budget / row_cost / row_count)
    pass_count = int(np.clip(affordable_passes, MIN_PASS_COUNT, MAX_PASS_COUNT))
    permutation_count = np.clip(
        min(pass_count, affordable_passes) // len(column_names), 1, MAX_PERMUTATION_COUNT
    )
    rng = np.random.default_rng(0)
    permuted_split = PermutedSplit(model, split, np.sort(rng.choice(len(split), row_count, replace=False)))
    permutations = [rng.permutation(row_count) for _ in range(permutation_count)]
    original = _evaluate_outputs(model, permuted_split)

    def measure_changes(columns: list[Column]) -> OutputMetrics:
        results = []
        for permutation in permutations:
            permuted_split.permute_columns(columns, permutation)
            results.append(_evaluate_outputs(model, permuted_split))
        return {name: np.mean([result[name] for result in results], 0) - original[name] for name in original}

    changes = _search_columns(list(column_names), measure_changes, pass_count // len(permutations))
    importance = {}
    for name, (_, metric) in original.items():
        rows = []
        for column in sorted(changes, key=lambda column: -changes[column][name][0])[:MAX_LISTED_COLUMNS]:
            loss_change, metric_change = changes[column][name].tolist()
            permuted_metric = to_json_number(float(metric + metric_change))
            rows.append(
                {"name": column_names[column], "loss": to_json_number(loss_change), "score": permuted_metric}
            )
        importance[name] = {
            "columns": rows,
            "of": len(column_names),
            "rows": row_count,
            "score": to_json_number(metric),
        }
    return importance


def _name_columns(split: Split) -> dict[Column, str]:
    """Return the name of everything that can be permuted."""
    names: dict[Column, str] = {}
    for input_name, encoder in split.pipeline.encoders.items():
        column_names = _list_column_names(split, input_name)
        for index, column_name in enumerate(column_names):
            names[input_name, index] = column_name
        if not column_names:
            names[input_name, None] = encoder.column or input_name
    return names


def _estimate_row_cost(model: Model, split: Split) -> int:
    """Return the multiplications that encoding and evaluating one row take, after any cached features."""
    graph = model.graph
    cached_nodes = []
    if split.cached_features and not model.config.train.mirrored:
        cached_nodes = [graph[name] for name in split.cached_features.readers]
    nodes = [
        node
        for node in graph.find_ancestors(model.network.output_nodes.values(), cached_nodes)
        if node not in cached_nodes
    ]
    input_nodes = [node for node in nodes if not node.inputs]
    cost = estimate_forward_cost(nodes) + _ENCODING_COST_FACTOR * estimate_forward_cost(input_nodes)
    return cost + (model.kernel_ridge.memory.size if model.kernel_ridge else 0)


def _evaluate_outputs(model: Model, split: Split) -> OutputMetrics:
    """Return each output's loss and primary metric on `split`, as an array (2,)."""
    evaluation = evaluate_split(model, split, select_evaluation_batch_size(model))
    return {
        name: np.array(
            [result.metrics.get("loss", evaluation.loss), result.metrics[result.task.primary_metric]]
        )
        for name, result in evaluation.outputs.items()
    }


def _search_columns(
    columns: list[Column], measure_changes: Callable[[list[Column]], OutputMetrics], max_trials: int
) -> dict[Column, OutputMetrics]:
    """Return the changes for single columns, calling `measure_changes` about `max_trials` times at most.

    With more columns than trials, ranges of columns are permuted together, and the most important range is
    bisected down to one column, repeatedly.
    """
    if len(columns) <= max_trials:
        return {column: measure_changes([column]) for column in columns}
    remaining_trials = max_trials

    def measure_priority(start: int, stop: int) -> float:
        """Return the negated loss increase of a range, so that a min-heap yields the most important."""
        nonlocal remaining_trials
        remaining_trials -= 1
        return -sum(loss_change for loss_change, _ in measure_changes(columns[start:stop]).values())

    edges = np.linspace(0, len(columns), max_trials // 4 + 1).astype(int).tolist()
    heap = sorted((measure_priority(start, stop), start, stop) for start, stop in itertools.pairwise(edges))
    changes = {}
    while heap and remaining_trials > 0:
        priority, start, stop = heapq.heappop(heap)
        while stop - start > 1:
            middle = (start + stop) // 2
            left_priority = measure_priority(start, middle)  # the right half is assumed to cause the rest
            halves = sorted([(left_priority, start, middle), (priority - left_priority, middle, stop)])
            priority, start, stop = halves[0]
            heapq.heappush(heap, halves[1])
        changes[columns[start]] = measure_changes([columns[start]])
        remaining_trials -= 1
    return changes
