from pathlib import Path

import numpy as np
from support.texts import make_reviews

import minidl


def write_review_files(directory, count, seed=0):
    """Return each file's text by its path."""
    texts = {}
    for index, (text, label) in enumerate(zip(*make_reviews(count, seed), strict=True)):
        path = Path(directory, label, f"{index}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n", "utf-16" if index % 7 == 0 else "utf-8")
        texts[str(path)] = text
    return texts


def test_class_directories_of_text_files(cli):
    write_review_files("reviews", 160)
    texts = write_review_files("new", 30, seed=1)
    cli.init_and_train("reviews", "--pretrained", "none", overrides=["train.folds=1"])
    assert cli.evaluate("new")["accuracy"] > 0.9
    rows = cli.predict("new")
    assert {row["input"] for row in rows} == set(texts)
    probabilities = minidl.load("run").predict([texts[row["input"]] for row in rows]).probabilities
    np.testing.assert_allclose(
        [float(row["probability_positive"]) for row in rows], probabilities[:, 1], atol=1e-5
    )


def test_binary_file_is_named(cli):
    write_review_files("reviews", 40)
    Path("reviews/positive/binary.txt").write_bytes(bytes(range(256)) * 4)
    cli.run("init", "reviews", "--pretrained", "none", "--out", "net.yaml")
    assert "binary.txt" in cli.run_failing("train", "net.yaml")
