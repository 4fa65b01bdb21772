"""The HTTP application, against `minidl predict`, and one real server on loopback."""

import base64
import gzip
import io
import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from starlette.testclient import TestClient
from support.datasets import write_class_directories, write_images_with_masks
from support.media_files import write_audio, write_chirps
from support.texts import make_reviews

import minidl
from minidl.data.manifest import get_paths
from minidl.errors import UserError
from minidl.serving.app import create_app
from minidl.utils.sandbox import Sandbox

MAX_BYTES = 2**17
RECORD = {"x": 0.5, "color": "red"}


def create_client(run_path="run"):
    return TestClient(create_app(minidl.load(run_path), MAX_BYTES))


def make_table(row_count=60):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"order_id": [f"A{index}" for index in range(row_count)]})
    table["x"] = rng.uniform(-1, 1, row_count).round(3)
    table["color"] = rng.choice(["red", "green"], row_count)
    table["day"] = (np.datetime64("2024-01-01") + rng.integers(0, 300, row_count).astype("m8[D]")).astype(str)
    table["label"] = np.where(table.x > 0, "yes", "no")
    return table


def train_table_model(directory, exclude):
    make_table().to_csv(directory / "table.csv", index=False)
    data = {"type": "table", "path": str(directory / "table.csv"), "target": "label", "exclude": exclude}
    layers = [{"type": "data", "name": "row", "size": 1}, {"type": "fc", "name": "out", "size": 2}]
    minidl.train({"layers": layers, "data": data, "train": {"epochs": 1}}, directory / "run", quiet=True)
    return directory / "run"


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    return train_table_model(tmp_path_factory.mktemp("table"), ["order_id", "day"])


@pytest.fixture(scope="module")
def client(table_run):
    return create_client(table_run)


def train_quickly(cli, *init_arguments):
    cli.init_and_train(*init_arguments, "--pretrained", "none", overrides=["train.epochs=1", "train.folds=1"])
    return create_client()


def upload(client, *paths, url="/predict"):
    return client.post(url, files=[("file", (str(path), Path(path).read_bytes())) for path in paths])


def assert_rows_equal(response, expected_rows, ignored=()):
    assert response.status_code == 200, response.text
    for record, row in zip(response.json(), expected_rows, strict=True):
        assert list(record) == list(row)
        for name in record.keys() - set(ignored):
            assert record[name] == type(record[name])(row[name])


def assert_rejected(response, status, cause):
    assert response.status_code == status, response.text
    assert cause in response.json()["error"]


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".xlsx", ".parquet"])
def test_uploaded_table_gives_the_rows_of_predict(cli, client, table_run, suffix):
    Path("run").symlink_to(table_run)
    path = f"new{suffix}"
    method = {".xlsx": "to_excel", ".parquet": "to_parquet"}.get(suffix, "to_csv")
    getattr(make_table(9), method)(path, index=False)
    expected_rows = cli.predict(path, "--keep", "day", "--threshold", "0.3")
    query = "/predict?keep=day&threshold=0.3"
    assert_rows_equal(upload(client, path, url=query), expected_rows)
    assert_rows_equal(client.post(f"{query}&filename={path}", content=Path(path).read_bytes()), expected_rows)
    assert_rows_equal(client.post(query, json=make_table(9).to_dict("records")), expected_rows, ["input"])


def test_warnings_are_in_a_bounded_header_and_unseen_categories_are_not_kept(table_run):
    model = minidl.load(table_run)
    client = TestClient(create_app(model, MAX_BYTES))
    assert "Minidl-Warnings" not in client.post("/predict", json=[RECORD]).headers
    response = client.post("/predict", json=[RECORD | {"color": "\r\n😀" * 5000}])
    (warning,) = json.loads(response.headers["Minidl-Warnings"])
    assert warning["code"] == "category-unseen"
    assert not model.pipeline.encoders["row"].key_by_code


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "empty"),
        (b"[{", 400, "not valid JSON"),
        (b"[" * 10_000, 400, "not valid JSON"),
        (b'[{"x": 1, "color": "\\ud800"}]', 400, "not valid JSON"),
        (b'{"x": 1}', 400, "list"),
        (b"[]", 400, "at least one"),
        (b'[{"x": 1}, 2]', 400, "item 0"),
        (b'[{"color": "red"}]', 422, "no column 'x'"),
        (b'[{"x": "abc", "color": "red"}]', 422, "'abc'"),
        (b'[{"x": 1e999, "color": "red"}]', 422, "'inf'"),
        (b'[{"x": 1' + b"0" * 400 + b', "color": "red"}]', 422, "'x'"),
        (b'[{"x": 1e6, "color": "red"}]', 422, "far outside"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_body_gets_its_cause(client, body, status, cause):
    assert_rejected(client.post("/predict", content=body), status, cause)


def test_bad_options_and_headers_get_their_cause(client):
    assert client.post("/predict?force=true", json=[RECORD | {"x": 1e6}]).status_code == 200
    assert_rejected(client.post("/predict?layer=out", json=[RECORD]), 400, "'layer'")
    assert_rejected(client.post("/predict?threshold=high", json=[RECORD]), 400, "'high'")
    assert_rejected(client.post("/predict?interval=0.9", json=[RECORD]), 422, "regression")
    assert_rejected(client.post("/predict", content=b"x", headers={"Content-Encoding": "br"}), 415, "gzip")
    assert_rejected(client.post("/predict", content=b"x", headers={"Content-Encoding": "gzip"}), 400, "gzip")
    form_headers = {"Content-Type": "multipart/form-data"}
    assert_rejected(client.post("/predict", content=b"x", headers=form_headers), 400, "form")
    assert_rejected(client.get("/predict"), 405, "Method")


def test_any_json_gets_an_answer_or_a_4xx(tmp_path):
    client = create_client(train_table_model(tmp_path, ["order_id"]))
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
    values = st.recursive(
        scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4
    )
    records = st.fixed_dictionaries({"x": values, "color": values, "day": values}, optional={"id": values})

    @given(st.lists(records, max_size=3) | values)
    def check_status(content):
        assert client.post("/predict?force=1", content=json.dumps(content)).status_code in (200, 400, 422)

    check_status()


def test_size_limit_covers_chunks_and_decompression(client, tmp_path):
    body = json.dumps([RECORD]).encode()
    padded_body = body.ljust(MAX_BYTES)
    gzip_headers = {"Content-Encoding": "gzip"}
    assert (
        client.post("/predict", content=gzip.compress(padded_body), headers=gzip_headers).status_code == 200
    )
    assert client.post("/predict", content=iter([padded_body])).status_code == 200
    limit = f"{MAX_BYTES:,}"
    assert_rejected(client.post("/predict", content=padded_body + b" "), 413, limit)
    assert_rejected(client.post("/predict", content=iter([padded_body, b" "])), 413, limit)
    compressed_body = gzip.compress(padded_body + b" ")
    assert_rejected(client.post("/predict", content=compressed_body, headers=gzip_headers), 413, limit)

    half_table = gzip.compress(b"x,color,note\n" + (b"1,red," + b"a" * 1000 + b"\n") * 80)
    assert client.post("/predict", files=[("file", ("a.csv.gz", half_table))]).status_code == 200
    assert_rejected(client.post("/predict", files=[("file", ("a.csv.gz", half_table))] * 2), 413, limit)
    np.savez_compressed(tmp_path / "zeros.npz", x=np.zeros((MAX_BYTES, 2)))
    assert_rejected(upload(client, tmp_path / "zeros.npz"), 413, limit)
    pd.DataFrame([RECORD] * 5000).to_parquet(tmp_path / "rows.parquet")
    assert_rejected(upload(client, tmp_path / "rows.parquet"), 413, "rows")
    assert_rejected(client.post("/predict", json=[{str(key): 0} for key in range(1000)]), 413, "cells")


def test_upload_name_is_never_a_path(client, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    name = "../escaped.csv"
    response = client.post("/predict", files={"file": (name, b"x,color\n1,red\n")})
    assert response.json()[0]["input"] == f"{name}:2"
    assert_rejected(client.post("/predict", files={"file": (name, b"x,color\nabc,red\n")}), 422, f"{name}:2")
    assert not list(tmp_path.iterdir())


def test_sandbox_hides_whether_a_path_exists(tmp_path):
    with Sandbox(MAX_BYTES).activate():
        for path in (tmp_path, tmp_path / "absent"):
            with pytest.raises(UserError, match="opens no path"):
                get_paths(str(path))


@pytest.mark.parametrize("layout", ["table", "directories"])
def test_text_that_names_a_file_stays_a_text(cli, layout):
    texts, labels = make_reviews(60)
    pd.DataFrame({"text": texts, "label": labels}).to_csv("reviews.csv", index=False)
    for index, (text, label) in enumerate(zip(texts, labels, strict=True)):
        Path("set", str(label)).mkdir(parents=True, exist_ok=True)
        Path("set", str(label), f"{index}.txt").write_text(text)
    client = train_quickly(cli, *(["reviews.csv", "--target", "label"] if layout == "table" else ["set"]))
    for text in ["reviews.csv", "set", f"set/{labels[0]}/0.txt", texts[0]]:
        (record,) = client.post("/predict", json=[text]).json()
        expected = minidl.load("run").predict(np.array([text], object))
        assert list(record.values())[2:] == pytest.approx(expected.probabilities[0], abs=1e-6)
    cause = "a.png is not a table" if layout == "table" else "a.png is not a .txt file"
    assert_rejected(client.post("/predict", files={"file": ("a.png", b"x")}), 422, cause)


def test_images_are_uploaded_and_never_opened(cli):
    write_class_directories(Path("set"), ["a", "b"])
    client = train_quickly(cli, "set")
    paths = sorted(map(str, Path("set").rglob("*.*")))[:3]
    assert_rows_equal(upload(client, *paths), cli.predict(*paths))
    response = client.post(
        "/predict", content=Path(paths[0]).read_bytes(), headers={"Content-Type": "image/png"}
    )
    assert_rows_equal(response, cli.predict(paths[0]), ["input"])
    for content in (paths, [paths], [{"image": paths[0]}], [[1], [1, 2]]):
        assert client.post("/predict", json=content).status_code in (400, 422)
    assert_rejected(
        client.post("/predict", files={"file": ("a.png", b"%PDF")}), 422, "a.png: the format is PDF"
    )
    for name in ("large.png", "large.tif"):
        Image.new("L", (1000, 1000)).save(name, compression="tiff_deflate")
        assert_rejected(upload(client, name), 413, "1,000,000")


def test_cells_name_only_attachments(cli):
    write_class_directories(Path("set"), ["a", "b"])
    paths = sorted(Path("set").rglob("*.*"))
    table = pd.DataFrame({"photo": map(str, paths), "label": [path.parent.name for path in paths]})
    table.to_csv("photos.csv", index=False)
    client = train_quickly(cli, "photos.csv", "--target", "label")
    attachments = [("attachment", (str(path), path.read_bytes())) for path in paths]
    response = client.post(
        "/predict", files=[("file", ("photos.csv", table.to_csv(index=False))), *attachments]
    )
    assert_rows_equal(response, cli.predict("photos.csv"))
    response = client.post("/predict", data={"records": table.to_json(orient="records")}, files=attachments)
    assert_rows_equal(response, cli.predict("photos.csv"), ["input"])
    assert_rejected(upload(client, "photos.csv"), 422, "opens no path")
    assert_rejected(client.post("/predict", json=[{"photo": str(paths[0].resolve())}]), 422, "opens no path")


def test_mask_is_the_file_that_predict_writes(cli):
    write_images_with_masks(Path("set"))
    client = train_quickly(cli, "set")
    path = min(Path("set/images").iterdir())
    cli.run("predict", "run", path, "--out", "mask.png")
    (record,) = upload(client, path).json()
    content = base64.b64decode(record["prediction"].removeprefix("data:image/png;base64,"))
    np.testing.assert_array_equal(Image.open(io.BytesIO(content)), Image.open("mask.png"))


def test_audio(cli):
    write_chirps(Path("set"), 6)
    client = train_quickly(cli, "set")
    paths = sorted(map(str, Path("set/up").iterdir()))
    assert_rows_equal(upload(client, *paths), cli.predict(*paths))
    assert_rejected(upload(client, write_audio("long.flac", np.zeros(2 * MAX_BYTES))), 413, "samples")


def test_arrays_with_several_inputs_and_outputs():
    layers = [
        {"type": "data", "name": "left", "size": 2},
        {"type": "data", "name": "right", "image_conf": {"channels": 1, "img_size": 2}},
        {"type": "fc", "name": "value", "size": 1, "inputs": ["left"]},
        {"type": "conv", "name": "map", "num_filters": 2, "filter_size": 1, "inputs": ["right"]},
    ]
    model = minidl.build({"layers": layers, "outputs": {"value": {"loss": "mse"}, "map": {"loss": "mse"}}})
    client = TestClient(create_app(model, MAX_BYTES))
    inputs = {"left": [1, 2], "right": [[[1], [2]], [[3], [4]]]}
    (record,) = client.post("/predict", json=[inputs]).json()
    expected = model.forward({name: np.array([values]) for name, values in inputs.items()})
    assert record["prediction_value"] == pytest.approx(expected["value"][0, 0], rel=1e-6)
    np.testing.assert_allclose(record["prediction_map"], expected["map"][0])
    assert_rejected(client.post("/predict", json=[inputs, inputs | {"left": [1]}]), 422, "shape")
    assert_rejected(client.post("/predict", json=[inputs | {"left": ["a.npy"]}]), 400, "numeric")


def test_openapi_description_has_the_columns_and_the_limit(client):
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    assert list(schema["items"]["anyOf"][0]["properties"]) == ["x", "color"]
    assert f"{MAX_BYTES:,}" in operation["requestBody"]["description"]


def test_command_listens_on_loopback(cli, table_run):
    command = [sys.executable, "-m", "minidl", "serve", table_run, "--port", "0"]
    environment = os.environ | {"PYTHONPATH": str(Path(minidl.__file__).parents[1])}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            assert json.load(open_url(f"{url}/health")) == {"status": "ok"}
            (record,) = json.load(open_url(f"{url}/predict", json.dumps([RECORD]).encode()))
            assert record["prediction"] == minidl.load(table_run).predict([RECORD]).predictions[0]
            assert "cannot listen" in cli.run_failing("serve", table_run, "--port", url.rpartition(":")[2])
        finally:
            server.terminate()
