"""Optional capabilities of an encoder. An encoder defines the methods, and callers test with `isinstance`.

`raw` is always an array of raw samples, (N, ...), as a source returns it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeIs, runtime_checkable

import numpy as np

from minidl.data.manifest import Manifest
from minidl.data.samples import Samples

type BatchReader = Callable[[np.ndarray, np.ndarray | None], np.ndarray]
"""Takes row indices and their augmentation parameters or None, and returns the network's input."""


@runtime_checkable
class ColumnDecoder(Protocol):
    """Decodes one column of a table as an input of its own."""

    file_type: ClassVar[Any]
    """The `FileType` whose paths the cells hold, or None if the cells are the text itself."""

    def decode_cells(self, cells: list[str], origin: Path) -> Samples:
        """Return the raw samples for training, with `origins` into `cells`. `origin` is the cache key."""

    def read_new_cells(self, cells: list[str], options: Mapping[str, Any]) -> Manifest:
        """Return the manifest for prediction. `options` are the source's."""


@runtime_checkable
class TiledReader(Protocol):
    def read_new_tiled(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        """Like `read_new`, but each batch holds the tiles of one whole image, and its canvas."""


@runtime_checkable
class CanvasReader(Protocol):
    def read_new_with_canvases(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        """Like `read_new`, but each batch holds one image, and a canvas for its heat map."""


@runtime_checkable
class RowEncoder(Protocol):
    def create_reader(self, raw: np.ndarray) -> BatchReader | None:
        """Return a function that encodes rows of `raw` without copying them first, or None."""


@runtime_checkable
class ImagePreview(Protocol):
    def picture(self, raw: np.ndarray) -> np.ndarray | None:
        """Return the first sample as gray or RGB uint8, or None if it cannot be shown."""


@runtime_checkable
class TextPreview(Protocol):
    def text(self, raw: np.ndarray) -> str:
        """Return the first sample as text."""


@runtime_checkable
class NamedColumns(Protocol):
    def columns(self, raw: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name of each scalar feature, and its (N,) values as a view of `raw`."""


@runtime_checkable
class ContextInput(Protocol):
    def get_context(self, raw: np.ndarray) -> np.ndarray | None:
        """Return the (N, ...) float64 values that a task needs of its input, beside the outputs, or None.

        They are a table's times (N,), for a trend, or a forecast window's level and scale.
        """


@runtime_checkable
class OutlierDetector(Protocol):
    def detect_outliers(self, raw: np.ndarray) -> dict[str, np.ndarray]:
        """Return (N,) masks of the samples far outside the training data, by a description of why."""


@runtime_checkable
class DuplicateKeys(Protocol):
    def compute_duplicate_keys(self, raw: np.ndarray) -> np.ndarray | None:
        """Return (N,) uint64 keys that are equal for samples equal after normalization. 0 matches nothing."""


@runtime_checkable
class TrimmedVocabulary(Protocol):
    def get_pretrained_token_ids(self) -> list[int] | None:
        """Return each token's row in the pretrained embedding, or None if that is used as it is."""


@runtime_checkable
class SampleReporter(Protocol):
    def report_diagnostics(self, raw: np.ndarray, rows: np.ndarray | slice) -> None:
        """Report what encoding loses of `raw[rows]`, such as truncated text."""


_is_subclass: Callable[[Any, Any], bool] = functools.cache(issubclass)


def has_capability[Capability](encoder: object, protocol: Callable[..., Capability]) -> TypeIs[Capability]:
    """Return `isinstance(encoder, protocol)` for a protocol of methods, which `isinstance` tests slowly."""
    return _is_subclass(type(encoder), protocol)


def iterate_columns(encoder: object, raw: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield `encoder.columns(raw)`, or nothing if the encoder has no named columns."""
    if isinstance(encoder, NamedColumns):
        yield from encoder.columns(raw)
