"""The encoder for texts: a table's column, files or Python strings, as token ids."""

import array
import functools
import hashlib
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minidl.config import Count
from minidl.data.encoder import register_encoder
from minidl.data.encoders.tokenizers import (
    find_pretrained_token_ids,
    load_pretrained_tokenizer,
    pad_sequences,
    parse_tokenizer,
    train_tokenizer,
)
from minidl.data.encoders.tokens import TokensEncoder
from minidl.data.manifest import Manifest
from minidl.data.protocols import BatchReader
from minidl.data.samples import Samples
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.utils.formatting import format_count

MAX_BYTES_PER_TOKEN = 16  # so much of a text is kept: about four times what its tokens cover
_MAX_TOKENIZER_TRAINING_BYTES = 5_000_000
_TOKENIZER_BATCH_SIZE = 1024
_MAX_ADDED_TOKENS = 3  # a leading space, and the start and end markers
# A short text that occurs more often than both limits, such as "none", is a stock value and no duplicate.
_STOCK_TEXT_MIN_COUNT = 10
_STOCK_TEXT_MIN_FRACTION = 0.02
_STOCK_TEXT_MAX_LENGTH = 19


@register_encoder("sentences")
class SentenceEncoder(TokensEncoder):
    """Tokenizes text with a pretrained model's tokenizer or a learned one.

    Raw samples are a 1-D object array of UTF-8 `bytes`, so that each text takes only its own length.
    """

    file_type = None
    max_cached_bytes = 0  # `create_reader` caches the tokens, without their padding

    vocabulary: Count = 2000
    """The maximum number of tokens to learn from the training split."""
    tokens_of: str | None = None
    """A pretrained model whose tokenizer is used in place of a learned one."""
    trim_vocabulary: bool = True
    """Keep only the tokens of a multilingual `tokens_of` that the training split's alphabet can spell."""
    tokenizer: str = ""
    """The JSON that the `tokenizers` library loads."""

    def validate_samples(self, raw: np.ndarray, name: Callable[[int], str]) -> None:
        """Accept any text."""

    def fit(self, raw: np.ndarray, rows: np.ndarray, options: Mapping[str, Any]) -> None:
        """Load the tokenizer, or learn one from the training `rows`."""
        if self.tokens_of:
            texts = _decode_texts(raw[rows])
            tokenizer = load_pretrained_tokenizer(self.tokens_of, texts if self.trim_vocabulary else None)
        else:
            stride = sum(map(len, raw[rows])) // _MAX_TOKENIZER_TRAINING_BYTES + 1
            tokenizer = train_tokenizer(_decode_texts(raw[rows[::stride]]), self.vocabulary)
        self.tokenizer = tokenizer.to_str()
        self.vocabulary = tokenizer.get_vocab_size()

    def get_pretrained_token_ids(self) -> list[int] | None:
        """Return each token's row in the embedding of `tokens_of`, or None if that is used as it is."""
        return find_pretrained_token_ids(self.tokenizer, self.tokens_of) if self.tokens_of else None

    def encode(self, raw: np.ndarray, augmentation: np.ndarray | None = None) -> np.ndarray:
        """Return int32 token ids (N, length), padded with -1."""
        return pad_sequences(list(self._tokenize_to_ids(raw)), self.shape[0])

    def create_reader(self, raw: np.ndarray) -> BatchReader:
        """Return a function that encodes rows of `raw`, padded to the longest, and caches their tokens."""
        token_cache: dict[int, array.array[int]] = {}

        def read_batch(rows: np.ndarray, augmentation: np.ndarray | None) -> np.ndarray:
            row_list = rows.tolist()
            new_rows = [row for row in row_list if row not in token_cache]
            if new_rows:
                for row, token_ids in zip(new_rows, self._tokenize_to_ids(raw[new_rows]), strict=True):
                    token_cache[row] = array.array("i", token_ids)
            sequences = [token_cache[row] for row in row_list]
            return pad_sequences(sequences, max([1, *map(len, sequences)]))

        return read_batch

    @functools.cached_property
    def _truncating_tokenizer(self) -> Any:
        tokenizer = parse_tokenizer(self.tokenizer, "the model")
        tokenizer.enable_truncation(self.shape[0])
        return tokenizer

    def _tokenize_texts(self, raw: np.ndarray) -> Iterator[Any]:
        """Yield the library's encoding of each text of `raw`."""
        for batch in np.array_split(raw, len(raw) // _TOKENIZER_BATCH_SIZE + 1):
            yield from self._truncating_tokenizer.encode_batch_fast(_decode_texts(batch))

    def _tokenize_to_ids(self, raw: np.ndarray) -> Iterator[list[int]]:
        return (encoding.ids for encoding in self._tokenize_texts(raw))

    def _to_raw(self, texts: Iterable[str]) -> np.ndarray:
        """Return `texts` as raw samples: with collapsed whitespace, and cut to what the tokens can cover."""
        max_bytes = MAX_BYTES_PER_TOKEN * self.shape[0]
        return np.array(
            [" ".join(text.split()).encode(errors="replace")[:max_bytes] for text in texts], object
        )

    def decode_cells(self, cells: list[str], origin: Path) -> Samples:
        """Return a sample for each text of a table's column."""
        return Samples(self._to_raw(cells), origins=np.arange(len(cells)))

    def read_new_cells(self, cells: list[str], options: Mapping[str, Any]) -> Manifest:
        """Return the manifest of a table's column of texts."""
        raw = self._to_raw(cells)
        self.report_diagnostics(raw, slice(None))
        return Manifest.from_arrays(self.name, [f"text {index}" for index in range(len(raw))], [raw])

    def read_new(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        """Return the manifest of one text or a sequence of texts. A string is a text, whatever it spells."""
        texts = np.ravel(np.array(given, object)).tolist()
        for text in texts:
            if isinstance(text, os.PathLike):
                cause = "is not a table" if os.path.exists(text) else "does not exist"
                raise UserError(f"{os.fspath(text)} {cause}; this model takes texts, or a table of them")
        if not texts or not all(isinstance(text, str) for text in texts):
            raise UserError("this model takes texts, or a table with their column")
        return self.read_new_cells(texts, options)

    def compute_duplicate_keys(self, raw: np.ndarray) -> np.ndarray:
        """Return uint64 hashes (N,) that ignore case, spacing and punctuation; 0 for a stock value."""
        texts = _decode_texts(raw)
        folded_texts = [unicodedata.normalize("NFKC", text).casefold() for text in texts]
        characters = set().union(*folded_texts)
        deletions = {
            ord(character): None for character in characters if unicodedata.category(character)[0] in "PZ"
        }
        digests = [
            hashlib.blake2b(text.translate(deletions).encode(), digest_size=8) for text in folded_texts
        ]
        keys = np.frombuffer(b"".join(digest.digest() for digest in digests), np.uint64)
        _, key_indices, key_counts = np.unique(keys, return_inverse=True, return_counts=True)
        is_frequent = key_counts[key_indices] > max(
            _STOCK_TEXT_MIN_COUNT, _STOCK_TEXT_MIN_FRACTION * len(keys)
        )
        is_short = np.array([text.count(" ") < 2 and len(text) <= _STOCK_TEXT_MAX_LENGTH for text in texts])
        return np.where(is_short & is_frequent, np.uint64(0), keys)

    def report_diagnostics(self, raw: np.ndarray, rows: np.ndarray | slice) -> None:
        """Report how many of the texts in `rows` are truncated."""
        length = self.shape[0]
        # Any other token covers at least one byte.
        candidates = np.array([text for text in raw[rows] if len(text) > length - _MAX_ADDED_TOKENS], object)
        truncated_count = sum(bool(encoding.overflowing) for encoding in self._tokenize_texts(candidates))
        if truncated_count:
            message = (
                f"only the first {length} tokens are read of {format_count(truncated_count, 'longer text')}"
            )
            report_warning("text-truncated", message)

    def text(self, raw: np.ndarray) -> str:
        """Return the first sample, for the report."""
        return _decode_texts(raw[:1])[0]

    def describe(self) -> str:
        return f"up to {self.shape[0]} tokens"

    def get_client_steps(self) -> dict[str, Any]:
        """Return the tokenization that a client of the ONNX graph must do."""
        rule = (
            'tokenizers.Tokenizer.from_str(tokenizer).encode(" ".join(text.split())).ids, '
            f"padded to {self.shape[0]} with -1"
        )
        return {"tokenize": {"rule": rule, "tokenizer": self._truncating_tokenizer.to_str()}}


def _decode_texts(raw: np.ndarray) -> list[str]:
    """Return raw samples as strings, without a final character that truncation cut in two."""
    return [text.decode(errors="ignore") for text in raw.tolist()]
