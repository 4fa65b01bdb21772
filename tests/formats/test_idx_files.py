import gzip
import math

import numpy as np
import pytest
from support.datasets import encode_idx

from minidl.errors import UserError
from minidl.formats.idx import read_idx

ARRAY = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("code", "dtype"), [(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")]
)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_idx_is_big_endian_and_may_be_gzipped(tmp_path, code, dtype, compress):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    (tmp_path / "file").write_bytes(compress(encode_idx(array, code)))
    assert np.array_equal(read_idx(tmp_path / "file"), array)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_every_truncation_is_rejected_by_file_name(tmp_path, compress):
    content = compress(encode_idx(ARRAY))
    path = tmp_path / "file"
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=str(path)):
            read_idx(path)


def test_a_corrupt_header_is_rejected_unless_it_still_describes_the_content(tmp_path):
    content = encode_idx(ARRAY)
    path = tmp_path / "file"
    for position in range(len(content) - ARRAY.size):
        for value in (0, 1, 2, 4, 8, 9, 11, 13, 255):
            header = bytearray(content[:16])
            header[position] = value
            path.write_bytes(header + ARRAY.tobytes())
            shape = np.frombuffer(header, ">u4", offset=4).tolist()
            if header[:4] in (b"\0\0\x08\x03", b"\0\0\x09\x03") and math.prod(shape) == ARRAY.size:
                np.testing.assert_array_equal(read_idx(path), ARRAY.reshape(shape))
            else:
                with pytest.raises(UserError, match=str(path)):
                    read_idx(path)


def test_corrupt_gzipped_data_is_rejected(tmp_path):
    content = gzip.compress(encode_idx(ARRAY), compresslevel=0)
    path = tmp_path / "file"
    start = content.index(ARRAY.tobytes())
    for position in range(start, len(content)):  # the values, the CRC and the length
        path.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        with pytest.raises(UserError, match=str(path)):
            read_idx(path)
