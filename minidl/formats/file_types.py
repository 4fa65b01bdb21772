"""File types: the suffixes that a reader accepts, and the names of formats that minidl does not read."""

import os
import re
from typing import NamedTuple

SIGNATURE_BYTE_COUNT = 256
# Each unsupported format's suffixes, and a regular expression for its first bytes. The first match wins.
_UNSUPPORTED_FORMATS = {
    "HEIC": ((".heic", ".heif"), rb"....ftyp(hei[cx]|mif1)"),
    "MPEG-4 AAC audio": ((".m4a", ".aac"), rb"....ftypM4[AB]|\xff[\xf1\xf9]"),
    "MP4 video or audio": ((".mp4", ".mov", ".3gp"), rb"....ftyp(?!avi)"),
    "WebM or Matroska": ((".webm", ".mkv"), rb"\x1aE\xdf\xa3"),
    "Windows Media": ((".wma", ".wmv"), rb"0&\xb2u"),
    "AMR audio": ((".amr",), rb"#!AMR"),
    "DICOM": ((".dcm", ".dicom"), rb".{128}DICM"),
    "NIfTI": ((".nii", ".nii.gz"), rb"\\\x01\0\0"),
    "JPEG 2000": ((".jp2",), rb"\0\0\0\x0cjP  "),
    "JPEG XL": ((".jxl",), rb"\xff\x0a|\0\0\0\x0cJXL "),
    "Photoshop": ((".psd",), rb"8BPS"),
    "PDF": ((".pdf",), rb"%PDF"),
    "SVG": ((".svg",), rb".*<svg"),
    "HTML": ((".html",), rb"(?i:\s*<(!doctype html|html))"),
    "ZIP": ((".zip",), rb"PK\x03\x04"),
    "Git LFS pointer": ((), rb"version https://git-lfs"),
}
UNSUPPORTED_AUDIO_SUFFIXES = (".m4a", ".aac", ".wma", ".amr")


class FileType(NamedTuple):
    """The files that one reader accepts, and their names in messages."""

    suffixes: tuple[str, ...]
    """In lower case, with the dot."""
    plural: str
    """Such as "images"."""
    formats: str
    """Such as "JPEG or PNG"."""
    supports_intervals: bool = False
    """Whether the reader also accepts a time interval of a file."""

    def matches(self, path: str) -> bool:
        """Return whether `path` ends in one of the suffixes, in any letter case."""
        return path.lower().endswith(self.suffixes)

    def describe_mismatch(self, header: bytes) -> str:
        """Return why a file that starts with `header` is not of this type, naming its actual format."""
        if not header:
            return f"the file is empty; expected {self.formats}"
        return f"the format is {identify_signature(header) or 'unknown'}; expected {self.formats}"


def identify_signature(header: bytes) -> str | None:
    """Return the name of the unsupported format whose files start with `header`, or None."""
    for name, (_, signature) in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, header[:SIGNATURE_BYTE_COUNT], re.DOTALL):
            return name
    return None


def read_signature(path: str) -> bytes:
    """Return enough of the first bytes of `path` to identify its format."""
    with open(path, "rb") as file:
        return file.read(SIGNATURE_BYTE_COUNT)


def describe_format(path: str) -> str:
    """Return the suffix of `path` with the name of its format if that is known, such as ".dcm (DICOM)"."""
    for name, (suffixes, _) in _UNSUPPORTED_FORMATS.items():
        for suffix in suffixes:
            if path.lower().endswith(suffix):
                return f"{suffix} ({name})"
    suffix = os.path.splitext(path)[1].lower()
    if re.fullmatch(r"\.\w*[a-z]\w*", suffix):
        return suffix
    # DICOM files are often named by a number or a dotted UID.
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    return (identify_signature(read_signature(path)) if is_readable else None) or "no suffix"
