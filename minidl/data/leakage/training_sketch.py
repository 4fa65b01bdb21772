"""Recognizes training samples in evaluation data by content, from a bottom-k sketch in the model file.

The sketch has the smallest hashes of the training samples. They are a uniform sample of the training split,
so among other data's hashes that are as small, the fraction found in the sketch estimates the overlap.
"""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.data.samples import Samples, hash_arrays
from minidl.utils.chunks import count_distinct

_MAX_HASH_COUNT = 1024
_MAX_TOLERATED_FRACTION = 0.01  # less cannot move a metric by over a point
_MIN_Z_SCORE = 4


def create_training_sketch(samples: Samples, rows: np.ndarray) -> dict[str, Any]:
    """Return JSON data from which the training `rows` of the validated `samples` can be recognized."""
    hashes = _hash_samples(samples)
    distinct_hashes, counts = np.unique(hashes[rows], return_counts=True)
    # Inputs with few possible values recur in new data, as often as they recur within the training split.
    repeat_fraction = float(counts[counts > 1].sum() / len(rows))
    return {
        "hashes": base64.b64encode(distinct_hashes[:_MAX_HASH_COUNT].astype("<u4").tobytes()).decode(),
        "repeat_fraction": repeat_fraction,
        "checksum": int(hashes.sum(dtype=np.uint64)),
        "training_fraction": len(rows) / len(samples),
    }


def estimate_training_fraction(sketch: Mapping[str, Any], samples: Samples) -> float:
    """Return the fraction of `samples` that are training samples, or 0 if chance explains the matches."""
    hashes = _hash_samples(samples)
    if int(hashes.sum(dtype=np.uint64)) == sketch["checksum"]:  # the same samples, in any order
        return float(sketch["training_fraction"])
    training_hashes = np.frombuffer(base64.b64decode(sketch["hashes"]), "<u4")
    if len(training_hashes) == _MAX_HASH_COUNT:
        hashes = hashes[hashes <= training_hashes[-1]]
    if not len(hashes):
        return 0.0
    fraction = float(np.isin(hashes, training_hashes).mean())
    chance = sketch["repeat_fraction"]
    standard_error = math.sqrt(chance * (1 - chance) / count_distinct(hashes))
    return fraction if fraction > chance + _MIN_Z_SCORE * standard_error + _MAX_TOLERATED_FRACTION else 0.0


def _hash_samples(samples: Samples) -> np.ndarray:
    """Return (N,) uniformly distributed uint32 hashes of the inputs and targets."""
    hashes = samples.input_hashes * np.uint64(0xBF58476D1CE4E5B9) + hash_arrays(samples.targets)
    hashes = (hashes ^ hashes >> np.uint64(31)) * np.uint64(0x94D049BB133111EB)  # as in SplitMix64
    return (hashes >> np.uint64(32)).astype(np.uint32)
