"""The top-level sections of a config."""

from typing import Annotated, Any, Literal, Self

from minidl.config.annotations import (
    Count,
    Fraction,
    Limits,
    NonNegative,
    NonNegativeInt,
    Positive,
    Precision,
)
from minidl.config.messages import format_value
from minidl.config.options import Options
from minidl.config.section import Section


class TrainOptions(Options):
    """The options of the training loop."""

    batch_size: Count = 32
    """The number of samples in each batch. Under MPI, it is the total over all ranks."""
    accumulate: Count = 1
    """Gradient accumulation: the number of batches whose gradients are averaged for each step."""
    epochs: Count = 10
    """The number of passes over the training data."""
    max_steps: Count | None = None
    """End the run, and its schedule, after this many steps, unless `epochs` end first."""
    max_seconds: Positive | None = None
    """End the run, and its schedule, after this much training time, unless `epochs` end first."""
    seed: NonNegativeInt = 0
    """The random seed for weight initialization, splits, shuffling, augmentation and dropout."""
    schedule: Section | None = None
    """The learning rate schedule: constant, step, cosine, one_cycle, plateau, or a mapping with options."""
    metrics: list[str] = []
    """Metrics to compute in addition to the task's defaults."""
    best: str = "loss"
    """The validation metric that selects the best model: loss, or a metric such as accuracy."""
    best_from: Fraction = 0.0
    """The fraction of the steps after which `best` selects the model. Until then, the latest is the best."""
    patience: Count | None = None
    """Early stopping: the number of epochs without an improvement in `best` after which training ends."""
    folds: Annotated[int, Limits(ge=1, le=20)] = 1
    """The number of cross-validation folds. One model is trained for each, and their ensemble predicts."""
    kernel_ridge: NonNegativeInt = 0
    """After training with `folds`, blend in a linear model and a kernel ridge regression on up to this many
    samples. The model stores those samples, if they lower the out-of-fold loss."""
    refit: bool = True
    """After a split by time or of few groups, train the final model on the training and validation rows."""
    mirrored: bool = False
    """Test-time augmentation: average the predictions for each image and its horizontal flip."""
    calibrate: bool | None = None
    """Whether to calibrate class probabilities on the validation data (default: if the loss biases them)."""
    threads: Annotated[int, Limits(ge=1, le=1024)] | None = None
    """The number of threads for the kernels (default: the cores that the process may use)."""
    device: str = "cpu"
    """The compute device. Only cpu is available."""
    tensorboard: bool = False
    """Whether to also write TensorBoard event files."""

    def validate(self) -> None:
        if self.device != "cpu":
            raise ValueError(
                f"device {format_value(self.device)} is not available: minidl has CPU kernels only; use cpu"
            )


class MonitorOptions(Options):
    """Which layers' weights, activations and gradients to record as histograms."""

    layers: list[str] | Literal["all"] = "all"
    """The layers to record. A block's name selects all of its layers."""
    every: Count = 1000
    """The number of steps between records, also for `histogram` layers."""


class OutputOptions(Options):
    """One output of a network."""

    loss: Section | None = None
    """The loss of this output (default: its task's default loss, or else the config's)."""
    weight: NonNegative = 1.0
    """The weight of its loss in the total loss."""
    task: Section | None = None
    """A task type, or a mapping with `type` and options (default: inferred from the loss and the shape)."""

    @classmethod
    def from_value(cls, value: Any) -> Self:
        """Return an instance for a mapping, or the defaults for null."""
        return super().from_value({} if value is None else value)


class Config(Options):
    """A network and how to train it."""

    layers: list[Section] = []
    """The layers in order. The last one is the output, unless `outputs` names others."""
    blocks: dict[str, Section] = {}
    """Reusable lists of layers, by name."""
    layer_groups: dict[str, list[str]] = {}
    """Names for lists of layers, for `--layer`, `monitor.layers` and `outputs`. Blocks fill it in."""
    loss: Section = Section({"type": "cross_entropy"})
    """The loss function that training minimizes."""
    outputs: dict[str, OutputOptions] = {}
    """The output layers, each with its loss. Training minimizes the weighted sum of the losses."""
    optimizer: Section = Section({"type": "adam"})
    """The optimizer."""
    train: TrainOptions = TrainOptions()
    """The options of the training loop."""
    data: Section | None = None
    """The data source."""
    monitor: MonitorOptions | None = None
    """The histograms to record during training."""
    pretrained: Section | None = None
    """Pretrained weights to start from."""
    precision: Precision | None = None
    """The default `precision` of all layers. As an override, it also replaces the layers' own."""

    def __init__(self, /, **options: Any) -> None:
        super().__init__(**options)
        self.source = Section()  # the file's top-level mapping, for the locations in later error messages
        self.name = "run"  # the file's stem

    @property
    def directory(self) -> str:
        """The directory that the config's relative paths start from."""
        return self.source.origin.directory

    def to_dict(self) -> dict[str, Any]:
        """Return the config as plain data, with blocks expanded and every layer named."""
        return {key: value for key, value in self.get_option_values().items() if value and key != "blocks"}
