"""Time series in one directory for each class."""

from typing import Any

from minidl.data.encoders.series import SeriesEncoder
from minidl.data.encoders.signals import Lengths
from minidl.data.file_source import ClassDirectorySource
from minidl.data.listing import ClassListing
from minidl.data.samples import Samples
from minidl.data.source import InitOptions, register_data_source
from minidl.formats.directories import list_files, list_subdirectories
from minidl.formats.series import SERIES_FILES
from minidl.tasks.base import is_one_class_task

_MIN_FILE_COUNT = 10  # without class directories, fewer files are rather the arrays of one data set


@register_data_source("series")
class SeriesDirectorySource(ClassDirectorySource):
    """An .npy or CSV file for each time series, of any length, in one directory for each class."""

    file_type = SERIES_FILES
    encoder_class = SeriesEncoder

    lengths: Lengths = "pad"
    """How a short series fills the input: padded, stretched, or both, which doubles the channels."""
    channel_names: list[str] = []
    """The columns that are the channels. By default, every numeric column but a time axis or a label."""

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        has_subdirectories = init_options.path.is_dir() and list_subdirectories(init_options.path)
        is_one_class = is_one_class_task(init_options.task)
        if (
            is_one_class
            and init_options.path.is_dir()
            and len(list_files(init_options.path)) >= _MIN_FILE_COUNT
        ):
            return 3 if super().recognises(init_options) else 0
        return super().recognises(init_options) if has_subdirectories else 0

    def get_encoder_options(self) -> dict[str, Any]:
        return {"lengths": self.lengths, "channel_names": self.channel_names}

    def decode_files(self, encoder: Any, listing: ClassListing) -> Samples:
        samples = encoder.decode_cells(listing.paths, listing.directory, listing.class_ids)
        if encoder.channel_names and not self.channel_names:
            samples.inferred_options = {"channel_names": encoder.channel_names}
        return samples
