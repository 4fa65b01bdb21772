import numpy as np
import pytest

from minidl.data.encoders.series import SeriesEncoder
from minidl.data.encoders.series_channels import select_channels
from minidl.formats.series import TimeSeries
from minidl.kernels.encoding import resize_signals

STEPS = np.arange(50)


@pytest.mark.parametrize(
    ("name", "make_column", "is_channel"),
    [
        ("T", lambda rng, label: rng.normal(20, 1, 50), True),
        ("T", lambda rng, label: 20 + STEPS * (1 + label) / 10, True),
        ("steps", lambda rng, label: rng.poisson(5, 50).cumsum(), True),
        ("time", lambda rng, label: rng.random(50), True),
        ("activity", lambda rng, label: rng.poisson(5, 50), True),
        ("distance", lambda rng, label: STEPS * rng.uniform(1, 3), True),
        ("age", lambda rng, label: np.full(50, rng.integers(20, 80)), True),
        ("T", lambda rng, label: STEPS / 50, False),
        ("Zeit", lambda rng, label: rng.uniform(0, 1e6) + STEPS / 50, False),
        ("Timestamp (ms)", lambda rng, label: rng.exponential(20, 50).cumsum(), False),
        ("activity", lambda rng, label: np.full(50, label), False),
        ("label", lambda rng, label: label * (STEPS > 20), False),
        ("subject_id", lambda rng, label: np.full(50, rng.integers(9)), False),
        ("Klasse", lambda rng, label: np.full(50, 7 + label), False),
    ],
)
def test_column_is_excluded_only_for_its_values(name, make_column, is_channel):
    rng = np.random.default_rng(0)
    labels = [0, 1] * 5
    series_by_index = {}
    for index, label in enumerate(labels):
        values = np.column_stack([rng.random(50), make_column(rng, label)])
        series_by_index[index] = TimeSeries(values, ["x", name], has_header=True)
    selection = select_channels(series_by_index, labels)
    assert selection.channel_names == (["x", name] if is_channel else ["x"])
    assert list(selection.reasons_by_excluded_name) == ([] if is_channel else [name])


@pytest.mark.parametrize("length", [1, 2, 7, 12, 30])
def test_resizing_matches_linear_interpolation(length):
    series = np.random.default_rng(0).standard_normal(length)
    raw = np.pad(series, (2, 40 - length), constant_values=np.nan)[None, :, None]
    stretched = np.interp(np.linspace(0, length - 1, 12), np.arange(length), series)
    padded = stretched if length > 12 else np.pad(series, (0, 12 - length), constant_values=np.nan)
    assert np.allclose(resize_signals(raw, 12, [True]).ravel(), stretched)
    assert np.allclose(resize_signals(raw, 12, [False]).ravel(), padded, equal_nan=True)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(("lengths", "sizes"), [("both", (2, 1, 3, 3, 9, 30)), ("pad", (2, 3)), (None, (8,))])
def test_series_in_one_batch_are_encoded_as_if_alone(channels_first, lengths, sizes):
    input_shape = 8, 6 if lengths == "both" else 3
    encoder = SeriesEncoder(name="x", shape=input_shape, lengths=lengths, channels_first=channels_first)
    rng = np.random.default_rng(0)
    arrays = [rng.random(shape) for size in sizes for shape in ((size, 3), (3, size))]
    arrays += [rng.integers(9, size=(5, sizes[0], 3)), np.float32(arrays[0]), np.float32(arrays[1])]
    batches = list(encoder.create_manifest([("x", array) for array in arrays]).decode_batches(4))
    expected = [encoder.encode(array[None] if array.ndim == 2 else array) for array in arrays]
    assert len(batches) < len(arrays)
    encoded = [encoder.encode(batch.inputs["x"]) for batch in batches]
    assert np.array_equal(np.concatenate(encoded), np.concatenate(expected))
