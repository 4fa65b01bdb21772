"""`Encoder`: how raw samples become one input of a network. protocols.py has its optional capabilities."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, cast

import numpy as np

from minidl.config import Count, Options, Registry
from minidl.data.manifest import Manifest
from minidl.layers import TensorSpec


class Encoder(Options):
    """Fitted on the training split and stored in the model file, so that train, eval and predict agree.

    `raw` is an (N, ...) array as a source returns it: pixels, a table's cells as numbers, or tokens.
    Annotated fields are stored, and hold what `fit` learns.
    """

    type: ClassVar[str]
    # A split whose encoding takes up to this much memory is encoded once, instead of for each batch.
    # 0 rules that out for all inputs.
    max_cached_bytes: ClassVar[int] = 2**29

    name: str
    """The data layer that it feeds."""
    shape: tuple[Count, ...]
    """The shape of one encoded sample. If `fit` changes it, the data layer follows."""
    column: str = ""
    """The table column that it reads, if that column is an input of its own."""
    folders: dict[str, str] = {}
    """For the training table, the directory of its files, if that had to be given."""

    @property
    def tensor_spec(self) -> TensorSpec:
        """The shape and type of one encoded sample."""
        return TensorSpec(self.shape, np.dtype(np.float32))

    def validate_samples(self, raw: np.ndarray, name: Callable[[int], str]) -> None:
        """Raise UserError if `raw` cannot be encoded. `name` returns the location of a row."""

    def fit(self, raw: np.ndarray, rows: np.ndarray, options: Mapping[str, Any]) -> None:
        """Learn from the training samples `raw[rows]`. `options` are the source's."""

    def encode(self, raw: np.ndarray, augmentation: np.ndarray | None = None) -> np.ndarray:
        """Return the network's input, (N, *shape).

        `augmentation` is (N, 11), as `kernels.warp` takes it. It is passed only to an image or a signal, and
        only if the config has `data.augment`, so other encoders can omit the parameter.
        """
        raise NotImplementedError(f"the encoder {self.type!r} defines no encode()")

    def read_new(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        """Return the entries to predict, from paths or Python objects. `options` are the source's."""
        raise NotImplementedError(f"the encoder {self.type!r} defines no read_new()")

    def describe(self) -> str:
        """Return a few words on the input's size, for `check`."""
        return "x".join(map(str, self.shape))


class OnnxEncoder(Encoder):
    """An encoder that can put its preprocessing into an ONNX graph. By default the graph has none."""

    def get_onnx_inputs(self, name: str) -> dict[str, TensorSpec]:
        """Return the graph's inputs; -1 is a dynamic size. `name` is for an input with no name of its own."""
        return {name: self.tensor_spec}

    def export_onnx(self, graph: Any, *inputs: str) -> str:
        """Add the operators from the graph's `inputs` to the network's input, and return its name."""
        return inputs[0]

    def generate_onnx_samples(
        self, rng: np.random.Generator, count: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Return `count` random samples for each of the graph's inputs, and the network's input for them."""
        inputs = rng.standard_normal((count, *self.shape), np.float32)
        return [inputs], inputs

    def get_client_steps(self) -> dict[str, Any]:
        """Return the preprocessing that the graph leaves to its client, for the ONNX metadata."""
        return {}


_BUILTIN_MODULES = {
    "columns": "table.encoder",
    "ids": "table.ids",
    "history": "history.encoder",
    "tokens": "tokens",
    "pictures": "images.encoder",
    "image_windows": "images.windows",
    "margin_tiles": "images.margins",
    "series": "series",
    "signals": "signals",
    "sound": "audio.encoder",
    "values": "values",
    "characters": "characters",
    "sentences": "sentences",
}
ENCODERS: Registry[Encoder] = Registry(
    "encoder",
    builtin={name: f"minidl.data.encoders.{module}" for name, module in _BUILTIN_MODULES.items()},
    replaceable=("history", "ids", "image_windows", "margin_tiles"),
)
register_encoder = ENCODERS.register


def create_default_encoder(name: str, spec: TensorSpec) -> Encoder:
    """Return an unfitted encoder for the input `name`, for a source that chooses none."""
    if spec.vocabulary:
        return ENCODERS["tokens"](name=name, shape=spec.shape, vocabulary=spec.vocabulary)
    return ENCODERS["pictures" if len(spec.shape) == 3 else "values"](name=name, shape=spec.shape)


def get_onnx_encoder(encoder: Encoder) -> OnnxEncoder:
    """Return `encoder` if it supports ONNX, and otherwise one whose graph takes the encoded input."""
    if isinstance(encoder, OnnxEncoder):
        return encoder
    spec = encoder.tensor_spec
    if spec.vocabulary:
        return cast(OnnxEncoder, create_default_encoder(encoder.name, spec))
    return OnnxEncoder(name=encoder.name, shape=encoder.shape)
