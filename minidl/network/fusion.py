"""The fusion pass, which groups nodes into stages. No other code looks at a layer's neighbors.

A stage is the unit of execution: one layer, or several whose operations run inside one kernel.
"""

from collections import Counter
from collections.abc import Iterable

from minidl.layers.traits import (
    ChannelAffine,
    ChannelConcat,
    EpilogueActivation,
    InputProjection,
    Operator,
    Rectifier,
    TableLookup,
)
from minidl.network.fused_stages import (
    ConcatStage,
    OperatorStage,
    ProjectedEmbeddingStage,
    has_traced_kernels,
    is_residual_addition,
)
from minidl.network.node import Node
from minidl.network.stages import LayerStage, PythonStage, Stage, TracedStage


def create_unfused_stages(nodes: list[Node]) -> list[Stage]:
    """Return one stage for each of `nodes` that is not an input."""
    return [_create_layer_stage(node, node.inputs) for node in nodes if node.inputs]


def create_fused_stages(nodes: list[Node], outputs: Iterable[Node]) -> list[Stage]:
    """Return the stages of `nodes` in execution order. The value of each of `outputs` stays available."""
    value_names: dict[str, str] = {}  # an identity layer's name is an alias of its input's
    node_inputs: dict[Node, list[str]] = {}
    consumer_counts: Counter[str] = Counter()
    for node in nodes:
        value_names[node.name] = node.name
        if not node.layer.passthrough:
            node_inputs[node] = [value_names[name] for name in node.inputs]
            consumer_counts.update(node_inputs[node])
        elif node.inputs:
            value_names[node.name] = value_names[node.inputs[0]]
    consumer_counts.update(value_names[node.name] for node in outputs)

    stages: dict[str, Stage] = {}  # by output name, in execution order
    for node, input_names in node_inputs.items():
        producers = [stages[name] for name in input_names if name in stages and consumer_counts[name] == 1]
        # A residual addition joins the later of its two branches, when the other one is already computed.
        producers.sort(key=lambda stage: stage.nodes[-1].layer.index, reverse=True)
        for producer in producers:
            producer_output = producer.output
            fused_stage = _try_fuse_node(producer, node, input_names)
            if fused_stage:
                del stages[producer_output]
                stages[node.name] = fused_stage
                break
        else:
            stages[node.name] = _create_stage(node, input_names)

    for stage in stages.values():
        if consumer_counts[stage.inputs[0]] == 1:
            _move_relu_after_pooling(stages.get(stage.inputs[0]), stage)
    return list(stages.values())


def _create_layer_stage(node: Node, input_names: list[str]) -> Stage:
    """Return a stage that calls the layer's own `forward` and `backward`."""
    if node.layer.recorded or node.layer.passthrough:
        return LayerStage([node], input_names)
    if has_traced_kernels(node):
        return TracedStage([node], input_names)
    return PythonStage([node], input_names)


def _create_stage(node: Node, input_names: list[str]) -> Stage:
    """Return a stage that starts with `node`."""
    layer = node.layer
    is_fusable = isinstance(layer, Operator | ChannelAffine | Rectifier | EpilogueActivation)
    if is_residual_addition(node) or ((is_fusable or has_traced_kernels(node)) and len(input_names) == 1):
        return OperatorStage(node, input_names)
    if isinstance(layer, ChannelConcat):
        return ConcatStage([node], input_names)
    return _create_layer_stage(node, input_names)


def _try_fuse_node(producer: Stage, node: Node, input_names: list[str]) -> Stage | None:
    """Return a stage that runs `producer` and then `node`, its only consumer, or None if there is none."""
    if isinstance(producer, OperatorStage) and producer.try_append_node(node, input_names):
        return producer
    previous_layer = producer.nodes[-1].layer
    layer = node.layer
    if isinstance(previous_layer, TableLookup) and isinstance(layer, InputProjection) and not layer.frozen:
        return ProjectedEmbeddingStage(producer, node, previous_layer, layer)
    return None


def _move_relu_after_pooling(producer: Stage | None, consumer: Stage) -> None:
    """If `consumer` is max pooling, move the bias and the ReLU of `producer` after it.

    Both are monotonic, so the result is the same, and they are applied to fewer values.
    """
    if not (isinstance(producer, OperatorStage) and isinstance(consumer, OperatorStage)):
        return
    if not producer.operator or producer.norm or producer.function or producer.has_residual:
        return
    if consumer.norm or consumer.has_activation or consumer.has_residual or consumer.nodes[0].padded_by:
        return
    if consumer.operator and consumer.operator.is_max_pooling:
        consumer.bias_owner = producer.bias_owner
        consumer.clamp_max = producer.clamp_max
        producer.bias_owner = None
        producer.clamp_max = 0
