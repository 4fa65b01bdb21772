"""Transcription: a variable-length label sequence for each sample, learned with CTC and decoded greedily."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from minidl.errors import UserError
from minidl.tasks.base import Task, register_task
from minidl.tasks.core import Proposal
from minidl.tasks.metrics import LossMetric, Metric, register_metric
from minidl.tasks.predictions import PredictionChunk, PredictionSink
from minidl.tasks.reporting import Baseline, Details, Example, TimeSeries
from minidl.tasks.targets import SpatialTransform, TargetReader, Targets
from minidl.utils.names import format_names
from minidl.utils.shapes import Arrays, Shape

BLANK_NAME = ""
PADDING = -1


def count_required_positions(labels: np.ndarray) -> np.ndarray:
    """Return the (N,) length of the shortest CTC path to each of the padded `labels` (N, width)."""
    is_label = labels >= 0
    return is_label.sum(1) + (is_label[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)


def compute_edit_distances(predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the (N,) Levenshtein distances between the rows of two arrays that are padded with -1."""
    indices = np.arange(targets.shape[1] + 1)
    distances = np.tile(indices, (len(targets), 1))  # from the predicted prefix to each prefix of the target
    for column in predicted.T[: (predicted >= 0).sum(1).max()]:
        updated = distances + 1
        np.minimum(updated[:, 1:], distances[:, :-1] + (targets != column[:, None]), out=updated[:, 1:])
        updated = np.minimum.accumulate(updated - indices, 1) + indices  # any run of omitted labels
        distances = np.where(column[:, None] >= 0, updated, distances)
    return distances[np.arange(len(targets)), (targets >= 0).sum(1)]


@register_metric("cer")
class CharacterErrorRate(LossMetric):
    """The character error rate: the total edit distance over the total length of the targets."""

    tasks = ("transcription",)

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.array([compute_edit_distances(predicted, targets).sum(), np.count_nonzero(targets >= 0)])

    def score(self, totals: np.ndarray) -> float:
        return float(totals[0] / max(totals[1], 1))


@register_metric("sequence_accuracy")
class SequenceAccuracy(Metric):
    """The fraction of samples whose whole transcript is correct."""

    tasks = ("transcription",)

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.array([np.count_nonzero(compute_edit_distances(predicted, targets) == 0), len(targets)])


@register_task("transcription")
class TranscriptionTask(Task):
    """A text, or a row of integers padded with -1, for each sample. The alphabet sets the output's size.

    Its values are the class probabilities at each position, (N, length, classes).
    """

    loss = "ctc"
    metrics = ("cer", "sequence_accuracy")

    blank: int = 0
    """The index of the blank among the classes. It follows from the loss."""
    median_length: int = 0
    """Of the training targets."""

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        if is_requested:
            raise UserError("init has no recipe for transcription; start from the shipped config crnn")
        return None

    # Targets.

    def bind_loss(self, loss: Any) -> None:
        if loss.default_task != self.type:
            raise UserError(f"the task transcription needs the ctc loss, not {loss.type}")
        self.link = loss.link
        self.blank = loss.blank

    def bind_token_input(self, token_input: str) -> str:
        return ""  # the targets are not aligned with the input

    def read_targets(self, reader: TargetReader) -> Targets:
        if len(reader.names) > 1:
            raise UserError(f"transcription takes one target column, not {format_names(list(reader.names))}")
        self.columns = list(reader.names)
        return reader.read_texts()

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        sequences = list(map(self._read_sequences, splits))
        if not self.counts:
            self._set_alphabet({symbol for split in sequences for sequence in split for symbol in sequence})
        width = max(len(sequence) for split in sequences for sequence in split)
        return [self._encode_sequences(*pair, max(width, 1)) for pair in zip(sequences, splits, strict=True)]

    def _read_sequences(self, split: Targets) -> list[Any]:
        """Return each sample's symbols: a text, or a list of integers."""
        values = split.values
        if split.labels is not None:
            return [str(split.labels[index]) for index in values]
        if values.dtype.kind in "US" and values.size == len(values):
            return values.astype(str).ravel().tolist()
        if values.ndim != 2 or values.dtype.kind not in "iuf" or (values != np.floor(values)).any():
            raise UserError(
                f"ctc needs a text for each sample, or integers (samples, labels) padded with -1, "
                f"not {values.dtype} of shape {values.shape}"
            )
        is_padding = values < 0
        if not is_padding.any() and self.blank not in self.values and _is_at_end(values == self.blank).all():
            is_padding = values == self.blank  # PyTorch's users pad with the blank
        if not _is_at_end(is_padding).all():
            location = split.get_sample_name(int(_is_at_end(is_padding).argmin()))
            raise UserError(f"{location}: the padding -1 belongs at the end of a target")
        return [row[~padding].astype(int).tolist() for row, padding in zip(values, is_padding, strict=True)]

    def _set_alphabet(self, symbols: set[Any]) -> None:
        """Set `classes`, `values` for integers, and the output's size. Configured classes take precedence."""
        names = [name for name in self.classes if name != BLANK_NAME]
        alphabet = names or list(map(str, sorted(symbols)))
        if not symbols:
            raise UserError("every target is empty")
        if all(isinstance(symbol, int) for symbol in symbols):
            class_count = len(names) + 1 if names else self.shape[-1]
            indices = [index for index in range(class_count) if index != self.blank]
            self.values = indices if symbols.issubset(indices) else sorted(symbols)
            alphabet = names or list(map(str, self.values))
            if len(alphabet) != len(self.values):
                raise UserError(f"data.classes has {len(alphabet)} names for {format_names(self.values)}")
            self.values.insert(self.blank, PADDING)
        if self.blank > len(alphabet):
            raise UserError(f"blank is {self.blank}, but the targets have only {len(alphabet)} symbols")
        self.classes = [*alphabet[: self.blank], BLANK_NAME, *alphabet[self.blank :]]
        self.shape = (self.shape[0], len(self.classes))

    def _encode_sequences(self, sequences: list[Any], split: Targets, width: int) -> np.ndarray:
        """Return `sequences` as class indices (N, width), padded with -1."""
        class_indices = {symbol: index for index, symbol in enumerate(self.values or self.classes)}
        labels = np.full((len(sequences), width), PADDING, np.int32)
        for row, sequence in enumerate(sequences):
            try:
                labels[row, : len(sequence)] = [class_indices[symbol] for symbol in sequence]
            except KeyError as error:
                location = split.get_sample_name(row)
                raise UserError(f"{location}: the model's alphabet does not have {error}") from None
        required_counts = count_required_positions(labels)
        if required_counts.max() > self.shape[0]:
            raise UserError(
                f"{split.get_sample_name(int(required_counts.argmax()))}: the target needs "
                f"{required_counts.max()} positions, one for each label and a blank between equal labels, "
                f"but the layer {self.name!r} has {self.shape[0]}; use a longer input or less pooling"
            )
        return labels

    def reshape_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def augment_targets(self, targets: np.ndarray, transform: SpatialTransform) -> np.ndarray:
        return targets

    def fit(self, target_batches: Iterator[np.ndarray]) -> None:
        labels = np.concatenate(list(target_batches))
        self.counts = np.bincount(labels[labels >= 0], minlength=len(self.classes)).tolist()
        self.median_length = int(np.median((labels >= 0).sum(1)))

    def get_fitted_layer_options(self) -> dict[str, Any]:
        return {"size": self.shape[-1], "num_filters": self.shape[-1]}

    # Predictions.

    def _find_best_path(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the most probable class at each position (N, length), and that path's probability (N,)."""
        maxima = values.max(2)
        is_padding = maxima == values.min(2)  # a network's output is 0 at the padding of a token input
        return np.where(is_padding, self.blank, values.argmax(2)), maxima.prod(1, where=~is_padding)

    def _decode_labels(self, values: np.ndarray) -> np.ndarray:
        """Return the best paths without repeats and blanks, as class indices (N, length) padded with -1."""
        path, _ = self._find_best_path(values)
        is_label = (path != self.blank) & (np.diff(path, prepend=self.blank) != 0)
        order = np.argsort(~is_label, 1, kind="stable")
        return np.take_along_axis(np.where(is_label, path, PADDING), order, 1)

    def _format_labels(self, labels: np.ndarray) -> list[str]:
        """Return each row of class indices as a text. Spaces separate integers and other long names."""
        names = self.classes or list(map(str, range(self.shape[-1])))
        has_characters = all(len(name) <= 1 for name in self.classes) and self.classes and not self.values
        separator = "" if has_characters else " "
        return [separator.join(names[index] for index in row if index >= 0) for row in labels.tolist()]

    def decode_predictions(self, values: np.ndarray) -> np.ndarray:
        labels = self._decode_labels(values)
        if self.values:
            return np.append(self.values, PADDING)[labels]
        return np.array(self._format_labels(labels)) if self.classes else labels

    def get_probabilities(self, values: np.ndarray) -> np.ndarray:
        return values

    def table(self, values: np.ndarray) -> Arrays:
        texts = np.array(self._format_labels(self._decode_labels(values)), object)
        return {"prediction": texts, "probability": self._find_best_path(values)[1]}

    def write_predictions(self, chunk: PredictionChunk, sink: PredictionSink) -> None:
        assert chunk.values is not None
        if sink.accepts_rows:
            sink.add_rows(self.table(chunk.values), self.count_significant_digits(chunk.values.dtype))
        else:
            sink.add_array(self.decode_predictions(chunk.values))

    def get_onnx_output(self) -> tuple[str, np.dtype]:
        return "probabilities", np.dtype(np.float32)

    def get_client_steps(self) -> dict[str, Any]:
        return {"ctc_decoding": {"blank": self.blank}}

    # Evaluation.

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._decode_labels(np.broadcast_to(values, (len(targets), *self.shape))), targets

    def baseline(self) -> tuple[np.ndarray, str]:
        by_frequency = np.argsort(np.negative(self.counts), kind="stable")[: np.count_nonzero(self.counts)]
        values = np.zeros(self.shape)
        values[np.arange(self.median_length), np.resize(by_frequency, self.median_length)] = 1
        return values, "always the most frequent symbols"

    def list_baselines(self, time_series: TimeSeries | None) -> list[Baseline]:
        blanks = np.zeros(self.shape)
        blanks[:, self.blank] = 1
        return [Baseline("always an empty transcript", lambda indices: blanks), *super().list_baselines(None)]

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return compute_edit_distances(*self.flatten_rows(values, targets))

    def build_example(self, values: np.ndarray, target: np.ndarray) -> Example:
        (prediction,) = self._format_labels(self._decode_labels(values[None]))
        return Example(self._format_labels(target[None])[0], prediction or "(empty)")

    def collect_statistics(self, values: np.ndarray, targets: np.ndarray) -> Any:
        return None

    def build_details(self, batch_statistics: list[Any], metrics: dict[str, float]) -> Details:
        return {}

    def summarize_targets(self, target_batches: Iterator[np.ndarray], split_name: str) -> dict[str, float]:
        labels = np.concatenate(list(target_batches))
        lengths = (labels >= 0).sum(1)
        return {
            "distinct symbols": len(np.unique(labels[labels >= 0])),
            "mean target length": lengths.mean(),
            "maximum target length": lengths.max(),
        }


def _is_at_end(mask: np.ndarray) -> np.ndarray:
    """Return for each row of `mask` (N, width) whether its true values are all at its end."""
    return (mask[:, 1:] >= mask[:, :-1]).all(1)
