"""Streams columns out of DuckDB, so that a large table is never held twice, nor as text."""

import contextlib
import glob
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidl import kernels
from minidl.formats.tables.table import Cells
from minidl.utils import system

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    # These are slow over thousands of columns, and gain nothing here.
    "disabled_optimizers": "common_subexpressions,expression_rewriter,statistics_propagation",
    "temp_directory": "",  # otherwise DuckDB spills into the working directory
}


class QueryError(Exception):
    """DuckDB could not read a file. The message is the first line of DuckDB's."""


class ColumnQuery(NamedTuple):
    """The SQL expressions that read one column, and the attributes of the resulting `Cells`."""

    text_sql: str
    value_sql: str = ""
    """A DOUBLE. Where it is NULL, the cell is kept as text."""
    is_date: bool = False
    decimal_mark: str = ""


def quote_string(text: str) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def build_days_sql(timestamp_sql: str) -> str:
    """Return the SQL that converts a TIMESTAMP to days since 1970."""
    return f"epoch_us({timestamp_sql}) / 1e6 / 86400"


@contextlib.contextmanager
def quote_path(path: str) -> Iterator[str]:
    """Yield an SQL literal by which DuckDB opens exactly the file at `path`.

    DuckDB treats paths as glob patterns, splits them at backslashes, and accepts only UTF-8. Any path that
    is not plain is therefore replaced by a temporary link.
    """
    real_path = Path(os.path.realpath(path)).as_posix()
    if real_path.isprintable() and "\\" not in real_path and glob.escape(real_path) == real_path:
        yield quote_string(real_path)
        return
    with tempfile.TemporaryDirectory(prefix="minidl-") as directory:
        link_path = os.path.join(directory, "table")
        system.link_file(real_path, link_path)
        yield quote_string(glob.escape(link_path))


@contextlib.contextmanager
def open_connection() -> Iterator[Any]:
    """Yield a DuckDB connection with minidl's thread count. DuckDB's errors become QueryError."""
    import duckdb

    try:
        with duckdb.connect(config=_SETTINGS | {"threads": kernels.get_settings().threads}) as connection:
            connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            yield connection
    except (duckdb.Error, RuntimeError) as error:  # the Arrow stream raises RuntimeError
        raise QueryError(str(error).partition("\n")[0]) from None


def read_columns(
    source_sql: str, queries: Sequence[ColumnQuery], max_row_count: int, integer_sql: str = "0"
) -> tuple[list[Cells], np.ndarray]:
    """Return a column of the relation `source_sql` for each of `queries`, and `integer_sql` as (rows,)."""
    import nanoarrow

    builders = [_ColumnBuilder(query, max_row_count) for query in queries]
    integers = np.empty(max_row_count, np.int32)
    row_count = 0
    with open_connection() as connection:
        relation = connection.sql(_build_query(source_sql, queries, integer_sql))
        for batch in nanoarrow.ArrayStream(relation).iter_chunks():
            arrays = iter(batch.iter_children())
            rows = slice(row_count, row_count + len(batch))
            row_count += len(batch)
            integers[rows] = _view_data(next(arrays), np.int32)
            for builder in builders:
                builder.add_batch(rows, next(arrays), next(arrays))
    return [builder.build_cells(row_count) for builder in builders], integers[:row_count]


def _build_query(source_sql: str, queries: Sequence[ColumnQuery], integer_sql: str) -> str:
    """Return a query for `integer_sql`, then each column's text followed by its value or its text's hash."""
    inner_expressions = ["*"]
    outer_expressions = [f"({integer_sql})::INTEGER"]
    for index, query in enumerate(queries):
        if query.value_sql:
            inner_expressions.append(f"{query.value_sql} AS v{index}")
            outer_expressions += [f"CASE WHEN v{index} IS NULL THEN {query.text_sql} END", f"v{index}"]
        else:
            outer_expressions += [query.text_sql, f"hash({query.text_sql})"]
    selection = ", ".join(f"{expression} AS s{index}" for index, expression in enumerate(outer_expressions))
    return f"SELECT {selection} FROM (SELECT {', '.join(inner_expressions)} FROM {source_sql})"


def _view_data(arrow_array: Any, dtype: type) -> np.ndarray:
    return np.frombuffer(arrow_array.buffer(1), dtype)[: len(arrow_array)]


def _find_nulls(arrow_array: Any) -> np.ndarray:
    validity_bitmap = np.frombuffer(arrow_array.buffer(0), np.uint8)
    return np.unpackbits(validity_bitmap, count=len(arrow_array), bitorder="little") == 0


class _ColumnBuilder:
    """Accumulates one column from Arrow batches, decoding each distinct text once."""

    def __init__(self, query: ColumnQuery, max_row_count: int) -> None:
        self.query = query
        self.max_row_count = max_row_count
        self.values = np.empty(max_row_count) if query.value_sql else None
        self.codes = None if query.value_sql else np.full(max_row_count, -1, np.int32)
        self.code_by_text: dict[bytes, int] = {}

    def add_batch(self, rows: slice, texts: Any, values_or_hashes: Any) -> None:
        """Store the two Arrow arrays that `_build_query` selects for this column, at `rows`."""
        if self.values is not None:
            self.values[rows] = _view_data(values_or_hashes, np.float64)
            if len(values_or_hashes.buffer(0)):
                self.values[rows][_find_nulls(values_or_hashes)] = np.nan
        offsets = np.frombuffer(texts.buffer(1), np.int32)[: len(texts) + 1]
        if not offsets[-1]:
            return
        text_rows = np.flatnonzero(np.diff(offsets))
        keys = text_rows if self.values is not None else _view_data(values_or_hashes, np.uint64)[text_rows]
        distinct_keys, inverse = np.unique(keys, return_inverse=True)
        first_rows = np.empty(len(distinct_keys), int)
        first_rows[inverse[::-1]] = text_rows[::-1]
        sorted_rows = np.sort(first_rows)  # so that texts are numbered in order of appearance
        data = bytes(texts.buffer(2))
        code_by_text = self.code_by_text
        spans = zip(offsets[sorted_rows].tolist(), offsets[sorted_rows + 1].tolist(), strict=True)
        codes = [code_by_text.setdefault(data[start:end], len(code_by_text)) for start, end in spans]
        if self.codes is None:
            self.codes = np.full(self.max_row_count, -1, np.int32)
        code_by_key = np.array(codes, np.int32)[np.searchsorted(sorted_rows, first_rows)]
        self.codes[rows][text_rows] = code_by_key[inverse]

    def build_cells(self, row_count: int) -> Cells:
        """Return the first `row_count` rows that were collected."""
        return Cells(
            values=None if self.values is None else self.values[:row_count],
            codes=None if self.codes is None else self.codes[:row_count],
            texts=[text.decode().strip() for text in self.code_by_text],
            is_date=self.query.is_date,
            decimal_mark=self.query.decimal_mark,
        )
