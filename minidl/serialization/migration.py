"""Upgrades the description in an earlier release's model file, one format version at a time."""

import copy
from collections.abc import Iterator
from typing import Any

FORMAT_VERSION = 3

type Description = dict[str, Any]

_FORMAT_1_DATE_FEATURE_COUNT = 7
_FORMAT_2_IN_MEMORY_PATH = "(in memory)"


def migrate_description(description: Description) -> Description:
    """Return `description` in the current format. Its "format" key keeps the original version."""
    version = description["format"]
    if version >= FORMAT_VERSION:
        return description
    description = copy.deepcopy(description)
    if version == 1:
        _migrate_format_1(description)
    _migrate_format_2(description)
    return description


def _migrate_format_2(description: Description) -> None:
    """Upgrade format 2 to format 3, in place.

    Format 2 did not store the split. minidl.data.split_migration recovers it when the data is read.
    """
    migrate_data_section(description["config"].get("data") or {})


def migrate_data_section(data_section: dict[str, Any]) -> None:
    """Remove format 2's placeholder path for in-memory data, which a run's config.yaml holds too."""
    if str(data_section.get("path")).endswith(_FORMAT_2_IN_MEMORY_PATH):
        del data_section["path"]


def _migrate_format_1(description: Description) -> None:
    """Upgrade format 1 to format 2, in place.

    Format 1 had one input and one output, and one flat pipeline with the fields of every modality and task.
    """
    pipeline = description["pipeline"]
    if pipeline:
        config = description["config"]
        description["pipeline"] = {
            "inputs": [_extract_encoder(pipeline, config)],
            "outputs": [_extract_task(pipeline, config)],
            "fingerprint": pipeline["fingerprint"],
            "split_rule": 1,
        }


def _extract_encoder(pipeline: Description, config: Description) -> Description:
    """Return format 2's description of the input, from format 1's `pipeline` and `config`."""
    encoder = {"name": config["layers"][0]["name"], "shape": pipeline["input_shape"]}
    if pipeline["columns"]:
        return encoder | {"type": "columns", "table": list(_iterate_scaled_columns(pipeline))}
    encoder |= {"type": "values", "mean": pipeline["mean"], "std": pipeline["std"]}
    if len(pipeline["input_shape"]) == 3:
        encoder |= {
            "type": "pictures",
            "framing": pipeline["framing"],
            "palette": pipeline["mask_palette"],
            "from_files": config["data"]["type"] in ("folders", "masks"),
        }
    return encoder


def _iterate_scaled_columns(pipeline: Description) -> Iterator[Description]:
    """Yield each column with its scaling. Format 1 listed it by feature, and scaled only a column's first."""
    feature_index = 0
    for column in pipeline["columns"]:
        if column["kind"] == "category":
            yield column
            feature_index += len(column["categories"])
        else:
            yield column | {
                "centre": pipeline["mean"][feature_index],
                "spread": pipeline["std"][feature_index],
            }
            feature_index += _FORMAT_1_DATE_FEATURE_COUNT if column["kind"] == "date" else 1
        if column["has_gaps"]:  # the missing-value indicator
            feature_index += 1


def _extract_task(pipeline: Description, config: Description) -> Description:
    """Return format 2's description of the output, from format 1's `pipeline` and `config`."""
    task = {
        "name": config["layers"][-1]["name"],
        "shape": pipeline["output_shape"],
        "type": pipeline["task"],
        "columns": pipeline["target_names"],
        "classes": pipeline["classes"],
        "values": pipeline["mask_values"],
    }
    if pipeline["classes"]:
        task["counts"] = pipeline["class_counts"]
        # The loss sets the link again, unless it is a plugin that is not loaded.
        task["link"] = "softmax" if pipeline["output_shape"][-1] > 1 else "sigmoid"
    else:
        task |= {"mean": pipeline["target_mean"], "std": pipeline["target_std"]}
    return task
