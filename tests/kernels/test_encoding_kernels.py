"""The encoding kernels must equal NumPy bitwise, because stored models and data fingerprints rely on it."""

import numpy as np
import pytest

from minidl.data.encoders.table.columns import CYCLES, Column, hash_category
from minidl.data.encoders.table.encoder import ColumnsEncoder
from minidl.kernels.encoding import resize_signals


def encode_reference(column, values):
    """Return the features of one column, as a list of arrays like `values`."""
    missing = np.isnan(values)
    if column.kind == "category":
        values = np.where(missing, hash_category(column.gap_as), values)
        features = [values == hash_category(category) for category in column.categories]
    else:
        values = np.where(missing, column.fill, values)
        scaled = column.scale_values(values)
        features = [scaled / np.sqrt(1 + np.square(scaled / column.limit)) if column.limit else scaled]
        features += [
            ((scaled - low) / width).clip(0, 1) + base
            for low, width, base in zip(*column.compute_bin_ramps(), strict=True)
        ]
        periods = CYCLES.values() if column.kind == "date" else ()
        features += [
            wave(2 * np.pi * (values / period % 1)) for period in periods for wave in (np.sin, np.cos)
        ]
    if column.has_gaps:
        features.append(missing)
    return features


@pytest.mark.parametrize("bins", [1, 3, 8, 17, 32])
def test_table_features_equal_numpy(variant, bins):
    rng, names = np.random.default_rng(bins), ["na", *(f"town {number}" for number in range(bins + 3))]
    codes = np.array(list(map(hash_category, names)))
    kinds = ["number", "category", "date", "number", "category", "category", "number"]
    raw = np.column_stack(
        [rng.choice(codes, 500) if kind == "category" else 9000 * rng.standard_t(2, 500) for kind in kinds]
    )
    raw[::7, :3] = raw[:, 5] = np.nan
    table = [Column(name=str(index), kind=kind) for index, kind in enumerate(kinds)]
    for column, values in zip(table[:-1], raw.T, strict=False):  # the last is as in a format 1 file: no limit
        column.fit(values, dict(zip(codes, names, strict=True)), bins)
    raw[0], raw[1], raw[2] = np.nan, 1e300, -1e300
    features = [
        feature
        for column, values in zip(table, raw.T, strict=True)
        for feature in encode_reference(column, values)
    ]
    encoded = ColumnsEncoder(name="row", shape=(len(features) + 2,), table=table).encode(
        np.asfortranarray(raw)
    )
    assert np.array_equal(encoded, np.column_stack([*features, np.zeros((500, 2))]).astype(np.float32))


def test_refitting_an_encoder_rebuilds_its_layout():
    encoder = ColumnsEncoder(name="row", shape=(1,), table=[Column(name="x", kind="number")])
    for center in (0, 50):
        encoder.fit(center + np.arange(-9.0, 10)[:, None], np.arange(19), {})
        assert encoder.encode(np.array([[center]]))[0, 0] == 0


def resize_reference(values, length, stretch):
    """Return one channel resampled to `length`, padded with 7."""
    out = np.full(length, np.nan, values.dtype)
    valid_indices = np.flatnonzero(~np.isnan(values))
    if len(valid_indices):
        values = values[valid_indices[0] : valid_indices[-1] + 1]
        step_size = (len(values) - 1) / max(length - 1, 1)
        positions = np.arange(length) * (step_size if stretch else max(step_size, 1))
        positions = positions[positions <= len(values) - 0.5]
        below = np.minimum(positions.astype(int), len(values) - 1)
        low, high = values[below], values[np.minimum(below + 1, len(values) - 1)]
        out[: len(positions)] = low + (high - low) * (positions - below)
    return np.where(np.isnan(out), 7, out)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [1, 2, 13, 40, 97])
def test_resized_signals_equal_numpy(variant, dtype, length):
    rng = np.random.default_rng(length)
    values = rng.standard_normal((60, 3, 40)).astype(dtype)
    for channel in values.reshape(-1, 40):
        channel[: rng.integers(25)] = channel[rng.integers(15, 41) :] = np.nan
    expected = [
        [resize_reference(channel, length, stretch) for stretch in (False, True) for channel in signal]
        for signal in values
    ]
    actual = resize_signals(values.swapaxes(1, 2), length, [False, True], 7)
    assert actual.dtype == dtype and np.array_equal(actual.swapaxes(1, 2), expected)
