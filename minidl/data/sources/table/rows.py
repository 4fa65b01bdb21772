"""Reads a table under the source's options: infers its schema once, or follows a model's stored schema."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minidl.data.encoders.table import categories
from minidl.data.encoders.table.columns import Column, hash_category
from minidl.data.encoders.table.encoder import ColumnsEncoder
from minidl.data.sources.table.options import ANOMALY_LABEL_NAMES, ColumnSpec, TableOptions
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.formats.tables.conversion import ColumnConverter, center_century, is_same_locale
from minidl.formats.tables.data_frames import create_memory_table
from minidl.formats.tables.reading import load_rows, open_table
from minidl.formats.tables.table import Cells, ReadOptions
from minidl.formats.tables.type_inference import ColumnType, infer_column_type
from minidl.utils.formatting import format_count
from minidl.utils.names import format_names


class TableRows:
    """The table `data`, a path or rows in memory. Columns are given by name.

    `encoder` is a fitted model's, whose schema is followed. `extra_names` help to find the header.
    """

    def __init__(
        self,
        options: TableOptions,
        data: Any,
        encoder: ColumnsEncoder | None = None,
        extra_names: Sequence[str] = (),
    ) -> None:
        self.options = options
        self.encoder = encoder
        self._stored_delimiter = encoder.delimiter if encoder else None
        self.missing_labels = frozenset(map(categories.normalize_label, options.missing))
        model_names = options.input_column_names
        if encoder:
            model_names = [*(column.name for column in encoder.table), *model_names]
        expected_names = [*options.target_names, *options.exclude, *options.categorical, *model_names]
        expected_names += [*options.columns, *extra_names, *filter(None, [options.group, options.time])]
        if isinstance(data, str):
            read_options = ReadOptions(
                delimiter=options.delimiter,
                header=options.header,
                quoting=options.quoting,
                encoding=options.encoding,
                legacy_encoding=options.detected_encoding,
                sheet=options.sheet,
                uses_arrow_schema=encoder is None or encoder.uses_arrow_schema,
            )
            self.table = open_table(data, expected_names, read_options)
        else:
            self.table = create_memory_table(
                data, expected_names, model_names, encoder.order if encoder else ()
            )
        self.converter = ColumnConverter(self.table)
        self._specs: dict[int, ColumnSpec] = {}
        for name, spec in options.columns.items():
            self._specs |= dict.fromkeys(self.table.match_columns(name), spec)
        self._expected_names = expected_names
        self._has_targets = False

    def align_positional_names(self) -> None:
        """Renumber the columns of a new file that has no header and lacks the target columns."""
        if self.table.has_header or not all(map(str.isdecimal, self._expected_names)):
            return
        training_width = max(map(int, [*self._expected_names, *(self.encoder.order if self.encoder else [])]))
        names = [str(number) for number in range(1, training_width + 1)]
        input_names = [name for name in names if name not in self.options.target_names]
        if len(self.table.names) == len(input_names):
            self.table.set_names(input_names)
        elif len(self.table.names) != training_width:
            raise UserError(
                f"{self.table.path} has {format_count(len(self.table.names), 'column')} and no header; "
                f"the model needs {training_width}, or {len(input_names)} without the targets"
            )

    def get_inferred_options(self) -> dict[str, Any]:
        """Return the `data` options that make later files be read as this one was."""
        options: dict[str, Any] = {}
        if not self.table.has_header:
            options["header"] = False
        encoding = self.table.encoding
        if encoding and not self.options.encoding and not encoding.startswith("utf"):
            options["detected_encoding"] = encoding
        return options

    # Loading.

    def load_stored_columns(self, value_names: list[str], text_names: list[str], has_targets: bool) -> None:
        """Load only the model's columns and the named ones, so that no other column has any effect."""
        value_names = value_names + self.options.input_column_names
        text_names = text_names + [str(entry["column"]) for entry in self.options.inputs.values()]
        marks = {}
        for column in self.encoder.table if self.encoder else []:
            value_names.append(column.name)
            if column.kind == "category":
                text_names.append(column.name)
            elif is_same_locale(column.style, self._stored_delimiter, self.table.delimiter):
                marks[self.table.find_column(column.name)] = column.style if column.kind == "number" else ""
        text_indices = self.find_columns(text_names)
        self._load_columns(self.find_columns(value_names) | text_indices, text_indices, marks, has_targets)

    def infer_columns(self, label_names: Sequence[str]) -> list[Column]:
        """Load the whole table, with the targets `label_names` as text. Return the unfitted input columns."""
        options = self.options
        for index in self.find_columns(options.categorical):
            self._specs[index] = ColumnSpec(type="category")
        text_names = [*label_names, *(str(entry["column"]) for entry in options.inputs.values())]
        text_names += filter(None, [options.group])
        other_names = [*text_names, *options.input_column_names, *options.target_names, *options.exclude]
        all_indices = set(range(len(self.table.names)))
        input_indices = sorted(all_indices - self.find_columns(other_names))
        text_indices = self.find_columns(text_names)
        text_indices.update(index for index, spec in self._specs.items() if spec.type == "category")
        marks = {index: spec.format for index, spec in self._specs.items() if spec.type == "number"}
        self._load_columns(all_indices, text_indices, marks, has_targets=True)

        types = {}
        for index in input_indices:
            if self.converter.is_wholly_missing(index):
                message = f"excluded the column {self.table.names[index]!r}: it has no values"
                report_warning("column-excluded", message, self.table.path)
            else:
                types[index] = self.infer_type(index)
        category_indices = {index for index in types if types[index] == "category"}
        if any(self._has_lost_spelling(index) for index in category_indices):
            self._load_columns(all_indices, text_indices | category_indices, marks, has_targets=True)
        columns = []
        for index, column_type in types.items():
            spec = self._specs.get(index)
            columns.append(
                Column(name=self.table.names[index], kind=column_type, style=spec.format if spec else "")
            )
        return columns

    def _has_lost_spelling(self, index: int) -> bool:
        """Return whether a text file's column was parsed as fractions or dates, as 1.10 is to 1.1."""
        cells = self.table.columns[index]
        return bool(self.table.delimiter and (cells.decimal_mark or cells.is_date))

    def _load_columns(
        self, indices: set[int], text_indices: set[int], marks: dict[int, str], has_targets: bool
    ) -> None:
        """Load the columns `indices`, `text_indices` as text. `marks` has known decimal marks by column."""
        options = self.options
        self._has_targets = has_targets
        if options.decimal:
            marks = dict.fromkeys(indices, options.decimal)
        load_rows(self.table, indices, text_indices, marks, has_targets)
        self.converter = ColumnConverter(self.table, options.missing, options.decimal, options.date_format)

    def find_columns(self, names: Iterable[str]) -> set[int]:
        return set(map(self.table.find_column, names))

    def select_existing_names(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that match exactly one column."""
        return [name for name in names if len(self.table.match_columns(name)) == 1]

    def find_label_names(self) -> list[str]:
        """Return the columns that are named as a one-class task's labels are, and have no other use."""
        used_names = [*self._expected_names, *(self.encoder.order if self.encoder else [])]
        names = [name for name in self.table.names if name.casefold() in ANOMALY_LABEL_NAMES]
        return [name for name in names if name not in used_names]

    def is_declared(self, name: str) -> bool:
        """Return whether the options give the type of the column `name`."""
        return self.table.find_column(name) in self._specs

    def infer_type(self, index: int) -> ColumnType:
        """Return the declared or inferred type of a loaded column. Repeated integer ids are categories."""
        if index in self._specs:
            return self._specs[index].type
        column_type = infer_column_type(self.converter, index)
        name = self.table.names[index]
        is_id = categories.is_entity_name(name)
        if column_type == "number" and is_id and name not in self.options.target_names:
            counts = categories.label_cells(self.table.columns[index]).counts
            labels = [label for label in counts if not self.converter.is_missing(label)]
            if all(map(str.isdecimal, labels)) and any(counts[label] > 1 for label in labels):
                return "category"
        return column_type

    def collect_decimal_marks(self, columns: Sequence[Column], numeric_target_names: Sequence[str]) -> None:
        """Let the numeric `columns` and targets decide the decimal mark of one that does not show it."""
        names = [column.name for column in columns if column.kind == "number"]
        self.converter.collect_file_marks(sorted(self.find_columns([*names, *numeric_target_names])))

    def drop_rows_without_target(self, has_target: np.ndarray) -> None:
        """Discard and report the rows for which the mask `has_target` is False."""
        if not has_target.any():
            raise UserError(f"{self.table.path}: no row has a target")
        if not has_target.all():
            count = format_count(int(np.count_nonzero(~has_target)), "row")
            location = self.table.format_location(int(has_target.argmin()))
            report_warning(
                "target-missing", f"skipped {count} with no target, of which this is the first", location
            )
            self.converter.select_rows(has_target)

    def drop_blank_rows(self) -> None:
        """Discard and report the rows whose cells are all empty."""
        is_blank = self.table.is_blank
        message = f"skipped {format_count(int(is_blank.sum()), 'blank row')}, of which this is the first"
        report_warning("blank-rows-skipped", message, self.table.format_location(int(is_blank.argmax())))
        self.converter.select_rows(~is_blank)
        self.table.check_size(self.table.row_count)

    # Conversion.

    def read_texts(self, name: str) -> list[str]:
        codes, texts = self.table.columns[self.table.find_column(name)].format_as_text()
        return np.array(texts, object)[codes].tolist()

    def read_dates(self, index: int) -> np.ndarray:
        """Return the column at `index` as (rows,) days since 1970, in its declared or inferred format."""
        declared_format = self._specs[index].format if index in self._specs else ""
        return self.converter.convert_dates(index, self.converter.resolve_date_format(index, declared_format))

    def read_ids(self, name: str) -> np.ndarray:
        """Return (rows,) numbers that are equal for the rows with the same label in the column `name`."""
        cells = categories.label_cells(self.table.columns[self.table.find_column(name)])
        keys = [categories.make_label_key(label, ()) for label in cells.labels]
        return np.unique(keys, return_inverse=True)[1][cells.codes]

    def read_features(self, encoder: ColumnsEncoder) -> np.ndarray:
        """Return the raw rows (rows, columns) for `encoder`. An unfitted one receives the inferred formats.

        Each column is released in turn, so that a large table is never held twice.
        """
        raw = np.empty((self.table.row_count, len(encoder.table)), order="F")
        for position, column in enumerate(encoder.table):
            index = self.table.find_column(column.name)
            raw[:, position] = self._read_column(column, index, encoder)
            del self.table.columns[index]
        return raw

    def _read_column(self, column: Column, index: int, encoder: ColumnsEncoder) -> np.ndarray:
        """Return column `index` as numbers, days or category codes (N,). In training, infer its format."""
        cells = self.table.columns[index]
        is_fitted = self.encoder is not None
        if column.kind == "category":
            if is_fitted:
                return self._read_categories(column, cells, encoder.key_by_code)
            return self._infer_categories(column, cells, encoder.key_by_code)
        if column.kind == "number":
            style = column.style
            if cells.texts or not is_fitted:
                style = self.converter.resolve_decimal_mark(index, style, self._stored_delimiter)
            values = self.converter.convert_numbers(index, style)
        else:
            style = self.converter.resolve_date_format(index, column.style)
            values = self.converter.convert_dates(index, style, column.century_start if is_fitted else None)
        if not is_fitted:
            column.style = style
            if column.kind == "date":
                column.century_start = center_century(values)
        return values

    def _read_categories(self, column: Column, cells: Cells, key_by_code: dict[float, str]) -> np.ndarray:
        """Return the hash (rows,) of each cell's category for the fitted `column`, and report unseen ones."""
        codes, texts = cells.format_as_text()
        hashes, unseen_keys = column.hash_texts(texts, self.missing_labels)
        if unseen_keys:
            message = (
                f"the model has no feature for {format_names(unseen_keys, 3)} in the column {column.name!r}"
            )
            report_warning("category-unseen", message, self.table.path)
        if self._has_targets:  # a resumed run may fit the encoder again
            key_by_code.update({hash_category(key): key for key in [*column.categories, *unseen_keys]})
        return np.array(hashes).take(codes)

    def _infer_categories(self, column: Column, cells: Cells, key_by_code: dict[float, str]) -> np.ndarray:
        """Like `_read_categories`, for an unfitted `column`, whose spelling rules it sets."""
        labeled_cells = categories.label_cells(cells)
        column.infer_spelling_rules(labeled_cells, self.options.match_case)
        keys = column.make_keys(labeled_cells.labels, self.missing_labels)
        column.spellings = {text: key for text, key in zip(cells.texts, keys, strict=False) if text != key}
        hashes = list(map(hash_category, keys))
        key_by_code.update(zip(hashes, keys, strict=True))
        return np.array(hashes)[labeled_cells.codes]

    def check_missing_values(self, encoder: ColumnsEncoder, raw: np.ndarray) -> None:
        """Report missing values in a column that had none in training, and reject it if all are missing."""
        if not np.count_nonzero(np.isnan(raw)):
            return
        for column, is_missing in zip(encoder.table, np.isnan(raw).T, strict=True):
            if column.has_gaps or column.gap_as or not np.count_nonzero(is_missing):
                continue
            if is_missing.all() and len(raw) > 1:
                raise UserError(
                    f"{self.table.path}: the column {column.name!r} has no values, and lacked none in "
                    "training. If it holds formulas, open and save the workbook so that it has their results"
                )
            imputed = "no category" if column.kind == "category" else "the training median"
            report_warning(
                "value-imputed",
                f"the column {column.name!r} is missing in {format_count(int(is_missing.sum()), 'row')}, "
                f"but never was in training; used {imputed}",
                self.table.format_location(int(is_missing.argmax())),
            )
