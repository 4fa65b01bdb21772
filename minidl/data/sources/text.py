"""The `text` source: one file, cut into windows for a character-level language model."""

import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from minidl.config import FilePath, Fraction, Section
from minidl.data.encoder import Encoder
from minidl.data.encoders.characters import CharacterEncoder
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import InitOptions, Source, register_data_source
from minidl.diagnostics import collect_diagnostics, report_critical
from minidl.errors import UserError
from minidl.formats.tables.reading import open_table
from minidl.formats.text_files import detect_encoding, read_text_blocks
from minidl.layers import TensorSpec
from minidl.utils.chunks import hash_rows

TASK_TYPE = "next_token"
MAX_CHARACTER_COUNT = 250_000_000
MIN_TRAINING_CHARACTER_COUNT = 200
_SUFFIXES = (".txt", ".text", ".md", ".rst", ".tex")
# Leakage is estimated by searching the training text for excerpts of the held-out text.
_EXCERPT_COUNT = 50
_EXCERPT_LENGTH = 100
_MAX_REPEATED_FRACTION = 0.1
# In a table, this fraction of the rows has one number of cells.
_MIN_REGULAR_ROW_FRACTION = 0.9
_MIN_NUMERIC_CELL_FRACTION = 0.25


@register_data_source("text")
class TextSource(Source):
    """A plain text file, perhaps gzipped, for a character-level language model. Its end is held out."""

    task: Section | None = Section({"type": TASK_TYPE})
    validation: Fraction = 0.1
    """The fraction of the text that selects the best model."""
    split: Literal["random", "time"] | None = "time"
    """`time` holds out the end of the text, and `random` windows from all of it."""
    path: FilePath
    """The file."""
    encoding: str | None = None
    """The text encoding, such as cp1250. By default it is detected."""

    def validate(self) -> None:
        super().validate()
        if self.reconstruct or self.mean or self.std or self.augment or self.classes:
            raise ValueError("mean, std, augment, classes and reconstruct do not apply to a text file")

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        """Return 3 if its task is requested, 2 for a text file that is not a table, and otherwise 0."""
        path = init_options.path
        if init_options.targets or init_options.task not in (None, TASK_TYPE) or not path.is_file():
            return 0
        if init_options.task:
            return 3
        has_text_suffix = path.name.lower().removesuffix(".gz").endswith(_SUFFIXES)
        return 2 if has_text_suffix and not _is_table(str(path)) else 0

    @classmethod
    def get_location_options(cls, init_options: InitOptions) -> dict[str, Any]:
        return super().get_location_options(init_options) | {"validation": cls.validation}

    def create_encoders(self, ports: Mapping[str, TensorSpec]) -> dict[str, Encoder]:
        """Return a character encoder for the network's only input, which must take tokens."""
        name, spec = next(iter(ports.items()))
        if len(ports) > 1 or not spec.vocabulary:
            raise UserError("a text file needs a network with one input, a data layer with a token_conf")
        return {name: CharacterEncoder(name=name, shape=spec.shape)}

    def read(self, pipeline: Pipeline) -> Samples:
        """Return consecutive windows of code points, as both the inputs and the targets."""
        encoder = next(iter(pipeline.encoders.values()))
        if not isinstance(encoder, CharacterEncoder):
            raise UserError(f"this model was not trained on a text file, which {self.path} looks like")
        if pipeline.is_fitted:
            text = self.read_text(min_length=2)
        else:
            text = self.read_text(MIN_TRAINING_CHARACTER_COUNT)
            self.check_repetition(text)
        windows = split_into_windows(text, encoder.shape[0])
        newline_counts = np.count_nonzero(windows[:, :-1] == ord("\n"), axis=1)
        line_numbers = np.cumsum(newline_counts) - newline_counts + 1
        return Samples(
            windows,
            windows,
            lambda row: f"{self.path}:{line_numbers[row]}",
            # No window counts as a duplicate of another, so that the held-out end stays contiguous.
            digests=hash_rows(windows) + np.arange(len(windows), dtype=np.uint64),
            continuous=True,
        )

    def read_text(self, min_length: int) -> str:
        """Return the file's text in Unicode form NFC. It must have at least `min_length` characters."""
        blocks = []
        character_count = 0
        for block in read_text_blocks(
            self.path, self.encoding or detect_encoding(self.path), whole_lines=False
        ):
            blocks.append(block)
            character_count += len(block)
            if character_count > MAX_CHARACTER_COUNT:
                raise UserError(f"{self.path} exceeds the limit of {MAX_CHARACTER_COUNT:,} characters")
        text = unicodedata.normalize("NFC", "".join(blocks))
        if len(text) < min_length:
            raise UserError(
                f"{self.path} has {len(text):,} characters, and at least {min_length:,} are needed"
            )
        return text

    def check_repetition(self, text: str) -> None:
        """Report data leakage if the held-out end of `text` repeats the training text."""
        training_length = int(len(text) * (1 - self.validation - self.test))
        if self.split != "time" or len(text) - training_length < _EXCERPT_LENGTH:
            return
        starts = np.linspace(training_length, len(text) - _EXCERPT_LENGTH, _EXCERPT_COUNT).astype(int)
        excerpts = [text[start : start + _EXCERPT_LENGTH] for start in starts]
        repeated_fraction = np.mean([text.find(excerpt, 0, training_length) >= 0 for excerpt in excerpts])
        if repeated_fraction > _MAX_REPEATED_FRACTION:
            report_critical(
                "text-repeated",
                f"Data leakage: about {repeated_fraction:.0%} of the held-out text repeats training text "
                "verbatim, so its metrics are too optimistic.",
            )


def split_into_windows(text: str, length: int) -> np.ndarray:
    """Return int32 code points (N, length + 1), padded with -1. Consecutive windows share one character."""
    code_points = np.frombuffer(text.encode("utf-32-le", "replace"), "<i4")
    padding = np.full(-(len(code_points) - 1) % length, -1, code_points.dtype)
    return np.lib.stride_tricks.sliding_window_view(np.append(code_points, padding), length + 1)[::length]


def _is_table(path: str) -> bool:
    """Return whether the first rows of the text file `path` look like those of a table."""
    try:
        with collect_diagnostics():  # the source that is selected reports them
            table = open_table(path, ())
    except UserError:
        return False
    rows = table.sample_rows
    if not rows:
        return False
    column_count, row_count = Counter(map(len, rows)).most_common(1)[0]
    if column_count < 2 or row_count < max(_MIN_REGULAR_ROW_FRACTION * len(rows), 2):
        return False
    # Lines of verse can be as regular, but have phrases where a table has numbers and names.
    cells = [cell for row in rows for cell in row]
    numeric_fraction = np.mean([any(map(str.isdigit, cell[:2])) for cell in cells])
    if table.delimiter in "\t|" or numeric_fraction >= _MIN_NUMERIC_CELL_FRACTION:
        return True
    has_column_names = table.has_header and not any(" " in name for name in table.names)
    phrase_count = sum(" " in cell for cell in cells)
    return table.delimiter != " " and (has_column_names or 2 * phrase_count < len(cells))
