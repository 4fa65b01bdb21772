"""A layer that marks where training records histograms."""

import numpy as np

from minidl.config import Count
from minidl.kernels.histogram import choose_bins
from minidl.layers import register_layer
from minidl.layers.traits import Elementwise


@register_layer("histogram")
class HistogramLayer(Elementwise):
    """The identity. Training records histograms of its input and gradient every `monitor.every` steps."""

    bins: Count | None = None
    """The number of equal-width bins in `range` (default: 200)."""
    range: tuple[float, float] | None = None
    """[low, high] for equal-width bins."""
    edges: list[float] | None = None
    """The bin edges, in increasing order."""
    log: tuple[float, float, float] | None = None
    """[min, max, growth rate] for logarithmic bins, which are the default: [1e-12, 1e20, 1.1]."""

    passthrough = True

    def validate(self) -> None:
        choose_bins(self.bins, self.range, self.edges, self.log)  # raises ValueError if they conflict
        bin_options = {"bins": self.bins, "range": self.range, "edges": self.edges, "log": self.log}
        self.binning = {name: value for name, value in bin_options.items() if value}

    def forward(self, x: np.ndarray) -> np.ndarray:
        return x

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return dy
