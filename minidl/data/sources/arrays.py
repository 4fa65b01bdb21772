"""The `arrays` source: an .npz file, a directory of .npy files, or an .npy file and its targets."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minidl.config import FilePath, Section
from minidl.data.encoder import Encoder
from minidl.data.encoders.signals import Lengths, SignalsEncoder
from minidl.data.manifest import Manifest, get_paths, zip_manifests
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import InitOptions, register_data_source
from minidl.data.sources.array_axes import Channels, Form
from minidl.data.sources.array_source import ArraySource
from minidl.errors import UserError
from minidl.formats.directories import list_directory, parse_split_name
from minidl.formats.numpy_files import SUFFIXES, find_array, list_arrays, load_array
from minidl.layers import TensorSpec
from minidl.tasks.targets import NO_LABEL
from minidl.utils.names import format_names


@register_data_source("arrays")
class NumpySource(ArraySource):
    """Rows, signals, images or volumes, with the channels last. x_train, x_val and x_test are splits."""

    file_specific_options = ("group",)

    path: FilePath | None = None
    """An .npz file, a directory of .npy files, or the .npy file of the inputs. Data from Python has none."""
    inputs: str | dict[str, str] | None = None
    """The inputs' array, if it is not x, inputs or the like. Several are named as their layers, or mapped."""
    target: str | dict[str, str] | None = None
    """Likewise the targets' array, if it is not y, labels or the like. It may be the path of an .npy file."""
    group: str | None = None
    """The name of an array whose equal values keep samples in one split, if it is not groups or subjects."""
    form: Form | None = None
    """Tells `init` whether the samples are rows, signals, images or volumes (default: inferred)."""
    channels: Channels | None = None
    """Whether a sample's channels are its first axis or its last, where its shape does not show it."""
    lengths: Lengths | None = None
    """Takes signals of different lengths: padded, stretched, or both, which doubles the channels."""

    @property
    def _location(self) -> str:
        return "the data" if self.in_memory else str(self.path)

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        path = init_options.path
        if path.is_dir():
            return 2 if any(file.suffix.lower() == ".npy" for file in list_directory(path)) else 0
        return 3 if path.suffix.lower() in SUFFIXES else 0

    @classmethod
    def get_location_options(cls, init_options: InitOptions) -> dict[str, Any]:
        options = super().get_location_options(InitOptions(init_options.path, masks=init_options.masks))
        names = [_resolve_target(target, init_options.path) for target in init_options.targets]
        if len(names) == 1:
            options["target"] = names[0]
        elif names:
            options["target"] = {Path(name).stem: name for name in names}
        return options

    @classmethod
    def adapt_in_memory(
        cls, inputs: Any, targets: Any, is_requested: bool
    ) -> tuple[dict[str, Any], Any] | None:
        if targets is None or hasattr(inputs, "columns"):
            return None
        options = {}
        arrays = {}
        for option_name, default_name, value in (("inputs", "x", inputs), ("target", "y", targets)):
            named_values = value if isinstance(value, Mapping) else {default_name: value}
            names = list(named_values)
            options[option_name] = {name: name for name in names} if len(names) > 1 else names[0]
            for name in names:
                array = np.asarray(named_values[name])
                arrays[name] = array.astype(str) if array.dtype == object else array
        return options, arrays

    def get_layer_names(self) -> tuple[list[str], list[str]]:
        input_names = list(self.inputs) if isinstance(self.inputs, dict) else []
        output_names = list(self.target) if isinstance(self.target, dict) else []
        return input_names, output_names

    def create_encoders(self, ports: Mapping[str, TensorSpec]) -> dict[str, Encoder]:
        if not self.lengths and self.channels != "first":
            return {}
        options = {"lengths": self.lengths, "channels_first": self.channels == "first"}
        return {
            name: SignalsEncoder.from_section(Section({"name": name, "shape": spec.shape, **options}), "data")
            for name, spec in ports.items()
            if len(spec.shape) == 2
        }

    def read_ports(self, inputs: Collection[str], outputs: Collection[str]) -> dict[str, Samples]:
        path = Path(self.path or "")
        requested_names = _map_array_names(self.inputs, inputs)
        arrays = self.in_memory.data if self.in_memory else list_arrays(path)
        names_by_split: dict[str | None, list[str]] = {}
        for name in arrays:
            names_by_split.setdefault(parse_split_name(name), []).append(name)
        if (
            path.suffix.lower() == ".npy" and path.is_file()
        ):  # this file alone, whichever split its name gives
            names_by_split = {None: names_by_split.get(parse_split_name(path.stem), [])}
            requested_names[next(iter(requested_names))] = path.stem

        inputs_by_split = {}
        for split_name, names in names_by_split.items():
            input_arrays = {
                layer: find_array(names, "inputs", name) for layer, name in requested_names.items()
            }
            if all(input_arrays.values()):
                inputs_by_split[split_name] = input_arrays
        if "train" in inputs_by_split:  # an x beside x_train holds the test rows too
            inputs_by_split.pop(None, None)
        if not inputs_by_split:
            raise UserError(
                f"{self._location} has the arrays {format_names(list(arrays))}; name the inputs with "
                "data.inputs"
            )
        splits = {}
        for split_name, input_arrays in inputs_by_split.items():
            split_arrays = {name: arrays[name] for name in names_by_split[split_name]}
            splits[split_name or "train"] = self._read_split(split_arrays, input_arrays, outputs)
        return splits

    def _read_split(
        self, arrays: dict[str, Any], input_arrays: dict[str, Any], outputs: Collection[str]
    ) -> Samples:
        """Return one split, given its `arrays` or their paths, and the array name of each input."""
        first_name = next(iter(input_arrays.values()))
        other_names = [name for name in arrays if name not in input_arrays.values()]
        target_arrays = {}
        for output_name, name in _map_array_names(self.target, outputs).items():
            target_path = Path(self.path or "").parent / (name or "")
            if name and target_path.suffix.lower() == ".npy" and target_path.exists():
                arrays[name] = target_path
            else:
                name = first_name if self.reconstruct else find_array(other_names, "target", name)
            if name is None and self.is_one_class and not self.target:
                name = "labels"
                arrays[name] = np.full(len(np.atleast_1d(load_array(arrays[first_name]))), NO_LABEL)
            if name is None:
                raise UserError(
                    f"{self._location}: found no targets for {output_name!r} among "
                    f"{format_names(other_names) or 'no other arrays'}; name them with data.target"
                )
            target_arrays[output_name] = name
        group_name = find_array(
            [name for name in other_names if name not in target_arrays.values()], "group", self.group
        )
        if self.group and group_name is None and parse_split_name(first_name) in (None, "train"):
            raise UserError(f"{self._location} has no array {self.group!r} to group by")

        loaded: dict[str, np.ndarray] = {}
        for name in filter(None, (*input_arrays.values(), *target_arrays.values(), group_name)):
            array = loaded[name] = load_array(arrays[name])
            if not array.size or not array.ndim or len(array) != len(loaded[first_name]):
                shapes = " and ".join(f"{key} is {value.shape}" for key, value in loaded.items())
                raise UserError(f"{self._location}: arrays need one entry for each sample, but {shapes}")
        inputs = {layer: loaded[name] for layer, name in input_arrays.items()}
        return Samples(
            inputs if len(inputs) > 1 else loaded[first_name],
            {layer: loaded[name] for layer, name in target_arrays.items()},
            lambda row: f"{first_name}[{row}]",
            groups=loaded[group_name].reshape(len(loaded[group_name]), -1)[:, 0] if group_name else None,
            weights=self.in_memory.get_weights(slice(None)) if self.in_memory else None,
        )

    def read_new(self, given: Any, pipeline: Pipeline) -> Manifest:
        if len(pipeline.encoders) == 1 or not get_paths(given):
            return super().read_new(given, pipeline)
        options = {"inputs": _map_array_names(self.inputs, pipeline.ports)}
        return zip_manifests(
            {name: encoder.read_new(given, options) for name, encoder in pipeline.encoders.items()}
        )


def _map_array_names(
    option: str | Mapping[str, str] | None, layer_names: Collection[str]
) -> dict[str, str | None]:
    """Return the array name that `option` requests for each layer, or None for the conventional one."""
    if not isinstance(option, Mapping):
        return {name: option if len(layer_names) == 1 else name for name in layer_names}
    unknown_names = [name for name in option if name not in layer_names]
    if unknown_names:
        raise UserError(
            f"data: the network has no input or output {format_names(unknown_names)}, "
            f"only {format_names(list(layer_names))}"
        )
    return {name: option.get(name, name) for name in layer_names}


def _resolve_target(target: str, inputs_path: Path) -> str:
    """Return a `--target` argument as an array name, or if it lies elsewhere as an absolute path."""
    if not target.lower().endswith(".npy"):
        return target
    directory = inputs_path if inputs_path.is_dir() else inputs_path.parent
    path = Path(target) if Path(target).exists() else directory / target
    if not path.exists():
        raise UserError(f"{target} does not exist")
    is_same_split = inputs_path.suffix.lower() == ".npy" and parse_split_name(path.stem) == parse_split_name(
        inputs_path.stem
    )
    if (is_same_split or inputs_path.is_dir()) and path.parent.samefile(directory):
        return path.stem
    return os.path.abspath(path)
