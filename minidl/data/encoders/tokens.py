"""The `tokens` encoder: arrays of integer token ids as a network's input."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minidl.config import Count
from minidl.data.encoder import OnnxEncoder, register_encoder
from minidl.data.encoders.values import read_new_arrays
from minidl.data.manifest import Manifest
from minidl.errors import UserError
from minidl.layers import TensorSpec
from minidl.utils.chunks import iterate_chunks
from minidl.utils.shapes import check_finite

_PADDING = -1


@register_encoder("tokens")
class TokensEncoder(OnnxEncoder):
    """Passes token ids through. Rows shorter than the input are padded with -1."""

    vocabulary: Count
    """The number of token ids."""

    @property
    def tensor_spec(self) -> TensorSpec:
        return TensorSpec(self.shape, np.dtype(np.int32), self.vocabulary)

    def validate_samples(self, raw: np.ndarray, name: Callable[[int], str]) -> None:
        check_finite(raw, name, "the tokens")
        if raw.ndim > 2 or raw[0].size > self.shape[0]:
            raise UserError(f"the samples have the shape {raw.shape[1:]}, but the network needs {self.shape}")
        start = 0
        for chunk in iterate_chunks(raw):
            is_invalid = (chunk < _PADDING) | (chunk >= self.vocabulary) | (chunk % 1 != 0)
            if is_invalid.any():
                row = start + int(np.argwhere(is_invalid)[0, 0])
                raise UserError(
                    f"{name(row)} holds {chunk[is_invalid][0]}, but tokens are integers "
                    f"from 0 to {self.vocabulary - 1}, and -1 pads"
                )
            start += len(chunk)

    def encode(self, raw: np.ndarray, augmentation: np.ndarray | None = None) -> np.ndarray:
        tokens = np.full((len(raw), *self.shape), _PADDING, np.int32)
        tokens[:, : raw[0].size] = raw.reshape(len(raw), -1)
        return tokens

    def read_new(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        manifest = read_new_arrays(self, given, options)
        start = 0
        for batch in manifest.decode_batches(len(manifest.names)):
            names = manifest.names[start : start + len(batch)]
            self.validate_samples(batch.inputs[self.name], names.__getitem__)
            start += len(batch)
        return manifest

    def generate_onnx_samples(
        self, rng: np.random.Generator, count: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        tokens = rng.integers(self.vocabulary, size=(count, *self.shape), dtype=np.int32)
        tokens[1:, self.shape[0] // 2 + 1 :] = _PADDING
        return [tokens], tokens
