"""The `texts` source: text files in one directory for each class."""

import os
from typing import Any

import numpy as np

from minidl.config import Count
from minidl.data.encoders.sentences import MAX_BYTES_PER_TOKEN, SentenceEncoder
from minidl.data.file_source import ClassDirectorySource
from minidl.data.listing import ClassListing, list_input_files
from minidl.data.manifest import Manifest
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import register_data_source
from minidl.data.workers import map_in_threads, map_or_raise
from minidl.errors import UserError
from minidl.formats.file_types import FileType
from minidl.formats.text_files import detect_encoding, read_text_blocks

TEXT_FILES = FileType((".txt", ".text"), "texts", "plain text")


@register_data_source("texts")
class TextDirectorySource(ClassDirectorySource):
    """.txt files in one directory for each class. Each file is one sample."""

    file_type = TEXT_FILES
    encoder_class = SentenceEncoder
    min_file_ratio = 10  # the captions and annotations of images are .txt files too

    vocabulary: Count = 2000
    """The maximum number of tokens to learn from the training split."""
    tokens_of: str | None = None
    """A pretrained model whose tokenizer is used in place of a learned one."""
    trim_vocabulary: bool = True
    """Keep only the tokens of a multilingual `tokens_of` that the training split's alphabet can spell."""
    encoding: str | None = None
    """The text encoding, such as cp1250. By default it is detected for each file."""

    def get_encoder_options(self) -> dict[str, Any]:
        return {
            "vocabulary": self.vocabulary,
            "tokens_of": self.tokens_of,
            "trim_vocabulary": self.trim_vocabulary,
        }

    def read_text(self, path: str, token_count: int) -> str:
        """Return at least as much of the file `path` as `token_count` tokens can cover."""
        max_length = MAX_BYTES_PER_TOKEN * token_count
        text = ""
        for block in read_text_blocks(path, self.encoding or detect_encoding(path), whole_lines=False):
            text += block
            if len(" ".join(text.split())) >= max_length:
                break
        return " ".join(text.split())[:max_length]

    def decode_files(self, encoder: SentenceEncoder, listing: ClassListing) -> Samples:
        """Return a sample for each readable file of `listing`, and the errors of the others."""
        paths = listing.paths
        results = list(map_in_threads(lambda path: self.read_text(path, encoder.shape[0]), paths, "reading"))
        origins = [index for index, result in enumerate(results) if not isinstance(result, UserError)]
        samples = encoder.decode_cells([str(results[index]) for index in origins], listing.directory)
        samples.origins = np.array(origins, int)
        samples.name = lambda row: paths[origins[row]]
        samples.errors = [str(result) for result in results if isinstance(result, UserError)]
        return samples

    def read_new(self, given: Any, pipeline: Pipeline) -> Manifest:
        """Return the manifest of text files and directories of them, or else of the texts in `given`."""
        items = list(given) if isinstance(given, list | tuple) else [given]
        for item in items:
            if isinstance(item, os.PathLike) and not _is_text_path(item):
                cause = "is not a .txt file" if os.path.exists(item) else "does not exist"
                raise UserError(f"{os.fspath(item)} {cause}; this model takes text files and directories")
        if not items or not all(map(_is_text_path, items)):
            return super().read_new(given, pipeline)
        (encoder,) = pipeline.encoders.values()
        paths = list_input_files(map(os.fspath, items), TEXT_FILES)
        texts = list(map_or_raise(lambda path: self.read_text(path, encoder.shape[0]), paths))
        manifest = super().read_new(texts, pipeline)
        manifest.names = paths
        return manifest


def _is_text_path(item: object) -> bool:
    """Return whether `item` names an existing text file or directory."""
    if not isinstance(item, str | os.PathLike):
        return False
    return os.path.isdir(item) or (TEXT_FILES.matches(os.fspath(item)) and os.path.isfile(item))
