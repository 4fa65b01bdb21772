"""The options of the `table` source."""

from typing import Any, Literal, Self

from minidl.config import FilePath, Options, Section
from minidl.data.source import Source
from minidl.errors import UserError
from minidl.utils.names import format_names

COLUMN_KEYS = ("column", "start", "end")
"""The keys of an entry of `inputs` that name columns. Its other keys are the encoder's options."""
ANOMALY_LABEL_NAMES = ("target", "label", "labels", "class", "anomaly", "is_anomaly", "outlier", "is_outlier")
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


class ColumnSpec(Options):
    """How to read one column. The type alone is a shorthand."""

    type: Literal["number", "date", "category"]
    format: str = ""
    """A number's decimal mark, or a date's strptime format."""

    @classmethod
    def from_value(cls, value: Any) -> Self:
        return super().from_value({"type": value} if isinstance(value, str) else value)

    def validate(self) -> None:
        if self.type == "number" and self.format not in ("", ".", ","):
            raise ValueError(f"the format of a number must be . or , and not {self.format!r}")


class TableOptions(Source):
    file_specific_options = ("group",)

    path: FilePath | None = None
    """A CSV, TSV or JSON Lines file, optionally gzipped; a Parquet file; or a workbook."""
    target: str | list[str] | dict[str, str | list[str]] = []
    """The column or columns to predict. For several outputs, a mapping from each output to its columns."""
    inputs: dict[str, Section] = {}
    """Data layers that read one column each: its `column`, an encoder's `type`, and for audio optionally
    the columns of each interval's `start` and `end`."""
    exclude: list[str] = []
    """Columns that are not inputs, such as row ids."""
    ids: list[str] | None = None
    """Columns that `predict` copies, besides those named like an id. By default, the excluded columns that
    have a different text or integer in each row."""
    columns: dict[str, ColumnSpec] = {}
    """The type of a column (number, date or category), or its `type` and `format`. Others are inferred."""
    categorical: list[str] = []
    """Columns to read as categories, even if they hold numbers."""
    numbers: Literal["bins", "linear"] = "bins"
    """How a number is encoded: clipped and in quantile bins, or standardized, as distances need."""
    group: str | None = None
    """Rows with the same value in this column stay in one split. It is not an input. By default, a column
    of subject ids, if there is one."""
    time: str | None = None
    """The column of dates or numbers that holds each row's time. By default, the first column of dates."""
    missing: list[str] = []
    """Texts that mean a missing value, besides an empty cell, NA, NaN, null, ? and the like."""
    match_case: bool | None = None
    """Whether Yes and yes are two categories or classes. By default, only a rare spelling is merged."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a file in which no number shows it."""
    date_format: str | None = None
    """The strptime format, such as %d/%m/%Y, for a file in which no date shows it."""
    separator: str | None = None
    """One character, `tab`, or `space` for runs of spaces and tabs. By default it is inferred."""
    quoting: bool | None = None
    """Whether double quotes may enclose separators and line breaks. By default it is inferred."""
    header: bool | None = None
    """Whether a row names the columns. Without one they are 1, 2, 3 and so on. By default it is inferred."""
    encoding: str | None = None
    """The text encoding of every file, such as cp1250. By default it is detected."""
    detected_encoding: str | None = None
    """The code page that was detected in training. It applies to every file that is not Unicode."""
    sheet: str | None = None
    """A workbook's sheet, by name or number. By default, the one that has the columns."""
    folder: FilePath | None = None
    """The directory of the files that a column names. By default they are searched for near the table."""
    skip_unreadable: bool = False
    """Skip and count the rows whose files cannot be read, instead of stopping."""

    def validate(self) -> None:
        super().validate()
        if self.reconstruct or (not self.inputs and (self.mean or self.std or self.augment)):
            raise ValueError("mean, std, augment and reconstruct do not apply to a table's columns")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"separator must be one character, tab or space, not {self.separator!r}")
        if not all("column" in entry and "type" in entry for entry in self.inputs.values()):
            raise ValueError("each of inputs needs a column and a type, as in {column: file, type: pictures}")

    @property
    def delimiter(self) -> str | None:
        return _DELIMITER_NAMES.get(self.separator or "", self.separator)

    @property
    def target_names(self) -> list[str]:
        """The target columns of all outputs."""
        if not isinstance(self.target, dict):
            return _to_list(self.target)
        return [name for names in self.target.values() for name in _to_list(names)]

    @property
    def input_column_names(self) -> list[str]:
        """The columns that the entries of `inputs` read."""
        return [str(entry[key]) for entry in self.inputs.values() for key in COLUMN_KEYS if key in entry]

    @property
    def table_data(self) -> Any:
        """The in-memory table, or else the path."""
        return self.in_memory.data if self.in_memory else self.path

    def assign_target_columns(self, output_names: list[str]) -> dict[str, list[str]]:
        """Return the target columns of each output. Several outputs may also be named as their columns."""
        if isinstance(self.target, dict):
            columns_by_output = {output: _to_list(names) for output, names in self.target.items()}
        elif len(output_names) == 1:
            return {output_names[0]: self.target_names}
        else:
            columns_by_output = {name: [name] for name in self.target_names}
        if columns_by_output.keys() != set(output_names):
            raise UserError(
                f"data.target must map the outputs {format_names(output_names)} to their columns, "
                f"but has {format_names(list(columns_by_output))}"
            )
        return {name: columns_by_output[name] for name in output_names}


def _to_list(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names
