"""Chooses the channels, the input length and the recipe for time series in files."""

from collections.abc import Sequence

import numpy as np

from minidl.autoconfig.arrays import report_varying_lengths, select_backbone
from minidl.autoconfig.class_directories import profile_class_directories
from minidl.autoconfig.profile import ColumnProfile, DatasetProfile
from minidl.data.encoders.series_channels import read_sampled_series, select_channels
from minidl.data.source import InitOptions
from minidl.data.sources.series import SeriesDirectorySource
from minidl.diagnostics import report_info, report_warning
from minidl.utils.names import format_names

_MAX_INPUT_LENGTH = 8192
# The input is at most twice as long as this quantile of the lengths, so that one outlier does not set it.
_LENGTH_QUANTILE = 0.9


def profile_dataset(source: SeriesDirectorySource, init_options: InitOptions) -> DatasetProfile:
    return profile_class_directories(
        source,
        init_options,
        "series",
        lambda listing: _profile_files(listing.paths, source.channel_names, listing.class_ids),
    )


def profile_column(cells: list[str], init_options: InitOptions) -> ColumnProfile:
    """Return the input for a table's column of paths to series files."""
    return _profile_files(cells, [], None)


def _profile_files(
    paths: list[str], channel_names: list[str], class_ids: Sequence[int] | None
) -> ColumnProfile:
    """Inspect a sample of `paths`. The channels are inferred unless `channel_names` gives them."""
    series_by_index = read_sampled_series(paths)
    if not channel_names:
        selection = select_channels(series_by_index, class_ids)
        selection.report_exclusions()
        channel_names = selection.channel_names
    shapes = np.array([series.values.shape for series in series_by_index.values()])
    channel_axis = 1 if channel_names else _infer_channel_axis(shapes)
    channel_count = len(channel_names) or int(np.median(shapes[:, channel_axis]))
    lengths = shapes[:, 1 - channel_axis]
    input_length = min(int(lengths.max()), int(2 * np.quantile(lengths, _LENGTH_QUANTILE)), _MAX_INPUT_LENGTH)
    report_info(
        "input-shape", f"The input is signals of the shape {input_length, channel_count}, (length, channels)."
    )
    options: dict[str, object] = {"lengths": "pad"}
    if channel_names:
        options["channel_names"] = channel_names
        report_info("series-channels", f"The channels are the columns {format_names(channel_names)}.")
    if lengths.min() < lengths.max():
        options["lengths"] = "both"
        channel_count *= 2
        report_varying_lengths()
    if input_length < lengths.max():
        report_warning(
            "series-downsampled",
            f"Series of up to {lengths.max():,} steps are resampled to {input_length:,}.",
        )
    return ColumnProfile(
        backbone=select_backbone((input_length, channel_count), False, len(paths)), options=options
    )


def _infer_channel_axis(shapes: np.ndarray) -> int:
    """Return the axis whose size varies less among `shapes` (files, 2), or else the shorter one."""
    return min((1, 0), key=lambda axis: (len(np.unique(shapes[:, axis])), shapes[0, axis]))
