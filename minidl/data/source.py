"""`Source`: the `data` section of a config, which reads samples; and the registry of sources."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, cast

import numpy as np

from minidl.config import Fraction, NonNegativeInt, Options, Positive, Registry, Section
from minidl.data.augmentation import Augmentation
from minidl.data.encoder import Encoder
from minidl.data.manifest import Manifest, zip_manifests
from minidl.data.pipeline import Pipeline
from minidl.data.protocols import CanvasReader, TiledReader
from minidl.data.samples import Samples
from minidl.errors import UserError
from minidl.layers import TensorSpec
from minidl.tasks.base import is_one_class_task
from minidl.utils.names import format_names


class InMemoryData(NamedTuple):
    """Data that was passed from Python in place of a file."""

    data: Any
    """As the source's `adapt_in_memory` returned it."""
    weights: Any = None

    def get_weights(self, rows: np.ndarray | slice) -> np.ndarray | None:
        """Return the validated float64 sample weights of `rows`, or None if there are no weights."""
        if self.weights is None:
            return None
        weights = np.asarray(self.weights, np.float64)
        if weights.ndim != 1 or not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise UserError(
                "sample weights must be one number of 0 or more for each sample, and not all zero"
            )
        return weights[rows]


@dataclass
class InitOptions:
    """The arguments of `minidl init`, or of an estimator that has no config."""

    path: Path
    targets: list[str] = field(default_factory=list)
    task: str | None = None
    masks: Path | None = None
    pretrained: str | None = None
    """A model's name or directory, "none", or None for the modality's default."""
    in_memory: InMemoryData | None = None
    """The data, in place of `path`."""
    options: dict[str, Any] = field(default_factory=dict)
    """With `in_memory`, its source's options."""
    is_declared: bool = False
    """When a column is profiled: whether the user has declared that it has the modality in question."""
    is_only_input: bool = False
    """When a column or a directory of files is profiled: whether it is the only input."""
    output_count: int = 1
    """When a column or a directory of files is profiled: the total size of the network's outputs."""


class Source(Options):
    """Reads samples. Splitting, scaling, augmentation and batching are the same for every source.

    Training needs only `read`. `init` also needs `recognises`.
    """

    type: ClassVar[str]
    # Options that describe the training files, and so are dropped when other data is evaluated.
    file_specific_options: ClassVar[tuple[str, ...]] = ()

    # Read in place of `path`. It has no annotation, since it is not a config option.
    in_memory = cast("InMemoryData | None", None)

    task: Section | None = None
    """A type, or a mapping with `type` and options. By default it follows from the loss and the output."""
    validation: Fraction = 0.15
    """The fraction held out to select the best model, unless the data has a validation split."""
    test: Fraction = 0.0
    """The fraction held out for `eval` alone, unless the data has a test split."""
    split: Literal["random", "time"] | None = None
    """`time` holds out the latest samples, and is the default where targets are autocorrelated in time.
    `random` infers neither a time order nor subjects."""
    seed: NonNegativeInt | None = None
    """The seed of the split; by default, train.seed."""
    classes: list[str] | None = None
    """The class names, in the order of the outputs; by default, those in the data, sorted."""
    mean: list[float] | None = None
    """Subtracted from the raw values: one number, or one for each channel. By default, the training mean."""
    std: list[Positive] | None = None
    """The centered values are divided by this. By default, the training split's standard deviation."""
    reconstruct: bool = False
    """Make each input its own target, as an autoencoder needs."""
    augment: Augmentation | None = None
    """Data augmentation of training images: flip, turns, rotate, shift, crop, cutout, brightness and more."""

    def validate(self) -> None:
        if self.validation + self.test >= 1:
            raise ValueError(
                f"validation ({self.validation}) and test ({self.test}) leave nothing to train on; "
                "their sum must be under 1"
            )
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("classes lists a name twice")

    @property
    def is_one_class(self) -> bool:
        """Whether `task` learns from normal samples alone, so that the data needs no labels."""
        return is_one_class_task((self.task or Section()).get("type"))

    def create_encoders(self, ports: Mapping[str, TensorSpec]) -> dict[str, Encoder]:
        """Return unfitted encoders for any of the inputs `ports`. The other inputs get the default."""
        return {}

    def read(self, pipeline: Pipeline) -> Samples | dict[str, Samples]:
        """Return all the samples, or the splits that the data comes in, under "train", "val" and "test".

        `pipeline` has the network's `input_shape`, `output_shape` and `task`; for several inputs or outputs,
        it has `ports` and `tasks` by name. If it is not `is_fitted` it is a private copy, to which the source
        may add what only the data shows, such as a table's columns. A fitted pipeline is read-only.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a read method")

    @functools.cached_property
    def prediction_options(self) -> dict[str, Any]:
        """The option values that `read_new` passes to encoders, converted once for all calls."""
        return self.get_option_values()

    def read_new(self, given: Any, pipeline: Pipeline) -> Manifest:
        """Return the entries to predict. `given` goes to the encoder; for several inputs it is a dict."""
        options = self.prediction_options
        encoders = pipeline.encoders
        first_encoder = next(iter(encoders.values()))
        if len(encoders) == 1 and not (isinstance(given, Mapping) and first_encoder.name in given):
            can_stitch = any(task.can_stitch_tiles(first_encoder.shape) for task in pipeline.tasks.values())
            if can_stitch and isinstance(first_encoder, TiledReader):
                return first_encoder.read_new_tiled(given, options)
            if pipeline.first_task.can_draw_heat_map() and isinstance(first_encoder, CanvasReader):
                return first_encoder.read_new_with_canvases(given, options)
            return first_encoder.read_new(given, options)
        if not isinstance(given, Mapping) or not given.keys() >= encoders.keys():
            raise UserError(f"this model needs a dict with its inputs, {format_names(list(encoders))}")
        manifests = {name: encoder.read_new(given[name], options) for name, encoder in encoders.items()}
        return zip_manifests(manifests)

    def has_data(self) -> bool:
        """Return whether there is anything to read. A source that has a `path` needs it, or `in_memory`."""
        return self.in_memory is not None or getattr(self, "path", "") is not None

    def requires_download(self) -> bool:
        """Return whether `read` would use the network. `check` then does not call it."""
        return False

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        """Return the confidence that it reads this data: 0 for no, 1 for a last resort, 3 for certain."""
        return 0

    @classmethod
    def get_location_options(cls, init_options: InitOptions) -> dict[str, Any]:
        """Return the options that locate the data, and reject the arguments that this source does not use."""
        if init_options.targets or init_options.masks:
            argument = "--target" if init_options.targets else "--masks"
            raise UserError(f"{init_options.path} is read as {cls.type}, which has no use for {argument}")
        return {"path": str(init_options.path)}

    @classmethod
    def adapt_in_memory(
        cls, inputs: Any, targets: Any, is_requested: bool
    ) -> tuple[dict[str, Any], Any] | None:
        """Return the options and the `in_memory.data` with which to read these objects, or None if it cannot.

        `is_requested` is whether the config names this source.
        """
        return None


_BUILTIN_MODULES = {
    "arrays": "arrays",
    "boxes": "boxes.source",
    "cifar": "cifar",
    "cifar10": "downloads",
    "digit_strips": "digits",
    "digits": "digits",
    "fashion_mnist": "downloads",
    "folders": "images",
    "forecast": "forecast.source",
    "idx": "idx",
    "image_pairs": "image_pairs",
    "masks": "masks.source",
    "mnist": "downloads",
    "series": "series",
    "sounds": "audio",
    "table": "table.source",
    "text": "text",
    "texts": "text_directories",
}
SOURCES: Registry[Source] = Registry(
    "data source",
    builtin={name: f"minidl.data.sources.{module}" for name, module in _BUILTIN_MODULES.items()},
    replaceable=("boxes", "digit_strips", "forecast", "image_pairs", "texts"),
)
register_data_source = SOURCES.register


def detect_source_type(init_options: InitOptions) -> type[Source]:
    """Return the source class that recognizes `init_options.path` with the most confidence."""
    if not Path(init_options.path).exists():
        raise UserError(f"{init_options.path} does not exist")
    confidences = {name: SOURCES[name].recognises(init_options) for name in SOURCES.list_names()}
    if not any(confidences.values()):
        raise UserError(f"{init_options.path} is in no format that minidl reads; docs/data.md lists them")
    return SOURCES[max(confidences, key=confidences.__getitem__)]
