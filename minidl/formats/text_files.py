"""Reads text files in any encoding, with any line ending, plain or gzipped."""

import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.formats.file_types import identify_signature, read_signature
from minidl.utils.sandbox import check_decoded_size

MAX_LINE_LENGTH = 2**22
MAX_UNCOMPRESSED_BYTES = 8 * 2**30
# Real tables compress by far less. Below the size threshold, any ratio is harmless.
_MAX_COMPRESSION_RATIO = 200
_MIN_BYTES_FOR_RATIO_CHECK = 2**26
_BLOCK_SIZE = 2**20
_ENCODING_SAMPLE_BYTES = 2**14

_UNICODE_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WESTERN_CODE_PAGE = "cp1252"
_OTHER_LATIN_CODE_PAGES = ("cp1250", "cp1254", "cp1257")
_MIN_DISTINCT_BYTE_COUNT = 4  # fewer non-ASCII characters cannot tell those from the Western code page
_NON_LATIN_CODE_PAGES = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "big5")
# Text in a script other than Latin always has adjacent non-ASCII bytes.
_ADJACENT_NON_ASCII_BYTES = re.compile(rb"[\x80-\xff]{2}")


def check_uncompressed_size(path: str, compressed_bytes: int, uncompressed_bytes: int) -> None:
    """Raise UserError if the file at `path` exceeds the limit on size or on compression ratio."""
    check_decoded_size(path, uncompressed_bytes, "bytes")
    if uncompressed_bytes > MAX_UNCOMPRESSED_BYTES:
        raise UserError(f"{path} is too large: the limit is {MAX_UNCOMPRESSED_BYTES >> 30} GiB, uncompressed")
    if uncompressed_bytes > max(_MIN_BYTES_FOR_RATIO_CHECK, _MAX_COMPRESSION_RATIO * compressed_bytes):
        raise UserError(
            f"{path} decompresses to over {_MAX_COMPRESSION_RATIO} times its size, which is the limit. "
            "If the file is valid, save it as uncompressed text"
        )


@contextlib.contextmanager
def open_decompressed(path: str) -> Iterator[Any]:
    """Yield `path` as a binary file, decompressed if it is gzipped. I/O errors become UserError."""
    try:
        with open(path, "rb") as file:
            is_gzipped = file.peek(2)[:2] == b"\x1f\x8b"
            yield gzip.GzipFile(fileobj=file) if is_gzipped else file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def iterate_blocks(path: str, file: IO[Any]) -> Iterator[Any]:
    """Yield the content of `file`, opened from `path`, in blocks of about 1 MiB that end at a line break."""
    total_length = 0
    while block := file.read(_BLOCK_SIZE):
        block += file.readline(MAX_LINE_LENGTH)
        total_length += len(block)
        check_uncompressed_size(path, os.lseek(file.fileno(), 0, os.SEEK_CUR), total_length)
        yield block


def detect_encoding(path: str, legacy_encoding: str | None = None) -> str:
    """Return the text encoding of the file at `path`.

    A file in no Unicode encoding gets `legacy_encoding`, or else the most probable Windows code page.
    """
    sample = _sample_non_ascii_lines(path)
    if not sample:
        return "utf-8"

    import chardet

    candidates = list(_UNICODE_ENCODINGS)
    if legacy_encoding is None:
        candidates.append(_WESTERN_CODE_PAGE)
        if len(set(sample) - set(range(128))) >= _MIN_DISTINCT_BYTE_COUNT:
            candidates += _OTHER_LATIN_CODE_PAGES
        if _ADJACENT_NON_ASCII_BYTES.search(sample):
            candidates += _NON_LATIN_CODE_PAGES
    result = chardet.detect(sample, include_encodings=candidates, no_match_encoding=None, compat_names=False)
    encoding = result["encoding"] or legacy_encoding
    if encoding is None:
        if format_name := identify_signature(read_signature(path)):
            raise UserError(f"{path} has the format {format_name}, which minidl does not read; convert it")
        raise UserError(f"{path} is not text in a known encoding. If it is text, set data.encoding")
    if encoding not in _UNICODE_ENCODINGS:
        report_info("encoding-detected", f"not UTF-8; read as {encoding}. data.encoding overrides this", path)
    return encoding


def _sample_non_ascii_lines(path: str) -> bytes:
    """Return the first lines of `path` that are not ASCII text, since only they show the encoding."""
    with open_decompressed(path) as file:
        for block_index, block in enumerate(iterate_blocks(path, file)):
            if block_index == 0 and block[:_ENCODING_SAMPLE_BYTES].count(b"\0") > 1:
                return block  # probably UTF-16 or UTF-32, whose lines cannot be split as bytes
            if block.isascii():
                continue
            sample = b""
            for line in block.splitlines(keepends=True):
                if len(sample) < _ENCODING_SAMPLE_BYTES and not line.isascii():
                    sample += line
            return sample
    return b""


def read_text_blocks(path: str, encoding: str, whole_lines: bool = True) -> Iterator[str]:
    """Yield the text of `path` in blocks, with line feeds as line endings and no BOM or NUL characters.

    With `whole_lines`, every block ends in a line feed, and a line over MAX_LINE_LENGTH is an error.
    """
    with open_decompressed(path) as file:
        try:
            for block_index, block in enumerate(iterate_blocks(path, io.TextIOWrapper(file, encoding))):
                text = block.replace("\0", "")
                if block_index == 0:
                    text = text.lstrip("\ufeff")
                if whole_lines and not text.endswith("\n"):
                    if len(text) > MAX_LINE_LENGTH:
                        raise UserError(f"{path} has a line over the limit of {MAX_LINE_LENGTH >> 20} MiB")
                    text += "\n"
                yield text
        except UnicodeError as error:
            raise UserError(
                f"{_locate_decode_error(path, file, error)} is not {encoding} text. Save it as UTF-8, or "
                "give its encoding, as in data.encoding=cp1252"
            ) from None
        except LookupError:
            raise UserError(f"data.encoding: {encoding!r} is not a known text encoding") from None


def _locate_decode_error(path: str, file: IO[bytes], error: UnicodeError) -> str:
    """Return "path:line" for the byte of `file` that could not be decoded, or `path` if it is unknown."""
    if not isinstance(error, UnicodeDecodeError):
        return path
    error_offset = file.tell() - len(error.object) + error.start
    file.seek(0)
    line_number = 1
    for offset in range(0, error_offset, _BLOCK_SIZE):
        line_number += file.read(min(_BLOCK_SIZE, error_offset - offset)).count(b"\n")
    return f"{path}:{line_number}"
