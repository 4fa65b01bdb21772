"""Evaluate the unedited recipe for detection, and score its COCO results with pycocotools.

python benchmarks/recipes/detection.py DIRECTORY [--from-masks] [ARGUMENTS OF init]

DIRECTORY has boxes in any format that minidl reads, and a test split. With --from-masks it has images/ and
masks/ instead: each connected component of a mask becomes a box, and every fifth image is a test image.
"""

import argparse
import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from minidl_commands import run_minidl
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage

from minidl.data.sources.masks.layout import list_annotations
from minidl.formats.boxes import compute_box

FOREGROUND_LEVEL = 128
TEST_INTERVAL = 5


def convert_masks(directory: Path, output_directory: Path) -> None:
    """Write the images of `directory` and the boxes of their masks in YOLO's layout."""
    for index, path in enumerate(sorted((directory / "images").iterdir())):
        split_directory = output_directory / ("train" if index % TEST_INTERVAL else "test")
        split_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, split_directory)
        mask = np.asarray(Image.open(directory / "masks" / path.name).convert("L")) >= FOREGROUND_LEVEL
        lines = []
        for rows, columns in ndimage.find_objects(ndimage.label(mask)[0]):
            corners = np.array([[columns.start, rows.start], [columns.stop, rows.stop]]) / mask.shape[::-1]
            lines.append(" ".join(map(str, [0, *corners.mean(0), *np.diff(corners, axis=0)[0]])))
        (split_directory / f"{path.stem}.txt").write_text("\n".join(lines))


def read_test_objects(directory: Path) -> dict[str, list[dict[str, Any]]]:
    """Return the test images' objects in COCO's form, with class names as ids, by the image's path."""
    listing = list_annotations(directory)
    assert listing is not None
    objects: dict[str, list[dict[str, Any]]] = {}
    for path, _, annotation in listing.splits["test"]:
        assert annotation is not None
        objects[path] = []
        for region in annotation.regions:
            xmin, ymin, xmax, ymax = compute_box(annotation, region, Image.open(path).size[::-1])
            box = {"bbox": [xmin, ymin, xmax - xmin, ymax - ymin], "area": (xmax - xmin) * (ymax - ymin)}
            objects[path].append(
                box | {"image_id": path, "category_id": region.label, "iscrowd": region.is_crowd}
            )
    return objects


def score_with_pycocotools(objects: dict[str, list[dict[str, Any]]], results_path: Path) -> list[float]:
    """Return mAP and mAP50."""
    instances = [instance for image_objects in objects.values() for instance in image_objects]
    results = [
        result | {"image_id": result["file_name"], "category_id": result["category_name"]}
        for result in json.loads(results_path.read_text())
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = {
            "images": [{"id": path} for path in objects],
            "categories": [{"id": name} for name in {instance["category_id"] for instance in instances}],
            "annotations": [instance | {"id": index} for index, instance in enumerate(instances, start=1)],
        }
        ground_truth.createIndex()
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return list(evaluation.stats[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--from-masks", action="store_true", help="derive the boxes from masks")
    options, init_arguments = parser.parse_known_args()
    directory = options.directory.resolve()
    with tempfile.TemporaryDirectory() as cache:
        config_path, run_directory, results_path = (
            Path(cache, name) for name in ("net.yaml", "run", "boxes.json")
        )
        if options.from_masks:
            convert_masks(directory, Path(cache, "data"))
            directory = Path(cache, "data")
        init = run_minidl("init", directory, *init_arguments, "--out", config_path, cache_directory=cache)
        training = run_minidl("train", config_path, "--out", run_directory, cache_directory=cache)
        metrics = json.loads(run_minidl("eval", run_directory, "--json", cache_directory=cache).stdout)
        objects = read_test_objects(directory)
        run_minidl("predict", run_directory, *objects, "--out", results_path)
        reference_map, reference_map50 = score_with_pycocotools(objects, results_path)
    print(init.stdout, training.stdout, sep="")
    print(f"init and train: {init.cpu_seconds + training.cpu_seconds:.0f} CPU s")
    print(f"minidl:      mAP50 {metrics['map50']:.4f}, mAP {metrics['map']:.4f}")
    print(f"pycocotools: mAP50 {reference_map50:.4f}, mAP {reference_map:.4f}")
    print(
        "AP50 by class:", {row["name"]: row["ap50"] and round(row["ap50"], 3) for row in metrics["classes"]}
    )


if __name__ == "__main__":
    main()
