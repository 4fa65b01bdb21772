"""Reference implementations of minidl.ops in float64 NumPy, for channels-last arrays."""

import itertools
import math

import numpy as np


def _get_lrn_window(x, size, alpha, region, convention):
    """Return the window's axes, its extent below and above, and the factor of its sum."""
    axes = [x.ndim - 1] if region == "across" else list(range(1, x.ndim - 1))
    below = size // 2 if convention == "pytorch" else (size - 1) // 2
    above = size // 2 if convention in ("paddle", "matconvnet") else (size - 1) // 2
    return axes, below, above, alpha if convention == "matconvnet" else alpha / size ** len(axes)


def _sum_windows(values, axes, below, above):
    for axis in axes:
        lines = np.moveaxis(values, axis, 0)
        sums = [lines[max(i - below, 0) : i + above + 1].sum(0) for i in range(len(lines))]
        values = np.stack(sums, axis)
    return values


def lrn(x, size=5, alpha=1e-4, beta=0.75, k=1.0, region="across", convention="paddle"):
    x = x.astype(np.float64)
    axes, below, above, factor = _get_lrn_window(x, size, alpha, region, convention)
    return x * (k + factor * _sum_windows(x * x, axes, below, above)) ** -beta


def lrn_backward(x, dy, size=5, alpha=1e-4, beta=0.75, k=1.0, region="across", convention="paddle"):
    x, dy = x.astype(np.float64), dy.astype(np.float64)
    axes, below, above, factor = _get_lrn_window(x, size, alpha, region, convention)
    base = k + factor * _sum_windows(x * x, axes, below, above)
    cross_terms = _sum_windows(dy * x * base ** (-beta - 1), axes, above, below)
    return dy * base**-beta - 2 * factor * beta * x * cross_terms


def _build_resize_matrix(source, target, align_corners):
    matrix = np.zeros((target, source))
    for i in range(target):
        if align_corners:
            position = i * (source - 1) / (target - 1) if target > 1 else 0
        else:
            position = max((i + 0.5) * source / target - 0.5, 0)
        low = int(position)
        matrix[i, low] += 1 - (position - low)
        matrix[i, min(low + 1, source - 1)] += position - low
    return matrix


def bilinear(x, out_size, align_corners=True):
    rows, columns = (_build_resize_matrix(x.shape[1 + i], out_size[i], align_corners) for i in (0, 1))
    return np.einsum("yh,xw,nhwc->nyxc", rows, columns, x.astype(np.float64), optimize=True)


def bilinear_backward(dy, in_size, align_corners=True):
    rows, columns = (_build_resize_matrix(in_size[i], dy.shape[1 + i], align_corners) for i in (0, 1))
    return np.einsum("yh,xw,nyxc->nhwc", rows, columns, dy.astype(np.float64), optimize=True)


def _iterate_taps(image_size, filter_size, stride, padding, dilation):
    """For each tap, yield the slices of the padded image that it reads."""
    out = [
        (image_size[i] + 2 * padding[i] - (filter_size[i] - 1) * dilation[i] - 1) // stride[i] + 1
        for i in (0, 1)
    ]
    for tap in itertools.product(range(filter_size[0]), range(filter_size[1])):
        starts = [tap[i] * dilation[i] for i in (0, 1)]
        yield [slice(starts[i], starts[i] + (out[i] - 1) * stride[i] + 1, stride[i]) for i in (0, 1)]


def im2col(x, filter_size, stride, padding, dilation):
    """Return the columns, (N, positions, taps, C)."""
    padded = np.pad(x, [(0, 0), (padding[0],) * 2, (padding[1],) * 2, (0, 0)])
    taps = [
        padded[:, ys, xs] for ys, xs in _iterate_taps(x.shape[1:3], filter_size, stride, padding, dilation)
    ]
    return np.stack(taps, 3).reshape(len(x), -1, len(taps), x.shape[3])


def col2im(columns, shape, filter_size, stride, padding, dilation):
    """Return the images of `shape` for `columns` (N, positions, taps, C)."""
    batch_size, height, width, channels = shape
    padded = np.zeros((batch_size, height + 2 * padding[0], width + 2 * padding[1], channels))
    for tap, (ys, xs) in enumerate(_iterate_taps((height, width), filter_size, stride, padding, dilation)):
        padded[:, ys, xs] += columns[:, :, tap].reshape(padded[:, ys, xs].shape)
    return padded[:, padding[0] : padding[0] + height, padding[1] : padding[1] + width]


def count_by_edges(x, edges):
    x = x.astype(np.float64).ravel()
    slots = np.where(np.isnan(x), len(edges) + 1, np.searchsorted(edges, x, side="right"))
    return np.bincount(slots, minlength=len(edges) + 2)


def count_logarithmic(x, minimum=1e-12, maximum=1e20, rate=1.1):
    slots_per_side = math.ceil(math.log(maximum / minimum) / math.log(rate))
    counts = np.zeros(2 * slots_per_side + 2, np.int64)
    for value in x.astype(np.float64).ravel().tolist():
        if math.isnan(value):
            counts[-1] += 1
            continue
        steps = slots_per_side
        if abs(value) <= minimum:
            steps = 0
        elif abs(value) < maximum:
            steps = math.ceil(math.log(abs(value) / minimum) / math.log(rate))
        counts[slots_per_side + steps if value > 0 else slots_per_side - steps] += 1
    return counts
