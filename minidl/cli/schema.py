"""`minidl schema`."""

import json
from typing import Any

from minidl.api.pretrained import Pretrained
from minidl.config import Config
from minidl.config.blocks import Block, BlockUse
from minidl.config.schema import create_options_schema, create_registry_schema
from minidl.data import SOURCES
from minidl.layers import LAYERS
from minidl.tasks import METRICS
from minidl.training.losses import LOSSES
from minidl.training.optimizers import OPTIMIZERS
from minidl.training.schedules import SCHEDULES


def run() -> None:
    print(json.dumps(create_config_schema(), indent=1))


def create_config_schema() -> dict[str, Any]:
    """Return the JSON Schema of a config, with every registered type."""
    schema = create_options_schema(Config)
    sections = schema["properties"]
    train = sections["train"]["properties"]
    # A block defines its own arguments, so a use of it may have any key.
    block_use = create_options_schema(BlockUse) | {"additionalProperties": True}
    sections["layers"]["items"] = {
        "if": {"required": ["block"]},
        "then": block_use,
        "else": create_registry_schema(LAYERS),
    }
    sections["blocks"]["additionalProperties"] = create_options_schema(Block)
    registry_sections: list[tuple[Any, Any]] = [
        (sections["loss"], LOSSES),
        (sections["optimizer"], OPTIMIZERS),
        (sections["data"], SOURCES),
        (train["schedule"], SCHEDULES),
        (train["metrics"]["items"], METRICS),
    ]
    for section, registry in registry_sections:
        section["anyOf"] = [create_registry_schema(registry), {"type": "null"}]
    sections["pretrained"]["anyOf"] = [create_options_schema(Pretrained), {"type": ["string", "null"]}]
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "minidl config"}
    return header | schema | {"required": ["layers"]}
