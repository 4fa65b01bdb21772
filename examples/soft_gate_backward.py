"""The layer of soft_gate.py with its own backward pass and ONNX rule, as code that cannot be traced needs.

minidl gradcheck examples/soft_gate.yaml --plugin examples/soft_gate_backward.py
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
        self.gate = 1 / (1 + np.exp(-self.sharpness.value * x))
        return x * self.gate

    def backward(self, dy, x):
        logit_grad = dy * x * self.gate * (1 - self.gate)
        self.sharpness.grad += (logit_grad * x).reshape(-1, x.shape[-1]).sum(0)
        return dy * self.gate + logit_grad * self.sharpness.value

    def export_onnx(self, graph, x):
        gate = graph.op("Sigmoid", graph.op("Mul", x, self.sharpness.value))
        return graph.op("Mul", x, gate)
