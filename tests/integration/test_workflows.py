"""init, check, train, eval and predict in sequence, as a user runs them."""

import csv
import io
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter
from support.datasets import generate_squares, save_image, write_class_directories, write_images_with_masks
from support.small_data import write_table

import minidl
from minidl.config import load_config

FAST_TRAINING = ["train.folds=1", "train.epochs=2"]

pytestmark = pytest.mark.usefixtures("diagnostics")


def write_customers(path, count=240):
    rng = np.random.default_rng(0)
    lines = ["id,name,age,country,zip,version,plan"]
    for number in range(count):
        age = rng.integers(20, 70)
        country = rng.choice(["NA", "DE", "FR"])
        plan = "=basic" if country == "NA" or age < 30 else "<b>pro"
        lines.append(
            f"{number + 1},person {number},{age},{country},{rng.choice(['01234', '99999'])},1,{plan}"
        )
    Path(path).write_text("\n".join(lines))


def test_table_classification(cli):
    write_customers("t.csv")
    cli.init_and_train("t.csv", "--target", "plan", overrides=["train.epochs=30"])
    assert set(load_config("net.yaml").data["exclude"]) == {"id", "name", "version"}
    assert cli.evaluate()["accuracy"] > 0.9 and cli.evaluate("t.csv")["samples"] == 240
    assert "<b>pro" in cli.run("eval", "run").stdout

    rows = ["01234;NA;60", "99999;DE;", "01234;Atlantis;55", "99999;FR;65"]
    Path("new.csv").write_text("\n".join(["ZIP;country;age", *rows]))
    # The model file is all that `predict` needs.
    shutil.copy("run/best.safetensors", "model.safetensors")
    shutil.rmtree("run")
    Path("t.csv").unlink()
    result = cli.run("predict", "model.safetensors", "new.csv")
    batch = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [batch[0]["prediction"], batch[3]["prediction"]] == ["'=basic", "<b>pro"]
    assert [row["input"] for row in batch] == [f"new.csv:{line}" for line in (2, 3, 4, 5)]
    assert "atlantis" in result.stderr.lower()
    model = minidl.load("model.safetensors")
    for row, expected in zip(rows, batch, strict=True):
        code, country, age = row.split(";")
        Path("one.csv").write_text(f"age,country,zip\n{age},{country},{code}\n")
        for inputs in ("one.csv", [{"age": age or None, "country": country, "zip": code}]):
            probability = model.predict(inputs, force=True).probabilities[0, 1]
            assert probability == pytest.approx(float(expected["probability_=basic"]), abs=1e-5)
    assert "one of the inputs" in cli.run_failing(
        "predict", "model.safetensors", "new.csv", "--out", "new.csv"
    )
    assert "result.csv" in cli.run_failing("predict", "model.safetensors", "new.csv", "--out", "result.ods")
    assert not Path("result.xlsx").exists()


def test_table_regression_is_in_the_targets_units(cli):
    Path("t.csv").write_text("x,y\n" + "".join(f"{x},{3 * x + 1}\n" for x in range(200)))
    cli.init_and_train("t.csv")
    np.testing.assert_allclose(
        minidl.load("run").predict(np.array([[50], [150]])).predictions, [151, 451], atol=10
    )
    assert cli.evaluate()["rmse"] < 10
    assert float(cli.predict("t.csv")[100]["prediction"]) == pytest.approx(301, abs=10)
    with open("t.csv", "a") as file:
        file.write("200,601\n")
    assert "changed" in cli.run_failing("eval", "run")


def test_evaluation_on_the_training_file_is_reported(cli):
    write_table("rows.csv", size=np.random.default_rng(0).uniform(0.5, 9, 40), grade=["a", "b"] * 20)
    write_table("other.csv", size=[1.1, 2.2], grade=["a", "b"])
    cli.init_and_train("rows.csv", "--target", "grade", overrides=FAST_TRAINING)
    assert "evaluated-on-training-data" in cli.run("eval", "run", "rows.csv").codes
    held_out_results = cli.run("eval", "run", "other.csv") + cli.run("eval", "run")
    assert "evaluated-on-training-data" not in held_out_results.codes


@pytest.mark.parametrize("folds", [1, 2, 3])
def test_ensemble_initializes_another_run(cli, folds):
    write_table("rows.csv", size=np.random.default_rng(0).uniform(0.5, 9, 40), grade=["a", "b"] * 20)
    cli.init_and_train("rows.csv", "--target", "grade", overrides=[*FAST_TRAINING, "train.folds=2"])
    pretrained = minidl.load("run").state_dict()
    overrides = [*FAST_TRAINING, f"train.folds={folds}", "pretrained=run/best.safetensors", "optimizer.lr=0"]
    weights = minidl.train("net.yaml", overrides=overrides, quiet=True).state_dict()
    for prefix, source_prefix in [("", ""), ("fold2.", "fold2."), ("fold3.", "")][:folds]:
        expected = pretrained[f"{source_prefix}fc_1.weight"]
        np.testing.assert_allclose(weights[f"{prefix}fc_1.weight"], expected, atol=1e-6)


def test_image_classification(cli, tmp_path):
    write_class_directories(tmp_path / "photos", ["red", "green", "blue"], 12)
    cli.init_and_train("photos", overrides=["train.epochs=25"])
    write_class_directories(tmp_path / "new", ["red", "green"], 2, size=(30, 41), seed=1)
    assert cli.evaluate("new")["accuracy"] == 1
    rows = cli.predict("new/red/1.png", "new/green")
    predictions = {Path(row["input"]).as_posix(): row["prediction"] for row in rows}
    assert predictions == {"new/red/1.png": "red", "new/green/0.png": "green", "new/green/1.png": "green"}
    model = minidl.load("run")
    pixels = np.asarray(Image.open("new/red/1.png"))
    for inputs in (pixels, [pixels], pixels[None]):
        assert np.array_equal(
            model.predict(inputs).probabilities, model.predict("new/red/1.png").probabilities
        )
    Path("new/red/empty.png").touch()
    result = cli.invoke("predict", "run", "new")
    assert (result.exit_code, result.stdout) == (2, "") and "empty.png" in result.stderr


def test_check_audits_the_data_and_names_unreadable_files(cli, tmp_path):
    write_class_directories(tmp_path / "photos/train", ["a", "b"], 7)
    write_class_directories(tmp_path / "photos/val", ["a"], 2)  # the same seed, so these are duplicates
    cli.run("init", "photos", "--out", "net.yaml")
    result = cli.run("check", "net.yaml")
    assert ["'b'", "7", "0"] in [line.split() for line in result.stdout.splitlines()]
    assert "2 training samples" in result.output and "class-absent" in result.codes
    assert "parameters" in result.stdout and "epochs will take" in result.stdout
    Path("photos/train/a/empty.png").touch()
    result = cli.invoke("check", "net.yaml")
    assert result.exit_code == 2 and "empty.png" in result.stderr and "'b'" in result.stdout


def test_predicted_masks_keep_their_size_and_values(cli, tmp_path):
    write_images_with_masks(tmp_path / "cells", 40, value=7)
    cli.init_and_train("cells/images", "--masks", "cells/masks", overrides=["train.epochs=12"])
    assert cli.evaluate()["dice"] > 0.95 and cli.evaluate("cells")["samples"] == 40
    rng = np.random.default_rng(1)
    for size in ((77, 101), (5, 30)):
        image, foreground = generate_squares(rng, size)
        cli.run("predict", "run", save_image(tmp_path / "new/a.tif", image), "--out", "out")
        mask = np.asarray(Image.open("out/a.png"))
        assert mask.shape == size and np.mean(mask == 7 * foreground) > 0.97
    assert "would overwrite" in cli.run_failing("predict", "run", "cells/images", "--out", "cells/images")

    model = minidl.load("run")
    image, foreground = generate_squares(rng, (403, 601))
    model.predict(image[:99, :99])
    tracemalloc.start()
    (mask,) = model.predict(image).predictions
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.mean(mask == 7 * foreground) > 0.97
    assert peak_bytes < 20 * image.size + 2**26  # the first layer alone would take 64 bytes a pixel


def test_antialiased_edges_are_told_from_gray_classes(cli, tmp_path):
    for path in (write_images_with_masks(tmp_path / "blurred", 4) / "masks").iterdir():
        Image.open(path).filter(ImageFilter.BoxBlur(1)).save(path)
    assert "with 2 outputs" in cli.run("init", "blurred", "--out", "blurred.yaml").stdout
    for index, path in enumerate(
        (write_images_with_masks(tmp_path / "gray", 4, value=1) / "masks").iterdir()
    ):
        save_image(path, np.asarray(Image.open(path)) * np.uint8((64, 128, 192, 255)[index]))
    assert "with 5 outputs" in cli.run("init", "gray", "--out", "gray.yaml").stdout


def test_signal_classification_from_npy_files(cli):
    rng = np.random.default_rng(0)
    y = np.arange(120) % 2
    x = np.sin(np.arange(48) * (0.3 + y[:, None, None]) + rng.uniform(0, 6, (120, 2, 1)))
    np.save("waves.npy", x)
    np.save("labels.npy", y)
    cli.init_and_train("waves.npy", "--target", "labels.npy", overrides=["train.epochs=10"])
    assert "signal_conf" in load_config("net.yaml").layers[0]
    assert [row["prediction"] for row in cli.predict("waves.npy")] == list(map(str, y))
    with pytest.raises(minidl.UserError, match="47"):
        minidl.load("run").predict(x[:, :, :47])
