"""The supported forms of option declarations."""

import enum
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
import pydantic
import pytest

from minidl.config import Config, Count, FilePath, Options, Pair, TrainOptions
from minidl.config.annotations import create_core_schema
from minidl.data import ENCODERS, SOURCES
from minidl.errors import ConfigError
from minidl.layers import LAYERS
from minidl.tasks import TASKS
from minidl.training.losses import LOSSES
from minidl.training.optimizers import OPTIMIZERS


class Color(enum.Enum):
    RED = "red"


class Inner(Options):
    depth: Count = 1


class BuiltinTypes(Options):
    size: Pair
    rate: float = 1.0
    on: bool = False
    label: str = ""
    counts: list[int] = []
    mode: Literal["a", "b"] | None = None
    inner: Inner | None = None


class Base(BuiltinTypes):
    bounded: Annotated[int, pydantic.Field(lt=5)] = 0
    color: Color = Color.RED
    file: Path | None = None
    table: np.ndarray | None = None
    shared: ClassVar[int] = 3
    _hidden: int = 4


class Child(Base):
    rate = 0.5


def test_values_are_converted_to_their_declared_types():
    options = Child(size=[2, 3], label=7, inner={"depth": 2}, color="red", file="a", bounded=4)
    assert (options.size, options.rate, options.label, options.inner.depth) == ((2, 3), 0.5, "7", 2)
    assert (options.color, options.file) == (Color.RED, Path("a"))
    assert options.counts is not Child(size=1).counts and isinstance(Child(size=1, rate=2).rate, float)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("size", value) for value in (True, "3", 2.5, 0, [1, 2, 3])),
        *(("rate", value) for value in (True, "0.1", float("inf"))),
        ("on", "no"),
        ("on", 1),
        ("counts", [True]),
        ("mode", "c"),
        ("inner", {"depth": 0}),
        ("bounded", 5),
        ("shared", 1),
        ("_hidden", 1),
    ],
)
@pytest.mark.parametrize("options_class", [BuiltinTypes, Child])
def test_invalid_value_gives_one_error_that_names_its_option(options_class, name, value):
    with pytest.raises(ConfigError, match=name) as error_info:
        options_class(**{"size": 1, name: value})
    assert len(error_info.value.messages) == 1


def test_strings_may_have_surrogate_escapes():
    class Files(Options):
        path: FilePath
        names: list[str | float] = []

    options = Files(path="/caf\udce9", names=["caf\udce9", "1", 2.5])
    assert (options.path, options.names) == ("/caf\udce9", ["caf\udce9", "1", 2.5])


def test_builtin_annotations_have_the_core_schemas_that_pydantic_generates():
    classes = [Config, TrainOptions]
    for registry in (LAYERS, SOURCES, ENCODERS, TASKS, LOSSES, OPTIMIZERS):
        classes += [cls for cls in registry.iterate_classes() if cls.__module__.startswith("minidl.")]
    annotations = {field.annotation for cls in classes for field in cls.get_fields().values()}
    assert len(annotations) > 50
    for annotation in annotations:
        assert create_core_schema(annotation) == pydantic.TypeAdapter(annotation).core_schema, annotation
