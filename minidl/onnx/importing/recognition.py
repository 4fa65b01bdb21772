"""Recognizes activations and normalizations by their values, however an exporter decomposed them.

Arithmetic on one tensor and scalars is also computed on PROBE_INPUT, and the result is compared with that of
each known function. So no pattern of operators is written down.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from minidl.onnx.importing.draft import Probe, Value, View
from minidl.onnx.importing.normalization import MIN_EPS
from minidl.onnx.importing.operator import Operator

MAX_PROBE_COUNT = 16  # earlier tensors that are tracked, more than the operators of any known function
_TOLERANCE = 1e-5  # relative; the tanh approximation of GELU differs from GELU by 50 times as much
_MAX_FINITE_INPUT = 80  # above it, exp overflows float32, so a decomposed function may not be finite
_SIGNIFICANT_DIGITS = 5  # of an option that is estimated from float32 values

# Tiny rows reveal a normalization's eps, and huge ones a clip. Zero reveals a tiny lower bound.
_ROW_SCALES = np.array([1e-14, 1e-7, 1e-5, 1e-3, 0.1, 1, 2, 4, 10, 30, 1e3, 1e6])[:, None]
PROBE_INPUT = (_ROW_SCALES * np.append(np.sin(np.arange(1, 32) ** 2) * 2 + 0.3, 0)).astype(np.float32)
_X = PROBE_INPUT.astype(np.float64)
_ERROR_SCALE = np.where(_X == 0, 0, abs(_X).clip(0.01, 1))  # exp(x) - 1 has an absolute error of 1e-7
_GELU_TANH_FORMULA = "0.5 * {0} * (1 + tanh(sqrt(2 / pi) * ({0} + 0.044715 * {0} ** 3)))"


class Match(NamedTuple):
    """A layer that computes a tensor from the earlier tensor `origin`."""

    origin: View
    layer_type: str
    options: dict[str, Any]
    axes: tuple[int, ...]
    """The ONNX axes that it normalizes over, if any."""


def get_probes(view: View) -> dict[View, Probe]:
    """Return the probes of `view`, ending with that of the tensor itself."""
    return dict([*view.probes.items(), (view, Probe(PROBE_INPUT))][-MAX_PROBE_COUNT:])


def compute_probes(operator: Operator, operands: list[Value | None]) -> dict[View, Probe]:
    """Return the probes of an elementwise `operator`. There are none if a constant is not a scalar."""
    if any(isinstance(operand, np.ndarray) and operand.size > 1 for operand in operands):
        return {}
    operand_probes = {operand: get_probes(operand) for operand in operands if isinstance(operand, View)}
    probes = {}
    for origin in next(iter(operand_probes.values())):
        if not all(origin in entry for entry in operand_probes.values()):
            continue
        reduced_axes = {entry[origin].axes for entry in operand_probes.values()} - {()}
        inputs = [
            operand_probes[operand][origin].values if isinstance(operand, View) else operand
            for operand in operands
        ]
        if len(reduced_axes) <= 1 and _accepts_inputs(operator, inputs):
            values = operator.state.evaluator.run_node(operator.node, inputs)[0]
            probes[origin] = Probe(values, *reduced_axes)
    return probes


def _accepts_inputs(operator: Operator, inputs: list[Any]) -> bool:
    """Return whether the types of `inputs` are those of float32 arithmetic."""
    kinds = [value.dtype.kind for value in inputs if value is not None]
    if operator.type == "Where":
        return kinds == ["b", "f", "f"]
    if operator.type in ("Pow", "Cast"):
        return operator.type == "Cast" or kinds[0] == "f"
    return set(kinds) == {"b" if operator.type in ("And", "Or", "Xor", "Not") else "f"}


def find_match(probes: dict[View, Probe], shape: tuple[int, ...]) -> Match | None:
    """Return the layer that computes the tensor with `probes` and `shape` from the earliest origin."""
    for origin, (values, axes) in probes.items():
        if origin.shape != shape or values.shape != PROBE_INPUT.shape or values.dtype.kind != "f":
            continue
        with np.errstate(all="ignore"):
            y = values.astype(np.float64)
            size = math.prod(shape[axis] for axis in axes)
            candidates = _list_normalizations(y, size) if axes else _list_activations(y)
            for layer_type, options, expected in candidates:
                is_close = abs(y - expected) <= _TOLERANCE * (abs(expected) + _ERROR_SCALE)
                if (is_close | (~np.isfinite(y) & (abs(_X) > _MAX_FINITE_INPUT))).all():
                    return Match(origin, layer_type, options, axes)
    return None


def _round_option(value: float) -> float:
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")


def _list_activations(y: np.ndarray) -> list[tuple[str, dict[str, Any], np.ndarray]]:
    """Return each activation's type, its options as estimated from `y`, and its values for PROBE_INPUT."""
    sigmoid = 1 / (1 + np.exp(-_X))
    hard_sigmoid = np.clip(_X / 6 + 0.5, 0, 1)
    softplus = np.logaddexp(_X, 0)
    lowest = _X.argmin()
    slope = max(_round_option(y.flat[lowest] / _X.flat[lowest]), 0)
    alpha = _round_option(-y.flat[lowest])
    tanh_cdf = 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)))
    return [
        ("identity", {}, _X),
        ("relu", {}, np.maximum(_X, 0)),
        ("relu6", {}, np.clip(_X, 0, 6)),
        ("sigmoid", {}, sigmoid),
        ("tanh", {}, np.tanh(_X)),
        ("gelu", {}, _X * 0.5 * np.vectorize(math.erfc)(-_X / math.sqrt(2))),
        ("expression", {"formula": _GELU_TANH_FORMULA}, _X * tanh_cdf),
        ("silu", {}, _X * sigmoid),
        ("hard_sigmoid", {}, hard_sigmoid),
        ("hard_swish", {}, _X * hard_sigmoid),
        ("softplus", {}, softplus),
        ("mish", {}, _X * np.tanh(softplus)),
        ("leaky_relu", {"slope": slope}, np.where(_X > 0, _X, slope * _X)),
        ("elu", {} if alpha == 1 else {"alpha": alpha}, np.where(_X > 0, _X, alpha * np.expm1(_X))),
    ]


def _list_normalizations(y: np.ndarray, size: int) -> list[tuple[str, dict[str, Any], np.ndarray]]:
    """Likewise for normalizations over `size` values, for which each row's mean stands."""
    candidates = []
    for layer_type, centered in (("layer_norm", _X - _X.mean(1, keepdims=True)), ("rms_norm", _X)):
        variance = (centered**2).mean(1, keepdims=True)
        eps = max(_round_option((centered[0, 0] / y[0, 0]) ** 2 - variance[0, 0]), MIN_EPS)
        candidates.append((layer_type, {"eps": eps}, centered / np.sqrt(variance + eps)))
    norm = np.sqrt((_X**2).mean(1, keepdims=True) * size)
    divisor = _X[0, 0] / y[0, 0]
    eps = _round_option(divisor) if divisor > norm[0, 0] * (1 + _TOLERANCE) else MIN_EPS
    candidates.append(("l2_normalize", {"eps": eps}, _X / np.maximum(norm, eps)))
    return [entry for entry in candidates if math.isfinite(entry[1]["eps"])]
