"""From a source to splits that are ready to batch: read, split, and fit the pipeline."""

import copy
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minidl.config import Section
from minidl.data.assignment import SplitAssignment
from minidl.data.batches import Split
from minidl.data.leakage.subjects import find_id_subsets
from minidl.data.leakage.training_sketch import create_training_sketch, estimate_training_fraction
from minidl.data.pipeline import Pipeline
from minidl.data.protocols import ContextInput, iterate_columns
from minidl.data.reading import read_samples
from minidl.data.samples import SPLIT_NAMES, Samples
from minidl.data.source import SOURCES, InitOptions, Source, detect_source_type
from minidl.data.split_migration import recover_assignment
from minidl.data.splits import resample_by_weight
from minidl.data.splitting import assign_splits, get_strata, merge_validation_rows
from minidl.diagnostics import report_critical, report_warning
from minidl.errors import UserError
from minidl.tasks import TrainingSet

_DRAWS_PER_WEIGHTED_SAMPLE = 2


@dataclass
class Data:
    """The splits of one data set, and the pipeline that was fitted on its training split."""

    source: Source
    seed: int
    """train.seed, which draws the augmentation and, unless the source has a seed, the split."""
    pipeline: Pipeline
    fingerprint: str
    """Of the data as it is now. It differs from the pipeline's if the data has changed since the fit."""
    assignment: SplitAssignment
    inferred_options: dict[str, Any]
    """The `data` options that the config omits and the source inferred."""
    train: Split
    val: Split | None = None
    test: Split | None = None

    @property
    def is_cross_validated(self) -> bool:
        """Whether `val` has the training samples, each evaluated by the model that did not train on it."""
        return self.val is not None and self.val.folds is not None

    @property
    def needs_refit(self) -> bool:
        """Whether the final model should train on `merge_validation()`."""
        return self.assignment.needs_refit

    def get_splits(self) -> dict[str, Split]:
        """Return the splits that exist, by name."""
        splits = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}

    def get_distinct_splits(self) -> dict[str, Split]:
        """Like `get_splits`, without a validation split that has the training samples."""
        splits = self.get_splits()
        if self.is_cross_validated:
            del splits["val"]
        return splits

    def list_assignments(self) -> Iterator[tuple[str, str]]:
        """Yield each entry's name, and its split or its fold, such as "fold 1"."""
        for split_name, split in self.get_distinct_splits().items():
            if split.folds is None:
                labels = [split_name] * split.entry_count
            else:
                labels = [f"fold {fold + 1}" for fold in split.folds[split.first_indices].tolist()]
            yield from zip(split.iterate_names(), labels, strict=True)

    def merge_validation(self, refit_pipeline: bool = True) -> Data:
        """Return data that trains on the validation rows too, and has no validation split.

        With `refit_pipeline`, it has a copy of the pipeline that is fitted on those rows.
        """
        samples = self.train.samples
        strata = get_strata(samples, self.pipeline)
        assignment = merge_validation_rows(self.assignment, strata, _get_split_seed(self.source, self.seed))
        pipeline = self.pipeline
        if refit_pipeline:
            options = self.source.get_option_values() | self.inferred_options
            pipeline = fit_pipeline(pipeline, samples, assignment, options, self.fingerprint)
        source_splits = {"train": samples}
        if self.test is not None and self.test.samples is not samples:
            source_splits["test"] = self.test.samples
        splits = _create_splits(self.source, self.seed, source_splits, assignment, pipeline)
        return Data(
            self.source, self.seed, pipeline, self.fingerprint, assignment, self.inferred_options, **splits
        )


def load_data(
    source: Source,
    pipeline: Pipeline,
    seed: int,
    inferred_outputs: Collection[str] = (),
    folds: int = 1,
    assignment: SplitAssignment | None = None,
    splits_csv: Path | None = None,
) -> Data:
    """Read the data, split it into `folds` folds and the held-out splits, and fit a copy of `pipeline`.

    The tasks of `inferred_outputs` are selected from their targets. A fitted pipeline is used as it is, with
    its stored `assignment`; a model file of format 1 or 2 has none, but its run has a `splits_csv`.
    """
    if not source.has_data():
        raise UserError(
            "data.path is not set. Data that is given from Python is not stored: to resume, give `data` "
            "again; to evaluate, name a file: minidl eval RUN DATA"
        )
    source_splits, pipeline = read_samples(source, pipeline, inferred_outputs)
    if "train" not in source_splits:
        raise UserError(f"the data has no training split, only {' and '.join(source_splits)}")
    split_seed = _get_split_seed(source, seed)
    if assignment is None and pipeline.is_fitted:
        assignment = recover_assignment(source, source_splits, pipeline, split_seed, folds, splits_csv)
    if assignment is None or assignment.row_count != len(source_splits["train"]):
        assignment = assign_splits(source, source_splits, pipeline, split_seed, folds)
    fingerprint = assignment.compute_fingerprint(source_splits)

    inferred_options: dict[str, Any] = {}
    for samples in reversed(source_splits.values()):
        inferred_options |= samples.inferred_options
    if not pipeline.is_fitted:
        options = source.get_option_values() | inferred_options
        pipeline = fit_pipeline(pipeline, source_splits["train"], assignment, options, fingerprint)

    splits = _create_splits(source, seed, source_splits, assignment, pipeline)
    if source.validation and "val" not in splits:
        report_warning(
            "no-validation-split", "there are too few distinct samples to hold any out for validation"
        )
    return Data(source, seed, pipeline, fingerprint, assignment, inferred_options, **splits)


def _get_split_seed(source: Source, seed: int) -> int:
    return seed if source.seed is None else source.seed


def fit_pipeline(
    pipeline: Pipeline,
    samples: Samples,
    assignment: SplitAssignment,
    options: dict[str, Any],
    fingerprint: str,
) -> Pipeline:
    """Return a copy of `pipeline` that is fitted on the training rows of `samples`.

    `options` are the source's.
    """
    pipeline = copy.deepcopy(pipeline)
    rows = assignment.rows["train"]
    if assignment.is_by_time:
        options = options | {"split": "time"}
    times = None
    for name, encoder in pipeline.encoders.items():
        encoder.fit(samples.inputs[name], rows, options)
        if assignment.is_by_time and times is None and isinstance(encoder, ContextInput):
            times = encoder.get_context(samples.inputs[name][rows])

    def read_columns() -> Iterator[np.ndarray]:
        for name, encoder in pipeline.encoders.items():
            for _, values in iterate_columns(encoder, samples.inputs[name]):
                yield values[rows]

    train = Split(samples, rows, pipeline)
    for name, task in pipeline.tasks.items():
        task.fit_training_set(
            TrainingSet(functools.partial(train.iterate_targets, name), read_columns, times)
        )
    pipeline.is_fitted = True
    pipeline.fingerprint = fingerprint
    pipeline.training_sketch = create_training_sketch(samples, rows)
    return pipeline


def _create_splits(
    source: Source,
    seed: int,
    source_splits: Mapping[str, Samples],
    assignment: SplitAssignment,
    pipeline: Pipeline,
) -> dict[str, Split]:
    """Return each split that has any rows, ready to batch, in the order of `SPLIT_NAMES`."""
    train_samples = source_splits["train"]
    if assignment.is_by_time:
        train_samples.series = assignment.series
        if train_samples.times is None:
            train_samples.times = np.arange(len(train_samples), dtype=float)
    train = _create_split(train_samples, assignment.rows["train"], pipeline, assignment)
    train.folds = assignment.folds
    if source.augment:
        train.enable_augmentation(source.augment, seed)
    splits = {"train": train}
    for name in SPLIT_NAMES[1:]:
        if name in source_splits:
            rows = np.arange(len(source_splits[name]))
            splits[name] = _create_split(
                source_splits[name], rows[_resample(source_splits[name], rows)], pipeline
            )
            continue
        rows = assignment.rows.get(name, train.rows)  # in cross-validation, "val" has the training rows
        if len(rows):
            indices = _resample(train_samples, rows)
            split = splits[name] = _create_split(train_samples, rows[indices], pipeline, assignment)
            if name not in assignment.rows and train.folds is not None:
                split.folds = train.folds[indices]
            split.subsets = find_id_subsets(train_samples, split.rows, split.folds, train.rows, train.folds)
    for name in splits.keys() - {"train"}:  # `Trainer` caches that one, which `eval` does not read
        splits[name].cache_encoding()
    return splits


def _resample(samples: Samples, rows: np.ndarray) -> np.ndarray:
    """Return indices into the held-out `rows`, drawn by weight so that metrics are weighted too."""
    if samples.weights is None:
        return np.arange(len(rows))
    return resample_by_weight(samples.weights[rows], _DRAWS_PER_WEIGHTED_SAMPLE * len(rows))


def _create_split(
    samples: Samples, rows: np.ndarray, pipeline: Pipeline, assignment: SplitAssignment | None = None
) -> Split:
    """Return a split with its groups. `assignment` is given if it divides `samples`."""
    split = Split(samples, rows, pipeline)
    split.is_time_split = samples.backtest_rows is not None or (
        assignment is not None and assignment.is_by_time
    )
    assigned_groups = None if assignment is None else assignment.groups
    for groups in (assigned_groups, samples.groups, samples.origins):
        if groups is not None:
            split.groups = groups[rows]
            break
    return split


def load_evaluation_split(
    path: Path, masks: Path | None, data_section: Section | None, pipeline: Pipeline
) -> Split:
    """Return the data at `path` for a fitted `pipeline`: its test split, else its validation split, else all.

    `masks` is a separate directory of masks. `data_section` is the model's, whose options are reused.
    """
    section = data_section or Section({"type": "arrays"})
    training_path = section.get("path")
    source_class = SOURCES[section["type"]]
    init_options = InitOptions(path.absolute(), task=pipeline.task, masks=masks and masks.absolute())
    is_plugin = not source_class.__module__.startswith("minidl.")
    if not is_plugin and not (path.exists() and source_class.recognises(init_options) > 1):
        source_class = detect_source_type(init_options)
    if source_class.type == section["type"]:
        section = section.copy_without(*source_class.file_specific_options)
    else:
        section = Section({"type": source_class.type, "reconstruct": section.get("reconstruct", False)})
        section["task"] = pipeline.task
    section.update(source_class.get_location_options(init_options))

    source_splits, _ = read_samples(SOURCES.create(section), pipeline)
    split_name = next(name for name in reversed(SPLIT_NAMES) if name in source_splits)
    samples = source_splits[split_name]
    if pipeline.training_sketch is not None:
        training_fraction = estimate_training_fraction(pipeline.training_sketch, samples)
    else:  # formats 1 and 2 have only the path
        is_training_path = bool(training_path) and path.resolve() == Path(training_path or "").resolve()
        training_fraction = float(is_training_path and split_name == "train")
    if training_fraction:
        report_critical(
            "evaluated-on-training-data",
            f"Data leakage: the model was trained on about {training_fraction:.0%} of these samples, so the "
            "metrics are too optimistic. Omit the path to evaluate the held-out split.",
            path,
        )
    return _create_split(samples, np.arange(len(samples)), pipeline)
