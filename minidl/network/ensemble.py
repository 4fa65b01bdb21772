"""Cross-validation ensembles: one copy of a network for each fold, merged into one graph.

The first member keeps the config's layer names, except that its output layers are named `fold1.NAME`. The
layers of member N are named `fold{N}.NAME`. Each output `NAME` is an `average` layer over the members. These
names are the tensor names in model files, and no other module depends on their form.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from minidl.config import Section

_MEMBER_PREFIX = re.compile(r"^fold\d+\.")


def _add_member_prefix(name: str, member_index: int) -> str:
    return f"fold{member_index + 1}.{name}"


@dataclass(frozen=True)
class Ensemble:
    """The members of a model, as `graph.ensemble`. A model without folds is an ensemble of one member."""

    member_count: int = 1

    def get_member_names(self, output_name: str) -> list[str]:
        """Return the name of each member's version of the output `output_name`, in fold order."""
        if self.member_count == 1:
            return [output_name]
        return [_add_member_prefix(output_name, index) for index in range(self.member_count)]

    def get_config_name(self, name: str) -> str:
        """Return the name that a member's layer or tensor has in the config."""
        if self.member_count == 1:
            return name
        return _MEMBER_PREFIX.sub("", name)

    def select_out_of_fold(
        self, member_outputs: Mapping[str, np.ndarray], output_name: str, sample_folds: np.ndarray
    ) -> np.ndarray:
        """Return each sample's output (N, ...) from the member that was not trained on it.

        `member_outputs` maps member names to arrays (N, ...). `sample_folds` (N,) holds fold indices.
        """
        stacked = np.stack([member_outputs[name] for name in self.get_member_names(output_name)])
        return stacked[sample_folds, np.arange(len(sample_folds))]

    @staticmethod
    def promote_first_member[Tensor](tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a model file's `tensors` with the first member's under their config names.

        The result initializes a single network. Other members' tensors keep their names.
        """
        prefix = _add_member_prefix("", 0)
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    def replicate_layers(
        self, layers: Sequence[Section], output_layers: Mapping[str, str], shared_names: Collection[str]
    ) -> list[Section]:
        """Return the layers of all members, followed by one `average` layer for each output.

        Each of `layers` must list its `inputs`. `output_layers` maps each output's name to the name of its
        layer. The layers in `shared_names`, such as the inputs and a frozen backbone, appear only once.
        """
        member_layers = [layer for layer in layers if layer["name"] not in shared_names]
        ensemble_layers = []
        for member_index in range(self.member_count):
            new_names = {}
            if member_index > 0:
                for layer in member_layers:
                    new_names[layer["name"]] = _add_member_prefix(layer["name"], member_index)
            for output_name, layer_name in output_layers.items():
                new_names[layer_name] = _add_member_prefix(output_name, member_index)
            for layer in member_layers if member_index > 0 else layers:
                ensemble_layers.append(_rename_layer(layer, new_names))
        for name in output_layers:
            inputs = self.get_member_names(name)
            ensemble_layers.append(Section({"name": name, "type": "average", "inputs": inputs}))
        return ensemble_layers


def _rename_layer(layer: Section, new_names: Mapping[str, str]) -> Section:
    """Return a copy of `layer` with `new_names` applied to its own name and to the layers that it names."""
    renamed = Section(layer)
    renamed["inputs"] = [new_names.get(name, name) for name in layer["inputs"]]
    for option, value in layer.items():
        # By convention, an option such as `size_of` or `weights_of` names a layer.
        if (option == "name" or option.endswith("_of")) and isinstance(value, str):
            renamed[option] = new_names.get(value, value)
    return renamed
