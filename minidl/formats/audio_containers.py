"""Presents audio files to libsndfile so that it decodes all of them.

On its own, it stops after the first stream of a chained Ogg file, takes a WAV data size of 0 literally, stops
at an estimated length in an MP3 file, and decodes a truncated WAV, AIFF or Ogg file without an error.
"""

import io
import os
import struct
from typing import Any, BinaryIO

_PLACEHOLDER_SIZE = 0x7FFF0000  # a program that writes to a pipe puts at least this size in the header
_MAX_CHUNK_SIZE = 0xFFFFFFFF
_SIZE_TOLERANCE = 1.01  # some writers count the header in the data size
_OGG_PAGE_HEADER = struct.Struct("<4sxB20xB")  # capture pattern, flags, segment count
_OGG_FIRST_PAGE = 2
_OGG_LAST_PAGE = 4
_ID3_HEADER_SIZE = 10
_MAX_MP3_PADDING = 2**16
_MP3_LENGTH_TAG_END = 48  # a Xing or Info tag ends within this many bytes of the first frame


class _FileView(io.RawIOBase):
    """A read-only file that consists of `prefix` and then the bytes of `file` from `start` to `end`."""

    def __init__(self, file: BinaryIO, start: int, end: int, prefix: bytes = b"") -> None:
        self.file = file
        self.prefix = prefix
        self.file_offset = start - len(prefix)
        self.size = len(prefix) + end - start
        self.reported_size = self.size
        self.position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.reported_size)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        end = max(self.position, min(self.position + len(buffer), self.size))
        content = self.prefix[self.position : end]
        self.file.seek(self.file_offset + self.position + len(content))
        content += self.file.read(end - self.position - len(content))
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)


def split_audio_streams(file: BinaryIO) -> list[Any]:
    """Return a file object for each audio stream in `file`: `file` itself, unless it needs a correction.

    Raises EOFError if the container is truncated.
    """
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    signature = file.read(4)
    if signature == b"RIFF":
        return [_repair_wav(file, file_size)]
    if signature == b"OggS":
        return _split_ogg_chain(file, file_size)
    if signature == b"FORM":
        _find_sample_chunk(file, file_size, b"SSND", ">")
    elif signature.startswith((b"ID3", b"\xff")):
        return [_expose_mp3_frames(file, file_size)]
    return [file]


def _find_sample_chunk(file: BinaryIO, file_size: int, chunk_id: bytes, byte_order: str) -> tuple[int, int]:
    """Return the offset and declared size of a RIFF or IFF chunk's content, or (0, 0) if it is absent."""
    offset = 12
    while offset + 8 <= file_size:
        file.seek(offset)
        current_id, size = struct.unpack(f"{byte_order}4sI", file.read(8))
        offset += 8
        if current_id == chunk_id:
            if _SIZE_TOLERANCE * (file_size - offset) < size < _PLACEHOLDER_SIZE:
                raise EOFError
            return offset, size
        offset += size + size % 2
    return 0, 0


def _repair_wav(file: BinaryIO, file_size: int) -> Any:
    """Fill in the data size, which a recorder leaves at 0 if it streams or is interrupted."""
    data_offset, data_size = _find_sample_chunk(file, file_size, b"data", "<")
    if not data_offset or data_size:
        return file
    file.seek(0)
    header = bytearray(file.read(data_offset))
    (riff_size,) = struct.unpack_from("<I", header, 4)
    if riff_size + 8 == file_size and file.read(4) in (b"LIST", b"id3 ", b"ID3 "):
        return file  # only metadata follows, so the file is really empty
    struct.pack_into("<I", header, 4, min(file_size - 8, _MAX_CHUNK_SIZE))
    struct.pack_into("<I", header, data_offset - 4, min(file_size - data_offset, _MAX_CHUNK_SIZE))
    return _FileView(file, data_offset, file_size, bytes(header))


def _split_ogg_chain(file: BinaryIO, file_size: int) -> list[Any]:
    """Return each link of an Ogg chain. A link starts with the first pages of its logical streams."""
    link_offsets = [0]
    offset = 0
    previous_flags = _OGG_FIRST_PAGE
    while offset + _OGG_PAGE_HEADER.size <= file_size:
        file.seek(offset)
        capture_pattern, flags, segment_count = _OGG_PAGE_HEADER.unpack(file.read(_OGG_PAGE_HEADER.size))
        if capture_pattern != b"OggS":  # a trailing tag, or damage that the check below finds
            break
        if flags & _OGG_FIRST_PAGE and not previous_flags & _OGG_FIRST_PAGE:
            link_offsets.append(offset)
        previous_flags = flags
        offset += _OGG_PAGE_HEADER.size + segment_count + sum(file.read(segment_count))
    if offset > file_size or not previous_flags & _OGG_LAST_PAGE:
        raise EOFError
    if len(link_offsets) == 1:
        return [file]
    link_ends = [*link_offsets[1:], offset]
    return [_FileView(file, start, end) for start, end in zip(link_offsets, link_ends, strict=True)]


def _expose_mp3_frames(file: BinaryIO, file_size: int) -> Any:
    """Return the audio frames after any ID3 tags and padding, in a form whose length the decoder counts."""
    offset = 0
    file.seek(0)
    while (tag_header := file.read(_ID3_HEADER_SIZE)).startswith(b"ID3"):
        tag_size = 0
        for byte in tag_header[6:]:  # seven bits in each
            tag_size = tag_size << 7 | byte
        offset = file.seek(offset + _ID3_HEADER_SIZE + tag_size)
    file.seek(offset)
    content = file.read(_MAX_MP3_PADDING)
    if content.startswith(b"fLaC"):
        return file
    padding_size = max(content.find(b"\xff"), 0)
    frames = _FileView(file, min(offset + padding_size, file_size), file_size)
    first_frame = content[padding_size : padding_size + _MP3_LENGTH_TAG_END]
    if b"Xing" not in first_frame and b"Info" not in first_frame:
        frames.reported_size = 0  # with no file size to estimate from, the decoder scans the frames
    return frames
