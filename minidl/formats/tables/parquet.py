"""Parquet files, read as the data frame that was saved in them."""

import base64
import dataclasses
import io
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.errors import UserError
from minidl.formats.tables import duckdb_reader
from minidl.formats.tables.duckdb_reader import ColumnQuery, QueryError, quote_string
from minidl.formats.tables.table import MAX_EXACT_INTEGER, UNNAMED_TIME_INDEX, Cells, Table
from minidl.formats.text_files import check_uncompressed_size

_UNNAMED_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_UTC_OFFSET = re.compile(r"([+-])(\d\d):(\d\d)")
_TICKS_PER_HOUR = {"tDs": 3600, "tDm": 3600 * 10**3, "tDu": 3600 * 10**6, "tDn": 3600 * 10**9}


class _ArrowType(NamedTuple):
    """What the Arrow schema in a file's metadata adds to a column's Parquet type."""

    format: str = ""
    """The format string of the Arrow C data interface, such as "tsu:Asia/Tokyo"."""
    period_frequency: str = ""
    is_dictionary: bool = False


class ParquetTable(Table):
    """An unnamed pandas index that holds no times is not a column, since it only numbers the rows."""

    def __init__(self, path: str, expected_names: Sequence[str], uses_arrow_schema: bool) -> None:
        try:
            with duckdb_reader.quote_path(path) as path_sql, duckdb_reader.open_connection() as connection:
                descriptions = connection.sql(f"DESCRIBE FROM {_build_scan_sql(path_sql)}").fetchall()
                metadata = dict(
                    connection.sql(f"SELECT key, value FROM parquet_kv_metadata({path_sql})").fetchall()
                )
                self._file_row_count, uncompressed_bytes = connection.sql(
                    f"SELECT (SELECT num_rows FROM parquet_file_metadata({path_sql})), "
                    f"sum(total_uncompressed_size) FROM parquet_metadata({path_sql})"
                ).fetchall()[0]
            self._arrow_types = _read_arrow_types(metadata) if uses_arrow_schema else []
        except (QueryError, RuntimeError, ValueError) as error:
            raise UserError(f"cannot read {path} as Parquet: {error}") from None
        self._sql_types = [description[1] for description in descriptions]
        self._arrow_types = self._arrow_types or [_ArrowType()] * len(descriptions)

        names_by_position = {}
        self.index_names = []
        for position, (name, sql_type, *_) in enumerate(descriptions):
            if not _UNNAMED_PANDAS_INDEX.fullmatch(name) or name in expected_names:
                names_by_position[position] = name
            elif sql_type.startswith("TIMESTAMP") or self._arrow_types[position].period_frequency:
                names_by_position[position] = UNNAMED_TIME_INDEX
                self.index_names = [UNNAMED_TIME_INDEX]
        self._positions = list(names_by_position)
        super().__init__(path, list(names_by_position.values()), expected_names)
        self.check_size(self._file_row_count)
        check_uncompressed_size(path, os.path.getsize(path), uncompressed_bytes)

    def load(self, indices: Collection[int], text_indices: Collection[int], marks: Mapping[int, str]) -> None:
        positions = [self._positions[index] for index in indices]
        queries = [
            _choose_query(f"c{position}", self._sql_types[position], self._arrow_types[position].format)
            for position in positions
        ]
        aliases = ", ".join(f"c{position}" for position in range(len(self._sql_types)))
        try:
            with duckdb_reader.quote_path(self.path) as path_sql:
                source_sql = f"{_build_scan_sql(path_sql)} AS t({aliases})"
                columns, _ = duckdb_reader.read_columns(source_sql, queries, self._file_row_count)
        except QueryError as error:
            raise UserError(f"cannot read {self.path} as Parquet: {error}") from None
        self.columns = {}
        for index, position, cells in zip(indices, positions, columns, strict=True):
            arrow_type = self._arrow_types[position]
            if arrow_type.period_frequency:
                cells = self._format_periods(cells, arrow_type.period_frequency)
            # Writers also use dictionaries merely to compress text, whose type is inferred from its values.
            is_categorical = arrow_type.is_dictionary and not cells.is_date and cells.values is not None
            self.columns[index] = dataclasses.replace(cells, is_categorical=is_categorical)
        self.line_numbers = np.arange(1, self._file_row_count + 1)
        self.is_blank = np.zeros(self._file_row_count, bool)

    def _format_periods(self, ordinals: Cells, frequency: str) -> Cells:
        """Return the ordinals of pandas periods as the texts that pandas writes to a CSV file."""
        try:
            import pandas
        except ImportError:
            raise UserError(
                f"{self.path} has a column of pandas periods; install pandas to read it"
            ) from None
        codes, texts = ordinals.format_as_text()
        periods = [str(pandas.Period(ordinal=int(text), freq=frequency)) for text in texts[:-1]]
        return Cells(codes=codes, texts=periods)


def _build_scan_sql(path_sql: str) -> str:
    return f"read_parquet({path_sql}, hive_partitioning = false)"


def _read_arrow_types(metadata: Mapping[bytes, bytes]) -> list[_ArrowType]:
    """Return each column's type from a file's key-value `metadata`, or [] if it has no Arrow schema."""
    import nanoarrow

    if b"ARROW:schema" not in metadata:
        return []
    stream = nanoarrow.ArrayStream.from_readable(io.BytesIO(base64.b64decode(metadata[b"ARROW:schema"])))
    arrow_types = []
    for field in stream.schema.fields:
        field_metadata: dict[bytes, Any] = dict(field.metadata.items())
        frequency = ""
        if field_metadata.get(b"ARROW:extension:name") == b"pandas.period":
            frequency = json.loads(field_metadata[b"ARROW:extension:metadata"])["freq"]
        is_dictionary = field.type == nanoarrow.Type.DICTIONARY
        arrow_types.append(_ArrowType(nanoarrow.c_schema(field).format, frequency, is_dictionary))
    return arrow_types


def _choose_query(name: str, sql_type: str, arrow_format: str) -> ColumnQuery:
    """Return the query for the column `name`. Times are local, and durations are in hours."""
    text_sql = f"{name}::VARCHAR"
    if sql_type.endswith("[]"):  # a list of labels
        return ColumnQuery(f"array_to_string({name}, ';')")
    if sql_type == "BOOLEAN":
        return ColumnQuery(f"CASE WHEN {name} THEN 'True' WHEN NOT {name} THEN 'False' END")
    if sql_type == "DATE" or sql_type.startswith("TIMESTAMP"):
        local_time_sql = _build_local_time_sql(name, arrow_format.partition(":")[2])
        return ColumnQuery(text_sql, duckdb_reader.build_days_sql(local_time_sql), is_date=True)
    if sql_type == "INTERVAL":
        return ColumnQuery(text_sql, f"epoch({name}) / 3600")
    if arrow_format in _TICKS_PER_HOUR:
        return ColumnQuery(text_sql, f"{name}::DOUBLE / {_TICKS_PER_HOUR[arrow_format]}")
    if sql_type.startswith(("FLOAT", "DOUBLE", "DECIMAL")):
        return ColumnQuery(text_sql, f"{name}::DOUBLE")
    if sql_type.endswith(("INT", "INTEGER")):
        return ColumnQuery(
            text_sql, f"CASE WHEN abs({name}::DOUBLE) < {MAX_EXACT_INTEGER} THEN {name}::DOUBLE END"
        )
    return ColumnQuery(text_sql)


def _build_local_time_sql(name: str, time_zone: str) -> str:
    """Return the SQL for the wall-clock time in `time_zone`, a name or an offset, of the column `name`."""
    if not time_zone:
        return f"{name}::TIMESTAMP"
    offset = _UTC_OFFSET.fullmatch(time_zone)
    if offset:
        sign, hours, minutes = offset.groups()
        return f"{name}::TIMESTAMP {sign} INTERVAL {60 * int(hours) + int(minutes)} MINUTES"
    return f"timezone({quote_string(time_zone)}, {name}::TIMESTAMPTZ)"
