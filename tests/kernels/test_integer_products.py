"""Integer products, against a NumPy implementation of the same quantization and against float64."""

import numpy as np
import pytest
from support.operator_reference import compute_reference_convolution

from minidl import kernels
from minidl.kernels.fusion import ActivationSpec, Epilogue, Prologue
from minidl.kernels.integer import compute_integer_product
from minidl.layers.windows import create_window

# The root mean square error over that of the result, for normally distributed operands.
RELATIVE_ERRORS = {8: 0.02, 16: 1e-4}
GROUP_SIZE = 32

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("bits", [8, 16])]


@pytest.fixture(
    autouse=True, params=[(isa, count) for isa in kernels.list_available_isas() for count in (1, 3)]
)
def float32_variant(request):
    with kernels.override_settings(*request.param):
        yield


def quantize_rows(matrix, bits, is_weight):
    """Return the values in float64 that the integers stand for, with blocks along the rows of `matrix`."""
    row_count, depth = matrix.shape
    group_count = 16 // bits
    padded = np.pad(matrix.astype(np.float64), [(0, 0), (0, -depth % (group_count * GROUP_SIZE))])
    blocks = padded.reshape(row_count, -1, group_count, 2, GROUP_SIZE // 2)
    norms = np.sqrt(np.square(blocks).sum((3, 4)).max(2) + 1e-36)
    scales = norms / (32760 if bits == 16 else 249 if is_weight else 127)
    if is_weight and bits == 8:
        peaks = np.maximum(np.abs(blocks).max((2, 3, 4)), np.abs(blocks.sum(3)).max((2, 3)))
        scales = np.maximum(scales, peaks / 127)
    scales = scales[..., None, None, None]
    return (np.rint(blocks / scales) * scales).reshape(row_count, -1)[:, :depth]


def compute_expected(x, weights, bits):
    return quantize_rows(x, bits, False) @ quantize_rows(weights.T, bits, True).T


def multiply(x, weights, bits, lengths=None, **epilogue):
    y = np.full((len(x), weights.shape[1]), np.nan, np.float32)
    compute_integer_product(Prologue(x), weights, bits, Epilogue(y, **epilogue), lengths)
    return y


def draw_operands(rows, depth, columns, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rows, depth), np.float32), rng.standard_normal((depth, columns), np.float32)


def assert_same_quantization(actual, expected, bits):
    """A value next to a tie may round the other way in float32, but that is rare and moves one step."""
    errors = np.abs(actual - expected) / np.sqrt(np.square(expected).mean())
    assert np.median(errors) < RELATIVE_ERRORS[bits] / (1000 if bits == 8 else 10)
    assert errors.max() < RELATIVE_ERRORS[bits]


@pytest.mark.parametrize("seed", range(12))
def test_product_matches_the_quantized_reference(bits, seed):
    shape = np.random.default_rng(seed).integers(1, [20, 200, 70] if seed > 2 else [330, 1500, 300])
    x, weights = draw_operands(*shape, seed)
    assert_same_quantization(multiply(x, weights, bits), compute_expected(x, weights, bits), bits)


def test_error_against_float64_is_bounded(bits):
    x, weights = draw_operands(50, 384, 100)
    expected = x.astype(np.float64) @ weights
    assert (multiply(x, weights, bits) - expected).std() < RELATIVE_ERRORS[bits] * expected.std()


def test_an_outlier_channel_affects_only_its_block(bits):
    x, weights = draw_operands(50, 384, 100)
    x[:, 5] = 1e4
    weights[:64] = 0
    expected = x.astype(np.float64) @ weights
    assert (multiply(x, weights, bits) - expected).std() < RELATIVE_ERRORS[bits] * expected.std()


@pytest.mark.parametrize("sign", [1, -1])
def test_parallel_operands_do_not_overflow(bits, sign):
    """They reach the Cauchy-Schwarz bound, and a few equal values reach the limit of a pair's sum."""
    rng = np.random.default_rng(0)
    x = (rng.random((400, 64)) < np.linspace(0.02, 1.2, 400)[:, None]).astype(np.float32)
    x[::2] *= rng.uniform(0.5, 1, (200, 64))
    weights = np.ascontiguousarray(sign * x.T)
    assert_same_quantization(multiply(x, weights, bits), compute_expected(x, weights, bits), bits)


@pytest.mark.parametrize("magnitude", [1e-15, 1e15])
def test_relative_error_does_not_depend_on_the_magnitude(bits, magnitude):
    x, weights = draw_operands(9, 100, 30)
    actual = multiply(x * magnitude, weights, bits).astype(np.float64) / magnitude
    assert_same_quantization(actual, compute_expected(x, weights, bits), bits)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("index", [3, 40, 99])
def test_values_out_of_range_give_nan_in_their_row_or_column(bits, value, index):
    x, weights = draw_operands(9, 100, 30)
    x[2, index] = weights[index, 7] = value
    expected = (np.arange(9) == 2)[:, None] | (np.arange(30) == 7)
    np.testing.assert_array_equal(np.isnan(multiply(x, weights, bits, relu_max=6)), expected)


def test_a_row_does_not_depend_on_its_batch(bits):
    x, weights = draw_operands(23, 130, 50)
    rows = [multiply(row[None], weights, bits) for row in x]
    np.testing.assert_array_equal(np.concatenate(rows), multiply(x, weights, bits))


def test_padded_rows_are_zero_and_change_nothing(bits):
    lengths = np.array([0, 31, 1, 7, 12, 0, 30], np.int32)
    x, weights = draw_operands(7 * 31, 64, 40)
    is_valid = (np.arange(31) < lengths[:, None]).reshape(-1, 1)
    derivatives = np.full((len(x), 40), np.nan, np.float32)
    epilogue = {"activation": ActivationSpec("gelu"), "derivatives": derivatives}
    actual = multiply(x, weights, bits, lengths, **epilogue)
    assert np.isfinite(derivatives).all()
    np.testing.assert_array_equal(actual, multiply(x, weights, bits, **epilogue) * is_valid)


@pytest.mark.parametrize("columns", [1, 4, 37, 48])
def test_prologue_and_epilogues(bits, columns):
    rng = np.random.default_rng(0)
    x, weights = draw_operands(29, 90, columns)
    scale, shift = rng.standard_normal((2, 30), np.float32)
    bias, addend = rng.standard_normal(columns, np.float32), rng.standard_normal((29, columns), np.float32)
    prologue = Prologue(x.reshape(29, 3, 30), scale, shift, 6)
    raw = multiply(prologue.copy_without_cache().materialize().reshape(x.shape), weights, bits)
    y, sums = np.empty_like(raw), np.empty((2, columns))
    for epilogue, expected in [
        (Epilogue(y, bias, bias, addend, 6), np.clip(raw * bias + bias + addend, 0, 6)),
        (Epilogue(y, None, bias, addend, activation=ActivationSpec("tanh")), np.tanh(raw + bias + addend)),
        (Epilogue(y, sums=sums), raw),
    ]:
        compute_integer_product(prologue, weights, bits, epilogue)
        np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_allclose(sums, [raw.sum(0), np.square(raw).sum(0)], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation"),
    [(1, 1, 0, 1), (1, 2, 0, 1), (1, 1, 1, 1), (4, 4, 0, 1), (3, 2, 2, 2)],
)
def test_convolution_is_close_to_float64(bits, size, stride, padding, dilation):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 9, 13, 20), np.float32)
    weights = rng.standard_normal((size, size, 20, 19), np.float32)
    window = create_window(x.shape[1:], (size,) * 2, (stride,) * 2, (padding,) * 2, (dilation,) * 2)
    y = np.zeros((3, window.out_height, window.out_width, 19), np.float32)
    expected, _, _ = compute_reference_convolution(window, 1, x, weights, y)
    compute_integer_product(Prologue(x), weights.reshape(-1, 19), bits, Epilogue(y), window=window)
    assert (y - expected).std() < RELATIVE_ERRORS[bits] * expected.std()


def test_mismatched_shapes_are_rejected(bits):
    x, weights = draw_operands(4, 10, 3)
    with pytest.raises(ValueError, match="expected 50 values"):
        compute_integer_product(Prologue(x), weights, bits, Epilogue(np.empty((5, 3), np.float32)))
