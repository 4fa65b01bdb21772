"""Collects predictions as JSON records. The tasks write them, as they do for `minidl predict`."""

import base64
import io
import mimetypes
from typing import Any

import numpy as np

from minidl.inference.map_files import MapWriter
from minidl.inference.prediction import PredictionStream
from minidl.inference.writing import OutputSink, build_table
from minidl.tasks.predictions import Canvas
from minidl.utils.csv_output import FormattedNumbers
from minidl.utils.formatting import to_json_number
from minidl.utils.sandbox import BYTES_PER_UNIT, check_decoded_size
from minidl.utils.shapes import Arrays


class RecordSink(OutputSink):
    """Keeps everything as rows. An array is a nested list, and an image a data URL, under `prediction`."""

    def __init__(self, output_name: str) -> None:
        super().__init__(MapWriter([], {}, overwrite=False), accepts_rows=True)
        self._output_name = output_name
        self._value_count = 0

    def add_rows(self, columns: Arrays, *args: Any, **kwargs: Any) -> None:
        self._count_values(sum(map(len, columns.values())))
        super().add_rows(columns, *args, **kwargs)

    def add_array(self, predictions: np.ndarray) -> None:
        self._count_values(predictions.size)
        self._add_predictions(predictions.tolist())

    def write_maps(self, maps: Arrays, canvas: Canvas, legends: dict[str, str]) -> None:
        (pixels,) = maps.values()  # no extra maps are requested
        file = io.BytesIO()
        canvas.save(file, pixels)
        url = f"data:{mimetypes.types_map[canvas.suffix]};base64,{base64.b64encode(file.getvalue()).decode()}"
        self._count_values(len(url) // BYTES_PER_UNIT["result values"])
        self._add_predictions([url])

    def _add_predictions(self, predictions: list[Any]) -> None:
        self.add_rows({"prediction": np.fromiter(predictions, object, len(predictions))}, 0)

    def _count_values(self, count: int) -> None:
        self._value_count += count
        check_decoded_size(self._output_name, self._value_count, "result values")


def collect_records(stream: PredictionStream) -> list[dict[str, Any]]:
    """Return the rows that `minidl predict` would write for `stream`, with numbers as numbers."""
    tasks = stream.pipeline.tasks
    copied_columns = stream.read_copied_columns()
    sinks: dict[str, OutputSink] = {name: RecordSink(name) for name in tasks}
    for chunks in stream.iterate_chunks():
        for name, chunk in chunks.items():
            tasks[name].write_predictions(chunk, sinks[name])
    headings, blocks = build_table(stream, sinks, copied_columns)
    records = []
    for block in blocks:
        for row in zip(*map(_parse_numbers, block), strict=True):
            records.append(dict(zip(headings, row, strict=True)))
    return records


def _parse_numbers(cells: list[Any]) -> list[Any]:
    if not isinstance(cells, FormattedNumbers):
        return cells
    return [to_json_number(float(cell)) for cell in cells]
