"""Loads, learns and applies tokenizers of the `tokenizers` library, which is imported on demand."""

import json
import string
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minidl import hub
from minidl.errors import UserError

_WORD_START = "\u2581"  # SentencePiece's space


def load_pretrained_tokenizer(source: str, texts: Iterable[str] | None = None) -> Any:
    """Return the tokenizer of the pretrained model `source`, a hub name or a directory.

    Given `texts`, a Unigram vocabulary is trimmed to their alphabet, and its tokens are renumbered.
    """
    description, location = _read_pretrained_tokenizer(source)
    if texts is not None and description["model"].get("type") == "Unigram":
        _trim_vocabulary(description, texts)
    return parse_tokenizer(json.dumps(description), location)


def _read_pretrained_tokenizer(source: str) -> tuple[dict[str, Any], str]:
    """Return the contents and the path of the tokenizer file of `source`."""
    path = hub.load_backbone(source).tokenizer
    if path is None:
        raise UserError(f"{source} is not a text model: it has no tokenizer")
    try:
        description = json.loads(path.read_bytes())
        description["model"]["vocab"]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"{path} holds no valid tokenizer: {error!r}") from None
    return description, str(path)


def _trim_vocabulary(description: dict[str, Any], texts: Iterable[str]) -> None:
    """Remove the tokens of several characters that have one outside the alphabet of `texts`.

    Any text in that alphabet is still split as before, and no character becomes unknown.
    """
    characters: set[str] = set()
    for text in texts:
        characters.update(unicodedata.normalize("NFKC", text))
    letters = "".join(characters)
    alphabet = {
        *letters,
        *letters.lower(),
        *letters.upper(),
        *string.digits,
        *string.punctuation,
        _WORD_START,
    }
    # The special tokens come first, and the rest of the description names them by id.
    model = description["model"]
    special_count = model["unk_id"] + 1
    model["vocab"][special_count:] = [
        (token, score)
        for token, score in model["vocab"][special_count:]
        if len(token) == 1 or alphabet.issuperset(token)
    ]
    description["added_tokens"] = [
        token for token in description["added_tokens"] if token["id"] < special_count
    ]


def find_pretrained_token_ids(tokenizer_json: str, source: str) -> list[int] | None:
    """Return the id in `source` of each token of a tokenizer made from it, or None unless it is Unigram."""
    model = json.loads(tokenizer_json)["model"]
    if model["type"] != "Unigram":
        return None
    description, _ = _read_pretrained_tokenizer(source)
    pretrained_ids = {token: index for index, (token, _) in enumerate(description["model"]["vocab"])}
    return [pretrained_ids[token] for token, _ in model["vocab"]]


def parse_tokenizer(tokenizer_json: str, location: str) -> Any:
    """Return the tokenizer in `tokenizer_json`, without padding or truncation. Errors name `location`."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # the library has no exception class of its own
        raise UserError(f"{location} holds no valid tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def train_tokenizer(texts: Iterable[str], max_vocabulary_size: int) -> Any:
    """Return a lower-case, byte-level BPE tokenizer learned from `texts`. The result is deterministic."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    trainer = trainers.BpeTrainer(
        vocab_size=max_vocabulary_size,
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def pad_sequences(sequences: Sequence[Sequence[int]], length: int) -> np.ndarray:
    """Return `sequences` of token ids as int32 (N, length), truncated or padded with -1."""
    tokens = np.full((len(sequences), length), -1, np.int32)
    for row, token_ids in zip(tokens, sequences, strict=True):
        row[: len(token_ids)] = token_ids[:length]
    return tokens
