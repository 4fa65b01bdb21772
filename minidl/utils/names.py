"""Normalizes, matches, sorts and lists the names of classes, categories and columns."""

import re
import unicodedata
from collections.abc import Iterable, Sequence


def normalize_text(text: str) -> str:
    """Return `text` in Unicode form NFKC, without NUL characters, and with its whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\0", "").split())


def make_name_key(name: str) -> str:
    """Return a key that ignores letter case, whitespace and a final period.

    A single letter keeps its case, since a and A may be two classes.
    """
    name = normalize_text(name)
    return name if len(name) < 2 else name.casefold().removesuffix(".")


def match_names(names: Iterable[str], known_names: Sequence[str]) -> list[int]:
    """Return the index in `known_names` of each of `names`, or -1 for one that has no match.

    An exact match comes first, then the only known name with the same `make_name_key`.
    """
    index_by_name = {normalize_text(name): index for index, name in enumerate(known_names)}
    index_by_key: dict[str, int] = {}
    for index, name in enumerate(known_names):
        key = make_name_key(name)
        index_by_key[key] = -1 if key in index_by_key else index
    return [
        index_by_name.get(normalize_text(name), index_by_key.get(make_name_key(name), -1)) for name in names
    ]


def make_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that compares runs of digits as integers, so that "2" precedes "10"."""
    tokens = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def format_names(names: Sequence[object], max_count: int = 8) -> str:
    """Return the first `max_count` of `names`, quoted, then the number omitted."""
    text = ", ".join(map(repr, names[:max_count]))
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text
