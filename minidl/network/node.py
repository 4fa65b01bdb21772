"""A node of the graph: a layer with its inputs and its inferred output."""

from dataclasses import dataclass

from minidl.config import Section
from minidl.layers import Layer, Parameter, Shape, TensorSpec


@dataclass(eq=False)
class Node:
    """A layer in a graph. A layer's `act` and its input adapters are separate nodes, such as NAME.relu."""

    name: str
    layer: Layer
    inputs: list[str]
    """The names of the nodes that it reads."""
    tensor_spec: TensorSpec
    """The shape and dtype of one sample of its output."""
    section: Section
    """The config entry that declares it."""
    padded_by: str = ""
    """The token input whose padding its inputs have, if the layer supports padding; otherwise ""."""
    token_input: str = ""
    """The token input whose padding its output has, or ""."""
    memory_padded_by: str = ""
    """The token input whose padding the second input of a `MemoryReader` has, or ""."""

    @property
    def shape(self) -> Shape:
        """The shape of one sample of its output."""
        return self.tensor_spec.shape

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The layer's parameters, excluding those that are tied to an earlier layer's."""
        return {name: parameter for name, parameter in self.layer.parameters.items() if not parameter.owner}

    @property
    def parameter_count(self) -> int:
        """The number of trainable values in `parameters`, whether or not the layer is frozen."""
        return sum(parameter.size for parameter in self.parameters.values() if parameter.learned)

    @property
    def is_trainable(self) -> bool:
        """Whether training updates any of the layer's parameters, including tied ones."""
        if self.layer.frozen:
            return False
        return any(parameter.learned for parameter in self.layer.parameters.values())
