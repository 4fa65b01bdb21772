"""Feature caching: runs a network's frozen prefix once for each sample, instead of once in each epoch."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import IO

import numpy as np

from minidl.data import Split
from minidl.data.batches import CachedFeatures
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.inference.predictor import Predictor
from minidl.kernels.machine import get_memory_limit
from minidl.network import Graph, Node
from minidl.training.parallel import Communicator
from minidl.utils import terminal
from minidl.utils.chunks import RowReader, load_memmap
from minidl.utils.files import get_cache_directory, translate_write_errors

MIN_MULTIPLIES_PER_VALUE = 64  # for each cached value; with fewer, recomputing is as fast as reading
MAX_MEMORY_FRACTION = 0.2  # a larger cache goes to disk
MIN_FREE_DISK_RATIO = 2  # free space over the cache's size, so that the run does not fill the disk
MULTIPLIES_PER_BATCH = 2**33  # keeps the progress bar moving
MIN_BATCH_SIZE = 8
MAX_BATCH_SIZE = 256
MIN_TOKEN_BATCH_SIZE = 64  # most sequences are far shorter than the maximum length, and so cheaper
LENGTH_CHUNK_SIZE = 4096  # samples that are encoded at a time to measure their lengths


@dataclass(frozen=True)
class FrozenPrefix:
    """The subgraph from a network's inputs to the last nodes whose output for a sample never changes."""

    outputs: dict[str, Node]
    """The nodes whose outputs are cached, by name."""
    remaining_inputs: list[str]
    """The network inputs that the rest of the network still reads."""
    multiply_count: int
    """For one sample."""


def find_frozen_prefix(model: Predictor, varying_inputs: Collection[str]) -> FrozenPrefix | None:
    """Return the frozen prefix, or None if none is worth caching. `varying_inputs` change between epochs."""
    graph = model.graph
    constant_names = graph.find_constant_nodes(varying_inputs)
    boundary_names: set[str] = set()
    for node in graph.live_nodes:
        if node.name not in constant_names:
            boundary_names.update(constant_names.intersection(node.inputs))
    outputs = [
        node
        for node in graph.live_nodes
        if node.name in boundary_names
        and count_multiplications(graph, [node]) >= MIN_MULTIPLIES_PER_VALUE * math.prod(node.shape)
    ]
    if not outputs:
        return None
    suffix_inputs = model.network.get_subgraph(cached_nodes=outputs).inputs
    return FrozenPrefix(
        outputs={node.name: node for node in outputs},
        remaining_inputs=[name for name in graph.inputs if name in suffix_inputs],
        multiply_count=count_multiplications(graph, outputs),
    )


def count_multiplications(graph: Graph, outputs: list[Node]) -> int:
    """Return the multiplications that computing `outputs` takes for one sample. Lookups count as none."""
    nodes = graph.find_ancestors(outputs)
    return sum(node.layer.count_multiplications(node.shape) for node in nodes if not node.layer.takes_tokens)


def cache_frozen_prefix(model: Predictor, splits: Iterable[Split], communicator: Communicator) -> None:
    """Compute the prefix's outputs with the current weights, so that the batches of `splits` start there."""
    splits = list(splits)
    varying_inputs = {name for split in splits for name in split.varying_inputs}
    prefix = find_frozen_prefix(model, varying_inputs)
    if prefix is None:
        return
    if any(split.warps_features for split in splits):
        _require_feature_maps(prefix)

    # Splits of the same samples share one cache.
    whole_splits = {}
    for split in splits:
        whole_splits[id(split.samples)] = Split(split.samples, np.arange(len(split.samples)), split.pipeline)
    sample_count = sum(map(len, whole_splits.values()))
    values_per_sample = sum(math.prod(node.shape) for node in prefix.outputs.values())
    byte_count = sample_count * values_per_sample * model.graph.dtype.itemsize * communicator.size
    use_disk = communicator.broadcast(byte_count > MAX_MEMORY_FRACTION * get_memory_limit())
    if use_disk and not all(communicator.all_gather(_has_disk_space(byte_count))):
        report_warning(
            "feature-cache-disabled",
            f"the frozen layers run in every epoch, because there is no room for their output "
            f"({byte_count / 1e9:.1f} GB); set MINIDL_CACHE to a directory with twice that space",
            get_cache_directory(),
        )
        return

    readers = {}
    for key, whole_split in whole_splits.items():
        readers[key] = _compute_features(model, prefix, whole_split, communicator, use_disk)
    for split in splits:
        split.cached_features = CachedFeatures(readers[id(split.samples)], prefix.remaining_inputs)


def _require_feature_maps(prefix: FrozenPrefix) -> None:
    """Raise UserError unless every output of `prefix` is (height, width, channels), as warping requires."""
    for name, node in prefix.outputs.items():
        if len(node.shape) != 3:
            raise UserError(
                f"data: augment.features needs feature maps (height, width, channels), but the frozen layer "
                f"{name!r} gives {node.shape}"
            )


def _has_disk_space(byte_count: int) -> bool:
    try:
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(get_cache_directory()).free > MIN_FREE_DISK_RATIO * byte_count
    except OSError:
        return False


def _compute_features(
    model: Predictor, prefix: FrozenPrefix, split: Split, communicator: Communicator, use_disk: bool
) -> dict[str, RowReader]:
    """Return a reader for each output of `prefix` over `split`. Ranks alternate batches and share results."""
    batch_size = _choose_batch_size(model.graph, prefix)
    batches = np.split(_sort_by_length(split), np.arange(batch_size, len(split), batch_size))
    with contextlib.ExitStack() as stack:
        stores = {}
        for name, node in prefix.outputs.items():
            file = (
                stack.enter_context(tempfile.TemporaryFile(dir=get_cache_directory())) if use_disk else None
            )
            stores[name] = _FeatureStore((len(split), *node.shape), node.tensor_spec.dtype, file)
        update_progress = stack.enter_context(
            terminal.show_progress("running the frozen layers", len(split), "samples")
        )
        for start in range(0, len(batches), communicator.size):
            rank_batches = batches[start : start + communicator.size]
            local_outputs = {}
            if communicator.rank < len(rank_batches):
                local_outputs = model.run_nodes(
                    split.get_inputs(rank_batches[communicator.rank]), prefix.outputs
                )
            for indices, outputs in zip(rank_batches, communicator.all_gather(local_outputs), strict=False):
                for name, features in outputs.items():
                    stores[name].write_rows(indices, features)
            if communicator.is_root:
                update_progress(min((start + communicator.size) * batch_size, len(split)))
        return {name: RowReader(store.get_array()) for name, store in stores.items()}


def _choose_batch_size(graph: Graph, prefix: FrozenPrefix) -> int:
    """Return a power of two, for which a batch takes about MULTIPLIES_PER_BATCH multiplications."""
    exponent = max(0, int(math.log2(MULTIPLIES_PER_BATCH / prefix.multiply_count)))
    has_tokens = any(node.tensor_spec.vocabulary for node in graph.inputs.values())
    min_batch_size = MIN_TOKEN_BATCH_SIZE if has_tokens else MIN_BATCH_SIZE
    return min(max(2**exponent, min_batch_size), MAX_BATCH_SIZE)


def _sort_by_length(split: Split) -> np.ndarray:
    """Return the indices of `split` by descending token count, so that batches have little padding."""
    token_inputs = [name for name, spec in split.pipeline.ports.items() if spec.vocabulary]
    lengths = np.zeros(len(split), int)
    for indices in np.array_split(np.arange(len(split)), len(split) // LENGTH_CHUNK_SIZE + 1):
        for tokens in split.get_inputs(indices, token_inputs).values():
            lengths[indices] += (tokens >= 0).sum(1)
    return np.argsort(-lengths, kind="stable")


class _FeatureStore:
    """An array whose rows are written in any order. It is in memory, or in the anonymous `file` if given."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, file: IO[bytes] | None) -> None:
        self._shape = shape
        self._dtype = dtype
        self._file = file
        self._array = np.empty(shape if file is None else 0, dtype)

    def write_rows(self, indices: np.ndarray, rows: np.ndarray) -> None:
        """Store the features `rows` (N, ...) of the samples `indices` (N,), in memory or in the file."""
        if self._file is None:
            self._array[indices] = rows
            return
        with translate_write_errors(get_cache_directory()):
            for index, row in zip(indices.tolist(), rows, strict=True):
                self._file.seek(index * row.nbytes)
                self._file.write(row.data)
            self._file.flush()

    def get_array(self) -> np.ndarray:
        """Return the finished array. A memory map stays valid after the file is closed."""
        if self._file is None:
            return self._array
        return load_memmap(np.memmap(self._file, self._dtype, "r", shape=self._shape), self._file.fileno())
