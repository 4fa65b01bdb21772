import numpy as np
import pytest

from minidl.errors import UserError
from minidl.formats.series import read_series
from minidl.formats.tables.reading import read_numeric_columns


def read_text(tmp_path, text, column_names):
    (tmp_path / "series.csv").write_bytes(text.encode())
    return read_series(str(tmp_path / "series.csv"), column_names)


@pytest.mark.parametrize(
    ("text", "requested_names", "names", "values"),
    [
        ("x,y\n1.250,-2\n3.125,4e-3\n", [], ["x", "y"], [[1.25, -2], [3.125, 0.004]]),
        ("t,x\r\n0,0.1\r\n1,0.30000000000000004", [], ["t", "x"], [[0, 0.1], [1, 0.1 + 0.2]]),
        ("w\tx\na\t1.5\nb\t1e20\n", [], ["x"], [[1.5], [1e20]]),
        ("acc x,Acc_Y\n1,2\n3,4\n", ["acc y", "acc x"], ["Acc_Y", "acc x"], [[2, 1], [4, 3]]),
        ("0.0,1.0\n5,3\n1,2\n", [], ["1", "2"], [[0, 1], [5, 3], [1, 2]]),
        ("0.5,1\n5,3\n", ["2"], ["2"], [[1], [3]]),
        ("1.5,2,9\n", [], [], [[1.5, 2, 9]]),
        ("1.5\n2\n", [], ["1"], [[1.5], [2]]),
        ("x;y\n1,5;2\n3;4,5\n", [], ["x", "y"], [[1.5, 2], [3, 4.5]]),
        ("x,y\n1,2\n3,\n", [], ["x", "y"], [[1, 2], [3, np.nan]]),
    ],
)
def test_csv_series(tmp_path, text, requested_names, names, values):
    series = read_text(tmp_path, text, requested_names)
    assert series.column_names == names
    np.testing.assert_array_equal(series.values, values)


@pytest.mark.parametrize(
    ("text", "names"),
    [("x,x\n1,2\n", ["x"]), ("x,y\n1,2\n", ["z"]), ("0.5,1\n5,3\n", ["x"]), ("", []), ("x,y\n", [])],
)
def test_absent_or_ambiguous_column_is_rejected(tmp_path, text, names):
    with pytest.raises(UserError, match=r"series\.csv"):
        read_text(tmp_path, text, names)


@pytest.mark.parametrize("shape", [(4, 3), (3, 4000)])
@pytest.mark.parametrize("dtype", ["?", ">i2", "f8"])
def test_npy_series_matches_numpy(tmp_path, shape, dtype):
    array = np.random.default_rng(0).integers(3, size=shape).astype(dtype)
    for expected in (array, array.T):
        np.save(tmp_path / "x.npy", expected)
        values = read_series(str(tmp_path / "x.npy"), []).values
        assert values.dtype == expected.dtype
        assert np.array_equal(values, expected)


@pytest.mark.parametrize(
    "array", [np.float64(1), np.zeros((0, 3)), np.zeros((2, 2, 2)), np.array(["a"]), np.array([{}] * 2)]
)
def test_array_that_is_no_series_is_rejected(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(
        UserError, match=r"x\.npy.*" + ("Python objects" if array.dtype == object else "shape")
    ):
        read_series(str(tmp_path / "x.npy"), [])


def test_truncated_npy_is_rejected(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, np.arange(9))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"cannot read .*x\.npy"):
        read_series(str(path), [])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("x,y,z\r\n-0,1e20,123456789012345.678\r\n1.250,007,3\r\n", ["z", "y", "x"]),
        ("\ufeffx,y\n1,2\n3,4\n", ["x"]),
        ("x\n1,5\n2,5\n", ["x"]),
        ("x\n1.5\n\n2\n", ["x"]),
        ("x,y\n1,nan\n2,\n3,4\n", ["y"]),
        ("0.5,1\n5,3\n6,4\n", ["2"]),
    ],
)
def test_numpy_fast_path_matches_the_table_reader(tmp_path, text, names):
    values = read_text(tmp_path, text, names).values
    np.testing.assert_array_equal(values, read_numeric_columns(str(tmp_path / "series.csv"), names).values)
