"""The encoder of time series that are stored one to a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from minidl.data.cache import decode_cached
from minidl.data.encoder import register_encoder
from minidl.data.encoders.series_channels import drop_surplus_columns, read_sampled_series, select_channels
from minidl.data.encoders.signals import SignalsEncoder
from minidl.data.encoders.values import read_array_file
from minidl.data.listing import list_input_files
from minidl.data.manifest import Manifest, get_paths
from minidl.data.samples import Samples
from minidl.data.workers import has_small_files, map_or_raise
from minidl.formats.file_types import FileType
from minidl.formats.series import SERIES_FILES, read_series
from minidl.formats.tables.reading import read_numeric_columns
from minidl.kernels.encoding import resize_signals


@register_encoder("series")
class SeriesEncoder(SignalsEncoder):
    """Signals from .npy files, CSV files or data frames."""

    file_type: ClassVar[FileType] = SERIES_FILES

    channel_names: list[str] = []
    """The columns of a table that are its channels."""

    def decode_cells(self, cells: list[str], origin: Path, class_ids: Sequence[int] | None = None) -> Samples:
        """Decode the files `cells` for training or evaluation. `origin` is part of the cache's key.

        An unfitted encoder without `channel_names` infers them, with the help of each file's class if known.
        """
        if self.range is None and not self.channel_names and cells:
            selection = select_channels(read_sampled_series(cells), class_ids)
            if len(selection.channel_names) == self.channels:
                self.channel_names = selection.channel_names
                selection.report_exclusions()
        settings = [self.type, self.shape, self.lengths, self.channel_names]
        return decode_cached(
            cells, lambda path: Samples(self._decode_file(path)), origin, settings, has_small_files(cells)
        )

    def _decode_file(self, path: str) -> np.ndarray:
        """Return the series in `path` as (1, length, channels), padded with NaN or shrunk to the input."""
        series = read_series(path, self.channel_names)
        values = series.values if self.channel_names else drop_surplus_columns(series, self.channels)
        raw = values[None]
        self.validate_samples(raw, lambda row: path)
        return resize_signals(self.to_channels_last(raw), self.shape[0], [False])

    def read_new(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        """List one prediction for each series in `given`: paths, arrays or data frames."""
        paths = list_input_files(get_paths(given), SERIES_FILES)
        if paths:
            arrays = map_or_raise(self._read_new_file, paths, is_serial=has_small_files(paths))
            return self.create_manifest(list(zip(paths, arrays, strict=True)))
        if isinstance(given, list | tuple):
            return super().read_new(list(map(self._convert_data_frame, given)), options)
        return super().read_new(self._convert_data_frame(given), options)

    def read_new_cells(self, cells: list[str], options: Mapping[str, Any]) -> Manifest:
        return self.read_new(cells, options)

    def _read_new_file(self, path: str) -> np.ndarray:
        """Return one series, or the several that a NumPy file may hold."""
        if path.lower().endswith((".npy", ".npz")):
            return read_array_file(path, self.name, {})
        return self._decode_file(path)[0]

    def _convert_data_frame(self, series: Any) -> Any:
        """Return a data frame's channels, matched by name as a file's are. Anything else is unchanged."""
        has_channel_names = not all(name.isdecimal() for name in self.channel_names)
        if has_channel_names and hasattr(series, "columns"):
            return read_numeric_columns(series, self.channel_names).values
        return series
