"""minidl's counterparts of the names that Keras, PyTorch, Caffe and Paddle use, for error messages.

docs/other_frameworks.md shows the same table.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple


class Counterpart(NamedTuple):
    """A minidl `name`, and each framework's names for it, separated by spaces."""

    name: str
    keras: str
    pytorch: str
    caffe: str
    paddle: str
    note: str = ""
    """What else is needed for the same behavior."""

    @property
    def foreign_names(self) -> list[str]:
        return f"{self.keras} {self.pytorch} {self.caffe} {self.paddle}".split()


# Paddle's names are those of its original config format, which minidl's own names follow, and of paddle.nn.
COUNTERPARTS = {
    "Layers": [
        Counterpart("data", "Input InputLayer", "", "Input Data", "data"),
        Counterpart("fc", "Dense", "Linear", "InnerProduct", "fc"),
        Counterpart("fc", "Flatten", "Flatten", "Flatten", "", "it flattens its input, so omit this layer"),
        Counterpart("conv", "Conv1D Conv2D", "Conv1d Conv2d", "Convolution", "exconv cudnn_conv img_conv"),
        Counterpart("conv", "DepthwiseConv2D", "", "", "", "with `groups` equal to the input's channels"),
        Counterpart("conv_transpose", "Conv2DTranspose", "ConvTranspose2d", "Deconvolution", "exconvt"),
        Counterpart("pool", "MaxPooling2D", "MaxPool2d", "Pooling", "pool img_pool"),
        Counterpart("pool", "AveragePooling2D", "AvgPool2d", "", "", "with `pool_type: avg`"),
        Counterpart("global_pool", "GlobalAveragePooling2D", "AdaptiveAvgPool2d", "", ""),
        Counterpart(
            "global_pool", "GlobalMaxPooling2D", "AdaptiveMaxPool2d", "", "", "with `pool_type: max`"
        ),
        Counterpart("batch_norm", "BatchNormalization", "BatchNorm2d", "BatchNorm", "cudnn_batch_norm"),
        Counterpart("layer_norm", "LayerNormalization", "LayerNorm", "", ""),
        Counterpart("lrn", "", "LocalResponseNorm", "LRN", "norm img_cmrnorm", "see `convention`"),
        Counterpart(
            "bilinear_interp", "UpSampling2D Resizing", "Upsample interpolate", "", "bilinear_interp"
        ),
        Counterpart("relu", "Activation", "", "", "", "each function is a layer type, and a value of `act`"),
        Counterpart("leaky_relu", "LeakyReLU", "LeakyReLU", "", ""),
        Counterpart("silu", "swish", "SiLU", "Swish", "swish"),
        Counterpart("addto", "Add", "add", "Eltwise", "addto elementwise_add"),
        Counterpart("multiply", "Multiply", "mul", "", "elementwise_mul"),
        Counterpart("concat", "Concatenate", "cat", "Concat", "concat"),
        Counterpart("pad", "ZeroPadding2D", "ZeroPad2d", "", "pad"),
        Counterpart("crop", "Cropping2D CenterCrop", "CenterCrop", "Crop", "crop"),
        Counterpart("reshape", "Reshape", "Unflatten view", "Reshape", "resize"),
        Counterpart("embedding", "Embedding", "Embedding", "Embed", "embedding"),
        Counterpart(
            "attention",
            "MultiHeadAttention",
            "MultiheadAttention",
            "",
            "",
            "a second input gives the keys and values",
        ),
        Counterpart("lstm", "LSTM", "LSTM", "LSTM", "lstmemory"),
        Counterpart("lstm", "Bidirectional", "", "", "bidirectional_lstm", "with `bidirectional: true`"),
        Counterpart("gru", "GRU", "GRU", "", "grumemory gated_recurrent"),
    ],
    "Losses": [
        Counterpart(
            "cross_entropy",
            "categorical_crossentropy sparse_categorical_crossentropy",
            "CrossEntropyLoss NLLLoss",
            "SoftmaxWithLoss",
            "multi-class-cross-entropy classification_cost",
            "it includes the softmax",
        ),
        Counterpart(
            "binary_cross_entropy",
            "binary_crossentropy",
            "BCEWithLogitsLoss BCELoss",
            "SigmoidCrossEntropyLoss",
            "multi_binary_label_cross_entropy",
            "it includes the sigmoid",
        ),
        Counterpart("mse", "mean_squared_error", "MSELoss", "EuclideanLoss", "square_error"),
        Counterpart("mae", "mean_absolute_error", "L1Loss", "", ""),
        Counterpart("huber", "huber", "HuberLoss SmoothL1Loss", "", "huber_regression smooth_l1"),
        Counterpart("poisson", "poisson", "PoissonNLLLoss", "", ""),
    ],
    "Optimizers": [
        Counterpart("sgd", "SGD", "SGD", "SGD", "Momentum"),
        Counterpart("sgd", "", "", "Nesterov", "", "with `momentum` and `nesterov: true`"),
        Counterpart("adam", "Adam", "Adam", "Adam", "Adam"),
        Counterpart("adamw", "AdamW", "AdamW", "", "AdamW"),
        Counterpart("rmsprop", "RMSprop", "RMSprop", "RMSProp", "RMSProp"),
    ],
    "Options": [
        Counterpart("inputs", "", "", "bottom", "input"),
        Counterpart("act", "activation", "", "", "act active_type"),
        Counterpart(
            "size", "units output_dim", "out_features hidden_size embedding_dim", "num_output", "size"
        ),
        Counterpart("num_filters", "filters", "out_channels", "num_output", "num_filters"),
        Counterpart("filter_size", "kernel_size", "kernel_size", "kernel_size", "filter_size", "in `conv`"),
        Counterpart("size", "pool_size", "kernel_size", "local_size", "pool_size", "the window size"),
        Counterpart("pool_type", "", "", "pool", "pool_type"),
        Counterpart("stride", "strides", "stride", "stride", "stride"),
        Counterpart("padding", "padding", "padding", "pad", "padding"),
        Counterpart("dilation", "dilation_rate", "dilation", "dilation", "dilation"),
        Counterpart("groups", "groups", "groups", "group", "groups"),
        Counterpart("bias", "use_bias", "bias", "bias_term", "bias_attr"),
        Counterpart("rate", "rate", "p", "dropout_ratio", "dropout_rate drop_rate"),
        Counterpart("slope", "negative_slope", "negative_slope", "negative_slope", ""),
        Counterpart("heads", "num_heads", "num_heads", "", ""),
        Counterpart("output", "return_sequences", "", "", "", "`all` or `last`"),
        Counterpart("eps", "epsilon", "eps", "eps", "epsilon"),
        Counterpart("frozen", "trainable", "requires_grad", "", "", "with the opposite value"),
        Counterpart("lr_scale", "", "", "lr_mult", ""),
        Counterpart("lr", "learning_rate", "lr", "base_lr", "learning_rate", "in `optimizer`"),
        Counterpart("betas", "beta_1 beta_2", "betas", "momentum2", "beta1 beta2", "a pair"),
        Counterpart("alpha", "rho", "alpha", "rms_decay", "rho", "in `rmsprop`"),
        Counterpart("clip_norm", "global_clipnorm", "clip_grad_norm_", "clip_gradients", ""),
        Counterpart("clip_value", "clipvalue", "clip_grad_value_", "", "gradient_clipping_threshold"),
        Counterpart("class_weights", "class_weight", "weight", "", ""),
        Counterpart("positive_weight", "", "pos_weight", "", ""),
        Counterpart("ignore_label", "ignore_class", "ignore_index", "ignore_label", ""),
        Counterpart("epochs", "epochs", "", "", "num_passes"),
        Counterpart("schedule", "", "lr_scheduler", "lr_policy", "learning_rate_schedule"),
    ],
}


def _normalize_name(name: str) -> str:
    """Return `name` in lower case, without a module path, separators, a rank such as 2d, or a suffix."""
    name = re.sub(r"[-_ ]|[123]d", "", name.rpartition(".")[2].lower())
    return name.removesuffix("layer").removesuffix("loss")


def find_counterpart(foreign_name: Any, choices: Iterable[str]) -> Counterpart | None:
    """Return the entry for another framework's `foreign_name` whose minidl name is in `choices`, if any."""
    normalized_name = _normalize_name(str(foreign_name))
    choices = set(choices)
    for entries in COUNTERPARTS.values():
        for entry in entries:
            if entry.name in choices and normalized_name in map(_normalize_name, entry.foreign_names):
                return entry
    return None
