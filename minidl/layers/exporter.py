"""The interface that a layer's `export_onnx` method uses. minidl/onnx implements it."""

from typing import Any

from minidl.utils.shapes import Shape


class Exporter:
    """Builds an ONNX graph, in which a tensor is identified by its name."""

    input_shapes: list[Shape]
    """One sample's shape, channels last, for each input of the layer that is being exported."""
    output_shape: Shape
    """One sample's shape, channels last, of that layer's output."""
    lengths: str | None
    """The int64 tensor (N,) of sequence lengths, or None if that layer's input has no padding."""
    memory_lengths: str | None
    """Likewise for the second input of a `MemoryReader`."""

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add an `operator` of opset 17 and return its output.

        Each input is a tensor's name, "" for an omitted input, or a constant (stored as float32 or int64).
        """
        return self.op_with_outputs(1, operator, *inputs, **attributes)[0]

    def op_with_outputs(
        self, output_count: int, operator: str, /, *inputs: Any, **attributes: Any
    ) -> list[str]:
        """Add an `operator` as `op` does, and return its `output_count` outputs."""
        raise NotImplementedError

    def to_channels_first(self, x: str, shape: Shape) -> str:
        """Return the channels-last tensor `x`, whose samples have `shape`, with the channels first."""
        rank = len(shape)
        if rank == 1:
            return x
        return self.op("Transpose", x, perm=[0, rank, *range(1, rank)])

    def to_channels_last(self, x: str, shape: Shape) -> str:
        """Return the channels-first tensor `x` with the channels last, so that its samples have `shape`."""
        rank = len(shape)
        if rank == 1:
            return x
        return self.op("Transpose", x, perm=[0, *range(2, rank + 1), 1])

    def fill_padding(self, x: str, fill_value: float = 0.0) -> str:
        """Return `x` (N, length, channels) with `fill_value` at its padded positions."""
        positions = [[position] for position in range(self.input_shapes[0][0])]
        is_valid = self.op("Less", positions, self.op("Reshape", self.lengths, [-1, 1, 1]))
        return self.op("Where", is_valid, x, fill_value)
