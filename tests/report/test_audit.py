from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml


def get_leaky_column_messages(result):
    return sorted(
        {diagnostic.message for diagnostic in result.diagnostics if diagnostic.code == "leaky-column"}
    )


@pytest.mark.parametrize("is_categorical", [False, True])
def test_init_and_check_name_a_leaky_column(cli, is_categorical):
    rng = np.random.default_rng(0)
    size = rng.normal(size=300)
    price = size + rng.normal(size=300)
    target = np.where(price > 0, "high", "low") if is_categorical else price
    pd.DataFrame({"size": size, "tax": np.exp(price), "price": target}).to_csv("data.csv", index=False)
    init_result = cli.run("init", "data.csv", "--target", "price", "--out", "net.yaml")
    for result in (init_result, cli.run("check", "net.yaml")):
        (message,) = get_leaky_column_messages(result)
        assert "'tax'" in message


def test_a_leaky_column_is_named_with_its_input_and_output(cli):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 200, 3))
    np.savez("data.npz", a=a, b=b, noise=rng.normal(size=200), price=3 * b[:, 1])
    init_result = cli.run(
        "init", "data.npz", "data.inputs={a: a, b: b}", "--target=noise", "--target=price", "--out=net.yaml"
    )
    for result in (init_result, cli.run("check", "net.yaml")):
        (message,) = get_leaky_column_messages(result)
        assert "'1' of the input 'b' predicts the output 'price'" in message


def test_a_sequence_length_is_not_leaky_for_the_tags_of_tokens(cli):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 9, 200)
    is_token = np.arange(8) < lengths[:, None]
    row = np.column_stack([lengths, rng.normal(size=200)])
    text = np.where(is_token, rng.integers(5, size=is_token.shape), -1)
    tags = rng.integers(3, size=is_token.shape)
    tags[:, 7] = 2 - tags[0, 0] // 2 * 2  # the last position has one tag wherever it is not padding
    np.savez("data.npz", text=text, row=row, tags=tags * is_token, long=lengths > 4)
    layers = [
        {"name": "text", "type": "data", "token_conf": {"vocabulary": 5, "length": 8}},
        {"type": "embedding", "size": 4},
        {"name": "tags", "type": "fc", "size": 3, "flatten": False},
        {"name": "row", "type": "data", "size": 2},
        {"name": "long", "type": "fc", "size": 2},
    ]
    config = {
        "layers": layers,
        "outputs": {"tags": {}, "long": {}},
        "data": {"type": "arrays", "path": "data.npz"},
    }
    Path("net.yaml").write_text(yaml.safe_dump(config))
    (message,) = get_leaky_column_messages(cli.run("check", "net.yaml"))
    assert "'0' of the input 'row' predicts the output 'long'" in message


@pytest.mark.parametrize("data_path", ["floats.npz", "counts.npz", "files", "files.csv"])
def test_noisy_duplicates_are_counted_and_similar_signals_are_not(cli, data_path):
    rng = np.random.default_rng(0)
    similar = 1000 * np.sin(np.arange(60) / 5)[:, None] + 30 * rng.normal(size=(80, 60, 2)).cumsum(1)
    x = np.concatenate([similar, similar[:20] + rng.normal(0, 0.2, (20, 60, 2))])
    y = np.arange(100) % 2
    np.savez("floats.npz", x=x, y=y)
    np.savez("counts.npz", x=x.astype(np.int16), y=y)
    paths = [Path(f"files/{label}/{number}.npy") for number, label in enumerate(y)]
    for path, signal in zip(paths, x, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, signal)
    pd.DataFrame({"file": paths, "label": y}).to_csv("files.csv", index=False)
    cli.run("init", data_path, "--out", "net.yaml")
    assert "duplicates: 20 samples" in cli.run("check", "net.yaml").stdout
