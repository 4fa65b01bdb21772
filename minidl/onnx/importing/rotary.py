"""Marks rotary position embeddings, so that an `attention` layer can replace their arithmetic."""

import numpy as np

from minidl.onnx.importing.arithmetic import add_values, multiply_values
from minidl.onnx.importing.draft import View
from minidl.onnx.importing.operator import Operator, register_rule

_TABLE_TOLERANCE = 1e-4  # the tables are computed from float32 angles of up to the sequence's length


def _swap_halves(x: View) -> View:
    return View(x.layer, np.roll(x.indices, x.shape[-1] // 2, -1))


def _are_equal(first: object, second: View) -> bool:
    return (
        isinstance(first, View)
        and first.layer is second.layer
        and np.array_equal(first.indices, second.indices)
    )


def detect_rotation(operator: Operator, result: View) -> None:
    """Set `result.layer.rotation` if the Add `operator` is x * cosines + rotate_half(x) * sines."""
    first, second = map(operator.get_producer, range(2))
    if not (first and second and first.type == second.type == "Mul"):
        return
    (x, cosines), (partner, sines) = first.inputs, second.inputs
    if not isinstance(x, View) or isinstance(cosines, View) or isinstance(sines, View) or x.shape[-1] % 2:
        return
    concat = second.get_producer(0)
    negation = concat.get_producer(0) if concat and concat.type == "Concat" else None
    if concat and negation and negation.type == "Neg":
        lower, upper = (View(x.layer, half) for half in np.split(x.indices, 2, -1))
        if _are_equal(negation.inputs[0], upper) and _are_equal(concat.inputs[-1], lower):
            _mark_rotation(result, x, cosines, sines * np.repeat([-1, 1], lower.shape[-1]))
    elif _are_equal(partner, _swap_halves(x)):
        _mark_rotation(result, x, cosines, sines)


def _mark_rotation(result: View, x: View, cosines: np.ndarray, signed_sines: np.ndarray) -> None:
    """Set the rotation if the tables are those of the layer's `rotary` option for some base."""
    cosines, signed_sines = cosines.squeeze(), signed_sines.squeeze()
    if (
        cosines.ndim != 2
        or cosines.shape != signed_sines.shape
        or cosines.shape[1] < 4
        or x.shape != result.shape
    ):
        return
    length, head_size = cosines.shape
    with np.errstate(all="ignore"):
        base = float(f"{np.arctan2(-signed_sines[1, 1], cosines[1, 1]) ** (-head_size / 2):.4g}")
        angles = np.arange(length)[:, None] * np.float64(base) ** (-np.arange(0, head_size, 2) / head_size)
        expected = np.hstack([np.cos(angles), np.cos(angles), -np.sin(angles), np.sin(angles)])
    if result.is_permutation() and np.allclose(
        np.hstack([cosines, signed_sines]), expected, 0, _TABLE_TOLERANCE
    ):
        result.layer.rotation = View(x.layer, x.indices.ravel()[np.argsort(result.indices.ravel())]), base


@register_rule("RotaryEmbedding")
def convert_rotary_embedding(operator: Operator) -> View:
    operator.require_option("interleaved", 0)
    x = operator.get_view()
    heads = x if x.ndim == 4 else x.reshape(*x.shape[:2], operator.get_option("num_heads"), -1).swapaxes(1, 2)
    operator.require_option("rotary_embedding_dim", 0, heads.shape[-1])
    positions = operator.get_constant(3, slice(None))
    cosines, sines = (operator.get_constant(index)[positions][0] for index in (1, 2))
    cosines, sines = np.hstack([cosines, cosines]), np.hstack([-sines, sines])
    result = add_values(multiply_values(heads, cosines), multiply_values(_swap_halves(heads), sines))
    _mark_rotation(result, heads, cosines, sines)
    return result if x.ndim == 4 else result.swapaxes(1, 2).reshape(*x.shape)
