"""A network with two inputs and two outputs, and data for it."""

import numpy as np

MULTI_OUTPUT_CONFIG = {
    "layers": [
        {"name": "image", "type": "data", "image_conf": {"channels": 3, "img_size": 4}},
        {"name": "pooled", "type": "global_pool"},
        {"name": "features", "type": "data", "size": 4},
        {"name": "joined", "type": "concat", "inputs": ["pooled", "features"]},
        {"name": "category", "type": "fc", "size": 3},
        {"name": "price", "type": "fc", "size": 1, "inputs": ["joined"]},
    ],
    "outputs": {"category": {"loss": "cross_entropy"}, "price": {"loss": "mse", "weight": 0.5}},
    "optimizer": {"type": "adam", "lr": 0.05},
    "train": {"epochs": 12, "best": "price.rmse"},
    "data": {"type": "arrays", "path": "set.npz"},
    "monitor": {"every": 20},
}


def make_multi_output_data(count=200):
    """Return the inputs and the targets of `count` samples, each by layer name."""
    rng = np.random.default_rng(0)
    classes = np.arange(count) % 3
    features = rng.normal(size=(count, 4))
    images = rng.normal(size=(count, 4, 4, 3)) + 2 * np.eye(3)[classes][:, None, None]
    return {"image": images, "features": features}, {"category": classes, "price": 100 + 20 * features[:, 0]}
