"""Random configs with branches, irregular shapes and frozen layers, which PyTorch can also express."""

import random

from minidl.errors import ConfigError
from minidl.network import Graph

CHANNELS = [1, 2, 3, 4, 6, 8, 12, 16, 17, 24, 32, 33, 48, 64, 70]
ACTIVATIONS = ["relu6", "leaky_relu", "sigmoid", "tanh", "gelu", "silu", "softmax", "prelu", "histogram"]


def make_random_config(seed):
    rng = random.Random(seed)
    channels = rng.choice(CHANNELS[:9])
    width = rng.choice([1, 2, 5, 8, 9, 14, 16, 19, 28])
    source = rng.choice(
        [{"image_conf": {"channels": channels, "img_size": width, "img_size_y": rng.randint(1, 20)}}] * 6
        + [{"signal_conf": {"channels": channels, "length": 3 * width}}, {"size": channels * width}]
    )
    layers = [{"name": "n0", "type": "data", **source}]
    count = rng.randint(2, 11)
    while len(layers) < count:
        graph = Graph(layers)
        shapes = {layer["name"]: graph.nodes_by_layer[layer["name"]].shape for layer in layers}
        layer = {"name": f"n{len(layers)}", **make_random_layer(rng, shapes)}
        if rng.random() < 0.4:
            layer["act"] = rng.choice(["relu"] * 4 + ["gelu", "silu", "tanh"])
        if rng.random() < 0.12:
            layer["frozen"] = True
        try:
            extended_graph = Graph([*layers, layer])
        except ConfigError:
            continue
        if extended_graph.estimate_memory(1)[layer["name"]] < 4_000_000:
            layers.append(layer)
    head = {"type": "fc", "size": 3} if rng.random() < 0.6 else {"type": "prelu"}
    live = {node.name for node in Graph(layers).live_nodes}
    layers = [layer for layer in layers if layer["name"] in live]
    optimizer = {"type": "sgd", "lr": 1e-3, "momentum": 0.5}
    return {"layers": [*layers, {"name": "head", **head}], "loss": "mse", "optimizer": optimizer}


def make_random_layer(rng, shapes):
    """Return a layer that reads from `shapes`. About half are invalid, and the caller retries."""
    source = list(shapes)[-1] if rng.random() < 0.85 else rng.choice(list(shapes))
    shape = shapes[source]

    def choose_window_option(*choices):
        return (
            [rng.choice(choices), rng.choice(choices)]
            if len(shape) == 3 and rng.random() < 0.3
            else rng.choice(choices)
        )

    def choose_input(is_compatible):
        return rng.choice([name for name in shapes if is_compatible(shapes[name])])

    def make_conv(layer_type):
        groups = rng.choice([1, 1, 1, 2, 4, shape[-1]])
        filters = (
            groups * rng.choice([1, 1, 2, 5]) if groups > 1 else rng.choice([shape[-1], rng.choice(CHANNELS)])
        )
        size = choose_window_option(1, 1, 2, 3, 3, 3, 4, 5, 5, 7)
        preserves_size = isinstance(size, int) and rng.random() < 0.6
        return {
            "type": layer_type,
            "num_filters": filters,
            "filter_size": size,
            "stride": choose_window_option(1, 1, 1, 1, 2, 2, 3),
            "padding": size // 2 if preserves_size else choose_window_option(0, 0, 1, 2, 4),
            "dilation": choose_window_option(1, 1, 1, 1, 1, 1, 2, 3),
            "groups": groups,
            "bias": rng.random() < 0.6,
        }

    def make_pool():
        size = rng.choice([1, 2, 2, 3, 3, 4])
        padding = choose_window_option(*range(size // 2 + 1))
        options = {
            "size": size,
            "stride": choose_window_option(1, 2, size, 3),
            "padding": padding,
            "ceil_mode": rng.random() < 0.3,
        }
        return {"type": "pool", "pool_type": rng.choice(["max", "max", "avg"]), **options}

    def make_merge(layer_type, is_compatible, max_other_inputs):
        inputs = [source, *(choose_input(is_compatible) for _ in range(rng.choice([1, 1, max_other_inputs])))]
        return {"type": layer_type, "inputs": rng.sample(inputs, len(inputs))}

    factories = [
        (10, lambda: make_conv("conv")),
        (2, lambda: make_conv("conv_transpose")),
        (4, make_pool),
        (6, lambda: {"type": "batch_norm"}),
        (4, lambda: make_merge("addto", shape.__eq__, 2)),
        (2, lambda: make_merge("concat", lambda candidate: candidate[:-1] == shape[:-1], 2)),
        (
            1,
            lambda: make_merge(
                "multiply", lambda candidate: candidate == shape or candidate == shape[-1:], 1
            ),
        ),
        (1, lambda: {"type": "fc", "size": rng.choice(CHANNELS), "bias": rng.random() < 0.6}),
        (2, lambda: {"type": "fc", "size": rng.choice([shape[-1], 5, 40]), "flatten": False}),
        (1, lambda: {"type": "relu"}),
        (2, lambda: {"type": rng.choice(ACTIVATIONS)}),
        (0.5, lambda: {"type": rng.choice(["global_pool", "spp"]), "pool_type": rng.choice(["max", "avg"])}),
        (1.5, lambda: {"type": "layer_norm", "eps": 0.01}),
        (0.5, lambda: {"type": "maxout", "groups": rng.choice([2, 3])}),
        (0.5, lambda: {"type": "pad", "padding": choose_window_option(0, 1, 2)}),
        (0.5, lambda: {"type": "crop", "size": choose_window_option(1, 4, 7)}),
        (len(shape) == 3, lambda: {"type": "lrn", "size": rng.choice([3, 5]), "alpha": 0.5}),
        (len(shape) == 3, lambda: {"type": "bilinear_interp", "out_size": choose_window_option(1, 6, 13)}),
    ]
    weights, functions = zip(*factories, strict=True)
    return {"inputs": [source]} | rng.choices(functions, weights)[0]()
