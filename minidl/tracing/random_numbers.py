"""The generator that a traced layer sees as `self.rng`. Its numbers are drawn again at every step."""

import math
from typing import Any, NoReturn

import numpy as np

from minidl.tracing.graph import Trace, TraceError
from minidl.tracing.tracer import Tracer


class TracedGenerator:
    """The part of `np.random.Generator` that can be traced."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def _draw_uniform(self, size: Any, *parameters: Any) -> Any:
        """Return values in (0, 1) of the shape `size` or, if it is None, of the broadcast `parameters`."""
        shapes = map(np.shape, parameters) if size is None else [size]
        return Tracer(self._trace, self._trace.draw_uniform(np.broadcast_shapes(*shapes)))

    def random(self, size: Any = None, dtype: Any = None) -> Tracer:
        return self._draw_uniform(size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Tracer:
        return low + (high - low) * self._draw_uniform(size, low, high)

    def standard_normal(self, size: Any = None, dtype: Any = None) -> Tracer:
        return self.normal(size=size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tracer:
        """Use the Box-Muller transform."""
        radius = np.sqrt(-2 * np.log(self._draw_uniform(size, loc, scale)))
        return loc + scale * (radius * np.cos(2 * math.pi * self._draw_uniform(size, loc, scale)))

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tracer:
        return loc - scale * np.log(-np.log(self._draw_uniform(size, loc, scale)))

    def binomial(self, n: int, p: Any, size: Any = None) -> Tracer:
        if n != 1:
            raise TraceError(f"self.rng.binomial supports only n=1, not {n}")
        return (self._draw_uniform(size, p) < p).astype(float)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"self.rng.{name} is not supported; use random, uniform, normal, gumbel or binomial"
        )
