"""From a user's files to batches: sources read samples, which are split, and encoded by a fitted pipeline."""

from minidl.data.assignment import SplitAssignment
from minidl.data.batches import Split
from minidl.data.encoder import ENCODERS, Encoder, register_encoder
from minidl.data.loading import Data, load_data
from minidl.data.manifest import Manifest
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import SOURCES, Source, register_data_source

__all__ = [
    "ENCODERS",
    "SOURCES",
    "Data",
    "Encoder",
    "Manifest",
    "Pipeline",
    "Samples",
    "Source",
    "Split",
    "SplitAssignment",
    "load_data",
    "register_data_source",
    "register_encoder",
]
