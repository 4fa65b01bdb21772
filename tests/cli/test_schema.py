from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

import minidl
from minidl.cli.schema import create_config_schema
from minidl.config.loading import list_shipped_configs
from minidl.config.section import Origin
from minidl.config.yaml_text import parse_yaml

BENCHMARKS = sorted((Path(__file__).parents[2] / "benchmarks").glob("*/*.yaml"))
DATA = {"type": "data", "size": 4}


@pytest.fixture(scope="module")
def validator():
    schema = create_config_schema()
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_shipped_and_benchmark_configs_are_valid(validator):
    for path in [*list_shipped_configs().values(), *BENCHMARKS]:
        validator.validate(parse_yaml(path.read_bytes(), Origin())[0])


def test_resolved_config_is_valid(validator):
    validator.validate(minidl.build("digits").config.to_dict())


@pytest.mark.parametrize(
    "changes",
    [
        {"layers": [DATA, {"type": "fc"}]},
        {"layers": [DATA, {"type": "fcc", "size": 2}]},
        {"layers": [DATA, {"type": "fc", "size": 0}]},
        {"layers": [DATA, {"type": "fc", "size": 2, "strid": 2}]},
        {"layers": [{"type": "data", "image_conf": {"chanels": 1, "img_size": 2}}]},
        {"loss": "cross_entropie"},
        {"optimizer": {"type": "adam", "momentum": 0.9}},
        {"train": {"epochs": "many"}},
        {"train": {"schedule": "step"}},
        {"data": {"type": "digits", "validation": 2}},
        {"optimiser": "adam"},
    ],
    ids=str,
)
def test_config_with_an_error_is_invalid(validator, changes):
    assert validator.is_valid({"layers": [DATA]})
    assert not validator.is_valid({"layers": [DATA]} | changes)
