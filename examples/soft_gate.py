"""A layer with a trainable parameter. Its gradient, its kernels and its ONNX graph derive from `forward`.

minidl gradcheck examples/soft_gate.yaml --plugin examples/soft_gate.py
minidl train examples/soft_gate.yaml --plugin examples/soft_gate.py
"""

import numpy as np

import minidl


@minidl.register_layer("soft_gate")
class SoftGate(minidl.Layer):
    """x * sigmoid(sharpness * x), with a trainable inverse temperature for each channel."""

    start: float = 1.0
    """The initial inverse temperature."""

    def setup(self, shape):
        self.sharpness = self.param("sharpness", shape[-1], init=self.start)
        return shape

    def forward(self, x):
        return x / (1 + np.exp(-self.sharpness.value * x))


if __name__ == "__main__":
    print(minidl.check_layer(SoftGate(start=2.0), (5, 5, 3)))
