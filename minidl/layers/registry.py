"""The registry of layer types. A built-in layer's module is imported when a config first names it."""

from minidl.config import Registry
from minidl.layers.base import Layer

# The layer types that each module in this package registers.
BUILTIN_LAYER_TYPES = {
    "activations": ["relu", "relu6", "leaky_relu", "sigmoid", "tanh", "gelu", "silu", "prelu", "softmax"],
    "attention": ["attention"],
    "batch_norm": ["batch_norm"],
    "bilinear": ["bilinear_interp"],
    "constant": ["constant"],
    "conv": ["conv", "conv_transpose"],
    "crop": ["pad", "crop", "slice"],
    "data": ["data"],
    "dropout": ["dropout"],
    "embedding": ["embedding", "position", "class_token"],
    "expression": ["expression"],
    "fc": ["fc"],
    "histogram": ["histogram"],
    "layer_norm": ["layer_norm"],
    "lrn": ["lrn"],
    "maxout": ["maxout"],
    "merge": ["addto", "average", "concat", "multiply"],
    "neighbors": ["nearest_neighbors"],
    "ngrams": ["ngram_bag", "truncate"],
    "norms": ["group_norm", "rms_norm", "l2_normalize"],
    "permutations": ["transpose", "pixel_shuffle"],
    "pool": ["pool", "global_pool"],
    "random_filters": ["random_filters"],
    "recurrent": ["lstm", "gru"],
    "reshape": ["reshape", "frame"],
    "scale": ["scale"],
    "spp": ["spp"],
    "stochastic": ["drop_path", "gaussian_sample"],
    "traced_activations": ["hard_swish", "hard_sigmoid", "elu", "softplus", "mish"],
}


def _map_types_to_modules() -> dict[str, str]:
    """Return the full name of the module that registers each built-in layer type."""
    modules: dict[str, str] = {}
    for module, layer_types in BUILTIN_LAYER_TYPES.items():
        modules |= dict.fromkeys(layer_types, f"minidl.layers.{module}")
    return modules


def _list_replaceable_types() -> list[str]:
    """Return the built-in types that a plugin may replace, since older plugins have such names."""
    modules = (
        "expression",
        "neighbors",
        "ngrams",
        "norms",
        "permutations",
        "stochastic",
        "traced_activations",
    )
    return [layer_type for module in modules for layer_type in BUILTIN_LAYER_TYPES[module]]


LAYERS: Registry[Layer] = Registry("layer", _map_types_to_modules(), _list_replaceable_types())
register_layer = LAYERS.register
