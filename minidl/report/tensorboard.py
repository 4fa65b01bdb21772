"""Writes a run's logs as TensorBoard event files."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from minidl.report.histograms import LogRecord, get_buckets, has_finite_range
from minidl.serialization.run_directory import HISTOGRAMS_LOG
from minidl.training.trainer import Trainer, TrainerCallback
from minidl.utils.extras import import_extra
from minidl.utils.files import translate_write_errors


class TensorBoard(TrainerCallback):
    """Uses tensorboardX's encoder without its queue, which loses events at a kill and hides write errors."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.writer_module = import_extra(
            "tensorboardX.event_file_writer", "tensorboard", "train.tensorboard"
        )
        self.writer: Any = None

    def on_train_begin(self, trainer: Trainer) -> None:
        """Open a new event file."""
        step = trainer.progress.step
        with translate_write_errors(self.directory):
            self.directory.mkdir(exist_ok=True)
            suffix = f".{time.time_ns()}"  # keeps two starts within one second distinct and ordered
            self.writer = self.writer_module.EventsWriter(str(self.directory.absolute() / "events"), suffix)
            # At a later START event, TensorBoard discards what it has from that step on.
            self._write_event(step + 1 if step else 0, session_log={"status": "START"})

    def on_log(self, trainer: Trainer, log_name: str, records: list[LogRecord]) -> None:
        """Write `records`, which belong to one step, as histograms or as scalars."""
        if log_name == HISTOGRAMS_LOG:
            values = [_to_histogram_value(record) for record in records if has_finite_range(record)]
        else:
            values = [
                {"tag": name, "simple_value": value}
                for name, value in records[0].items()
                if value is not None and name != "step"
            ]
        with translate_write_errors(self.directory):
            self._write_event(records[0]["step"], summary={"value": values})

    def _write_event(self, step: int, **fields: Any) -> None:
        event = self.writer_module.event_pb2.Event(wall_time=time.time(), step=step, **fields)
        self.writer.write_event(event)
        self.writer.flush()

    def close(self) -> None:
        if self.writer:
            with translate_write_errors(self.directory):
                self.writer.close()


def _to_histogram_value(record: LogRecord) -> dict[str, Any]:
    """Return a line of histograms.jsonl as the fields of TensorBoard's Summary.Value."""
    left_edges, right_edges, counts = get_buckets(record)
    mean = record["mean"] or 0.0
    std = record["std"] or 0.0
    total_count = counts.sum()
    histogram = {
        "min": record["min"],
        "max": record["max"],
        "num": total_count,
        "sum": mean * total_count,
        "sum_squares": (std**2 + mean**2) * total_count,
        # TensorBoard stores only right edges, so an empty bucket precedes each non-empty one.
        "bucket_limit": np.column_stack([left_edges, right_edges]).ravel().tolist(),
        "bucket": np.column_stack([np.zeros_like(counts), counts]).ravel().tolist(),
    }
    return {"tag": f"{record['layer']}/{record['tensor']}", "histo": histogram}
