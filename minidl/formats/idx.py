"""Reads IDX files, the format of MNIST."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from minidl.errors import UserError
from minidl.utils.sandbox import check_decoded_size

IDX_NAME = re.compile(r"(images|labels).*(idx|ubyte)", re.IGNORECASE)
_MAX_BYTES = 2**32
_MAX_RANK = 4
_BLOCK_BYTES = 2**22
_GZIP_SIGNATURE = b"\x1f\x8b"
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path) -> np.ndarray:
    """Return the array in the IDX file `path`, which may be gzipped, in native byte order."""
    try:
        with open(path, "rb") as raw_file:
            file = (
                gzip.GzipFile(fileobj=raw_file) if raw_file.peek(2).startswith(_GZIP_SIGNATURE) else raw_file
            )
            zero, type_code, rank = struct.unpack(">HBB", file.read(4))
            if zero or type_code not in _DTYPES or not 1 <= rank <= _MAX_RANK:
                raise UserError(f"{path} is no IDX file: it does not start with a known type and 1 to 4 axes")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            dtype = np.dtype(_DTYPES[type_code])
            expected_size = math.prod(shape) * dtype.itemsize
            if not 0 < expected_size <= _MAX_BYTES:
                raise UserError(
                    f"{path} declares the shape {shape}; an IDX file may hold from 1 byte to 4 GiB"
                )
            check_decoded_size(str(path), expected_size, "bytes")
            content = bytearray()  # grows with the actual content, whatever the header declares
            while len(content) <= expected_size and (block := file.read(_BLOCK_BYTES)):
                content += block
    except struct.error:
        raise UserError(f"cannot read the IDX file {path}: it ends inside its header") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read the IDX file {path}: {error}") from None
    if len(content) != expected_size:
        actual = "more" if len(content) > expected_size else f"only {len(content):,}"
        raise UserError(
            f"{path} is damaged: the shape {shape} needs {expected_size:,} bytes, and it has {actual}"
        )
    return np.frombuffer(content, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)
