"""Model files: safetensors with one JSON description and a checksum. docs/formats.md specifies the layout."""

import base64
import hashlib
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from minidl.errors import UserError
from minidl.serialization.migration import FORMAT_VERSION, Description, migrate_description
from minidl.serialization.paths import restore_directories, strip_directories, strip_pipeline_directories
from minidl.serialization.run_directory import RunDirectory
from minidl.utils.files import write_atomically
from minidl.utils.shapes import Arrays

METADATA_KEY = "minidl"
OPTIMIZER_PREFIX = "optimizer/"
VALIDATED_PREFIX = "validated/"
KERNEL_RIDGE_PREFIX = "kernel_ridge/"
SPLIT_COMPRESSION_LEVEL = 1  # the fastest, since the split is encoded for every checkpoint
_ONNX_SIGNATURE = b"\x12\x06minidl"  # the producer's name, after the two bytes of the IR version


class StoredSplit(NamedTuple):
    """Which samples a model was trained, validated and tested on."""

    arrays: Arrays | None = None
    """From `SplitAssignment.to_arrays`. Formats 1 and 2 lack them, as does a model that was never trained."""
    splits_csv: Path | None = None
    """Without `arrays`, the run's splits.csv, from which the split can be recovered."""


class ModelFile(NamedTuple):
    """The contents of a model file."""

    description: Description
    """The config, the pipeline and the plugins; in a checkpoint, also the progress."""
    weights: Arrays
    optimizer: Arrays
    """The optimizer's state. It is empty, except in a checkpoint."""
    split: StoredSplit = StoredSplit()
    validated: ModelFile | None = None
    """If the model was refitted on its validation rows, the earlier model that held them out."""
    kernel_ridge: Arrays = {}
    """The fields of the model's `KernelRidge`, if it has one."""


def write_model_file(path: Path, contents: ModelFile, producer: str = "", overwrite: bool = False) -> None:
    """Write `contents` atomically, without absolute paths. The other parameters go to `write_atomically`."""
    description = {"format": FORMAT_VERSION, **_strip_paths(contents.description)}
    arrays = contents.weights | _add_prefix(OPTIMIZER_PREFIX, contents.optimizer)
    arrays |= _add_prefix(KERNEL_RIDGE_PREFIX, contents.kernel_ridge)
    if contents.split.arrays:
        description["split"] = {name: _encode_array(array) for name, array in contents.split.arrays.items()}
    if contents.validated is not None:
        description["validated"] = _strip_paths(contents.validated.description)
        description["validated"].pop("format", None)
        arrays |= _add_prefix(VALIDATED_PREFIX + KERNEL_RIDGE_PREFIX, contents.validated.kernel_ridge)
        # Tensors that both models share, such as a frozen backbone's, are stored once.
        for name, array in contents.validated.weights.items():
            if name not in contents.weights or not np.array_equal(array, contents.weights[name]):
                arrays[VALIDATED_PREFIX + name] = array
    # safetensors ignores strides, and would write several metadata keys in a varying order.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    description["checksum"] = _compute_checksum(description, arrays)
    with write_atomically(path, producer, overwrite) as file:
        file.write(safetensors.numpy.save(arrays, {METADATA_KEY: json.dumps(description)}))


def read_model_file(path: Path) -> ModelFile:
    """Read, verify and migrate a model file. Inside a run directory, its data paths are made absolute."""
    description, arrays = _read_verified(path)
    optimizer_state = _pop_prefixed(arrays, OPTIMIZER_PREFIX)
    kernel_ridge = _pop_prefixed(arrays, KERNEL_RIDGE_PREFIX)
    validated_weights = _pop_prefixed(arrays, VALIDATED_PREFIX)
    validated_kernel_ridge = _pop_prefixed(validated_weights, KERNEL_RIDGE_PREFIX)
    run = RunDirectory(path.absolute().parent)
    try:
        split = _decode_split(description.pop("split", None), run)
        validated_description = description.pop("validated", None)
        description = _prepare_description(description, run)
        validated = None
        if validated_description is not None:
            validated_description["format"] = description["format"]
            validated_description = _prepare_description(validated_description, run)
            validated = ModelFile(
                validated_description, arrays | validated_weights, {}, split, None, validated_kernel_ridge
            )
    except (LookupError, TypeError, ValueError, AttributeError, zlib.error) as error:
        raise UserError(f"{path} does not describe a model that can be built: {error!r}") from None
    return ModelFile(description, arrays, optimizer_state, split, validated, kernel_ridge)


def _read_verified(path: Path) -> tuple[Description, Arrays]:
    """Return a file's description and tensors as stored, after checking its format version and checksum."""
    if not path.is_file():
        raise UserError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    try:
        with safetensors.safe_open(path, "np") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
            names = file.keys() if text else []
            arrays = {name: file.get_tensor(name) for name in names}
        description = json.loads(text or "{}")
        version = int(description.get("format", 0))
        checksum = description.pop("checksum", None)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error}") from None
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        _reject_onnx_file(path)
        raise UserError(f"{path} is damaged, truncated or not a model file ({error})") from None
    if not text:
        raise UserError(
            f"{path} is not a minidl model. To start from bare weights, name it under `pretrained`"
        )
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, newer than this minidl reads ({FORMAT_VERSION}); upgrade minidl"
        )
    if checksum != _compute_checksum(description, arrays):
        raise UserError(f"{path} is damaged: its contents do not match its checksum")
    return description, arrays


def _reject_onnx_file(path: Path) -> None:
    """Raise UserError if `path` is an ONNX file, by its suffix or its first bytes."""
    with path.open("rb") as file:
        has_signature = file.read(2 + len(_ONNX_SIGNATURE)).endswith(_ONNX_SIGNATURE)
    if has_signature or path.suffix.lower() == ".onnx":
        raise UserError(
            f"{path} is an ONNX file, which minidl writes but does not load; pass the run directory or its "
            "best.safetensors, or run the file with ONNX Runtime"
        ) from None


def _compute_checksum(description: Description, arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(description).encode())
    for name in sorted(arrays):
        digest.update(json.dumps([name, arrays[name].dtype.name, arrays[name].shape]).encode())
        digest.update(arrays[name].data)
    return digest.hexdigest()


def _strip_paths(description: Description) -> Description:
    stripped = dict(description)
    if "config" in description:
        stripped["config"] = strip_directories(description["config"])
    if description.get("pipeline") and "inputs" in description["pipeline"]:
        stripped["pipeline"] = strip_pipeline_directories(description["pipeline"])
    return stripped


def _prepare_description(description: Description, run: RunDirectory) -> Description:
    description = migrate_description(description)
    restore_directories(description["config"], run.config)
    return description


def _add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def _pop_prefixed(arrays: Arrays, prefix: str) -> Arrays:
    """Remove the `arrays` whose names start with `prefix`, and return them under their unprefixed names."""
    names = [name for name in arrays if name.startswith(prefix)]
    return {name.removeprefix(prefix): arrays.pop(name) for name in names}


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    """Return `array` as JSON. The split is metadata, so that the file's tensors remain a plain state dict."""
    data = base64.b64encode(zlib.compress(array.tobytes(), SPLIT_COMPRESSION_LEVEL))
    return {"dtype": array.dtype.str, "shape": list(array.shape), "data": data.decode()}


def _decode_split(encoded_arrays: dict[str, Any] | None, run: RunDirectory) -> StoredSplit:
    """Return the split in `encoded_arrays` (zlib, then base64), or with None that in `run`'s splits.csv."""
    if encoded_arrays is None:
        return StoredSplit(splits_csv=run.splits)
    arrays = {}
    for name, encoded in encoded_arrays.items():
        data = zlib.decompress(base64.b64decode(encoded["data"]))
        arrays[name] = np.frombuffer(data, encoded["dtype"]).reshape(encoded["shape"])
    return StoredSplit(arrays)
