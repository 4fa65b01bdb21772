"""Errors name minidl's counterpart of a name from another framework."""

import re
from pathlib import Path

import pytest

import minidl
from minidl.config import TrainOptions
from minidl.config.counterparts import COUNTERPARTS
from minidl.config.messages import suggest_keyword, suggest_name
from minidl.layers import LAYERS
from minidl.training.losses import LOSSES
from minidl.training.optimizers import OPTIMIZERS

DOCS_PAGE = Path(__file__).parents[2] / "docs/other_frameworks.md"
REGISTRIES = {"Layers": LAYERS, "Losses": LOSSES, "Optimizers": OPTIMIZERS}


def get_errors(layer=None, **sections):
    layers = [{"type": "data", "image_conf": {"channels": 1, "img_size": 8}}, layer or {"type": "relu"}]
    with pytest.raises(minidl.ConfigError) as error_info:
        minidl.build({"layers": [*layers, {"type": "fc", "size": 2}], **sections})
    return error_info.value.messages


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"layer": {"type": "flatten"}}, "fc"),
        ({"layer": {"type": "dense"}}, "fc"),
        ({"layer": {"type": "exconv"}}, "conv"),
        ({"layer": {"type": "nn.MaxPool1d"}}, "pool"),
        ({"layer": {"type": "inner_product"}}, "fc"),
        ({"layer": {"type": "activation"}}, "relu"),
        ({"layer": {"type": "fc", "size": 2, "activation": "relu"}}, "act"),
        ({"layer": {"type": "fc", "size": 2, "act": "swish"}}, "silu"),
        ({"layer": {"type": "fc", "units": 2}}, "size"),
        ({"layer": {"type": "conv", "num_filters": 2, "kernel_size": 3}}, "filter_size"),
        ({"layer": {"type": "pool", "kernel_size": 2}}, "size"),
        ({"loss": "categorical_crossentropy"}, "cross_entropy"),
        ({"loss": "BCEWithLogitsLoss"}, "binary_cross_entropy"),
        ({"optimizer": {"type": "adam", "learning_rate": 0.1}}, "lr"),
    ],
)
def test_error_suggests_the_counterpart(config, expected):
    (message,) = get_errors(**config)
    assert f"did you mean {expected!r}" in message


@pytest.mark.parametrize("category", REGISTRIES)
def test_every_foreign_type_resolves_to_its_own_row(category):
    for entry in COUNTERPARTS[category]:
        for name in entry.foreign_names:
            assert f"did you mean {entry.name!r}" in suggest_keyword(name, REGISTRIES[category].list_names())


def test_every_option_in_the_table_exists():
    option_names = set(TrainOptions.get_fields())
    for registry in REGISTRIES.values():
        for name in registry.list_names():
            option_names.update(registry[name].get_fields())
    assert {entry.name for entry in COUNTERPARTS["Options"]} <= option_names


def test_user_defined_names_are_not_translated():
    assert suggest_name("units", ["size", "unit"]) == "did you mean 'unit'?"


def test_docs_page_shows_the_same_table():
    expected = []
    for entries in COUNTERPARTS.values():
        for entry in entries:
            cells = [", ".join(f"`{name}`" for name in names.split()) for names in entry[:5]]
            expected.append(f"| {' | '.join([*cells, entry.note])} |")
    assert re.findall(r"^\| `.*", DOCS_PAGE.read_text(), re.MULTILINE) == expected
