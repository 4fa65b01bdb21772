"""The files of `minidl predict`. Each task chooses among rows, JSON records, an array and per-pixel maps."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.inference.map_files import MapWriter
from minidl.inference.prediction import PredictionStream
from minidl.tasks.predictions import Canvas
from minidl.utils.csv_output import BLOCK_ROW_COUNT, FormattedNumbers, write_columns
from minidl.utils.files import require_replaceable, write_atomically
from minidl.utils.formatting import format_count
from minidl.utils.shapes import Arrays
from minidl.utils.xlsx_output import are_canonical_numbers, check_row_count, write_workbook

DEFAULT_MASK_DIRECTORY = Path("predictions")
# A CSV file with one of these suffixes would be mistaken for another format.
_OTHER_FORMAT_SUFFIXES = {".xlsm", ".xlsb", ".xls", ".ods", ".parquet", ".tsv", ".gz", ".json", ".npz"}


class OutputSink:
    """The `PredictionSink` of one output. Maps are written at once; rows and arrays are kept."""

    def __init__(self, map_writer: MapWriter, accepts_rows: bool, suffix: str = "") -> None:
        self.map_writer = map_writer
        self.accepts_rows = accepts_rows
        self.suffix = suffix
        self.row_blocks: list[Arrays] = []
        self.row_counts: list[int] = []  # of each input, unless all have one row
        self.records: list[dict[str, Any]] | None = None
        self.significant_digits = 0
        self.arrays: list[np.ndarray] = []
        self.legends: dict[str, str] = {}

    def add_rows(
        self, columns: Arrays, significant_digits: int, row_counts: Sequence[int] | None = None
    ) -> None:
        self.row_blocks.append(columns)
        self.significant_digits = significant_digits
        if row_counts is not None:
            self.row_counts.extend(row_counts)

    def add_records(self, records: list[dict[str, Any]]) -> None:
        self.records = self.records or []
        self.records += records

    def add_array(self, predictions: np.ndarray) -> None:
        self.arrays.append(predictions.astype(str) if predictions.dtype == object else predictions)

    def write_maps(self, maps: Arrays, canvas: Canvas, legends: dict[str, str]) -> None:
        self.map_writer.write_maps(maps, canvas)
        self.legends = legends

    def concatenate_rows(self) -> Arrays:
        """Return all rows as (N,) columns, by heading."""
        headings = self.row_blocks[0]
        return {
            heading: np.concatenate([block[heading] for block in self.row_blocks]) for heading in headings
        }


def write_predictions(
    stream: PredictionStream,
    input_paths: list[str],
    output_path: Path | None,
    overwrite: bool,
    extra_directories: Mapping[str, Path] = {},
) -> list[str]:
    """Write all predictions of `stream`, and return a message on each thing written.

    `output_path` is a file, or a directory where several files are needed; with None, the CSV is printed.
    `extra_directories` are those for the "overlays" and "probabilities" of masks.
    """
    if output_path is not None and output_path.is_file():
        if any(map(output_path.samefile, filter(os.path.exists, input_paths))):
            raise UserError(f"--out {output_path} is one of the inputs; choose another name")
        require_replaceable(output_path, "predict", overwrite)
    if output_path is not None and output_path.suffix.lower() == ".xlsx":
        check_row_count(output_path, len(stream.manifest.names))
    copied_columns = stream.read_copied_columns() if stream.keep or not _is_npy_path(output_path) else {}
    sinks = _create_sinks(stream, output_path, overwrite, extra_directories)
    for chunks in stream.iterate_chunks(extra_directories.keys()):
        for name, chunk in chunks.items():
            stream.pipeline.tasks[name].write_predictions(chunk, sinks[name])
        has_maps = any(sink.map_writer.written_count for sink in sinks.values())
        if extra_directories and not has_maps:
            raise UserError(
                f"--{next(iter(extra_directories))} is for masks or boxes, and this model predicts none"
            )
        if stream.keep and not any(sink.row_blocks for sink in sinks.values()):
            raise UserError("--keep needs rows to copy its columns into, but the output is an array or masks")
        if output_path is None and any(sink.map_writer.has_masks for sink in sinks.values()):
            output_path = DEFAULT_MASK_DIRECTORY
    _write_rows_and_arrays(stream, sinks, copied_columns, output_path, overwrite)
    _write_records(sinks, output_path, overwrite)
    return _describe_files(stream, sinks, output_path, extra_directories)


def _describe_files(
    stream: PredictionStream,
    sinks: dict[str, OutputSink],
    output_path: Path | None,
    extra_directories: Mapping[str, Path],
) -> list[str]:
    """Return a message for each file or directory that `sinks` wrote."""
    input_count = len(stream.manifest.names)
    has_only_maps = all(sink.map_writer.has_masks for sink in sinks.values())
    noun = stream.pipeline.first_task.map_noun if has_only_maps else "prediction"
    contents = format_count(input_count, noun)
    if any(sink.row_counts or sink.records is not None for sink in sinks.values()):
        row_count = sum(sum(sink.row_counts) + len(sink.records or ()) for sink in sinks.values())
        contents = f"{format_count(row_count, noun)} for {format_count(input_count, 'input')}"
    messages = [] if output_path is None else [f"Wrote {contents} to {output_path}"]
    for name, sink in sinks.items():
        output_phrase = f" of {name!r}" if len(sinks) > 1 else ""
        for kind, legend in sink.legends.items():
            if kind in extra_directories:
                message = f"Wrote the {kind}{output_phrase} to {extra_directories[kind]}: {legend}"
                if output_path is None:  # standard output has the table
                    report_info("files-written", message)
                else:
                    messages.append(message)
    return messages


def _create_sinks(
    stream: PredictionStream, output_path: Path | None, overwrite: bool, extra_directories: Mapping[str, Path]
) -> dict[str, OutputSink]:
    """Return a sink for each output. With several outputs, each has a subdirectory for its maps."""
    suffix = output_path.suffix.lower() if output_path and len(stream.pipeline.tasks) == 1 else ""
    sinks = {}
    for name in stream.pipeline.tasks:
        directories = {"masks": output_path or DEFAULT_MASK_DIRECTORY, **extra_directories}
        if len(stream.pipeline.tasks) > 1:
            directories = {kind: path / _sanitize_file_name(name) for kind, path in directories.items()}
        map_writer = MapWriter(stream.manifest.names, directories, overwrite)
        sinks[name] = OutputSink(map_writer, not _is_npy_path(output_path), suffix)
    return sinks


def _write_records(sinks: dict[str, OutputSink], output_path: Path | None, overwrite: bool) -> None:
    """Write the JSON file, with a record on each line, if a task gave any."""
    for sink in sinks.values():
        if sink.records is not None and output_path is not None:
            lines = ",\n".join(map(json.dumps, sink.records))
            with write_atomically(output_path, "predict", overwrite) as file:
                file.write(f"[{lines}]\n".encode())


def _write_rows_and_arrays(
    stream: PredictionStream,
    sinks: dict[str, OutputSink],
    copied_columns: dict[str, list[str]],
    output_path: Path | None,
    overwrite: bool,
) -> None:
    """Write the table and the .npy files. If any of them may not be written, none is."""
    row_sinks = {name: sink for name, sink in sinks.items() if sink.row_blocks}
    arrays = {name: np.concatenate(sink.arrays) for name, sink in sinks.items() if sink.arrays}
    csv_path = output_path
    array_paths = {}
    if len(sinks) > 1 and len(row_sinks) < len(sinks):
        if output_path is None or output_path.suffix.lower() in (".npy", ".xlsx"):
            raise UserError("this model's outputs need several files; name a directory with --out")
        csv_path = output_path / "predictions.csv"
        array_paths = {name: output_path / f"{_sanitize_file_name(name)}.npy" for name in arrays}
    elif arrays:
        ((name, array),) = arrays.items()
        if output_path is None or not _is_npy_path(output_path):
            raise UserError(f"each prediction is an array of {array.shape[1:]}; pass --out FILE.npy")
        array_paths = {name: output_path}
    elif row_sinks and output_path is not None and output_path.suffix.lower() in _OTHER_FORMAT_SUFFIXES:
        raise UserError(
            f"predictions are written as CSV, .xlsx or .npy; pass --out {output_path.with_suffix('.csv')}"
        )
    for path in array_paths.values():
        require_replaceable(path, "predict", overwrite)
    if row_sinks:
        _write_table(stream, row_sinks, copied_columns, csv_path, overwrite)
    for name, path in array_paths.items():
        with write_atomically(path, "predict", overwrite) as file:
            np.save(file, arrays[name])


def build_table(
    stream: PredictionStream, sinks: dict[str, OutputSink], copied_columns: dict[str, list[str]]
) -> tuple[list[str], Iterator[list[Any]]]:
    """Return the headings of `predict`'s table, and its rows in blocks, each a list of columns.

    `copied_columns` follow `input`. With several outputs, each heading has its output's title second.
    """
    tasks = stream.pipeline.tasks
    text_columns = {"input": stream.manifest.names}
    row_counts = _get_row_counts(sinks)
    row_count = sum(row_counts) if row_counts else len(stream.manifest.names)
    headings = []
    columns = []
    for name, sink in sinks.items():
        for heading, column in sink.concatenate_rows().items():
            if len(column) != row_count:
                raise UserError(
                    f"the task of {name!r} gave {len(column):,} values of {heading!r} "
                    f"for {row_count:,} {'rows' if row_counts else 'inputs'}"
                )
            first_word, separator, remainder = heading.partition("_")
            qualified_heading = f"{first_word}_{tasks[name].title}{separator}{remainder}"
            headings.append(qualified_heading if len(tasks) > 1 else heading)
            columns.append((column, sink.significant_digits))
    for heading, cells in copied_columns.items():
        while heading in text_columns or heading in headings:
            heading = f"input_{heading}"
        text_columns[heading] = cells
    for heading, cells in text_columns.items():
        if row_counts and len(cells) == len(row_counts):  # a forecast's times are for each row already
            text_columns[heading] = type(cells)(np.array(cells, object).repeat(row_counts))

    def iterate_blocks() -> Iterator[list[Any]]:
        for start in range(0, row_count, BLOCK_ROW_COUNT):
            block = slice(start, start + BLOCK_ROW_COUNT)
            texts = [type(cells)(cells[block]) for cells in text_columns.values()]
            yield [*texts, *(_format_column(column[block], digits) for column, digits in columns)]

    return [*text_columns, *headings], iterate_blocks()


def _get_row_counts(sinks: dict[str, OutputSink]) -> list[int]:
    """Return each input's number of rows, or [] if each has one."""
    first_counts, *other_counts = (sink.row_counts for sink in sinks.values())
    if any(counts != first_counts for counts in other_counts):
        raise UserError("this model's outputs have different rows for an input, so no table can hold them")
    return first_counts


def _write_table(
    stream: PredictionStream,
    sinks: dict[str, OutputSink],
    copied_columns: dict[str, list[str]],
    path: Path | None,
    overwrite: bool,
) -> None:
    """Write the table as a workbook or as CSV, as the suffix of `path` says."""
    if path is None or path.suffix.lower() != ".xlsx":
        write_columns(path, *build_table(stream, sinks, copied_columns), "predict", overwrite)
        return
    check_row_count(path, sum(_get_row_counts(sinks)))
    typed_columns = {
        name: FormattedNumbers(cells) if are_canonical_numbers(cells) else cells
        for name, cells in copied_columns.items()
    }
    write_workbook(path, *build_table(stream, sinks, typed_columns), "predict", overwrite)


def _format_column(column: np.ndarray, significant_digits: int) -> list[Any]:
    """Return the cells of `column` (N,), with floats as text."""
    if column.dtype.kind != "f":
        return column.tolist()
    template = f"%.{significant_digits}g " * len(column)  # one formatting call is faster than one per cell
    return FormattedNumbers((template % tuple(column.tolist())).split())


def _is_npy_path(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".npy"


def _sanitize_file_name(output_name: str) -> str:
    """Return `output_name` as a file name that stays inside its directory."""
    return re.sub(r"[/\0]|^\.", "_", output_name)
