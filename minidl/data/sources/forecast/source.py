"""The `forecast` source."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minidl.data.encoder import Encoder
from minidl.data.encoders.history.encoder import HistoryEncoder
from minidl.data.manifest import Manifest, concatenate_manifests, get_paths
from minidl.data.pipeline import Pipeline
from minidl.data.samples import SPLIT_NAMES, Samples
from minidl.data.source import InitOptions, register_data_source
from minidl.data.sources.forecast import windows
from minidl.data.sources.forecast.inference import infer_layout, infer_season, list_categories
from minidl.data.sources.forecast.options import ForecastOptions
from minidl.data.sources.forecast.panel import Panel, read_panel
from minidl.data.sources.forecast.times import format_times
from minidl.data.sources.table.rows import TableRows
from minidl.data.sources.table.source import TableSource
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.layers import TensorSpec
from minidl.tasks.forecast import TASK_TYPE
from minidl.utils.formatting import format_count
from minidl.utils.names import format_names


@register_data_source("forecast")
class ForecastSource(ForecastOptions):
    """A table of one or many time series, with a row for each series and time, to forecast."""

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        return 3 if init_options.task == TASK_TYPE and init_options.path.is_file() else 0

    @classmethod
    def get_location_options(cls, init_options: InitOptions) -> dict[str, Any]:
        return TableSource.get_location_options(init_options)

    @classmethod
    def adapt_in_memory(
        cls, inputs: Any, targets: Any, is_requested: bool
    ) -> tuple[dict[str, Any], Any] | None:
        return ({}, inputs) if is_requested and targets is None else None

    def create_encoders(self, ports: Mapping[str, TensorSpec]) -> dict[str, Encoder]:
        (name, spec), *other_ports = ports.items()
        assert self.horizon is not None
        if other_ports or len(spec.shape) != 2 or spec.shape[0] < self.horizon + 2:
            raise UserError(
                "a forecast needs one data layer, with a signal_conf whose length is the horizon, "
                f"{self.horizon}, plus at least 2 past steps"
            )
        return {name: HistoryEncoder(name=name, shape=spec.shape, horizon=self.horizon)}

    def infer_panel(self, encoder: HistoryEncoder) -> tuple[Panel, dict[str, Any]]:
        """Read the training table, give `encoder` its schema, and return it with the inferred options."""
        options = copy.copy(self)
        rows = self._open_rows(self.table_data)
        inferred_options = infer_layout(rows, options)
        encoder.categories = list_categories(rows, options.known or [])
        panel = read_panel(rows, options, encoder.categories, None)
        encoder.grid = panel.grid
        encoder.season = inferred_options["season"] = self.season or infer_season(panel)
        encoder.end_time = max(float(panel.times[series.last_row]) for series in panel.series)
        gap_count = sum(np.isnan(series.values[: series.length, 0]).sum() for series in panel.series)
        if gap_count:
            message = (
                f"{format_count(int(gap_count), 'step')} with no target, interpolated as history and not "
                "scored; if they are zeros, add their rows"
            )
            report_warning("steps-interpolated", message, rows.table.path)
        return panel, inferred_options

    def _open_rows(self, data: Any) -> TableRows:
        return TableRows(self, data, extra_names=[*self.time_names, *self.series_names, *(self.known or [])])

    def _read_stored_panel(self, data: Any, encoder: HistoryEncoder, kept_names: Sequence[str] = ()) -> Panel:
        """Read the table `data` as the fitted `encoder`'s training table was."""
        rows = self._open_rows(data)
        text_names = [*self.series_names, *(name for name, keys in encoder.categories.items() if keys)]
        value_names = [*self.target_names, *self.time_names, *encoder.categories]
        rows.load_stored_columns(value_names, [*text_names, *kept_names], has_targets=True)
        return read_panel(rows, self, encoder.categories, encoder.grid)

    def read(self, pipeline: Pipeline) -> dict[str, Samples]:
        """Return the windows. For a fitted model, those after its training table's end are the test split."""
        encoder = _get_encoder(pipeline)
        inferred_options: dict[str, Any] = {}
        if pipeline.is_fitted:
            panel = self._read_stored_panel(self.table_data, encoder)
        else:
            panel, inferred_options = self.infer_panel(encoder)
            pipeline.first_task.columns = self.target_names
        if encoder.shape[1] != encoder.channel_count or pipeline.output_shape != (encoder.horizon,):
            raise UserError(
                f"this forecast needs a data layer with {encoder.channel_count} channels and a last layer of "
                f"size {encoder.horizon}. After changing data.horizon or data.known, run init again"
            )
        origins = windows.list_origins(panel, encoder)
        if pipeline.is_fitted and (test_origins := _select_new_origins(panel, origins, encoder)):
            test_samples = windows.build_samples(panel, test_origins, encoder)
            return {"train": test_samples, "test": test_samples}

        splits = windows.split_origins(origins, self, encoder.horizon)
        selection = windows.sample_origins(len(splits), encoder)
        samples = windows.build_samples(panel, origins.select(selection), encoder)
        samples.backtest_rows = {
            name: np.flatnonzero(splits[selection] == name) for name in (*SPLIT_NAMES, "purged")
        }
        samples.inferred_options = inferred_options
        return {"train": samples}

    def read_new(self, given: Any, pipeline: Pipeline) -> Manifest:
        """Return an entry for each series in the histories `given`."""
        encoder = _get_encoder(pipeline)
        return concatenate_manifests(
            [self._read_history(data, encoder) for data in get_paths(given) or [given]]
        )

    def _read_history(self, data: Any, encoder: HistoryEncoder) -> Manifest:
        panel = self._read_stored_panel(data, encoder)
        last_rows = np.array([series.last_row for series in panel.series])
        _require_known_future(panel, encoder)

        def decode_batches(batch_size: int) -> Iterator[Samples]:
            for batch in itertools.batched(panel.series, batch_size, strict=False):
                inputs = [
                    windows.cut_samples(series, np.array([series.length]), encoder)[0] for series in batch
                ]
                yield Samples({encoder.name: np.concatenate(inputs)})

        def read_columns(kept_names: Sequence[str]) -> dict[str, list[str]]:
            """Return the cells of each forecast step. Those of `kept_names` are the series' last row's."""
            rows = self._read_stored_panel(data, encoder, kept_names).rows if kept_names else panel.rows
            columns = {
                name: np.array(rows.read_texts(name), object)[last_rows].repeat(encoder.horizon).tolist()
                for name in [*self.series_names, *kept_names]
            }
            times = encoder.grid.list_future_times(panel.times[last_rows], encoder.horizon)
            step = encoder.grid.interval if encoder.grid.unit == "number" else None
            return columns | format_times(times.ravel(), self, step)

        return Manifest(
            list(map(panel.rows.table.format_location, last_rows.tolist())), decode_batches, read_columns
        )


def _get_encoder(pipeline: Pipeline) -> HistoryEncoder:
    encoder = next(iter(pipeline.encoders.values()))
    if not isinstance(encoder, HistoryEncoder):
        raise UserError("the data is a forecast's, but this model was not trained on one")
    return encoder


def _select_new_origins(
    panel: Panel, origins: windows.Origins, encoder: HistoryEncoder
) -> windows.Origins | None:
    """Return the backtest of the steps after the fitted `encoder`'s training table, if `panel` has any."""
    is_new = panel.times[origins.rows] >= encoder.end_time
    if not is_new.any():
        return None
    origins = origins.select(windows.select_backtest(origins, is_new, encoder.horizon))
    return origins.select(windows.sample_origins(len(origins.steps), encoder))


def _require_known_future(panel: Panel, encoder: HistoryEncoder) -> None:
    """Raise UserError if the model has known columns and a series lacks future rows. Report empty cells."""
    if not encoder.categories:
        return
    incomplete_rows = []
    for series in panel.series:
        if np.isnan(series.values[series.length : series.length + encoder.horizon, 1:]).any():
            incomplete_rows.append(series.last_row)
        future_count = len(series.values) - series.length
        if future_count < encoder.horizon:
            location = panel.rows.table.format_location(series.last_row)
            raise UserError(
                f"{location}: the series needs "
                f"{format_count(encoder.horizon, 'row')} after this last target, with the future "
                f"{format_names(list(encoder.categories))} and an empty target, but has {future_count}"
            )
    if incomplete_rows:
        message = (
            f"a known column lacks a future value in {len(incomplete_rows):,} series, first after this row; "
            "used its recent mean"
        )
        report_warning("value-imputed", message, panel.rows.table.format_location(incomplete_rows[0]))
