"""The attention kernels against a NumPy implementation that builds the whole weight matrix."""

import tracemalloc

import numpy as np
import pytest

from minidl import kernels
from minidl.kernels import attention

COUNTERS = np.array([3, 5, 0])


def make_options(heads, causal, dropout, layer_index):
    return attention.AttentionOptions(heads, heads, 0, causal, dropout, COUNTERS, layer_index)


def make_arguments(qkv, lengths, options):
    projection = attention.Projection(qkv, lengths)
    return projection, projection, options._replace(head_size=qkv.shape[2] // (3 * options.head_count))


def compute_attention(qkv, lengths, options):
    return attention.compute_attention(*make_arguments(qkv, lengths, options))


def compute_attention_backward(qkv, lengths, options, dy):
    return attention.compute_attention_backward(*make_arguments(qkv, lengths, options), dy)[0]


def compute_reference(qkv, lengths, heads, causal, dy, dropout_scale=1.0):
    """Return the output and the gradient of `qkv`. `dropout_scale` multiplies the attention weights."""

    def split_heads(x):
        return x.astype(np.float64).reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)

    def merge_heads(x):
        return x.transpose(0, 2, 1, 3).reshape(dy.shape)

    q, k, v = map(split_heads, np.split(qkv, 3, 2))
    positions = np.arange(qkv.shape[1])
    is_valid = (positions < np.array(lengths)[:, None])[:, None, None]
    is_attended = is_valid & is_valid.swapaxes(2, 3) & ((positions <= positions[:, None]) | (not causal))
    scores = np.where(is_attended, q @ k.swapaxes(2, 3) / q.shape[3] ** 0.5, -1e30)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    weights *= is_attended / weights.sum(3, keepdims=True)
    score_grads = split_heads(dy) @ v.swapaxes(2, 3) * dropout_scale
    score_grads = weights * (score_grads - (weights * score_grads).sum(3, keepdims=True)) / q.shape[3] ** 0.5
    gradients = (
        score_grads @ k,
        score_grads.swapaxes(2, 3) @ q,
        (weights * dropout_scale).swapaxes(2, 3) @ split_heads(dy),
    )
    return merge_heads((weights * dropout_scale) @ v), np.concatenate(
        [merge_heads(gradient) for gradient in gradients], 2
    )


def draw_inputs(dtype, samples, length, channels):
    rng = np.random.default_rng(length)
    return (rng.standard_normal((samples, length, width)).astype(dtype) for width in (3 * channels, channels))


def assert_forward_and_backward(qkv, lengths, options, dy, expected):
    tolerance = 300 * np.finfo(qkv.dtype).eps
    results = compute_attention(qkv, lengths, options), compute_attention_backward(qkv, lengths, options, dy)
    for actual, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("length", "heads", "size"), [(1, 1, 1), (7, 3, 5), (32, 4, 16), (65, 2, 33), (130, 1, 140), (261, 2, 8)]
)
def test_forward_and_backward_match_reference(variant, length, heads, size, padded, causal):
    qkv, dy = draw_inputs(variant, 4, length, heads * size)
    lengths = np.array([length // 2, length, 0, 1] if padded else [length] * 4, np.int32)
    options = make_options(heads, causal, 0, 0)
    expected = compute_reference(qkv, lengths, heads, causal, dy)
    assert_forward_and_backward(qkv, lengths if padded else None, options, dy, expected)


def extract_dropout_scale(dtype, samples, length, options):
    """Return dropout's factors (N, heads, query, key), which equal scores and one-hot values reveal."""
    probe = np.zeros((samples, length, 3, options.head_count, length), dtype)
    probe[:, :, 2] = np.eye(length)[:, None]
    out = compute_attention(probe.reshape(samples, length, -1), None, options._replace(causal=False))
    return (out.reshape(samples, length, -1, length).transpose(0, 2, 1, 3) > 0) / (1 - options.dropout)


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_mask_is_shared_by_both_passes_and_independent_of_padding(variant, causal):
    options = make_options(2, causal, 0.25, 4)
    lengths = np.array([70, 40, 3], np.int32)
    qkv, dy = draw_inputs(variant, 3, 70, 12)
    dropout_scale = extract_dropout_scale(variant, 3, 70, options)
    assert_forward_and_backward(
        qkv, lengths, options, dy, compute_reference(qkv, lengths, 2, causal, dy, dropout_scale)
    )


def test_dropout_masks_are_determined_by_counters():
    options = make_options(2, False, 0.25, 4)
    dropout_scale = extract_dropout_scale(np.float32, 3, 70, options) > 0
    assert dropout_scale.mean() == pytest.approx(0.75, abs=0.01)
    other_options = options._replace(counters=COUNTERS + np.array([0, 1, 0])), options._replace(layer_index=5)
    independent_masks = [np.roll(dropout_scale, 1, axis) for axis in range(4)] + [
        extract_dropout_scale(np.float32, 3, 70, changed) > 0 for changed in other_options
    ]
    for other in independent_masks:
        assert (dropout_scale & other).mean() == pytest.approx(0.75**2, abs=0.015)
    from_second_sample = options._replace(counters=COUNTERS + np.array([0, 0, 1]))
    np.testing.assert_array_equal(
        extract_dropout_scale(np.float32, 2, 70, from_second_sample) > 0, dropout_scale[1:]
    )


def test_large_scores_stay_finite_and_nan_propagates(variant):
    qkv, dy = draw_inputs(variant, 2, 20, 8)
    options = make_options(1, False, 0, 0)
    assert np.isfinite(compute_attention_backward(qkv * 1e4, None, options, dy)).all()
    qkv[0, 3, 8] = np.nan
    out = compute_attention(qkv, None, options)
    assert np.isnan(out[0]).all() and np.isfinite(out[1]).all()


def test_memory_is_linear_in_the_length():
    qkv, dy = draw_inputs(np.float32, 1, 4000, 4)
    tracemalloc.start()
    compute_attention_backward(qkv, None, make_options(1, True, 0, 0), dy)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 4000 * 4 / 10


@pytest.mark.kernels
@pytest.mark.parametrize("isa", kernels.list_available_isas())
@pytest.mark.parametrize(("heads", "head_size"), [(2, 64), (1, 128)])
def test_int8_is_close_to_the_reference_and_independent_of_the_batch(isa, heads, head_size):
    channels = heads * head_size
    qkv = np.random.default_rng(0).standard_normal((4, 200, 3 * channels), np.float32)
    qkv[..., channels : channels + 3] += 100  # an offset of the keys must cost no precision
    lengths = np.array([200, 129, 20, 0], np.int32)
    expected, _ = compute_reference(qkv, lengths, heads, False, qkv[..., :channels])
    options = make_options(heads, False, 0, 0)
    with kernels.override_settings(isa, 2):
        actual = attention.compute_attention(*make_arguments(qkv, lengths, options), integer_bits=8)
        alone = attention.compute_attention(*make_arguments(qkv[1:2, :129], None, options), integer_bits=8)
        qkv[0, 7, -1] = np.inf
        with_infinity = attention.compute_attention(*make_arguments(qkv, lengths, options), integer_bits=8)
    for sample in (0, 1):
        assert 0.001 < (actual[sample] - expected[sample]).std() / expected[sample].std() < 0.03
    np.testing.assert_allclose(actual[2:], expected[2:], atol=1e-3)  # short samples stay in floats
    np.testing.assert_array_equal(actual[1, :129], alone[0])
    assert not actual[1, 129:].any()
    assert np.isnan(with_infinity[0, :, -1]).all()
