"""The data layer, which declares an input of the network."""

from typing import Any

import numpy as np

from minidl.config import Count, Options
from minidl.layers import Layer, Shape, TensorSpec, register_layer


class SignalConf(Options):
    """The dimensions of a one-dimensional signal."""

    channels: Count
    """The number of channels."""
    length: Count
    """The number of time steps."""


class TokenConf(Options):
    """A sequence of integer tokens. A shorter sequence is padded at the end with -1."""

    vocabulary: Count
    """The vocabulary size. Tokens range from 0 to vocabulary - 1."""
    length: Count
    """The maximum sequence length."""


@register_layer("data")
class Data(Layer):
    """An input. Give one of `image_conf`, `signal_conf`, `token_conf` and, for a vector, `size`."""

    size: Count | None = None
    """The number of features in a vector."""
    signal_conf: SignalConf | None = None
    """The channels and length of a signal."""
    token_conf: TokenConf | None = None
    """The vocabulary size and maximum length of a token sequence."""

    passthrough = True

    def validate(self) -> None:
        shape_options = (self.image_conf, self.signal_conf, self.token_conf, self.size)
        if sum(option is not None for option in shape_options) != 1:
            raise ValueError("give exactly one of image_conf, signal_conf, token_conf and size")
        if self.image_conf and not self.image_conf.img_size:
            raise ValueError("image_conf needs img_size")

    def setup(self) -> Shape:
        if self.image_conf:
            width = self.image_conf.img_size or 0
            image_shape = (self.image_conf.img_size_y or width, width, self.image_conf.channels)
            depth = self.image_conf.img_size_z
            return (depth, *image_shape) if depth else image_shape
        if self.signal_conf:
            return (self.signal_conf.length, self.signal_conf.channels)
        if self.token_conf:
            return (self.token_conf.length,)
        return (self.size or 0,)

    def get_input_spec(self) -> TensorSpec:
        if self.token_conf:
            return TensorSpec(self.setup(), np.dtype(np.int32), self.token_conf.vocabulary)
        return TensorSpec(self.setup(), self.dtype)


def make_data_layer_options(spec: TensorSpec) -> dict[str, Any]:
    """Return the options of a data layer whose samples match `spec`."""
    if spec.vocabulary:
        return {"token_conf": {"vocabulary": spec.vocabulary, "length": spec.shape[0]}}
    if len(spec.shape) >= 3:
        height, width, channels = spec.shape[-3:]
        image_conf = {"channels": channels, "img_size": width}
        if height != width:
            image_conf["img_size_y"] = height
        if len(spec.shape) == 4:
            image_conf["img_size_z"] = spec.shape[0]
        return {"image_conf": image_conf}
    if len(spec.shape) > 1:
        return {"signal_conf": {"channels": spec.shape[-1], "length": spec.shape[0]}}
    return {"size": spec.shape[0]}
