"""`Split`: one split of a data set, as batches for the network."""

import functools
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from minidl.data.augmentation import Augmentation, GeometricTransform
from minidl.data.encoder import Encoder
from minidl.data.mixing import sample_mix, select_partners
from minidl.data.pipeline import Pipeline
from minidl.data.protocols import BatchReader, ImagePreview, RowEncoder, SampleReporter, TextPreview
from minidl.data.samples import Samples
from minidl.data.splits import resample_by_weight
from minidl.errors import UserError
from minidl.utils.chunks import CHUNK_ELEMENT_COUNT, RowReader, get_mapped_file, iterate_chunks

type Batch = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]
"""The network's inputs and the losses' targets, by layer name."""

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # its multiples modulo 1 are evenly spread
_MAX_CACHED_BYTES_FOR_UINT8 = 2**22  # scaling bytes is faster than reading floats from beyond the CPU cache


class CachedFeatures(NamedTuple):
    """The outputs of a network's frozen prefix for all rows of a `Samples`."""

    readers: Mapping[str, RowReader]
    """By the names of the prefix's last nodes."""
    input_names: list[str]
    """The inputs that the rest of the network still reads."""
    key: object = None
    """Identifies the prefix and its weights."""


class Split:
    """The `rows` of validated `samples`, in ascending order. `index` and `indices` count within the split."""

    def __init__(self, samples: Samples, rows: np.ndarray, pipeline: Pipeline) -> None:
        self.samples = samples
        self.rows = rows
        self.pipeline = pipeline
        # The inputs that differ from epoch to epoch.
        self.varying_inputs: list[str] = list(samples.inputs) if samples.continuous else []
        self.cached_features: CachedFeatures | None = None
        self.warps_features = False  # if so, augmentation applies to `cached_features` too
        self.is_time_split = False  # if so, `samples` has `times`, and `series` if there are several

        # Each array below has one element for each row.
        self.folds: np.ndarray | None = None  # in cross-validation
        self.groups: np.ndarray | None = None  # equal for dependent rows, if there are any
        self.subsets: dict[str, np.ndarray] = {}  # masks to evaluate separately, such as "new 'shop'"

        self.mixing: Augmentation | None = None  # if it has mixup or CutMix
        self._augmentation: Augmentation | None = None
        self._transformed_inputs: list[str] = []
        self._augmentation_seed = 0
        self._parameters_by_epoch: dict[int, np.ndarray] = {}
        self._target_readers = {name: RowReader(targets) for name, targets in samples.targets.items()}
        self._file_readers = [RowReader(raw) for raw in samples.inputs.values() if get_mapped_file(raw)]
        self._encoded: Batch | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def first_indices(self) -> np.ndarray:
        """The index at which each entry begins. A file that is cut into tiles or windows is one entry."""
        return self.samples.find_first_indices(self.rows)

    @property
    def entry_count(self) -> int:
        return len(self.first_indices)

    # Batches.

    def sample_epoch(self, rng: np.random.Generator) -> np.ndarray:
        """Return an epoch's indices in random order.

        Weighted samples recur in proportion to their weights.
        """
        indices = rng.permutation(len(self))
        if self.samples.weights is None:
            return indices
        weights = self.samples.weights[self.rows[indices]]
        return rng.permutation(indices[resample_by_weight(weights, len(self), rng.random())])

    def get_batch(self, indices: np.ndarray, epoch: int | None = None) -> Batch:
        """Return the inputs and loss targets at `indices`, augmented if `epoch` is given.

        With `cached_features`, the frozen prefix's outputs replace the inputs that only it reads.
        """
        if epoch and self.samples.continuous:
            return self._get_shifted_windows(indices, epoch)
        features = self.cached_features
        if features is None:
            return self.get_inputs(indices, None, epoch), self._get_loss_targets(indices, epoch)
        inputs = self.get_inputs(indices, features.input_names, epoch)
        transform = self._get_transform(indices, epoch)
        for name, read_rows in features.readers.items():
            inputs[name] = read_rows(self.rows[indices])
            if transform and self.warps_features:
                inputs[name] = transform.warp_maps(inputs[name], nearest=False)
        return inputs, self._get_loss_targets(indices, epoch)

    def get_training_batch(
        self, indices: np.ndarray, partition: slice, epoch: int
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return one rank's `partition` of the batch `indices`, augmented and mixed.

        A sample's partner comes from the whole batch, so the result does not depend on the number of ranks.
        """
        if self.mixing is None:
            return self.get_batch(indices[partition], epoch)
        pair_indices = np.append(indices[partition], select_partners(indices, self.folds)[partition])
        distinct_indices, pair_rows = np.unique(pair_indices, return_inverse=True)
        inputs, targets = self.get_batch(distinct_indices, epoch)
        rng = np.random.default_rng([self._augmentation_seed, 3, epoch, indices[0]])
        mix = sample_mix(self.mixing, max((array.shape[1:-1] for array in inputs.values()), key=len), rng)
        return (
            {name: mix.mix_inputs(array[pair_rows]) for name, array in inputs.items()},
            {
                name: mix.mix_targets(targets[name][pair_rows], task)
                for name, task in self.pipeline.tasks.items()
            },
        )

    def get_inputs(
        self, indices: np.ndarray, names: Iterable[str] | None = None, epoch: int | None = None
    ) -> dict[str, np.ndarray]:
        """Return the encoded inputs `names`, or all of them, augmented if `epoch` is given."""
        names = self.samples.inputs if names is None else names
        if self._encoded is not None:
            return {name: self._encoded[0][name].take(indices, 0) for name in names}
        rows = self.rows[indices]
        parameters = self._get_augmentation_parameters(indices, epoch)
        return {
            name: self._input_readers[name](rows, parameters if name in self._transformed_inputs else None)
            for name in names
        }

    def get_targets(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return each output's targets as metrics take them: in their own units, and not augmented."""
        rows = self.rows[indices]
        return {
            name: task.reshape_targets(self._target_readers[name](rows))
            for name, task in self.pipeline.tasks.items()
        }

    def iterate_targets(self, output_name: str) -> Iterator[np.ndarray]:
        """Yield all of one output's targets in chunks. For padded tokens, each unpadded position is a row."""
        task = self.pipeline.tasks[output_name]
        token_input = self.pipeline.padded_by.get(output_name)
        if not token_input:
            yield from map(task.reshape_targets, iterate_chunks(self.samples.targets[output_name], self.rows))
            return
        for indices in iterate_chunks(np.arange(len(self)), width=math.prod(task.shape)):
            is_token = self.get_inputs(indices, [token_input])[token_input] >= 0
            if is_token.any():
                yield self.get_targets(indices)[output_name][is_token]

    def prefetch(self, indices: np.ndarray) -> None:
        """Ask the operating system to start reading these samples, if they are on disk."""
        for reader in self._file_readers:
            reader.prefetch_rows(self.rows[indices])

    def enable_augmentation(self, augmentation: Augmentation, seed: int) -> None:
        """Augment every image and signal input, and the targets that follow them, in batches of an epoch."""
        encoders = self.pipeline.encoders
        spatial_inputs = [name for name, encoder in encoders.items() if len(encoder.shape) > 1]
        is_mixed_only = augmentation.mixes_samples and not augmentation.transforms_samples
        if not spatial_inputs and (augmentation.cutmix or not is_mixed_only):
            raise UserError("data: augment needs images or signals, but the network's input is a flat row")
        self._augmentation_seed = seed
        self.warps_features = augmentation.features
        self.varying_inputs = [] if augmentation.features else spatial_inputs
        if augmentation.mixes_samples:
            for name, encoder in encoders.items():
                if encoder.tensor_spec.vocabulary:
                    raise UserError(f"data: augment.mixup and cutmix cannot mix the tokens of {name!r}")
            self.mixing = augmentation
            self.varying_inputs = list(encoders)
        if is_mixed_only:
            return
        for name in spatial_inputs:
            augmentation.validate_shape(encoders[name].shape)
            if len(inspect.signature(encoders[name].encode).parameters) < 2:
                raise UserError(
                    f"data: augment needs encode(raw, augmentation), but the encoder of {name!r} takes only "
                    "raw"
                )
        self._augmentation = augmentation
        self._transformed_inputs = spatial_inputs
        self._get_loss_targets(np.arange(1), epoch=0)  # validates the shapes of the targets

    def cache_encoding(self) -> None:
        """Encode every sample now if that is worth the memory, so that a batch is only a copy."""
        encoders = self.pipeline.encoders
        if not all(encoder.max_cached_bytes for encoder in encoders.values()):
            return
        sample_size = sum(math.prod(encoder.shape) for encoder in encoders.values())
        sample_size += sum(math.prod(task.shape) for task in self.pipeline.tasks.values())
        max_bytes = max(
            _MAX_CACHED_BYTES_FOR_UINT8 if raw.dtype == np.uint8 else encoders[name].max_cached_bytes
            for name, raw in self.samples.inputs.items()
        )
        if self._augmentation or self._file_readers or 4 * len(self) * sample_size > max_bytes:
            return
        encoded: Batch = ({}, {})
        chunk_count = min(len(self), len(self) * sample_size // CHUNK_ELEMENT_COUNT + 1)
        for indices in np.array_split(np.arange(len(self)), chunk_count):
            batch = self.get_inputs(indices), self._get_loss_targets(indices, None)
            for arrays, chunks in zip(encoded, batch, strict=True):
                for name, chunk in chunks.items():
                    if name not in arrays:
                        arrays[name] = np.empty((len(self), *chunk.shape[1:]), chunk.dtype)
                    arrays[name][indices[0] : indices[-1] + 1] = chunk
        self._encoded = encoded

    @functools.cached_property
    def _input_readers(self) -> dict[str, BatchReader]:
        encoders = self.pipeline.encoders
        return {name: _create_batch_reader(encoders[name], raw) for name, raw in self.samples.inputs.items()}

    def _get_loss_targets(self, indices: np.ndarray, epoch: int | None) -> dict[str, np.ndarray]:
        """Return each output's targets for `indices`, augmented as the inputs are in `epoch`."""
        if self._encoded is not None:
            return {name: targets.take(indices, 0) for name, targets in self._encoded[1].items()}
        tasks = self.pipeline.tasks
        rows = self.rows[indices]
        targets = {
            name: task.reshape_training_targets(self._target_readers[name](rows))
            for name, task in tasks.items()
        }
        if transform := self._get_transform(indices, epoch):
            targets = {name: task.augment_targets(targets[name], transform) for name, task in tasks.items()}
        return {name: task.for_loss(targets[name]) for name, task in tasks.items()}

    def _get_transform(self, indices: np.ndarray, epoch: int | None) -> GeometricTransform | None:
        """Return the geometric augmentation of `indices` in `epoch`, or None if there is none."""
        parameters = self._get_augmentation_parameters(indices, epoch)
        if self._augmentation is None or parameters is None:
            return None
        return GeometricTransform(self._augmentation, parameters)

    def _get_augmentation_parameters(self, indices: np.ndarray, epoch: int | None) -> np.ndarray | None:
        """Return the augmentation parameters (N, 11) of `indices` in `epoch`, or None if there are none."""
        if self._augmentation is None or epoch is None:
            return None
        if epoch not in self._parameters_by_epoch:
            shape = self.pipeline.encoders[self._transformed_inputs[0]].shape
            spatial_shape = shape[-3:-1] if len(shape) > 2 else (1, shape[0])
            parameters = self._augmentation.sample_parameters(
                len(self), spatial_shape, self._augmentation_seed, epoch
            )
            self._parameters_by_epoch = {epoch: parameters}
        return self._parameters_by_epoch[epoch][indices]

    def _get_shifted_windows(self, indices: np.ndarray, epoch: int) -> Batch:
        """Shift each window into its successor, if this split has it, by an offset set by `epoch`."""
        has_successor = self.rows.take(indices + 1, mode="clip") == self.rows[indices] + 1

        def shift_windows(array: np.ndarray) -> np.ndarray:
            windows, successors = np.split(array, 2)
            offset = int(windows.shape[1] * (epoch * _GOLDEN_RATIO % 1))
            shifted = np.concatenate([windows[:, offset:], successors[:, :offset]], axis=1)
            windows[has_successor] = shifted[has_successor]
            return windows

        inputs, targets = self.get_batch(np.append(indices, indices + has_successor))
        return (
            {name: shift_windows(array) for name, array in inputs.items()},
            {name: shift_windows(array) for name, array in targets.items()},
        )

    # Samples for people to look at.

    def get_name(self, index: int) -> str:
        """Return a sample's file, line or index."""
        return self.samples.name(self.rows[index])

    def iterate_names(self) -> Iterator[str]:
        """Yield the name of each entry."""
        return map(self.samples.name, self.rows[self.first_indices].tolist())

    def get_image(self, index: int) -> np.ndarray | None:
        """Return a sample as gray or RGB uint8, from the first input that can be shown, or None."""
        for name, raw in self.samples.inputs.items():
            encoder = self.pipeline.encoders[name]
            image = encoder.picture(raw[self.rows[[index]]]) if isinstance(encoder, ImagePreview) else None
            if image is not None:
                return image
        return None

    def get_text(self, index: int) -> str:
        """Return a sample as text, from the first input that has any, or ""."""
        for name, raw in self.samples.inputs.items():
            encoder = self.pipeline.encoders[name]
            text = encoder.text(raw[self.rows[[index]]]) if isinstance(encoder, TextPreview) else ""
            if text:
                return text
        return ""

    def report_diagnostics(self) -> None:
        """Report what the encoders lose of these samples."""
        distinct_rows = self.rows[np.diff(self.rows, prepend=-1) > 0]
        for name, raw in self.samples.inputs.items():
            encoder = self.pipeline.encoders[name]
            if isinstance(encoder, SampleReporter):
                encoder.report_diagnostics(raw, distinct_rows)


def _create_batch_reader(encoder: Encoder, raw: np.ndarray) -> BatchReader:
    """Return a function that encodes rows of `raw`."""
    reader = encoder.create_reader(raw) if isinstance(encoder, RowEncoder) else None
    if reader is not None:
        return reader
    read_rows = RowReader(raw)

    def read_batch(rows: np.ndarray, augmentation: np.ndarray | None) -> np.ndarray:
        if augmentation is None:
            return encoder.encode(read_rows(rows))
        return encoder.encode(read_rows(rows), augmentation)

    return read_batch
