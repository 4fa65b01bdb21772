"""Normalizes cells as categories or class labels, so that each has one spelling."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from minidl.formats.tables.parsing import BOOLEAN_VALUES
from minidl.formats.tables.table import Cells
from minidl.utils.names import make_name_key, normalize_text

PANDAS_NULL_LABELS = (
    *("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>"),
    *("NULL", "null", "None", "NaN", "nan", "-NaN", "-nan"),
)
"""The texts that pandas.read_csv cannot tell from an empty cell."""
BOOLEAN_SPELLINGS = BOOLEAN_VALUES | {"yes": 1.0, "no": 0.0}

_INTEGER_AS_FLOAT = re.compile(r"-?(0|[1-9]\d*)([.,]0+|\.\d+[eE]\+?\d{1,2})")
_SHORT_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(\.[0-9]{1,15})?")
_MAX_TYPO_FRACTION = 0.05  # of the most frequent spelling's count
_SHORT_WORDS = ("no", "ok", "on", "ja", "si", "да")
_GENOTYPE = re.compile(r"((\w)(?i:\2))+")  # such as AaBb
_ENTITY_NAMES = ("user", "item", "movie", "customer")
_ID_SUFFIXES = ("id", "idx", "key", "id.", "idx.", "key.")
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|idx|key|uuid)\.?|^(user|item|movie|product|customer|store|shop|patient|subject)id)$"
    r"|[a-z]I[dD]$"
)


class LabeledCells(NamedTuple):
    codes: np.ndarray
    """(rows,) indices into `labels`."""
    labels: list[str]
    """The last is "", for the code -1."""
    counts: Counter[str]
    """The number of cells with each label, empty cells excluded."""


class CaseSensitivity(NamedTuple):
    keys: list[str]
    """The keys whose spellings are different labels."""
    ambiguous_spellings: list[str]
    """The spellings of one of those keys that might also be a single label."""


def is_id_name(column_name: str) -> bool:
    """Return whether `column_name` is like user_id or movieId."""
    has_id_suffix = column_name.lower().endswith(_ID_SUFFIXES)  # much faster than the search
    return has_id_suffix and bool(_ID_NAME.search(column_name))


def is_entity_name(column_name: str) -> bool:
    """Return whether `column_name` is that of an id, or like `user`, whose integers are no quantities."""
    return is_id_name(column_name) or column_name.casefold() in _ENTITY_NAMES


def normalize_label(text: str) -> str:
    """Return `text` with normalized Unicode and spaces, and with 12.0 as 12."""
    text = normalize_text(text)
    if _INTEGER_AS_FLOAT.fullmatch(text):
        value = float(text.replace(",", "."))
        if value.is_integer():
            return str(int(value))
    return text


def label_cells(cells: Cells) -> LabeledCells:
    """Return the normalized label of each of `cells`."""
    codes, texts = cells.format_as_text()
    labels = list(map(normalize_label, texts))
    counts: Counter[str] = Counter()
    text_counts = np.bincount(codes + 1, minlength=len(texts))[1:].tolist()
    for label, count in zip(labels[:-1], text_counts, strict=True):
        counts[label] += count
    return LabeledCells(codes, labels, counts)


def make_label_key(label: str, case_sensitive_keys: Collection[str]) -> str:
    """Return a key that is equal for the spellings of one label."""
    key = make_name_key(label)
    return label.removesuffix(".") if key in case_sensitive_keys else key


def parse_label_value(key: str) -> float | None:
    """Return the number that a container may turn `key` into, as pandas does 007 and True, or None."""
    if _SHORT_NUMBER.fullmatch(key):
        return float(key)
    return BOOLEAN_SPELLINGS.get(key)


def infer_case_sensitivity(counts: Mapping[str, int], match_case: bool | None) -> CaseSensitivity:
    """Return the keys for which letter case matters, given each label's count.

    Unless `match_case` decides, a rare YES joins yes, and codes such as AA, Aa and aa stay distinct.
    """
    spellings_by_key: dict[str, Counter[str]] = defaultdict(Counter)
    keys = list(map(make_name_key, counts))
    label_counts_by_key = Counter(keys)
    for key, (label, count) in zip(keys, counts.items(), strict=True):
        if label_counts_by_key[key] > 1:
            spellings_by_key[key][label.removesuffix(".")] += count
    variants = {key: spellings for key, spellings in spellings_by_key.items() if len(spellings) > 1}
    if match_case is not None:
        return CaseSensitivity(sorted(variants) if match_case else [], [])

    code_keys = [key for key, spellings in variants.items() if any(map(_is_code, spellings))]
    frequent_keys = [key for key, spellings in variants.items() if not _has_only_typos(spellings)]
    has_evident_codes = any(variants[key].most_common(2)[1][1] > 1 for key in code_keys)
    sensitive_keys = set(frequent_keys)
    ambiguous_keys = frequent_keys
    if has_evident_codes:
        sensitive_keys.update(code_keys)
        ambiguous_keys = [key for key in frequent_keys if key not in code_keys]
    return CaseSensitivity(
        sorted(sensitive_keys), list(variants[ambiguous_keys[0]]) if ambiguous_keys else []
    )


def _is_code(spelling: str) -> bool:
    """Return whether `spelling` is too short for a word, or is a genotype."""
    if spelling.casefold() in _SHORT_WORDS:
        return False
    return len(spelling) <= 2 or bool(_GENOTYPE.fullmatch(spelling))


def _has_only_typos(spellings: Counter[str]) -> bool:
    """Return whether all spellings but the most frequent one are rare."""
    (_, top_count), (_, second_count) = spellings.most_common(2)
    return top_count > 1 and second_count <= max(1, _MAX_TYPO_FRACTION * top_count)
