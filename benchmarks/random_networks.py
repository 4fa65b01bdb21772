"""Write random network configs for steps.py, so that it can time shapes that no kernel was tuned on.

python benchmarks/random_networks.py SEED DIRECTORY                 convolutional and dense networks
python benchmarks/random_networks.py SEED DIRECTORY --sequences     transformers, LSTMs and GRUs

The documented results name their seeds, so the order of the random draws must not change.
"""

import argparse
import random
from pathlib import Path
from typing import Any

from minidl.config import dump_yaml

# Inputs are sized to about these totals, so that all steps take a similar time.
VALUES_PER_IMAGE_BATCH = 150_000
POSITIONS_PER_SEQUENCE_BATCH = 1_200

Layer = dict[str, Any]


def build_conv(filter_count: int, kernel_size: int, **options: Any) -> Layer:
    layer = {"type": "conv", "num_filters": filter_count, "filter_size": kernel_size}
    return layer | {"padding": kernel_size // 2, **options}


def build_conv_norm_relu(filter_count: int, kernel_size: int, **options: Any) -> list[Layer]:
    convolution = build_conv(filter_count, kernel_size, bias=False, **options)
    return [convolution, {"type": "batch_norm", "act": "relu"}]


def generate_stage(rng: random.Random, input_name: str, in_channels: int, out_channels: int) -> list[Layer]:
    """Return layers that halve the height and width of the output of the layer `input_name`."""
    kernel_size = rng.choice([3, 3, 5])
    pool = {"type": "pool", "pool_type": rng.choice(["max", "avg"]), "size": 2}
    residual_block = [
        *build_conv_norm_relu(in_channels, 3),
        build_conv(in_channels, 3, bias=False),
        {"name": f"{input_name}_main", "type": "batch_norm"},
        {"type": "addto", "inputs": [input_name, f"{input_name}_main"], "act": "relu"},
    ]
    depthwise = build_conv_norm_relu(in_channels, kernel_size, groups=in_channels, stride=2)
    candidates = [
        [build_conv(out_channels, kernel_size, act="relu"), pool],
        [*build_conv_norm_relu(out_channels, kernel_size), pool],
        [build_conv(out_channels, rng.choice([3, 5, 7]), stride=2, act="relu")],
        [*residual_block, *build_conv_norm_relu(out_channels, 3, stride=2)],
        [*depthwise, *build_conv_norm_relu(out_channels, 1)],
        [*build_conv_norm_relu(out_channels, kernel_size, groups=rng.choice([2, 4])), pool],
    ]
    return rng.choice(candidates)


def generate_convolutional(rng: random.Random, batch_size: int) -> list[Layer]:
    """Return the layers of a convolutional network, without its output layer."""
    image_channels = rng.choice([1, 2, 3, 3, 5])
    channels = 4 * rng.randint(2, 10)
    typical_size = (VALUES_PER_IMAGE_BATCH / batch_size / image_channels) ** 0.5
    height = max(9, round(typical_size * rng.uniform(0.7, 1.8)))
    width = max(9, round(typical_size * rng.uniform(0.7, 1.8)))
    stem_kernel_size = rng.choice([3, 5, 7, 11])
    stem_stride = rng.choice([1, 2]) if typical_size > 20 else 1
    layers = [
        {"type": "data", "image_conf": {"channels": image_channels, "img_size": width, "img_size_y": height}},
        build_conv(channels, stem_kernel_size, stride=stem_stride, act="relu"),
    ]
    for stage_index in range(rng.randint(2, 3)):
        input_name = f"stage{stage_index}"
        layers[-1]["name"] = input_name
        out_channels = 4 * round(channels * rng.uniform(1.2, 2.2) / 4)
        layers += generate_stage(rng, input_name, channels, out_channels)
        channels = out_channels
    hidden_layer = {"type": "fc", "size": rng.randint(30, 200), "act": "relu"}
    return [*layers, rng.choice([hidden_layer, {"type": "global_pool", "pool_type": "avg"}])]


def generate_dense(rng: random.Random, batch_size: int) -> list[Layer]:
    """Return the layers of a multilayer perceptron, without its output layer."""
    layers: list[Layer] = [{"type": "data", "size": rng.randint(10, 800)}]
    for _ in range(rng.randint(2, 4)):
        layers += [{"type": "fc", "size": rng.randint(40, 600)}, {"type": "batch_norm", "act": "relu"}]
    return layers


def generate_sequence_input(rng: random.Random, batch_size: int, channels: int) -> list[Layer]:
    """Return a data layer of signals or tokens, and a layer that maps each position to `channels`."""
    length = max(5, round(POSITIONS_PER_SEQUENCE_BATCH / batch_size * rng.uniform(0.5, 2)))
    if rng.random() < 0.3:
        data_layer = {"type": "data", "signal_conf": {"channels": rng.randint(1, 40), "length": length}}
        return [data_layer, {"type": "fc", "size": channels, "flatten": False}]
    token_conf = {"vocabulary": round(10 ** rng.uniform(1.3, 4.3)), "length": length}
    return [{"type": "data", "token_conf": token_conf}, {"type": "embedding", "size": channels}]


def build_residual_block(branch: list[Layer], block_index: int, norm_first: bool) -> list[Layer]:
    """Wrap `branch` in a pre-norm or post-norm residual connection, from sum<i> to sum<i + 1>."""
    layers = [dict(layer) for layer in branch]
    layers[-1]["name"] = f"branch{block_index}"
    layers.append({"type": "addto", "inputs": [f"sum{block_index}", f"branch{block_index}"]})
    if norm_first:
        layers.insert(0, {"type": "layer_norm"})
    else:
        layers.append({"type": "layer_norm"})
    layers[-1]["name"] = f"sum{block_index + 1}"
    return layers


def generate_transformer(rng: random.Random, batch_size: int) -> list[Layer]:
    """Return the layers of a transformer, without its output layer."""
    head_count = rng.choice([1, 2, 3, 4, 6, 8])
    causal = rng.random() < 0.5
    norm_first = rng.random() < 0.7
    channels = head_count * 4 * round(rng.uniform(40, 200) / head_count / 4)
    layers = [*generate_sequence_input(rng, batch_size, channels), {"name": "sum0", "type": "position"}]
    attention = [{"type": "attention", "heads": head_count, "causal": causal}]
    hidden_size = channels * rng.randint(2, 4)
    feed_forward = [
        {"type": "fc", "size": hidden_size, "flatten": False, "act": rng.choice(["gelu", "relu", "silu"])},
        {"type": "fc", "size": channels, "flatten": False},
    ]
    for depth in range(rng.randint(1, 3)):
        layers += build_residual_block(attention, 2 * depth, norm_first)
        layers += build_residual_block(feed_forward, 2 * depth + 1, norm_first)
    if not causal:
        layers.append({"type": "global_pool", "pool_type": "avg"})
    return layers


def generate_recurrent(rng: random.Random, batch_size: int) -> list[Layer]:
    """Return the layers of an LSTM or GRU network, without its output layer."""
    shared_options = {"type": rng.choice(["lstm", "gru"]), "bidirectional": rng.random() < 0.4}
    layers = generate_sequence_input(rng, batch_size, rng.randint(10, 130))
    for _ in range(rng.randint(1, 2)):
        layers.append(shared_options | {"size": rng.randint(20, 200)})
    layers[-1]["output"] = rng.choice(["all", "last"])
    return layers


GENERATORS = {
    "convolutional": generate_convolutional,
    "dense": generate_dense,
    "transformer": generate_transformer,
    "recurrent": generate_recurrent,
}
FEED_FORWARD_ARCHITECTURES = ["dense", "convolutional", "convolutional", "convolutional"] * 3
SEQUENCE_ARCHITECTURES = ["transformer", "recurrent"] * 4


def generate_config(rng: random.Random, architecture: str) -> dict[str, Any]:
    """Return a whole config for a key of `GENERATORS`."""
    is_sequence_model = architecture in SEQUENCE_ARCHITECTURES
    batch_size = round(2 ** rng.uniform(2, 7 if is_sequence_model else 9))
    layers = GENERATORS[architecture](rng, batch_size)
    output_layer: Layer = {"type": "fc", "flatten": False} if is_sequence_model else {"type": "fc"}
    output_layer["size"] = rng.randint(2, 40)
    return {
        "layers": [*layers, output_layer],
        "optimizer": {"lr": 0.001} | rng.choice([{"type": "adam"}, {"type": "sgd", "momentum": 0.9}]),
        "train": {"batch_size": batch_size},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seed", type=int)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--sequences", action="store_true", help="write transformers and recurrent networks")
    options = parser.parse_args()
    rng = random.Random(options.seed)
    options.output_directory.mkdir(parents=True, exist_ok=True)
    architectures = SEQUENCE_ARCHITECTURES if options.sequences else FEED_FORWARD_ARCHITECTURES
    for index, architecture in enumerate(architectures):
        config_path = options.output_directory / f"{architecture}_{index:02}.yaml"
        config_path.write_text(dump_yaml(generate_config(rng, architecture)))


if __name__ == "__main__":
    main()
