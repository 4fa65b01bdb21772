"""Selects the function that profiles a source's data for `init`."""

import importlib

from minidl.autoconfig.profile import DatasetProfile
from minidl.data.source import InitOptions, Source

# The module of this package whose `profile_dataset` serves each source type. It is imported on demand.
_PROFILER_MODULES = {
    "boxes": "boxes",
    "folders": "images",
    "image_pairs": "image_pairs",
    "forecast": "forecast",
    "masks": "masks",
    "series": "series",
    "sounds": "audio",
    "table": "tables",
    "text": "text",
    "texts": "text_directories",
}
_DEFAULT_PROFILER_MODULE = "arrays"  # for every ArraySource, plugins included


def profile_source(source: Source, init_options: InitOptions) -> DatasetProfile:
    """Inspect the data of `source`, and return the inputs, outputs and `data` options for its config."""
    module_name = _PROFILER_MODULES.get(source.type, _DEFAULT_PROFILER_MODULE)
    return importlib.import_module(f"minidl.autoconfig.{module_name}").profile_dataset(source, init_options)
