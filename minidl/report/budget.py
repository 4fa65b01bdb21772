"""The compute budget of the report's explanations. It counts multiplications, so it is deterministic."""

import math
from collections.abc import Iterable

from minidl.network import Node
from minidl.training.trainer import Trainer

TRAINING_COST_FRACTION = 0.1
MIN_BUDGET = 2**32
_STORE_COST = 8  # storing a value takes about as long as this many multiplications
_PASSES_PER_STEP = 3  # the forward pass, and the gradients of the inputs and of the weights


def estimate_forward_cost(nodes: Iterable[Node]) -> int:
    """Return about how many multiplications `nodes` take for one sample."""
    cost = 0
    for node in nodes:
        cost += _STORE_COST * math.prod(node.shape)
        if not node.layer.takes_tokens:
            cost += node.layer.count_multiplications(node.shape)
    return cost


def compute_explanation_budget(trainer: Trainer) -> float:
    """Return the multiplications that one kind of explanation may use after this training."""
    graph = trainer.model.graph
    cached_features = trainer.data.train.cached_features
    cached_nodes = [graph[name] for name in cached_features.readers] if cached_features else []
    frozen_cost = estimate_forward_cost(graph.find_ancestors(cached_nodes))
    trainable_cost = estimate_forward_cost(graph.live_nodes) - frozen_cost
    sample_count = sum(map(len, trainer.data.get_distinct_splits().values()))
    trained_sample_count = trainer.progress.epoch * len(trainer.data.train)
    training_cost = frozen_cost * sample_count + _PASSES_PER_STEP * trainable_cost * trained_sample_count
    return max(MIN_BUDGET, TRAINING_COST_FRACTION * training_cost)
