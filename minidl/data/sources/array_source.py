"""`ArraySource`: the base class of sources that can be read without a network, and so work with `init`."""

from collections.abc import Collection

from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import Source


class ArraySource(Source):
    """A source whose files determine the shapes of the samples. A subclass defines `read_ports`."""

    def get_layer_names(self) -> tuple[list[str], list[str]]:
        """Return the names of the inputs and of the outputs, if the options give any."""
        return [], []

    def read_ports(self, inputs: Collection[str], outputs: Collection[str]) -> dict[str, Samples]:
        """Return the samples by split, for a network whose inputs and outputs have these names."""
        raise NotImplementedError(f"{type(self).__name__} needs a read_ports method")

    def read(self, pipeline: Pipeline) -> dict[str, Samples]:
        return self.read_ports(pipeline.ports, pipeline.tasks)
