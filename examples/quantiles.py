"""A custom task: quantile regression at three levels, which gives an 80% prediction interval.

minidl init houses.csv --target price --task quantiles --out net.yaml --plugin examples/quantiles.py
minidl train net.yaml --plugin examples/quantiles.py
"""

import numpy as np

import minidl

LEVELS = np.array([0.1, 0.5, 0.9])


def compute_pinball_losses(estimates, targets):
    """Return the losses of `estimates` (N, 3), each lowest at its quantile, and their derivatives."""
    derivatives = (estimates > targets) - LEVELS
    return derivatives * (estimates - targets), derivatives


@minidl.register_task("quantiles")
class QuantilesTask(minidl.Task):
    """The values that 10%, 50% and 90% of targets lie below."""

    loss = "pinball"
    metrics = ("pinball_score", "coverage")

    usual: list[float] = []
    """The training targets' quantiles. An annotated field is stored in the model file."""

    @classmethod
    def propose(cls, splits, spatial_shape, is_requested):
        """Return the output layer that `init --task quantiles` writes."""
        return minidl.Proposal(cls.type, len(LEVELS), cls.loss) if is_requested else None

    def fit(self, target_batches):
        self.usual = np.quantile(np.concatenate(list(target_batches)), LEVELS).tolist()

    def for_loss(self, targets):
        """Return `targets` (N, 1) robustly scaled, with a column for each level."""
        low, median, high = self.usual
        return np.repeat((targets - median) / (high - low), len(LEVELS), axis=1)

    def interpret(self, outputs):
        """Return the network's `outputs` (N, 3) in the target's units."""
        low, median, high = self.usual
        return outputs * (high - low) + median

    def export_onnx(self, graph, outputs):
        low, median, high = self.usual
        return graph.op("Add", graph.op("Mul", outputs, high - low), median)

    def table(self, values):
        """Return the columns that `predict` writes."""
        return {f"prediction_{level:.0%}": column for level, column in zip(LEVELS, values.T, strict=True)}

    def baseline(self):
        return np.array(self.usual), "always the training quantiles"

    def errors(self, values, targets):
        losses, _ = compute_pinball_losses(values, targets)
        return losses.mean(1)


@minidl.register_loss("pinball")
class PinballLoss(minidl.Loss):
    """The mean pinball loss over the three levels."""

    def compute(self, output, targets, gradient):
        losses, derivatives = compute_pinball_losses(output, targets)
        if gradient is not None:
            gradient[...] = derivatives / derivatives.size
        return float(losses.sum()), losses.size


@minidl.register_metric("pinball_score")
class PinballScore(minidl.Metric):
    """The pinball loss in the target's units."""

    higher_is_better = False

    def statistics(self, predicted, targets):
        losses, _ = compute_pinball_losses(predicted, targets)
        return np.array([losses.sum(), losses.size])


@minidl.register_metric("coverage")
class Coverage(minidl.Metric):
    """The fraction of targets between the lowest and the highest quantile. It should be 80%."""

    def statistics(self, predicted, targets):
        is_covered = (predicted[:, :1] <= targets) & (targets <= predicted[:, -1:])
        return np.array([is_covered.sum(), len(targets)])
