"""A custom loss, optimizer, metric and data source.

minidl train examples/custom_components.yaml --plugin examples/custom_components.py
"""

import numpy as np

import minidl


@minidl.register_loss("log_cosh")
class LogCosh(minidl.Loss):
    """Like the squared error near the target, and like the absolute error far from it."""

    def compute(self, output, targets, gradient):
        error = output - targets
        if gradient is not None:
            gradient[...] = np.tanh(error) / error.size
        return float(np.sum(np.logaddexp(error, -error) - np.log(2))), error.size


@minidl.register_optimizer("signum")
class Signum(minidl.Optimizer):
    """Signum: steps by the sign of the exponential moving average of the gradient."""

    momentum: float = 0.9
    slots = ("mean",)

    def apply(self, values, grads, state, lr, step):
        state["mean"] += (1 - self.momentum) * (grads - state["mean"])
        values -= lr * np.sign(state["mean"])


@minidl.register_metric("close")
class Close(minidl.Metric):
    """The fraction of predictions whose absolute error is below `within`."""

    within: float = 0.1
    tasks = ("regression",)

    def statistics(self, predictions, targets):
        return np.array([np.sum(np.abs(predictions - targets) < self.within), targets.size])


@minidl.register_data_source("wave")
class Wave(minidl.Source):
    """Points on a sine wave."""

    count: int = 2000

    def read(self, pipeline):
        x = np.linspace(-3, 3, self.count)[:, None]
        return minidl.Samples(inputs=x, targets=np.sin(2 * x))
