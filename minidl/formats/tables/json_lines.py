"""JSON Lines files: one object for each row."""

import io
import itertools
import json
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from minidl.errors import UserError
from minidl.formats.tables.data_frames import MemoryTable, transpose_records
from minidl.formats.tables.table import MAX_CELL_COUNT, MAX_COLUMN_COUNT
from minidl.formats.text_files import detect_encoding, read_text_blocks


class JsonLinesTable(MemoryTable):
    """The objects' keys are the columns. An absent key or a null is a missing value."""

    def __init__(self, path: str, expected_names: Sequence[str], encoding: str | None) -> None:
        self.encoding = encoding or detect_encoding(path)
        lines = itertools.chain.from_iterable(map(io.StringIO, read_text_blocks(path, self.encoding)))
        records = {}
        keys: set[str] = set()
        for line_number, line in enumerate(lines, 1):
            if line.strip():
                records[line_number] = _parse_record(line, f"{path}:{line_number}")
                keys.update(records[line_number])
            if len(keys) > MAX_COLUMN_COUNT or len(keys) * len(records) > MAX_CELL_COUNT:
                raise UserError(
                    f"{path} is too large: the limits are {MAX_COLUMN_COUNT:,} keys "
                    f"and {MAX_CELL_COUNT:,} cells"
                )
        if not keys:
            raise UserError(f"{path} is empty")
        names, columns = transpose_records(list(records.values()))
        super().__init__(path, names, columns, expected_names)
        self._record_lines = np.array(list(records))

    def load(self, indices: Collection[int], text_indices: Collection[int], marks: Mapping[int, str]) -> None:
        super().load(indices, text_indices, marks)
        self.line_numbers = self._record_lines


def _parse_record(line: str, location: str) -> dict[str, object]:
    """Return the JSON object on `line`, or raise a UserError that names `location`."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{location}: the line is not valid JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(record, dict):
        raise UserError(f"{location}: expected a JSON object on each line, but got {line.strip()[:40]!r}")
    return record
