"""How a task turns values into predictions: in Python, in files and in an ONNX graph."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, BinaryIO, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np

from minidl.errors import UserError
from minidl.tasks.core import TaskCore
from minidl.tasks.targets import Calibrator
from minidl.utils.shapes import Arrays, Shape

# Significant digits in a CSV file. Those of float64 stop short of the network's rounding noise.
FLOAT32_DIGITS = 7
FLOAT64_DIGITS = 10


class Canvas(Protocol):
    """One image that was cut into tiles. A task may need more of it, as `MaskCanvas` and `BoxCanvas` say."""

    @property
    def suffix(self) -> str:
        """The suffix of the file that `save` writes."""

    def get_image(self) -> np.ndarray:
        """Return the image as gray or RGB bytes."""

    def save(self, file: BinaryIO, pixels: np.ndarray, /) -> None:
        """Write an array of the image's size in a lossless image format."""


@runtime_checkable
class MaskCanvas(Canvas, Protocol):
    @property
    def is_single_tile(self) -> bool:
        """Whether the image was neither tiled nor resized."""

    def stitch(self, tiles: Iterator[np.ndarray]) -> np.ndarray:
        """Return the per-pixel arrays of all `tiles` as one array of the image's size."""


@runtime_checkable
class BoxCanvas(Canvas, Protocol):
    name: str
    """The image's path, or its index among the inputs."""
    windows: np.ndarray
    """(tiles, 6), as boxes.py defines them."""

    def find_coco_ids(self) -> tuple[Any, dict[str, Any]]:
        """Return the image's id, and the category ids by name if a COCO file lists the image."""


class PredictionChunk(NamedTuple):
    """One output's results for some consecutive inputs."""

    values: np.ndarray | None
    """One entry for each input. None where only `maps` are kept."""
    maps: Arrays | None = None
    """For one tiled image, the arrays of its size by kind, such as "masks"."""
    canvas: Canvas | None = None


class DecodedPredictions(NamedTuple):
    """One output's results for all inputs, as `Predictor.predict` returns them."""

    predictions: Any
    probabilities: np.ndarray | None
    classes: list[Any]
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    scores: np.ndarray | None = None


class PredictionSink(Protocol):
    """Receives one output's predictions, in the order of the inputs."""

    accepts_rows: bool
    """False where the user has asked for an array."""
    suffix: str
    """That of the file that the user has asked for, in lower case, or ""."""

    def add_rows(
        self, columns: Arrays, significant_digits: int, row_counts: Sequence[int] | None = None
    ) -> None:
        """Append `columns`, by heading. Each input has one row, or its entry of `row_counts`."""

    def add_records(self, records: list[dict[str, Any]]) -> None:
        """Append `records` to the list in the output's JSON file."""

    def add_array(self, predictions: np.ndarray) -> None:
        """Append `predictions` (N, ...) to the output's .npy file."""

    def write_maps(self, maps: Arrays, canvas: Canvas, legends: dict[str, str]) -> None:
        """Write one image's `maps`, a file of each kind. `legends` tells users how to read each kind."""


def average_tiles(values: np.ndarray, tile_counts: np.ndarray | None) -> np.ndarray:
    """Return the means of `values` (tiles, ...) over consecutive runs of `tile_counts` (inputs,) tiles."""
    if tile_counts is None or len(tile_counts) == len(values):
        return values
    sums = np.add.reduceat(values, np.cumsum(tile_counts) - tile_counts)
    return sums / tile_counts.reshape(-1, *[1] * (values.ndim - 1)).astype(sums.dtype)


def concatenate_values(chunks: list[PredictionChunk]) -> np.ndarray | None:
    """Return the values of all `chunks` as one array, or None if any chunk has none."""
    arrays = [chunk.values for chunk in chunks if chunk.values is not None]
    return np.concatenate(arrays) if len(arrays) == len(chunks) else None


class TileCollector:
    """Collects the values of some inputs, batch by batch, and averages them over each input's tiles."""

    def __init__(self) -> None:
        self.batches: list[np.ndarray] = []

    def add_batch(self, values: np.ndarray) -> None:
        self.batches.append(values)

    def build_chunk(self, tile_counts: np.ndarray | None) -> PredictionChunk:
        """`tile_counts` has the number of tiles of each input, or is None if every input has one."""
        return PredictionChunk(average_tiles(np.concatenate(self.batches), tile_counts))


class PredictionHooks(TaskCore):
    """The methods that inference calls."""

    map_noun: ClassVar[str] = "mask"  # what messages call a prediction that is written as an image

    def apply_context(self, values: np.ndarray, context: np.ndarray | None) -> np.ndarray:
        """Return `values` adjusted by their inputs' `context` (N, ...), such as the trend since training."""
        return values

    def get_flip_signs(self) -> np.ndarray | None:
        """Return the (channels,) factors that a horizontal flip applies to the output, unless all are 1."""
        return None

    def set_threshold(self, threshold: float) -> bool:
        """Decide from the probability `threshold` up, and return whether the task can.

        This and `set_interval_level` are called on a shallow copy, which serves one prediction.
        """
        return False

    def set_interval_level(self, level: float) -> bool:
        """Give predictions an interval with the coverage `level`, and return whether the task can."""
        return False

    def get_interval_calibrator(self) -> Calibrator | None:
        """Return the function that fits intervals to held-out values and targets, if the task has any."""
        return None

    def accepts_outliers(self) -> bool:
        """Return whether input far outside the training data is valid, and so gets no warning or error."""
        return False

    def can_draw_heat_map(self) -> bool:
        """Return whether the output is a coarse map that is drawn over the whole input image."""
        return False

    def can_stitch_tiles(self, input_shape: Shape) -> bool:
        """Return whether images of any size can be predicted in tiles of `input_shape`."""
        return False

    def create_collector(self, canvas: Canvas | None, extra_maps: Collection[str]) -> TileCollector:
        """Return the collector for some inputs, or for the tiles of `canvas`.

        `extra_maps` are the kinds of map that the user has asked for beside the prediction.
        """
        return TileCollector()

    def decode_predictions(self, values: np.ndarray) -> np.ndarray:
        """Return the predictions for `values` (N, ...) in the form of the user's own targets."""
        return values[:, 0] if values.shape[1:] == (1,) else values

    def gather_predictions(self, chunks: list[PredictionChunk]) -> DecodedPredictions:
        """Return the predictions for all inputs."""
        values = concatenate_values(chunks)
        assert values is not None
        return DecodedPredictions(
            self.decode_predictions(values), self.get_probabilities(values), self.values or self.classes
        )

    def get_probabilities(self, values: np.ndarray) -> np.ndarray | None:
        """Return the class probabilities among `values`, if there are any."""
        return None

    def write_predictions(self, chunk: PredictionChunk, sink: PredictionSink) -> None:
        """Pass the predictions of `chunk` to `sink`."""
        assert chunk.values is not None
        if chunk.values.ndim == 2 and sink.accepts_rows:
            sink.add_rows(self.table(chunk.values), self.count_significant_digits(chunk.values.dtype))
        else:
            sink.add_array(self.decode_predictions(chunk.values))

    def count_significant_digits(self, dtype: np.dtype) -> int:
        """Return the number of digits that a CSV file needs for values of `dtype`."""
        return FLOAT32_DIGITS if dtype == np.float32 else FLOAT64_DIGITS

    def get_alphabet(self) -> list[str]:
        """Return the character of each output class, for text generation."""
        raise UserError(
            "this model was not trained on a text file, so it cannot generate text; "
            "start with `minidl init book.txt`"
        )


class OnnxHooks(TaskCore):
    """The methods that ONNX export calls, beside `export_onnx`."""

    def get_onnx_output(self) -> tuple[str, np.dtype]:
        """Return the name and dtype of the graph output that `export_onnx` computes."""
        return "values", np.dtype(np.float32)

    def export_predictions(self, graph: Any, values: str, window: str) -> dict[str, tuple[str, Shape]]:
        """Return further graph outputs that are decoded from `values`, as (value, sample shape) by name.

        `window` locates the network's input in the graph's, as boxes.py defines it, or is "" if unknown.
        """
        return {}

    def export_context(self, graph: Any, values: str, context: str) -> str:
        """Add the operators of `apply_context` to `graph`. `context` names a float64 value (N, ...)."""
        return values

    def get_client_steps(self) -> dict[str, Any]:
        """Return what a client of the graph must apply to its output, as JSON data."""
        return {}
