"""What a modality's profiler tells `init` about a data set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidl.layers import TensorSpec
from minidl.tasks import Proposal


@dataclass
class BackboneSpec:
    """The layers between one input and the outputs."""

    tensor_spec: TensorSpec
    """The shape and type of the input."""
    recipe: str
    """A file in configs/recipes, without its suffix."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The values of the recipe's variables."""
    prefix_network: dict[str, Any] = field(default_factory=dict)
    """The `blocks`, `layers` and `pretrained` of a network that precedes the recipe's layers."""
    examples: np.ndarray | None = None
    """Some real inputs, if a step's duration depends on their values."""


class ColumnProfile(NamedTuple):
    """What `init` writes for a table column that is an input of its own."""

    backbone: BackboneSpec
    options: Mapping[str, Any] = {}
    """The encoder's options."""
    data: Mapping[str, Any] = {}
    """The source's options, such as `augment`."""


@dataclass
class DatasetProfile:
    sample_count: int
    """The approximate number of training samples."""
    inputs: dict[str, BackboneSpec]
    """By data layer name. The first one's recipe has the training settings."""
    outputs: dict[str, Proposal]
    """By output layer name."""
    data: dict[str, Any] = field(default_factory=dict)
    """Options to add to the `data` section. The user's settings override them."""
