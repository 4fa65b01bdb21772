"""Images of colored rectangles, with their boxes in each annotation format."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

CLASS_NAMES = ("blue", "red")
CLASS_COLORS = ((40, 40, 230), (230, 40, 40))
COCO_CATEGORY_IDS = (7, 3)


def draw_scene(rng, size=(48, 64), object_count=2, side_range=(10, 20)):
    """Return an image of (height, width), and its objects as (class, xmin, ymin, xmax, ymax)."""
    pixels = rng.integers(90, 150, (*size, 3), np.uint8)
    is_covered = np.zeros(size, bool)
    objects = []
    for _ in range(object_count):
        height, width = rng.integers(*side_range, 2).tolist()
        top, left = rng.integers([size[0] - height + 1, size[1] - width + 1]).tolist()
        if not is_covered[max(0, top - 2) : top + height + 2, max(0, left - 2) : left + width + 2].any():
            class_index = int(rng.integers(2))
            pixels[top : top + height, left : left + width] = CLASS_COLORS[class_index]
            is_covered[top : top + height, left : left + width] = True
            objects.append((class_index, left, top, left + width, top + height))
    return pixels, objects


def draw_scenes(count, seed=0, **options):
    """Return `count` scenes by file stem. Every fifth has no object."""
    rng = np.random.default_rng(seed)
    empty_options = options | {"object_count": 0}
    return {
        f"s{seed}_{index}": draw_scene(rng, **(empty_options if index % 5 == 4 else options))
        for index in range(count)
    }


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def format_voc(size, objects):
    """Each object takes one line, from line 3 on."""
    lines = ["<annotation>", f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"]
    for class_index, xmin, ymin, xmax, ymax in objects:
        box = f"<xmin>{xmin + 1}</xmin><ymin>{ymin + 1}</ymin><xmax>{xmax}</xmax><ymax>{ymax}</ymax>"
        lines.append(f"<object><name>{CLASS_NAMES[class_index]}</name><bndbox>{box}</bndbox></object>")
    return "\n".join([*lines, "</annotation>"])


def format_yolo(size, objects, as_polygons):
    lines = []
    for class_index, xmin, ymin, xmax, ymax in objects:
        x, y = (xmin + xmax) / 2, (ymin + ymax) / 2
        points = [(x, y), (xmax - xmin, ymax - ymin)]
        if as_polygons:
            points = [(xmin, y), (x, ymin), (xmax, y), (x, ymax)]
        lines.append(" ".join(map(str, [class_index, *np.divide(points, size[::-1]).ravel()])))
    return "\n".join(lines)


def build_coco(scenes):
    categories = [
        {"id": number, "name": name} for number, name in zip(COCO_CATEGORY_IDS, CLASS_NAMES, strict=True)
    ]
    content = {"images": [], "annotations": [], "categories": categories}
    for image_id, (stem, (pixels, objects)) in enumerate(scenes.items(), start=100):
        height, width = pixels.shape[:2]
        content["images"].append(
            {"id": image_id, "file_name": f"{stem}.png", "height": height, "width": width}
        )
        for class_index, xmin, ymin, xmax, ymax in objects:
            instance = {"id": len(content["annotations"]) + 1, "image_id": image_id, "iscrowd": 0}
            instance |= {"category_id": COCO_CATEGORY_IDS[class_index], "area": (xmax - xmin) * (ymax - ymin)}
            content["annotations"].append(instance | {"bbox": [xmin, ymin, xmax - xmin, ymax - ymin]})
    return content


def write_box_dataset(root, file_format, **scenes_by_split):
    """Write the splits as "voc", "coco", "yolo", "yolo_polygons" or "labelme", in that tool's layout."""
    root = Path(root)
    for split, scenes in scenes_by_split.items():
        image_directory = root / ("JPEGImages" if file_format == "voc" else f"images/{split}")
        image_directory.mkdir(parents=True, exist_ok=True)
        for stem, (pixels, objects) in scenes.items():
            Image.fromarray(pixels).save(image_directory / f"{stem}.png", compress_level=1)
            size = pixels.shape[:2]
            if file_format == "voc":
                write_text(root / f"Annotations/{stem}.xml", format_voc(size, objects))
            elif file_format == "labelme":
                shapes = [
                    {"label": CLASS_NAMES[index], "shape_type": "rectangle", "points": [box[2:], box[:2]]}
                    for index, *box in objects
                ]
                write_text(image_directory / f"{stem}.json", json.dumps({"shapes": shapes}))
            elif file_format != "coco":
                write_text(
                    root / f"labels/{split}/{stem}.txt", format_yolo(size, objects, file_format != "yolo")
                )
        if file_format == "voc":
            write_text(root / f"ImageSets/Main/{split}.txt", "\n".join(scenes))
        elif file_format == "coco":
            write_text(root / f"annotations/instances_{split}.json", json.dumps(build_coco(scenes), indent=1))
    if file_format.startswith("yolo"):
        write_text(root / "data.yaml", f"names: [{', '.join(CLASS_NAMES)}]")
    return root


def make_detector_config(root, size=(48, 64), epochs=12, **data_options):
    """Return the config of a small detector with a grid of 4 pixels."""
    layers = [
        {
            "name": "image",
            "type": "data",
            "image_conf": {"channels": 3, "img_size": size[1], "img_size_y": size[0]},
        }
    ]
    for stride, dilation in ((2, 1), (2, 1), (1, 1), (1, 2)):
        options = {
            "num_filters": 16,
            "filter_size": 3,
            "stride": stride,
            "dilation": dilation,
            "padding": dilation,
        }
        layers += [{"type": "conv", **options}, {"type": "batch_norm", "act": "relu"}]
    layers.append({"name": "output", "type": "conv", "num_filters": 6, "filter_size": 1})
    return {
        "layers": layers,
        "loss": "detection",
        "optimizer": {"type": "muon", "lr": 0.03},
        "train": {"batch_size": 4, "epochs": epochs, "schedule": "one_cycle"},
        "data": {"type": "boxes", "path": str(root), **data_options},
    }
