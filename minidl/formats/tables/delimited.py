"""CSV and other delimited text. The csv module reads the head and small files, and DuckDB large ones."""

import contextlib
import csv
import gzip
import io
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from minidl.diagnostics import report_info, report_warning
from minidl.errors import UserError
from minidl.formats import text_files
from minidl.formats.tables import dialect, duckdb_reader
from minidl.formats.tables.duckdb_reader import ColumnQuery, QueryError, quote_string
from minidl.formats.tables.header import HEAD_ROW_COUNT, Header, find_header
from minidl.formats.tables.parsing import NUMERIC_MISSING_MARKERS, find_valid_marks
from minidl.formats.tables.table import HEADER_SEARCH_ROW_COUNT, Cells, ReadOptions, Table
from minidl.formats.text_files import MAX_LINE_LENGTH

SMALL_FILE_LENGTH = 2**18  # characters that Python parses in less time than DuckDB takes to start
_SAMPLED_CELL_COUNT = 2**16
_MIN_SAMPLED_ROW_COUNT = 20
_MAX_TRAILING_DELIMITER_COUNT = 100
_MIN_PLAIN_FRACTION = 0.9  # of the sampled cells, for a column to be parsed in bulk
# A row's state is one of these, or else the number of cells in a ragged row.
_VALID_ROW = 0
_BLANK_ROW = -1  # delimiters with empty cells
_NOT_A_ROW = -2  # an empty line, a rule or a code fence
_BLANK_TEXT = re.compile(r"[ \t-]*|```\w*")
_PLAIN_NUMBER = re.compile(r"[+-]?(?:0|[1-9]\d{0,15})(?:([.,])\d*)?(?:[eE][+-]?\d+)?")
_PLAIN_NUMBER_LINES = {
    "": re.compile(r"(?:-?(?:0|[1-9][0-9]{0,14}+)\n)++"),
    ".": re.compile(r"(?:-?[0-9]++(?:\.[0-9]++)?+(?:[eE][+-]?[0-9]{1,2})?+\n)++"),
}
_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?")

type _ColumnQueries = dict[int, ColumnQuery]


class DelimitedTable(Table):
    """A text file whose encoding, delimiter and header are given by `options` or inferred from its head."""

    has_free_layout = True

    def __init__(self, path: str, expected_names: Sequence[str], options: ReadOptions) -> None:
        self.encoding = options.encoding or text_files.detect_encoding(path, options.legacy_encoding)
        self._quoting = options.quoting
        blocks = text_files.read_text_blocks(path, self.encoding)
        lines = itertools.chain.from_iterable(map(io.StringIO, blocks))
        head_text = "".join(itertools.islice(lines, HEAD_ROW_COUNT))
        self.delimiter = options.delimiter or dialect.infer_delimiter(
            head_text, expected_names, self._quoting
        )
        rows_by_line = dialect.split_head(head_text, self.delimiter, self._quoting)
        if not rows_by_line:
            raise UserError(f"{path} is empty")
        rows = list(rows_by_line.values())
        header = self._find_header(rows, expected_names, options.header)
        super().__init__(path, header.names, expected_names)
        self.has_header = header.is_present
        sampled_row_count = _MIN_SAMPLED_ROW_COUNT + _SAMPLED_CELL_COUNT // len(self.names)
        self.sample_rows = rows[header.first_data_row :][:sampled_row_count]

        # Delimiters may trail, in the header and in the rows.
        named_positions = [position for position, name in enumerate(header.names, 1) if name]
        self._min_width = max(named_positions, default=1)
        sample_width = max(map(len, [header.names, *self.sample_rows]))
        self._max_width = min(sample_width, len(self.names) + _MAX_TRAILING_DELIMITER_COUNT) + 1

        line_numbers = list(rows_by_line)
        if self.has_header:
            header_row = header.first_data_row - 1
            self._first_line = line_numbers[header_row] + 1 + "".join(rows[header_row]).count("\n")
            if header_row:
                report_info("title-skipped", f"the header is on line {line_numbers[header_row]}", path)
        else:
            self._first_line = line_numbers[header.first_data_row]
            if header.first_data_row:
                message = f"the data starts on line {self._first_line}; skipped the lines above it"
                report_warning("title-skipped", message, path)

    def _find_header(
        self, rows: list[list[str]], expected_names: Sequence[str], has_header: bool | None
    ) -> Header:
        """Return `find_header` of `rows`, allowing for the conventions of NumPy and R."""
        for cells in rows[:HEADER_SEARCH_ROW_COUNT]:  # numpy.savetxt writes its header as a comment
            if cells[0] == "#" and self.delimiter == " " and len(cells) > 1:
                del cells[0]
            cells[0] = cells[0].removeprefix("# ")
        header = find_header(rows, expected_names, has_header)
        data_rows = rows[header.first_data_row :]
        has_row_names = all(
            cells[0] == str(number) and len(cells) == len(header.names) + 1 and cells[-1]
            for number, cells in enumerate(data_rows, 1)
        )
        if self.delimiter in " \t" and data_rows and has_row_names:  # R writes no name above them
            header.names.insert(0, "")
        return header

    def load(self, indices: Collection[int], text_indices: Collection[int], marks: Mapping[int, str]) -> None:
        queries = {}
        for index in indices:
            if index in text_indices:
                queries[index] = ColumnQuery(f"c{index}")
            else:
                queries[index] = self._choose_query(index, marks.get(index, ""))
        if self._quoting is False:
            self._load_text(queries, self._quote_literal_cells)
            return
        try:
            has_multiline_rows = self._load_text(queries)
        except UserError:
            if self._has_literal_quotes():
                self._load_text(queries, self._quote_literal_cells)
            elif any('\\"' in block for block in self._iterate_data_blocks()):
                self._load_text(queries, _convert_backslash_escapes)
            else:
                raise
            return
        if has_multiline_rows and self._has_literal_quotes():
            self._load_text(queries, self._quote_literal_cells)
        elif has_multiline_rows and self._quoting is None and self._is_rectangular():
            message = "quotes join several lines into one row. If they are literal, set data.quoting=false"
            report_warning("lines-joined", message, self.path)

    def _has_literal_quotes(self) -> bool:
        """Return whether the file is of a kind that is often unquoted, and is a valid table as such."""
        is_plausible = self._quoting is None and self.delimiter in dialect.RARELY_QUOTED_DELIMITERS
        return is_plausible and self._is_rectangular()

    def _is_rectangular(self) -> bool:
        lines = itertools.chain.from_iterable(map(io.StringIO, self._iterate_data_blocks()))
        return dialect.is_rectangular(lines, self.delimiter)

    def _quote_literal_cells(self, text: str) -> str:
        return dialect.quote_literal_cells(text, self.delimiter)

    def _choose_query(self, index: int, expected_mark: str) -> ColumnQuery:
        """Return a query that parses in bulk the cells that are as plain as the sampled ones.

        All other cells stay text for `ColumnConverter`, which would give plain cells the same values.
        """
        name = f"c{index}"
        texts = [cells[index] for cells in self.sample_rows if index < len(cells)]
        texts = [text for text in texts if text.casefold() not in NUMERIC_MISSING_MARKERS]
        if texts and all(map(_ISO_TIMESTAMP.fullmatch, texts)):
            pattern = quote_string(re.sub(r"\d", "_", texts[0]))
            timestamp_sql = f"try_cast(CASE WHEN {name} LIKE {pattern} THEN {name} END AS TIMESTAMP)"
            return ColumnQuery(name, duckdb_reader.build_days_sql(timestamp_sql), is_date=True)
        matches = list(filter(None, map(_PLAIN_NUMBER.fullmatch, texts)))
        marks = {match[1] for match in matches} - {None}
        if len(matches) <= _MIN_PLAIN_FRACTION * len(texts) or len(marks) > 1:
            return ColumnQuery(name)
        if not marks:
            condition = f"NOT contains({name}, '_')"  # DuckDB would read the code 12_34 as 1234
            condition += f" AND NOT contains({name}, '.') AND {name} NOT LIKE '0_%' AND strlen({name}) < 17"
            return ColumnQuery(name, f"try_cast(CASE WHEN {condition} THEN {name} END AS DOUBLE)")
        mark = marks.pop()
        if expected_mark not in ("", mark) or mark not in map(find_valid_marks, texts):
            return ColumnQuery(name)  # 1.250 may be 1250
        number_sql = name if mark == "." else f"replace(replace({name}, '.', 'x'), ',', '.')"
        return ColumnQuery(name, f"try_cast({number_sql} AS DOUBLE)", decimal_mark=mark)

    def _iterate_data_blocks(self) -> Iterator[str]:
        """Yield the text from the first data line on, in blocks of whole lines."""
        remaining_line_count = self._first_line - 1
        for block in text_files.read_text_blocks(self.path, self.encoding):
            *skipped_lines, data = block.split("\n", remaining_line_count)
            remaining_line_count -= len(skipped_lines)
            yield data

    def _load_text(self, queries: _ColumnQueries, requote: Callable[[str], str] | None = None) -> bool:
        """Load the columns, and return whether any row spans several lines.

        `requote` converts blocks of the file's text to RFC 4180 quoting.
        """
        blocks = self._iterate_data_blocks()
        if requote:
            blocks = map(requote, blocks)
        blocks = (dialect.normalize_whitespace(block, self.delimiter) for block in blocks)
        first_block = next(blocks, "")
        if len(first_block) < SMALL_FILE_LENGTH:
            first_block += next(blocks, "")
        if len(first_block) < SMALL_FILE_LENGTH:
            with contextlib.suppress(csv.Error):  # DuckDB is more lenient about spaces after a quote
                return self._parse_with_csv_module(first_block, queries)
        elif requote is None and (statistics := self._scan_plain_file()):
            line_count, has_quotes = statistics
            with contextlib.suppress(QueryError):  # the error is located in the copy
                return self._parse_with_duckdb(self.path, queries, line_count, has_quotes, self.has_header)
        with tempfile.TemporaryDirectory(prefix="minidl-") as directory:
            copy_path = os.path.join(directory, "table.csv")
            line_count, has_quotes = self._write_copy(copy_path, itertools.chain([first_block], blocks))
            try:
                return self._parse_with_duckdb(copy_path, queries, line_count, has_quotes, False)
            except QueryError as error:
                raise self._locate_error(copy_path, error) from None

    def _scan_plain_file(self) -> tuple[int, bool] | None:
        """Return the number of data lines and whether there are quotes, if DuckDB can read the file as is."""
        if self.encoding != "utf-8" or self.delimiter == " " or self._first_line != 1 + self.has_header:
            return None
        line_count = 0
        has_quotes = False
        with text_files.open_decompressed(self.path) as file:
            if isinstance(file, gzip.GzipFile):
                return None
            for block in text_files.iterate_blocks(self.path, file):
                is_line_end = np.frombuffer(block, np.uint8) == ord("\n")
                has_empty_line = is_line_end[0] or (is_line_end[1:] & is_line_end[:-1]).any()
                has_quotes = has_quotes or b'"' in block
                if has_empty_line or b"\r" in block or b"\0" in block or (has_quotes and b'  "' in block):
                    return None
                line_count += int(np.count_nonzero(is_line_end)) + (not is_line_end[-1])
        self.check_size(line_count - self.has_header)
        return line_count - self.has_header, has_quotes

    def _write_copy(self, copy_path: str, blocks: Iterator[str]) -> tuple[int, bool]:
        """Write `blocks` as UTF-8. Return the number of lines, and whether there are quotes."""
        line_count = 0
        has_quotes = False
        with open(copy_path, "wb") as file:
            for block in blocks:
                data = block.encode(errors="replace")
                has_quotes = has_quotes or b'"' in data
                line_count += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                self.check_size(line_count or 1)
                file.write(data)
        return line_count, has_quotes

    def _parse_with_csv_module(self, text: str, queries: _ColumnQueries) -> bool:
        """Load the columns from the data lines `text`, and return whether any row spans several lines."""
        rows_by_line = dict(dialect.iterate_rows(io.StringIO(text), self.delimiter, strict=True))
        self.check_size(len(rows_by_line))
        lines = text.split("\n")
        states = [self._classify_row(cells, lines[line - 1]) for line, cells in rows_by_line.items()]
        width = len(self.names)
        rows = [
            cells for cells, state in zip(rows_by_line.values(), states, strict=True) if state != _NOT_A_ROW
        ]
        columns = list(itertools.zip_longest([""] * width, *rows, fillvalue=""))
        self.columns = {index: _parse_column(columns[index][1:], query) for index, query in queries.items()}
        line_numbers = np.array(list(rows_by_line)) + self._first_line - 1
        self._set_row_states(line_numbers, np.array(states))
        return len(rows_by_line) != text.count("\n")

    def _classify_row(self, cells: list[str], line: str) -> int:
        """Return the state of the row with `cells` that starts with `line`, as `_build_state_sql` does."""
        if _BLANK_TEXT.fullmatch("".join(cells)):
            is_empty_line = len(cells) < 2 and not line.strip()
            return _NOT_A_ROW if is_empty_line or cells[0].startswith(("---", "`")) else _BLANK_ROW
        if len(cells) < self._min_width or "".join(cells[len(self.names) :]).strip():
            return len(cells)
        return _VALID_ROW

    def _build_state_sql(self, names: list[str]) -> str:
        """Return the SQL for a row's state, given the names of DuckDB's columns."""
        width = len(self.names)
        return f"""CASE
            WHEN (c0 < '!' OR c0 = '-' OR c0 ^@ '--' OR c0 ^@ '`')
                AND regexp_full_match(concat({", ".join(names)}), {quote_string(_BLANK_TEXT.pattern)})
            THEN CASE WHEN (c1 IS NULL AND c0 <> '' AND c0 < '!') OR c0 ^@ '---' OR c0 ^@ '`'
                THEN {_NOT_A_ROW} ELSE {_BLANK_ROW} END
            WHEN c{self._min_width - 1} IS NULL
                OR (c{width} IS NOT NULL AND trim(concat({", ".join(names[width:])})) <> '')
            THEN list_count([{", ".join(names)}])
            ELSE {_VALID_ROW} END"""

    def _parse_with_duckdb(
        self, path: str, queries: _ColumnQueries, line_count: int, has_quotes: bool, skips_header: bool
    ) -> bool:
        """Load the columns from the UTF-8 file `path`, and return whether any row spans several lines."""
        names = [f"c{index}" for index in range(self._max_width)]
        with duckdb_reader.quote_path(path) as path_sql:
            source_sql = (
                f"read_csv({path_sql}, auto_detect = false, header = false, skip = {int(skips_header)}, "
                f"columns = {dict.fromkeys(names, 'VARCHAR')}, delim = {quote_string(self.delimiter)}, "
                "quote = '\"', escape = '\"', new_line = '\\n', null_padding = true, nullstr = chr(1), "
                f"hive_partitioning = false, compression = 'none', parallel = {not has_quotes}, "
                f"max_line_size = {MAX_LINE_LENGTH}, buffer_size = {2 * MAX_LINE_LENGTH})"
            )
            columns, states = duckdb_reader.read_columns(
                source_sql, list(queries.values()), line_count, self._build_state_sql(names)
            )
            line_numbers = np.arange(len(states)) + self._first_line
            has_multiline_rows = len(states) != line_count
            if has_multiline_rows:
                row_sql = f"concat({', '.join(names)})"
                break_count_sql = f"strlen({row_sql}) - strlen(replace({row_sql}, chr(10), ''))"
                _, break_counts = duckdb_reader.read_columns(source_sql, [], line_count, break_count_sql)
                line_numbers[1:] += np.cumsum(break_counts)[:-1]
        is_row = states != _NOT_A_ROW
        if not is_row.all():
            columns = [cells[is_row] for cells in columns]
        self.columns = dict(zip(queries, columns, strict=True))
        self._set_row_states(line_numbers, states)
        return has_multiline_rows

    def _set_row_states(self, line_numbers: np.ndarray, states: np.ndarray) -> None:
        is_row = states != _NOT_A_ROW
        self.line_numbers = line_numbers[is_row]
        self.is_blank = states[is_row] == _BLANK_ROW
        self.ragged_cell_counts = np.maximum(states[is_row], 0)

    def _locate_error(self, copy_path: str, query_error: QueryError) -> UserError:
        """Return an error that names the first invalid row of the copy that DuckDB rejected."""
        line_offset = self._first_line - 1
        with open(copy_path, encoding="utf-8", newline="\n") as file:
            try:
                for line_number, cells in dialect.iterate_rows(file, self.delimiter, strict=True):
                    if len(cells) > self._max_width:
                        return self.create_ragged_row_error(
                            f"{self.path}:{line_number + line_offset}", len(cells)
                        )
            except csv.Error as error:
                return UserError(
                    f"{self.path}:{error.args[-1] + line_offset}: a quoted cell does not end properly, or "
                    f"exceeds {MAX_LINE_LENGTH >> 20} MiB; fix this row's quotes, or set data.quoting=false"
                )
        return UserError(
            f"cannot read {self.path}: {query_error}. The limit for a row is {MAX_LINE_LENGTH >> 20} MiB"
        )


def _convert_backslash_escapes(text: str) -> str:
    return re.sub(r'\\(["\\])', lambda match: match[1].replace('"', '""'), text)


def _parse_column(texts: Sequence[str], query: ColumnQuery) -> Cells:
    """Return the column of `texts`, as native values if `query` parses numbers and all are plain."""
    pattern = _PLAIN_NUMBER_LINES.get(query.decimal_mark)
    if query.value_sql and pattern and pattern.fullmatch("\n".join(texts) + "\n"):
        with contextlib.suppress(ValueError):  # a cell may contain a line break
            return Cells(np.array(texts, float), decimal_mark=query.decimal_mark)
    return Cells.from_texts(texts)
