"""Traces a NumPy function into a graph, from which its gradient, its kernels and its ONNX nodes derive."""

from minidl.tracing import products, reductions, shaping, ufuncs  # noqa: F401 (they fill Tracer's tables)
from minidl.tracing.graph import Node, Trace, TraceError
from minidl.tracing.tracer import Tracer, call_traced

__all__ = ["Node", "Trace", "TraceError", "Tracer", "call_traced"]
