"""Profiles a table of time series for `init`: its columns, its season and the length of a window."""

import numpy as np

from minidl.autoconfig.profile import BackboneSpec, DatasetProfile
from minidl.data.encoders.history.encoder import SERIES_CHANNEL_COUNT, HistoryEncoder
from minidl.data.source import InitOptions
from minidl.data.sources.forecast import windows
from minidl.data.sources.forecast.source import ForecastSource
from minidl.diagnostics import report_info
from minidl.layers import TensorSpec
from minidl.tasks import TASKS, Proposal
from minidl.utils.formatting import format_count
from minidl.utils.names import format_names

_USUAL_HISTORY_LENGTH = 96  # eight years of months; longer windows forecast no better
_MAX_HISTORY_LENGTH = 768
_MIN_SEASON_COUNT = 3
_MIN_RECENT_LENGTH = 12  # of the past that the network reads; otherwise it is two seasons
# With fewer disjoint horizons the network memorizes them, and the backtest is too noisy to stop that.
_FULL_GAIN_HORIZON_COUNT = 500


def profile_dataset(source: ForecastSource, init_options: InitOptions) -> DatasetProfile:
    horizon = source.horizon or 1
    encoder = HistoryEncoder(name="history", shape=(1,), horizon=horizon)
    panel, options = source.infer_panel(encoder)
    longest = max(series.length for series in panel.series)
    preferred_length = max(_USUAL_HISTORY_LENGTH, _MIN_SEASON_COUNT * encoder.season)
    history_length = max(2, min(preferred_length, _MAX_HISTORY_LENGTH, 2 * longest))
    encoder.shape = (history_length + horizon, encoder.channel_count)
    origins = windows.list_origins(panel, encoder)
    splits = windows.split_origins(origins, source, horizon)

    series_names = options.get("series", source.series_names)
    time_names = [options["time"]] if "time" in options else options.get("calendar", source.time_names)
    sentences = [
        f"{len(panel.series):,} series" + (f", by {format_names(series_names)}," if series_names else ""),
        f"of up to {format_count(longest, 'step')}",
        f"of {panel.grid.describe()} in {format_names(time_names)}." if time_names else "in the rows' order.",
        f"A season has {encoder.season} steps." if encoder.season > 1 else "There is no season.",
    ]
    if encoder.categories:
        sentences.append(f"The future of {format_names(list(encoder.categories))} is known.")
    report_info("series-read", " ".join(sentences))

    gain = min(1, len(splits) / horizon / _FULL_GAIN_HORIZON_COUNT)
    arguments = {
        "gain_formula": f"{gain:.2g} * x",
        "horizon": horizon,
        "recent_formula": f"x[:, -{horizon + max(_MIN_RECENT_LENGTH, 2 * encoder.season)}:, 0]",
        "has_known": bool(encoder.categories),
        "structural_formula": f"x[:, -{horizon}:, 1]",
        "known_formula": f"x[:, -{horizon}:, {SERIES_CHANNEL_COUNT}:]",
        "terms": ["structural", "correction", *["effects"] * bool(encoder.categories)],
    }
    return DatasetProfile(
        sample_count=int(np.count_nonzero(splits[windows.sample_origins(len(splits), encoder)] != "purged")),
        inputs={encoder.name: BackboneSpec(TensorSpec(encoder.shape), "forecast", arguments)},
        outputs={"forecast": Proposal("forecast", horizon, TASKS["forecast"].loss)},
        data=options,
    )
