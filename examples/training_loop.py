"""A custom training loop: python examples/training_loop.py"""

import numpy as np

import minidl

rng = np.random.default_rng(0)


def generate_spirals(sample_count):
    """Return points (sample_count, 2) on three interleaved spirals, and the index of each point's spiral."""
    labels = rng.integers(3, size=sample_count)
    radius = rng.uniform(0.1, 1, sample_count)
    angle = 2 * np.pi * (labels / 3 + radius) + rng.normal(0, 0.15, sample_count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1), labels


model = minidl.build(
    {
        "layers": [
            {"type": "data", "size": 2},
            {"type": "fc", "size": 64, "act": "relu"},
            {"type": "fc", "size": 64, "act": "relu"},
            {"type": "fc", "size": 3},
        ],
        "loss": "cross_entropy",
        "optimizer": {"type": "adam", "lr": 1e-2},
    },
    seed=0,
)

step_count = 1000
for step in range(step_count):
    model.optimizer.lr = 1e-2 * (1 - step / step_count)
    loss = model.train_batch(*generate_spirals(64))
    if step % 200 == 0:
        print(f"step {step}: loss {loss:.3f}")

points, labels = generate_spirals(2000)
print(f"accuracy on new points: {np.mean(model.forward(points).argmax(axis=1) == labels):.3f}")
