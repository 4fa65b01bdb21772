"""Reads YAML configs into validated options, with errors that give the file and line."""

from minidl.config.annotations import (
    Count,
    FilePath,
    Fraction,
    Limits,
    NonNegative,
    NonNegativeInt,
    Padding,
    Pair,
    Positive,
    Precision,
    describe_annotation,
    to_pair,
)
from minidl.config.loading import load_config
from minidl.config.messages import format_value, suggest_keyword, suggest_name
from minidl.config.options import Options, to_plain_data
from minidl.config.registry import Registry
from minidl.config.section import Section
from minidl.config.settings import Config, MonitorOptions, OutputOptions, TrainOptions
from minidl.config.yaml_text import dump_yaml

__all__ = [
    "Config",
    "Count",
    "FilePath",
    "Fraction",
    "Limits",
    "MonitorOptions",
    "NonNegative",
    "NonNegativeInt",
    "Options",
    "OutputOptions",
    "Padding",
    "Pair",
    "Positive",
    "Precision",
    "Registry",
    "Section",
    "TrainOptions",
    "describe_annotation",
    "dump_yaml",
    "format_value",
    "load_config",
    "suggest_keyword",
    "suggest_name",
    "to_pair",
    "to_plain_data",
]
