"""`Pipeline`: the preprocessing behind train, eval and predict. It is stored in the model file."""

from dataclasses import dataclass, field
from typing import Any, Self

from minidl.data.encoder import ENCODERS, Encoder, create_default_encoder
from minidl.layers import TensorSpec
from minidl.tasks import TASKS, Task
from minidl.utils.shapes import Shape


@dataclass
class Pipeline:
    """An encoder for each input of a network and a task for each output, by layer name."""

    ports: dict[str, TensorSpec]
    """The shape and type of each input, as the config declares it."""
    tasks: dict[str, Task]
    encoders: dict[str, Encoder] = field(default_factory=dict)
    padded_by: dict[str, str] = field(default_factory=dict)
    """For each output, the token input whose padding its targets share. It follows from the network."""
    is_fitted: bool = False
    fingerprint: str = ""
    """A hash of the data that it was fitted on, and of its split."""
    training_sketch: dict[str, Any] | None = None
    """Hashes of some training samples, from `create_training_sketch`."""

    @property
    def input_shape(self) -> Shape:
        """The shape of the first input."""
        return next(iter(self.ports.values())).shape

    @property
    def first_task(self) -> Task:
        return next(iter(self.tasks.values()))

    @property
    def output_shape(self) -> Shape:
        """The shape of the first output."""
        return self.first_task.shape

    @property
    def task(self) -> str:
        """The type of the first output's task."""
        return self.first_task.type

    @property
    def classes(self) -> list[str]:
        """The class names of the first output."""
        return list(self.first_task.get_option_values().get("classes", []))

    def add_default_encoders(self) -> Self:
        """Give each input that has no encoder the default, in input order, and return `self`."""
        self.encoders = {
            name: self.encoders.get(name) or create_default_encoder(name, spec)
            for name, spec in self.ports.items()
        }
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON data that a model file stores."""
        return {
            "task": self.task,
            "classes": self.classes,
            "inputs": [
                {"type": encoder.type, **encoder.get_option_values()} for encoder in self.encoders.values()
            ],
            "outputs": [{"type": task.type, **task.get_option_values()} for task in self.tasks.values()],
            "is_fitted": self.is_fitted,
            "fingerprint": self.fingerprint,
            "training_sketch": self.training_sketch,
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """The inverse of `to_dict`. The keys that format 3 added are optional."""
        encoders = {encoder.name: encoder for encoder in map(ENCODERS.create, values["inputs"])}
        return cls(
            ports={name: encoder.tensor_spec for name, encoder in encoders.items()},
            tasks={task.name: task for task in map(TASKS.create, values["outputs"])},
            encoders=encoders,
            is_fitted=bool(values.get("is_fitted", values["fingerprint"])),
            fingerprint=str(values["fingerprint"]),
            training_sketch=values.get("training_sketch"),
        )
