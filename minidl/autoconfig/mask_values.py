"""Infers what the values in masks mean: classes, object instances, or classes with soft edges."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.data.sources.masks.label_map import BINARY_LABELS, MAX_VALUE_COUNT, collect_labels
from minidl.data.sources.masks.values import (
    NO_DATA_CODE,
    Mask,
    MaskValue,
    decode_mask_value,
    encode_mask_value,
    read_masks,
    unpack_colors,
)
from minidl.data.workers import map_in_threads
from minidl.diagnostics import report_info, report_warning
from minidl.errors import UserError
from minidl.tasks.segmentation import are_instance_masks

_MAX_INSPECTED_FILE_COUNT = 64
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif")
_COLOR_TOLERANCE = 40  # JPEG noise stays within this of a class's color, in each channel
_MIN_WHITE_LEVEL = 240
_BINARY_THRESHOLD = 128
# Pascal VOC's value for unlabeled pixels. It is taken as such only beside much smaller ids.
_VOID_VALUE = 255
_MAX_CLASS_ID_BESIDE_VOID = 100
_MAX_INSTANCE_ID_BESIDE_VOID = 200

# In instance masks, most values are one connected component, and at least half have a flat area.
_MIN_CONNECTED_FRACTION = 0.8
_MIN_SOLID_INSTANCE_FRACTION = 0.5
_MAX_CLASS_COUNT_PER_MASK = 32
_MIN_MASK_COUNT_FOR_NUMBERING = 8  # in fewer, values from 1 to a varying count may occur by chance

# Flatness is a value's number of flat 2x2 blocks over its number of pixels.
_MAX_EDGE_FLATNESS = 0.1
_MIN_CLASS_FLATNESS = 0.15
_MAX_EDGE_PIXEL_FRACTION = 0.7
_MAX_THIN_CLASS_COUNT = 8  # so few consecutive ids are classes, however thin their regions are
_MIN_CLASS_BLOCK_COUNT = 4
_MIN_CLASS_BLOCK_FRACTION = 2e-4


class _MaskHistogram(NamedTuple):
    """Statistics of one mask. Each array has an entry for each of its codes."""

    codes: np.ndarray
    color_codes: np.ndarray
    pixel_counts: np.ndarray
    flat_block_counts: np.ndarray
    euler_numbers: np.ndarray
    """Connected components, less their holes."""


def infer_mask_options(
    paths: Sequence[str], ignore: MaskValue | None, may_be_instances: bool
) -> dict[str, Any]:
    """Return the options of the source `masks` that read the files `paths`. `ignore` is the user's option."""
    histograms = []
    for results in map_in_threads(
        _read_histograms, paths[:: len(paths) // _MAX_INSPECTED_FILE_COUNT + 1], "inspecting"
    ):
        if not isinstance(results, UserError):
            histograms += results
    is_lossy = paths[0].lower().endswith(_LOSSY_SUFFIXES)
    if (
        may_be_instances
        and histograms
        and not is_lossy
        and (options := _infer_instance_options(histograms, ignore))
    ):
        report_info(
            "instance-masks",
            "Each object has its own value, so all become one class; data.objects=false prevents that.",
        )
        return options
    class_codes = _find_classes_with_soft_edges(histograms, is_lossy)
    if class_codes is not None:
        return _infer_soft_edge_options(histograms, class_codes, ignore, paths[0])
    labels = collect_labels(paths, ignore)
    if ignore is not None or len(labels) <= 2:
        return {"labels": labels}
    if labels[-1] == _VOID_VALUE and encode_mask_value(labels[-2]) < _MAX_CLASS_ID_BESIDE_VOID:
        report_warning(
            "mask-value-ignored",
            "By convention, 255 marks pixels to ignore; if it is a class, list it in data.labels.",
        )
        return {"labels": labels[:-1], "ignore": _VOID_VALUE}
    report_info(
        "mask-labels",
        "If one of the values marks unlabeled pixels, set data.ignore to it and run init again.",
    )
    return {"labels": labels}


def _read_histograms(path: str) -> list[_MaskHistogram]:
    return list(map(_compute_histogram, read_masks(path)))


def _compute_histogram(mask: Mask) -> _MaskHistogram:
    """Return the pixel count, flat block count and Euler number of each code in `mask`."""

    def count_by_code(code_indices: np.ndarray) -> np.ndarray:
        return np.bincount(code_indices.ravel(), minlength=len(mask.codes))

    indices = mask.code_indices
    pixel_counts = count_by_code(indices)
    left, right = indices[:, :-1], indices[:, 1:]
    upper, lower = indices[:-1], indices[1:]
    horizontal_edge_counts = count_by_code(left[left == right])
    vertical_edge_counts = count_by_code(upper[upper == lower])
    flat_block_counts = count_by_code(mask.find_flat_blocks())
    euler_numbers = pixel_counts - horizontal_edge_counts - vertical_edge_counts + flat_block_counts
    return _MaskHistogram(mask.codes, mask.color_codes, pixel_counts, flat_block_counts, euler_numbers)


def _infer_instance_options(histograms: list[_MaskHistogram], ignore: MaskValue | None) -> dict[str, Any]:
    """Return the options for instance masks, or {} if the values are not object numbers."""
    all_codes = np.concatenate([histogram.codes for histogram in histograms])
    max_other_code = all_codes[all_codes != _VOID_VALUE].max(initial=0)
    if ignore is None and _VOID_VALUE in all_codes and max_other_code < _MAX_INSTANCE_ID_BESIDE_VOID:
        ignore = _VOID_VALUE
    ignored_code = NO_DATA_CODE if ignore is None else encode_mask_value(ignore)
    object_codes, euler_numbers, flat_block_counts = [], [], []
    for histogram in histograms:
        is_object = (histogram.codes > 0) & (histogram.codes != ignored_code)
        object_codes.append(histogram.codes[is_object])
        euler_numbers += histogram.euler_numbers[is_object].tolist()
        flat_block_counts += histogram.flat_block_counts[is_object].tolist()
    if not euler_numbers or np.mean(np.array(euler_numbers) <= 1) < _MIN_CONNECTED_FRACTION:
        return {}
    if np.mean(np.array(flat_block_counts) > 0) < _MIN_SOLID_INSTANCE_FRACTION:
        return {}
    object_counts = {len(codes) for codes in object_codes} - {0}
    are_consecutive = all(codes.max(initial=0) == len(codes) for codes in object_codes)
    are_numbered = (
        are_consecutive and len(object_counts) > 2 and len(histograms) >= _MIN_MASK_COUNT_FOR_NUMBERING
    )
    if not (
        are_numbered or max(object_counts) > _MAX_CLASS_COUNT_PER_MASK or are_instance_masks(object_codes)
    ):
        return {}
    return {"objects": True} if ignore is None else {"objects": True, "ignore": ignore}


def _find_classes_with_soft_edges(histograms: list[_MaskHistogram], is_lossy: bool) -> list[int] | None:
    """Return the codes that fill areas if the others are antialiasing or JPEG noise; otherwise None."""
    pixel_counts: Counter[int] = Counter()
    block_counts: Counter[int] = Counter()
    for histogram in histograms:
        codes = histogram.color_codes.tolist()
        pixel_counts.update(dict(zip(codes, histogram.pixel_counts.tolist(), strict=True)))
        block_counts.update(dict(zip(codes, histogram.flat_block_counts.tolist(), strict=True)))
    code_count = len(pixel_counts)
    edge_codes = [
        code for code in pixel_counts if block_counts[code] < _MAX_EDGE_FLATNESS * pixel_counts[code]
    ]
    are_edges_many = len(edge_codes) > max(2, code_count / 3)
    are_edges_thin = (
        sum(pixel_counts[code] for code in edge_codes) < _MAX_EDGE_PIXEL_FRACTION * pixel_counts.total()
    )
    are_small_ids = code_count <= _MAX_THIN_CLASS_COUNT and max(pixel_counts, default=0) < 2 * code_count
    has_soft_edges = are_edges_many and are_edges_thin and not are_small_ids
    if not has_soft_edges and not (is_lossy and code_count > 2):
        return None
    class_codes: list[int] = []
    min_block_count = max(_MIN_CLASS_BLOCK_COUNT, _MIN_CLASS_BLOCK_FRACTION * block_counts.total())
    for code, block_count in block_counts.most_common(MAX_VALUE_COUNT):
        colors = unpack_colors(np.array([*class_codes, code]))
        differences = abs(colors[:-1] - colors[-1])
        is_distinct = (differences.max(1, initial=0) > _COLOR_TOLERANCE).all()
        if is_distinct and block_count >= max(_MIN_CLASS_FLATNESS * pixel_counts[code], min_block_count):
            class_codes.append(code)
    return sorted(class_codes)


def _infer_soft_edge_options(
    histograms: list[_MaskHistogram], class_codes: list[int], ignore: MaskValue | None, example_path: str
) -> dict[str, Any]:
    """Return the source's options for masks with blurred edges: a threshold, or the nearest label."""
    colors = np.concatenate([unpack_colors(histogram.color_codes) for histogram in histograms])
    is_gray_up_to_white = (
        _MIN_WHITE_LEVEL <= colors.max() <= 255 and np.ptp(colors, axis=1).max() < _COLOR_TOLERANCE
    )
    if is_gray_up_to_white and ignore is None and all(map(_is_black_or_white, class_codes)):
        report_info(
            "mask-threshold",
            f"The masks are black and white with soft edges; {_BINARY_THRESHOLD} and above is foreground.",
        )
        return {"threshold": _BINARY_THRESHOLD, "labels": list(BINARY_LABELS)}
    if len(class_codes) < 2:
        raise UserError(
            f"masks such as {example_path} are blurred or noisy, as after resizing or JPEG compression, "
            "so their classes are inseparable; use the original masks, or set data.threshold or data.labels"
        )
    report_warning(
        "mask-nearest-label",
        "The masks are soft or noisy, so each pixel takes the nearest label. Check data.labels.",
    )
    ignored_code = NO_DATA_CODE if ignore is None else encode_mask_value(ignore)
    return {
        "nearest": True,
        "labels": [decode_mask_value(code) for code in class_codes if code != ignored_code],
    }


def _is_black_or_white(code: int) -> bool:
    color = unpack_colors(np.array(code))
    return bool(color.max() < _COLOR_TOLERANCE or color.min() > 255 - _COLOR_TOLERANCE)
