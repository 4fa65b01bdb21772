"""The encoder of a character-level language model."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minidl.config import Count
from minidl.data.encoder import register_encoder
from minidl.data.encoders.tokens import TokensEncoder
from minidl.data.manifest import Manifest
from minidl.errors import UserError
from minidl.tasks.next_token import build_alphabet, encode_tokens
from minidl.utils.chunks import iterate_chunks


@register_encoder("characters")
class CharacterEncoder(TokensEncoder):
    """Maps each character of the training text to a token.

    Raw samples are code points (N, length + 1), padded with -1. The last one is only a target.
    """

    vocabulary: Count = 1
    alphabet: list[str] = []
    """The character of each token. Token 0 stands for any unknown character."""

    def validate_samples(self, raw: np.ndarray, name: Callable[[int], str]) -> None:
        """Accept any code point."""

    def fit(self, raw: np.ndarray, rows: np.ndarray, options: Mapping[str, Any]) -> None:
        """Learn the alphabet from the training `rows`."""
        self.alphabet = build_alphabet(iterate_chunks(raw, rows))
        self.vocabulary = len(self.alphabet)

    def encode(self, raw: np.ndarray, augmentation: np.ndarray | None = None) -> np.ndarray:
        """Return token ids (N, length), padded with -1."""
        return encode_tokens(raw[:, :-1], self.alphabet)

    def describe(self) -> str:
        return f"{self.shape[0]} characters"

    def read_new(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        """Reject `predict`, and name the commands that suit a language model."""
        raise UserError(
            "this model generates text: use `minidl sample RUN --prompt TEXT`, or model.sample(TEXT). "
            "To evaluate it on a text file, use `minidl eval RUN FILE`"
        )

    def get_client_steps(self) -> dict[str, Any]:
        """Return the tokenization that a client of the ONNX graph must do."""
        rule = "a character's token is its index in the alphabet, or else 0; pad the input with -1"
        return {"tokenize": {"rule": rule, "alphabet": self.alphabet}}
