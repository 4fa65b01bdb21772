"""Turns a request's JSON and uploads into inputs for `Predictor.stream_predictions`."""

import codecs
import os
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic_core
from starlette.exceptions import HTTPException

from minidl.data import Pipeline
from minidl.serving.requests import Upload
from minidl.utils.sandbox import check_decoded_size

_SUFFIX = re.compile(r"\.[A-Za-z0-9]{1,8}(\.gz)?\Z", re.IGNORECASE)


class UploadDirectory:
    """A temporary directory, created on demand, in which uploads have names that the server chooses."""

    def __init__(self) -> None:
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        self._names_by_path: dict[str, str] = {}

    def save_uploads(self, uploads: Sequence[Upload]) -> list[str]:
        """Write `uploads`, and return their paths. Of a client's name, only the suffix is kept."""
        paths = []
        for name, content in uploads:
            self._directory = self._directory or tempfile.TemporaryDirectory(prefix="minidl-")
            suffix = _SUFFIX.search(name)
            file_name = f"upload-{len(self._names_by_path)}{suffix[0] if suffix else ''}"
            path = os.path.join(self._directory.name, file_name)
            with open(path, "xb") as file:
                file.write(content)
            self._names_by_path[path] = name
            paths.append(path)
        return paths

    def save_attachments(self, uploads: Sequence[Upload]) -> dict[str, str]:
        """Write `uploads`, and return their paths by name, and by the name without its suffix if unique."""
        names = [upload.name for upload in uploads]
        for name, count in Counter(names).items():
            if count > 1:
                raise HTTPException(400, f"{count} attachments are named {name!r}; rename all but one")
        paths_by_name = dict(zip(names, self.save_uploads(uploads), strict=True))
        stems = {name: os.path.splitext(name)[0] for name in names}
        stem_counts = Counter(stems.values())
        paths_by_stem = {stem: paths_by_name[name] for name, stem in stems.items() if stem_counts[stem] == 1}
        return paths_by_stem | paths_by_name

    def restore_names(self, text: str) -> str:
        """Return `text` with the client's name in place of each upload's path."""
        if self._directory is None:
            return text
        pattern = re.escape(self._directory.name + os.sep) + r"upload-\d+(\.[A-Za-z0-9]+){0,2}"
        return re.sub(pattern, lambda match: self._names_by_path.get(match[0], "upload"), text)

    def close(self) -> None:
        if self._directory:
            self._directory.cleanup()


def parse_json_inputs(json_text: bytes, pipeline: Pipeline) -> Any:
    """Return a JSON list of records, texts or arrays in a form that no reader takes for paths."""
    try:
        items = pydantic_core.from_json(json_text.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(items, list) or not items:
        raise HTTPException(400, "expected a JSON list with at least one record, text or array")
    check_decoded_size("", len(items), "inputs")
    encoders = pipeline.encoders
    if all(isinstance(item, str) for item in items):
        if any(getattr(encoder, "file_type", None) for encoder in encoders.values()):
            raise HTTPException(
                422, "this model takes no texts, and the server opens no path; upload the file"
            )
        return np.array(items, object)
    if not all(isinstance(item, dict) for item in items):
        return _convert_arrays(items)
    if len(encoders) > 1 and all(isinstance(item.get(name), list) for item in items for name in encoders):
        return {name: _convert_arrays([item[name] for item in items]) for name in encoders}
    return items


def _convert_arrays(items: list[Any]) -> np.ndarray | list[np.ndarray]:
    """Return nested lists of numbers as one array, or as an array for each item if their shapes differ."""
    arrays = []
    for index, item in enumerate(items):
        try:
            array = np.array(item)
        except ValueError:
            raise HTTPException(400, f"item {index} of the list has rows of different lengths") from None
        if array.dtype.kind not in "biuf" or not array.size:
            raise HTTPException(
                400,
                f"item {index} of the list is not numeric; expected all records, all texts or all numbers",
            )
        arrays.append(array)
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else arrays
