"""The `history` encoder.

A raw sample is (history steps + horizon, channels) float64, with NaN before a series begins. Channel 0 is the
series, which is NaN in the future. The other channels are the known columns, with categories one-hot.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.config import Count
from minidl.data.encoder import OnnxEncoder, register_encoder
from minidl.data.encoders.history.structural import count_models, forecast_changes
from minidl.data.encoders.history.time_grid import TimeGrid
from minidl.layers import TensorSpec
from minidl.utils.chunks import iterate_chunks

SERIES_CHANNEL_COUNT = 2  # of the encoding: the scaled changes, and the structural forecast


@register_encoder("history")
class HistoryEncoder(OnnxEncoder):
    """Scales each window by its own history, so that one network serves series of any level and size."""

    horizon: Count = 1
    season: Count = 1
    grid: TimeGrid = TimeGrid()
    categories: dict[str, list[str]] = {}
    """The known columns, each with its categories, or with none if it is a number."""
    known_std: list[float] = []
    """Each known channel's standard deviation within the training windows."""
    end_time: float = 0.0
    """The latest time in the training table. Evaluation on a longer table begins after it."""

    @property
    def history_length(self) -> int:
        return self.shape[0] - self.horizon

    @property
    def channel_count(self) -> int:
        """The number of encoded channels: those of the series, and the known ones."""
        return SERIES_CHANNEL_COUNT + len(self.list_channel_names()) - 1

    def list_channel_names(self) -> list[str]:
        """Return the names of a raw sample's channels."""
        names = ["target"]
        for column, categories in self.categories.items():
            names += [f"{column} = {category}" for category in categories] or [column]
        return names

    def fit(self, raw: np.ndarray, rows: np.ndarray, options: Mapping[str, Any]) -> None:
        self.known_std = []
        if self.categories:
            variances = [np.square(self._center_known(chunk)).mean(1) for chunk in iterate_chunks(raw, rows)]
            deviations = np.sqrt(np.concatenate(variances).mean(0))
            self.known_std = np.where(deviations > 0, deviations, np.inf).tolist()

    def encode(self, raw: np.ndarray, augmentation: np.ndarray | None = None) -> np.ndarray:
        chunks = iterate_chunks(raw, width=count_models(self.history_length) * self.shape[0])
        return np.concatenate(list(map(self._compute_features, chunks)), dtype=np.float32)

    def get_context(self, raw: Any) -> Any:
        """Return (N, 2): each window's last value, and its mean absolute change, or 1 if it is constant."""
        history = raw[:, : self.history_length, 0]
        step_count = (~np.isnan(history[:, :-1])).sum(1, keepdims=True)
        scale = abs(_compute_changes(history)).sum(1, keepdims=True) / np.maximum(step_count, 1)
        return np.concatenate([history[:, -1:], np.where(scale > 0, scale, 1)], 1)

    def _compute_features(self, raw: Any) -> Any:
        """Return the network's input for `raw`, which may be a tracer."""
        history = raw[:, : self.history_length, 0]
        context = self.get_context(raw)
        last, scale = context[:, :1], context[:, 1:]
        forecast = forecast_changes(history, last, self.horizon, self.season) / scale
        values = np.concatenate([(history - last) / scale, forecast], 1)
        zeros = np.zeros_like(history)
        changes = [zeros[:, :1], _compute_changes(values)]
        channels = np.stack([np.concatenate(changes, 1), np.concatenate([zeros, forecast], 1)], 2)
        if not self.categories:
            return channels
        return np.concatenate([channels, self._center_known(raw) / np.array(self.known_std)], 2)

    def _center_known(self, raw: Any) -> Any:
        """Return the known channels minus their means over each window's history, with 0 where missing."""
        known = raw[:, :, 1:]
        is_present = ~np.isnan(known)
        history = slice(self.history_length)
        totals = np.where(is_present, known, 0)[:, history].sum(1, keepdims=True)
        counts = is_present[:, history].sum(1, keepdims=True)
        return np.where(is_present & (counts > 0), known - totals / np.maximum(counts, 1), 0)

    def describe(self) -> str:
        return f"{self.history_length} past and {self.horizon} future steps"

    # ONNX.

    def get_onnx_inputs(self, name: str) -> dict[str, TensorSpec]:
        return {name: TensorSpec(self._raw_shape)}

    @property
    def _raw_shape(self) -> tuple[int, int]:
        return self.shape[0], len(self.list_channel_names())

    def export_onnx(self, graph: Any, *inputs: str) -> str:
        return graph.add_function(self._compute_features, inputs[0], self._raw_shape)

    def export_context(self, graph: Any, inputs: list[str]) -> str:
        return graph.add_cast(graph.add_function(self.get_context, inputs[0], self._raw_shape), np.float64)

    def generate_onnx_samples(
        self, rng: np.random.Generator, count: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        raw = rng.standard_normal((count, *self._raw_shape), np.float32).cumsum(1) + self.history_length
        raw[1:, : self.history_length // 2] = np.nan
        raw[:, self.history_length :, 0] = np.nan
        return [raw], self.encode(raw.astype(np.float64))

    def get_client_steps(self) -> dict[str, Any]:
        window = {
            "past_steps": self.history_length,
            "future_steps": self.horizon,
            "channels": self.list_channel_names(),
            "missing": "NaN before the series begins and for the future target; gaps must be interpolated",
        }
        return {"window": window}


def _compute_changes(values: Any) -> Any:
    """Return the (N, steps - 1) differences of `values` (N, steps), with 0 where a value is NaN."""
    changes = values[:, 1:] - values[:, :-1]
    return np.where(np.isnan(changes), 0, changes)
