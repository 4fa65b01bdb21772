"""Permutation importance on synthetic data whose informative columns are known."""

import numpy as np
import pytest
from support.reports import ReportPage, read_summary
from support.small_data import make_dense_config, write_table

import minidl
from minidl.report import importance


def read_ranked_columns(output_index=0):
    return read_summary("run")["evaluations"][output_index]["importance"]["columns"]


def read_ranking(output_index=0):
    return [column["name"] for column in read_ranked_columns(output_index)]


@pytest.mark.parametrize("folds", [1, 3])
def test_each_target_ranks_its_informative_columns_first(cli, folds):
    rng = np.random.default_rng(0)
    columns = dict(zip("abcde", rng.normal(size=(5, 600)), strict=True))
    columns["town"] = rng.choice(["north", "south", "west"], 600)
    price = 3 * columns["d"] + 1.5 * columns["b"] + 0.1 * rng.normal(size=600)
    write_table("set.csv", **columns, price=price, grade=np.where(columns["town"] == "west", "x", "y"))
    overrides = ["train.epochs=15", f"train.folds={folds}"]
    result = cli.init_and_train("set.csv", "--target", "price", "--target", "grade", overrides=overrides)
    assert read_ranking(0)[:2] == ["d", "b"] and read_ranking(1)[0] == "town" and ": d, b" in result.stdout
    # Shuffling a term adds twice its variance to the squared error.
    ranked = read_ranked_columns()
    assert [column["score"] for column in ranked[:2]] == pytest.approx([3 * 2**0.5, 1.5 * 2**0.5], rel=0.25)
    assert ranked[2]["loss"] < 0.1 * ranked[1]["loss"]


def test_large_table_takes_few_passes_over_few_rows(cli, monkeypatch):
    row_counts = []
    evaluate = importance.evaluate_split

    def count_rows(model, split, batch_size):
        row_counts.append(len(split))
        return evaluate(model, split, batch_size)

    monkeypatch.setattr(importance, "evaluate_split", count_rows)
    x = np.random.default_rng(0).standard_normal((6000, 1000), np.float32)
    np.savez("set.npz", x=x, y=3 * x[:, 777] + 2 * x[:, 40])
    config = make_dense_config(1000, 1, "mse", epochs=3, validation=0.4)
    minidl.train(config | {"layers": config["layers"][::2]}, "run", quiet=True)
    assert read_ranking()[:2] == ["777", "40"]
    assert len(row_counts) <= importance.MAX_PASS_COUNT + 10 and max(row_counts) < 1000


@pytest.mark.parametrize("overrides", [[], ["train.mirrored=true"], ["layers.features.frozen=false"]])
def test_image_beside_a_row_is_ranked_as_one_column(cli, overrides):
    rng = np.random.default_rng(0)
    photo = rng.normal(size=(400, 1, 1, 1)) + 0.1 * rng.normal(size=(400, 8, 8, 1))
    facts = rng.normal(size=(400, 3))
    layers = [
        {"name": "photo", "type": "data", "image_conf": {"channels": 1, "img_size": 8}},
        {"name": "features", "type": "fc", "size": 4, "frozen": True},
        {"name": "facts", "type": "data", "size": 3},
        {"type": "concat", "inputs": ["features", "facts"]},
        {"type": "fc", "size": 1},
    ]
    data = {"photo": photo, "facts": facts}, 3 * photo.mean((1, 2, 3)) + facts[:, 1]
    config = {"layers": layers, "loss": "mse", "optimizer": {"type": "adam", "lr": 0.05}}
    minidl.train(config, "run", ["train.epochs=20", *overrides], data=data, quiet=True)
    assert read_ranking()[:2] == ["photo", "1"]


def test_multilabel_output_has_a_ranking_and_curves(cli):
    x = np.random.default_rng(0).normal(size=(400, 5))
    np.savez("set.npz", x=x, y=1 * (x[:, 3:] > 0))
    minidl.train(make_dense_config(5, 2, "binary_cross_entropy", epochs=5), "run", quiet=True)
    text = ReportPage("run").text
    assert set(read_ranking()[:2]) == {"3", "4"} and "ROC curve" in text and "calibration" in text
