"""Reference implementations of convolution and pooling in float64 NumPy, one tap at a time."""

import numpy as np


def iterate_taps(window):
    """For each tap that overlaps the image, yield (ky, kx), the output slices and the input slices."""

    def slice_axis(tap, dilation, pad, stride, size, count):
        outputs = [i for i in range(count) if 0 <= i * stride + tap * dilation - pad < size]
        if not outputs:
            return None
        start = outputs[0] * stride + tap * dilation - pad
        return slice(outputs[0], outputs[-1] + 1), slice(
            start, start + (len(outputs) - 1) * stride + 1, stride
        )

    for ky in range(window.filter_y):
        for kx in range(window.filter_x):
            rows = slice_axis(
                ky, window.dilation_y, window.pad_y, window.stride_y, window.height, window.out_height
            )
            columns = slice_axis(
                kx, window.dilation_x, window.pad_x, window.stride_x, window.width, window.out_width
            )
            if rows and columns:
                yield (ky, kx), np.s_[:, rows[0], columns[0]], np.s_[:, rows[1], columns[1]]


def compute_reference_convolution(window, groups, x, weights, dy):
    """Return y, dx and the weight gradient. `weights` is (filter_y, filter_x, channels / groups, filters)."""

    def split_groups(array):
        return array.astype(np.float64).reshape(*array.shape[:-1], groups, -1)

    shapes = dy.shape, x.shape, weights.shape
    x, weights, dy = split_groups(x), split_groups(weights), split_groups(dy)
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(weights)
    for tap, outputs, inputs in iterate_taps(window):
        y[outputs] += np.einsum("nhwgc,cgk->nhwgk", x[inputs], weights[tap], optimize=True)
        dx[inputs] += np.einsum("nhwgk,cgk->nhwgc", dy[outputs], weights[tap], optimize=True)
        dw[tap] += np.einsum("nhwgc,nhwgk->cgk", x[inputs], dy[outputs], optimize=True)
    return tuple(array.reshape(shape) for array, shape in zip((y, dx, dw), shapes, strict=True))


def compute_reference_pooling(window, is_max, x, dy):
    """Return y and dx. The first maximum of a window receives the whole gradient."""
    y = np.full(dy.shape, -np.inf if is_max else 0.0)
    count = np.zeros(dy.shape)
    dx = np.zeros(x.shape)
    for _, outputs, inputs in iterate_taps(window):
        y[outputs] = np.maximum(y[outputs], x[inputs]) if is_max else y[outputs] + x[inputs]
        count[outputs] += 1
    unclaimed = np.ones(dy.shape, bool)
    for _, outputs, inputs in iterate_taps(window):
        if is_max:
            is_first_max = unclaimed[outputs] & (x[inputs] == y[outputs])
            unclaimed[outputs] &= ~is_first_max
            dx[inputs] += is_first_max * dy[outputs]
        else:
            dx[inputs] += dy[outputs] / count[outputs]
    return (y if is_max else y / count), dx


def compute_relative_error(actual, expected):
    """Return the L2 norm of the difference, relative to that of `expected`."""
    assert actual.shape == expected.shape
    return np.linalg.norm((actual - expected).ravel()) / max(np.linalg.norm(expected.ravel()), 1e-30)
