"""Maps the codes in masks to class ids, and finds the codes that a data set uses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minidl.data.encoders.images.channels import LUMA_WEIGHTS
from minidl.data.sources.masks.values import (
    NO_DATA_CODE,
    Mask,
    MaskValue,
    decode_mask_value,
    encode_mask_value,
    pack_palette,
    read_masks,
    unpack_colors,
)
from minidl.data.workers import map_in_threads
from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.utils.names import format_names

IGNORED_CLASS_ID = -1
BINARY_LABELS = (0, 255)  # the labels that `threshold` and `objects` produce
MAX_VALUE_COUNT = 1000
_MAX_LISTED_LABEL_COUNT = 30
# A blend of two classes may be near a third. So a color must be within this fraction of the distance from
# its nearest label to the next label.
_MAX_NEAREST_DISTANCE_FRACTION = 1 / 3


class LabelMap(NamedTuple):
    """How mask values become class ids. `MaskSource` describes the options."""

    labels: Sequence[MaskValue]
    palette: list[int]
    """If not empty, `labels` are indices into it."""
    ignore: MaskValue | None = None
    threshold: int | None = None
    objects: bool = False
    nearest: bool = False
    class_names: list[str] | None = None
    """The classes of annotations, which have names and no values."""

    def convert_mask(self, mask: Mask, path: str) -> np.ndarray:
        """Return the (height, width) index in `labels` of each pixel of `mask`, or -1 where it is ignored."""
        class_ids = np.where(mask.codes < 0, IGNORED_CLASS_ID, self._classify_codes(mask, path))
        return class_ids.astype(np.int8 if len(self.labels) < 128 else np.int16).take(mask.code_indices)

    def merge_masks(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        """Return the union of one image's `masks` of class ids. Where they overlap, the smaller one wins."""
        if len(masks) == 1:
            return masks[0]
        background_id = self.labels.index(0) if 0 in self.labels else 0
        merged = np.full_like(masks[0], background_id)
        for mask in sorted(masks, key=lambda mask: np.count_nonzero(mask == background_id)):
            is_foreground = (mask != background_id) & (mask != IGNORED_CLASS_ID)
            np.copyto(merged, mask, where=is_foreground | (merged == background_id))
        return merged

    def _classify_codes(self, mask: Mask, path: str) -> np.ndarray:
        """Return the class id of each of `mask.codes`."""
        ignored_codes = [NO_DATA_CODE]
        if self.ignore is not None:
            ignored_codes.append(encode_mask_value(self.ignore))
        ids_by_code = dict.fromkeys(ignored_codes, IGNORED_CLASS_ID)
        ids_by_code |= {encode_mask_value(label): index for index, label in enumerate(self.labels)}
        background, foreground = BINARY_LABELS
        if self.objects:
            class_ids = np.where(mask.codes > 0, ids_by_code[foreground], ids_by_code[background])
            return np.where(np.isin(mask.codes, ignored_codes), IGNORED_CLASS_ID, class_ids)
        if self.threshold is not None:
            gray_levels = np.round(unpack_colors(mask.color_codes) @ LUMA_WEIGHTS)
            return np.where(gray_levels >= self.threshold, ids_by_code[foreground], ids_by_code[background])
        if self.nearest:
            return _classify_by_nearest_color(mask.color_codes, ids_by_code)
        return self._look_up_codes(mask, ids_by_code, path)

    def _look_up_codes(self, mask: Mask, ids_by_code: dict[int, int], path: str) -> np.ndarray:
        """Match by color first, since two palettes may hold the same colors in different orders."""
        palette_codes = pack_palette(self.palette)
        ids_by_color = {}
        for code, class_id in ids_by_code.items():
            is_palette_index = self.palette and 0 <= code < len(palette_codes)
            ids_by_color[int(palette_codes[code]) if is_palette_index else code] = class_id
        lookups = [(mask.codes, ids_by_code), (mask.codes, ids_by_color)]
        if mask.palette and len(ids_by_color) == len(ids_by_code):
            lookups.insert(0, (mask.color_codes, ids_by_color))
        for codes, table in lookups:
            if all(code in table for code in codes.tolist()):
                return np.array([table[code] for code in codes.tolist()])
        displayed_codes = mask.codes if self.palette else mask.color_codes
        unknown_code = next(
            code for code in [*displayed_codes.tolist(), *mask.codes.tolist()] if code not in ids_by_code
        )
        raise UserError(
            f"{path}: the mask holds {decode_mask_value(unknown_code)}, which is not one of "
            f"{format_names(self.labels, _MAX_LISTED_LABEL_COUNT)}; add it to data.labels, "
            "set data.ignore, or set data.nearest=true for soft edges"
        )


def _classify_by_nearest_color(codes: np.ndarray, ids_by_code: dict[int, int]) -> np.ndarray:
    """Return the class id of the label nearest to each of `codes` in RGB, or -1 if that is ambiguous."""
    label_codes = [code for code in ids_by_code if code != NO_DATA_CODE]
    class_ids = np.array([ids_by_code[code] for code in label_codes])
    label_colors = unpack_colors(np.array(label_codes))
    distances = np.linalg.norm(unpack_colors(codes)[:, None] - label_colors, axis=-1)
    nearest_indices = distances.argmin(1)
    if len(label_codes) == 2:
        return class_ids[nearest_indices]
    label_spacings = np.sort(np.linalg.norm(label_colors[:, None] - label_colors, axis=-1))[:, 1]
    is_near = distances.min(1) < _MAX_NEAREST_DISTANCE_FRACTION * label_spacings[nearest_indices]
    return np.where(is_near, class_ids[nearest_indices], IGNORED_CLASS_ID)


def collect_labels(paths: Sequence[str], ignore: MaskValue | None) -> list[MaskValue]:
    """Return every value in the masks `paths` but `ignore`, or every color if their palettes disagree."""
    codes: set[int] = set()
    color_codes: set[int] = set()
    palette_entries: set[tuple[int, int]] = set()
    for masks in map_in_threads(read_masks, paths, "scanning masks"):
        if isinstance(masks, UserError):  # decoding for training reports the file
            continue
        for mask in masks:
            codes.update(mask.codes.tolist())
            color_codes.update(mask.color_codes.tolist())
            if mask.palette:
                palette_entries.update(zip(mask.codes.tolist(), mask.color_codes.tolist(), strict=True))
        if len(codes) > MAX_VALUE_COUNT:
            raise UserError(
                f"the masks have over {MAX_VALUE_COUNT:,} values; set data.threshold for soft edges, "
                "or data.objects=true for instance masks"
            )
    has_index_with_two_colors = len(dict(palette_entries)) < len(palette_entries)
    if has_index_with_two_colors or len(color_codes) < len(codes):
        report_info("mask-palettes-differ", "The masks' palettes differ, so classes are matched by color.")
        codes = color_codes
    codes.discard(NO_DATA_CODE)
    if ignore is not None:
        codes.discard(encode_mask_value(ignore))
    return list(map(decode_mask_value, sorted(codes)))


def find_palette(paths: Sequence[str], labels: Sequence[MaskValue]) -> list[int]:
    """Return the palette of the first readable mask, or [] if `labels` are colors and not indices into it."""
    codes = set(map(encode_mask_value, labels))
    for path in paths:
        try:
            palette = read_masks(path)[0].palette
        except UserError:
            continue
        are_colors = max(codes, default=0) >= len(palette) // 3 or codes <= set(
            pack_palette(palette).tolist()
        )
        return [] if are_colors else palette
    return []
