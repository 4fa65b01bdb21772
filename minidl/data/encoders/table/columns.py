"""One table column's stored schema and statistics, which define its features.

A raw row has one float64 for each column: a number, a date as days since 1970, or a category's hash, with
NaN for a missing value. Encoding expands these into the features that the network reads.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np

from minidl.config import Options, Positive
from minidl.data.encoders.table import categories as category_text
from minidl.formats.tables.parsing import MISSING_MARKERS, POSIX_CENTURY_START
from minidl.kernels import encoding
from minidl.utils.chunks import compute_inlier_range

CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}
"""The periods of a date's sine and cosine features, in days."""
MAX_SCALED_VALUE = 1e12  # its square fits a float32
_SOFT_CLIP_LIMIT = 3.0
_MIN_BIN_WIDTH = 1e-6
_MIN_DOMINANT_FRACTION = 0.8
# The most frequent categories always get a feature. Further ones need a minimum count.
_GUARANTEED_CATEGORY_COUNT = 100
MAX_CATEGORY_COUNT = 2000
_MIN_CATEGORY_FREQUENCY = 10
_MIN_ID_FREQUENCY = 3  # ids are many and each is rare, so a higher threshold would discard most of them
_MAX_CACHED_COUNT = 2 * MAX_CATEGORY_COUNT  # spellings of a column's categories
_MAX_CACHED_LENGTH = 256


def hash_category(key: str) -> float:
    """Return a 48-bit hash of a category's `key`, which a float64 holds exactly, or NaN for ""."""
    if not key:
        return np.nan
    return float(int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6).digest()))


class Column(Options):
    """One input column. Its fields are stored in the model file."""

    name: str
    kind: Literal["number", "date", "category"]
    style: str = ""
    """The training file's decimal mark or date format."""
    century_start: int = POSIX_CENTURY_START
    """The earliest year that a date's two-digit year can mean."""
    has_gaps: bool = False
    """Whether the training rows had missing values, so that the column has a missing-value indicator."""

    fill: float = 0.0
    """The median, which is imputed for a missing value."""
    centre: float = 0.0
    """The center of robust scaling."""
    spread: Positive = 1.0
    """The scale of robust scaling: the interquartile range."""
    limit: Positive | None = None
    """The bound to which scaled values are softly clipped."""
    edges: list[float] = []
    """The scaled quantile bin edges of the piecewise-linear encoding."""

    categories: list[str] = []
    """The keys that have a one-hot feature. They are in lower case, except those in `cased`."""
    cased: list[str] = []
    """The keys for which letter case distinguishes categories."""
    spellings: dict[str, str] = {}
    """The key of each other text that the training file has for a category."""
    gap_as: str = ""
    """The category that a missing value counts as, where the training file writes NA or the like."""
    null_labels: list[str] = []
    """The labels that are read as a missing value, since pandas cannot tell them from one."""
    matches_by_value: bool = False
    """Whether an unseen label matches the category with its numeric value, as 1 does True and 7 does 007."""

    def validate(self) -> None:
        self._hash_caches: dict[frozenset[str], dict[str, float]] = {}  # by the missing labels

    def infer_spelling_rules(self, cells: category_text.LabeledCells, match_case: bool | None) -> None:
        """Set the fields that `make_keys` follows, from all of the training table's `cells`."""
        self.cased = category_text.infer_case_sensitivity(cells.counts, match_case).keys
        present_nulls = [label for label in category_text.PANDAS_NULL_LABELS if cells.counts[label]]
        has_empty_cells = bool(cells.counts[""] or (cells.codes < 0).any())
        self.null_labels = list(category_text.PANDAS_NULL_LABELS)
        if len(present_nulls) == 1 and not has_empty_cells:  # it is a category, which missing values join
            self.null_labels.remove(present_nulls[0])
        values = map(category_text.parse_label_value, set(self.make_keys(cells.labels, ())))
        numeric_values = [value for value in values if value is not None]
        self.matches_by_value = 0 < len(numeric_values) == len(set(numeric_values))

    def make_keys(self, labels: Sequence[str], missing_labels: Collection[str]) -> list[str]:
        """Return the category key of each of the normalized `labels`, or "" for a missing value."""
        case_sensitive_keys = set(self.cased)
        all_missing_labels = {*missing_labels, *self.null_labels}
        keys = [
            "" if label in all_missing_labels else category_text.make_label_key(label, case_sensitive_keys)
            for label in labels
        ]
        if not self.matches_by_value:
            return keys
        category_by_value = {category_text.parse_label_value(key): key for key in self.categories}
        category_by_value.pop(None, None)
        return [category_by_value.get(category_text.parse_label_value(key), key) for key in keys]

    def hash_texts(self, texts: list[str], missing_labels: frozenset[str]) -> tuple[list[float], list[str]]:
        """Return the hash of each cell text's category, and the sorted keys that have no feature.

        Only short spellings of known categories are cached, so new inputs cannot make memory grow.
        """
        cache = self._hash_caches.setdefault(missing_labels, {})
        new_texts = [text for text in texts if text not in cache]
        if not new_texts:
            return [cache[text] for text in texts], []
        keys = self.make_keys(list(map(category_text.normalize_label, new_texts)), missing_labels)
        unseen_keys = set(keys).difference([""], self.categories)
        hash_by_text = cache | dict(zip(new_texts, map(hash_category, keys), strict=True))
        for text, key in zip(new_texts, keys, strict=True):
            if key not in unseen_keys and len(text) <= _MAX_CACHED_LENGTH and len(cache) < _MAX_CACHED_COUNT:
                cache[text] = hash_by_text[text]
        return [hash_by_text[text] for text in texts], sorted(unseen_keys)

    def fit(
        self, values: np.ndarray, key_by_code: Mapping[float, str], bin_count: int
    ) -> tuple[float, float] | None:
        """Learn from the training rows' raw `values` (N,). Return the inlier range of numbers or dates."""
        present_values = values[~np.isnan(values)]
        self.has_gaps = len(present_values) < len(values)
        if self.kind == "category":
            self._fit_categories(present_values, key_by_code)
        elif len(present_values):
            return self._fit_numbers(present_values, bin_count)
        return None

    def _fit_categories(self, codes: np.ndarray, key_by_code: Mapping[float, str]) -> None:
        """Learn the most frequent categories among `codes` (N,), and the one for a missing value."""
        distinct_codes, counts = np.unique(codes, return_counts=True)
        are_integers = all(key_by_code[code].isdecimal() for code in distinct_codes.tolist())
        are_ids = are_integers or category_text.is_id_name(self.name)
        min_frequency = _MIN_ID_FREQUENCY if are_ids else _MIN_CATEGORY_FREQUENCY
        frequent_count = np.count_nonzero(counts >= min_frequency)
        kept_count = np.clip(frequent_count, _GUARANTEED_CATEGORY_COUNT, MAX_CATEGORY_COUNT)
        kept_codes = distinct_codes[np.argsort(-counts, kind="stable")[:kept_count]]
        keys = {key_by_code[code] for code in kept_codes}
        self.categories = sorted(keys)
        self._hash_caches = {}
        self.spellings = {text: key for text, key in self.spellings.items() if key in keys}

        null_keys = keys.intersection(self.make_keys(category_text.PANDAS_NULL_LABELS, ()))
        marker_keys = keys.intersection(MISSING_MARKERS) - {"none"}
        self.gap_as = "" if self.has_gaps else min(null_keys or marker_keys, default="")

    def _fit_numbers(self, values: np.ndarray, bin_count: int) -> tuple[float, float]:
        """Learn robust scaling and up to `bin_count` quantile bins. Return the inlier range of `values`."""
        values = np.sort(values)  # quantiles of sorted values are quicker
        inliers = values.clip(*compute_inlier_range(values))
        lower_quartile, median, upper_quartile = np.quantile(inliers, [0.25, 0.5, 0.75]).tolist()
        self.fill = median
        self.centre = median
        self.spread = upper_quartile - lower_quartile or float(np.ptp(inliers)) / 2 or 1.0
        self.limit = _SOFT_CLIP_LIMIT
        edges = np.unique(self.scale_values(_compute_bin_edges(inliers, median, bin_count)))
        edges = edges[np.diff(edges, prepend=-np.inf) > _MIN_BIN_WIDTH]
        self.edges = edges.tolist() if len(edges) > 2 else []
        return float(inliers[0]), float(inliers[-1])

    def remove_bins(self, standard_deviation: float) -> None:
        """Make a fitted number one unclipped feature, in units of twice `standard_deviation`.

        It then varies as much as a balanced one-hot feature, so both count alike in a distance.
        """
        if standard_deviation > _MIN_BIN_WIDTH * self.spread:  # otherwise it is constant
            self.spread = 2 * standard_deviation
        self.limit = None
        self.edges = []

    def list_feature_names(self) -> list[str]:
        """Return the names of the column's features, in order."""
        if self.kind == "category":
            names = [f"{self.name} = {category}" for category in self.categories]
        else:
            names = [self.name]
            names += [f"{self.name}: bin {number}" for number in range(1, len(self.edges))]
        if self.kind == "date":
            for cycle in CYCLES:
                names += [f"{self.name}: sin of the {cycle}", f"{self.name}: cos of the {cycle}"]
        if self.has_gaps:
            names.append(f"{self.name} is missing")
        return names

    def scale_values(self, values: np.ndarray) -> np.ndarray:
        """Return the robustly scaled `values` as float32. Scaling is in float64, for timestamps."""
        scaled_values = (values - self.centre) / self.spread
        return scaled_values.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE).astype(np.float32)

    def compute_bin_ramps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each bin's lower edge, its width, and the offset that makes its feature 0 at the median."""
        edges = np.array(self.edges, np.float32)
        lower_edges = edges[:-1]
        widths = np.diff(edges)
        return lower_edges, widths, -(-lower_edges / widths).clip(0, 1)


def _compute_bin_edges(values: np.ndarray, median: float, bin_count: int) -> np.ndarray:
    """Return the unsorted edges of up to `bin_count` quantile bins for `values` (N,).

    A value that fills most rows, such as 0, would be nearly every quantile, so it gets only one edge.
    """
    other_values = values[values != median]
    if 0 < len(other_values) < (1 - _MIN_DOMINANT_FRACTION) * len(values):
        return np.append(np.quantile(other_values, np.linspace(0, 1, bin_count), method="nearest"), median)
    return np.quantile(values, np.linspace(0, 1, bin_count + 1), method="nearest")


def build_layout(columns: Sequence[Column], feature_count: int) -> encoding.TableEncoding:
    """Return the kernel's description of `columns`. It pads their features with zeros to `feature_count`."""
    ramps = np.ones((3, feature_count), np.float32)
    sorted_codes = np.zeros(feature_count)
    feature_indices = np.zeros(feature_count, np.intp)
    descriptors = []
    start = 0
    for column in columns:
        if column.kind == "category":
            codes = np.array(list(map(hash_category, column.categories)))
            sorted_codes[start : start + len(codes)] = np.sort(codes)
            feature_indices[start : start + len(codes)] = start + np.argsort(codes)
            descriptor = encoding.ColumnEncoding(
                True, len(codes), 0, column.has_gaps, hash_category(column.gap_as)
            )
        else:
            bin_count = len(column.edges[1:])
            cycle_count = len(CYCLES) if column.kind == "date" else 0
            ramps[:, start + 1 : start + 1 + bin_count] = column.compute_bin_ramps()
            scaling = column.fill, column.centre, column.spread, column.limit or 0, MAX_SCALED_VALUE
            descriptor = encoding.ColumnEncoding(False, bin_count, cycle_count, column.has_gaps, *scaling)
        descriptors.append(descriptor)
        start += len(column.list_feature_names())
    periods = np.array(list(CYCLES.values()))
    return encoding.TableEncoding(np.array(descriptors, float), ramps, sorted_codes, feature_indices, periods)
