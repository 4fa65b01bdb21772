import numpy as np
import pytest
from support.media_files import write_json

from minidl.errors import UserError
from minidl.formats.annotations import (
    list_annotated_classes,
    rasterize_annotation,
    read_json_annotations,
    read_yolo_annotation,
    read_yolo_class_names,
)

Y, X = np.mgrid[:30, :40] + 0.5


def rasterize_json(tmp_path, content, **options):
    annotations = read_json_annotations(write_json(tmp_path / "a.json", content))
    return rasterize_annotation(annotations[0], (30, 40), list_annotated_classes(annotations), **options)


def make_coco(*segmentations, height=30):
    """Each segmentation has a class of its own: "a", "b" and so on."""
    return {
        "images": [{"id": 3, "file_name": "a.jpg", "height": height, "width": 40}],
        "categories": [{"id": index, "name": name} for index, name in enumerate("abc")],
        "annotations": [
            {"image_id": 3, "category_id": index, "segmentation": segmentation}
            for index, segmentation in enumerate(segmentations)
        ],
    }


def make_square(start, end):
    return [[start, start, end, start, end, end, start, end]]


def make_labelme_rectangle(label, start, end):
    return {"label": label, "shape_type": "rectangle", "points": [[start, start], [end, end]]}


@pytest.mark.parametrize("seed", range(5))
def test_triangle_covers_the_pixel_centers_inside_it(tmp_path, seed):
    vertices = np.random.default_rng(seed).uniform(-5, 45, (3, 2))
    edges = zip(vertices, np.roll(vertices, 1, 0), strict=True)
    sides = sum(np.sign((x1 - x0) * (Y - y0) - (y1 - y0) * (X - x0)) for (x0, y0), (x1, y1) in edges)
    assert np.array_equal(rasterize_json(tmp_path, make_coco([vertices.ravel().tolist()])), abs(sides) == 3)
    (tmp_path / "a.txt").write_text("7 " + " ".join(map(str, (vertices / [40, 30]).ravel())) + "\r\n\r\n")
    yolo_mask = rasterize_annotation(read_yolo_annotation(str(tmp_path / "a.txt")), (30, 40), ["none", "7"])
    assert np.array_equal(yolo_mask, abs(sides) == 3)


@pytest.mark.parametrize(
    "counts", [[95, 20, 10, 20, 14, 2, 1039], "o2d0:04^OQP1"]
)  # the text is pycocotools'
def test_run_length_encoding(tmp_path, counts):
    expected = np.zeros((30, 40), int)
    expected[5:25, 3:5] = 1
    expected[9:11, 5] = 1
    assert np.array_equal(rasterize_json(tmp_path, make_coco({"counts": counts, "size": [30, 40]})), expected)


@pytest.mark.parametrize("order", [1, -1])
def test_smaller_coco_objects_are_drawn_last(tmp_path, order):
    content = make_coco(make_square(10, 14), make_square(5, 20), make_square(0, 30))
    content["annotations"] = content["annotations"][::order]
    assert np.bincount(rasterize_json(tmp_path, content).ravel()).tolist() == [300, 16, 225 - 16, 900 - 225]


def test_format_2_models_keep_the_file_order(tmp_path):
    content = make_coco(make_square(10, 14), make_square(0, 30))
    assert 1 not in rasterize_json(tmp_path, content, keep_file_order=True)


def test_labelme_order_is_followed_unless_it_hides_a_shape(tmp_path):
    shapes = [("a", 10, 13), ("b", 0, 5), ("c", 4, 25)]
    mask = rasterize_json(tmp_path, {"shapes": [make_labelme_rectangle(*shape) for shape in shapes]})
    assert np.bincount(mask.ravel()).tolist()[1:] == [16, 36 - 4, 22 * 22 - 16]


def test_labelme_shapes(tmp_path):
    shapes = [
        {"label": "roof", "points": [[2, 2], [20, 2], [20, 10], [2, 10]]},
        make_labelme_rectangle("_background_", 6, 4),
        {"label": "ball", "shape_type": "circle", "points": [[30, 20], [30, 26]]},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[0, 28], [39, 29]]},
    ]
    mask = rasterize_json(tmp_path, {"shapes": shapes})
    assert (mask == 2).sum() == 19 * 9 - 9
    assert (mask[28:] == -1).all()
    distances = np.hypot(X - 30.5, Y - 20.5)
    assert (mask[distances < 6] == 1).all()
    assert (mask[distances > 7] != 1).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_coco(make_square(0, 5), height=60), "40x60"),
        (make_coco({"counts": [5, 10**12]}), "1,200 pixels"),
        (make_coco(make_square(0, 5), []), "box of 'b'"),
        ({"shapes": [{"label": "a", "shape_type": "point", "points": [[1, 1]]}]}, "point of 'a'"),
        ({"shapes": [{"points": []}]}, "'label'"),
    ],
)
def test_invalid_annotation_names_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=r"a\.json.*" + message):
        rasterize_json(tmp_path, content)


@pytest.mark.parametrize("line", ["0 .1 .1 .5 .1 .5", "cat .1 .1 .5 .1 .5 .5", "0 10 10 50 10 50 50", "0"])
def test_invalid_yolo_line_is_named(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"0 .1 .1 .5 .1 .5 .5\n{line}\n")
    with pytest.raises(UserError, match=r"a\.txt:2"):
        read_yolo_annotation(str(tmp_path / "a.txt"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "names: [yes, no]"),
        ("data.yaml", "names:\n  1: no\n  0: yes"),
        ("classes.txt", "yes\nno\n"),
    ],
)
def test_yolo_class_names(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_yolo_class_names(str(tmp_path / name)) == {"0": "yes", "1": "no"}
