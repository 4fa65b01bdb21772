"""A fast path for small files of only numbers, of which a data set of series has thousands.

It takes a third of the general reader's time, since nothing has to be inferred.
"""

import contextlib
import io
import re
from collections.abc import Sequence

import numpy as np

from minidl.formats.tables.data_frames import MemoryTable
from minidl.formats.tables.delimited import SMALL_FILE_LENGTH
from minidl.formats.tables.parsing import NUMERIC_MISSING_MARKERS

_NUMERIC_CHARACTERS = b"0123456789.eE+-,\t\r\n"
_LEADING_ZERO_FRACTION = re.compile(rb"\b0\.")  # shows that the point is the decimal mark


def read_plain_numbers(path: str, expected_names: Sequence[str]) -> MemoryTable | None:
    """Return the table at `path`, or None wherever the general reader may have to infer or reject."""
    content = b""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        content = file.read(SMALL_FILE_LENGTH)
    first_line, _, other_lines = content.partition(b"\n")
    delimiter = "," if b"," in first_line else "\t"
    names = first_line.decode("latin-1").strip().split(delimiter)
    has_header = first_line.isascii() and all(map(_is_plain_name, names))
    data = other_lines if has_header else content
    if len(content) == SMALL_FILE_LENGTH or not data.strip() or data.translate(None, _NUMERIC_CHARACTERS):
        return None
    if not has_header and b"." not in first_line:  # a first row of integers may be a header
        return None
    if delimiter != "," and not _LEADING_ZERO_FRACTION.search(data):
        return None
    try:
        values = np.loadtxt(io.BytesIO(data), delimiter=delimiter, ndmin=2)
    except ValueError:
        return None
    if values.shape[1] != len(names) or not np.isfinite(values).all():
        return None
    if not has_header:
        names = [str(number) for number in range(1, len(names) + 1)]
    table = MemoryTable(path, names, list(values.T), expected_names)
    table.has_header = has_header
    return table


def _is_plain_name(name: str) -> bool:
    return name.isidentifier() and name.lower() not in NUMERIC_MISSING_MARKERS
