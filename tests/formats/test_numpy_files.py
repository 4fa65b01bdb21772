import numpy as np
import pytest

from minidl.errors import UserError
from minidl.formats.numpy_files import open_arrays


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3), (300, 200)])
@pytest.mark.parametrize("dtype", ["<f4", ">i2", "?", "U3"])
@pytest.mark.parametrize("order", "CF")
def test_an_npy_file_is_read_as_numpy_wrote_it(tmp_path, shape, dtype, order):
    array = np.array(np.random.default_rng(0).integers(99, size=shape)).astype(dtype, order)
    np.save(tmp_path / "x.npy", array)
    np.testing.assert_array_equal(open_arrays(tmp_path / "x.npy")["x"], array, strict=True)


def test_truncated_files_negative_shapes_and_objects_are_rejected(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, np.arange(12))
    content = path.read_bytes()
    for invalid_content in [
        *(content[:end] for end in range(len(content))),
        content.replace(b"(12,", b"(-1,"),
    ]:
        path.write_bytes(invalid_content)
        with pytest.raises(UserError, match=r"x\.npy"):
            open_arrays(path)
    np.save(path, np.array([{}, {}]))
    with pytest.raises(UserError, match="Python objects"):
        open_arrays(path)
