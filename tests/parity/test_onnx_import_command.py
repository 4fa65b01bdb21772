"""`minidl import` as a command: its files, its errors, and `init --pretrained` with its result."""

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image
from support.onnx_import import assert_same_function, import_file, make_graph, save_graph

import minidl
from minidl.config import load_config
from minidl.errors import UserError
from minidl.onnx.importing import operator

DENSE = (("N", 4), "h = MatMul(x, w) y = Relu(h)")
CLASSIFIER = (
    "c = Conv(n, w) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p) g = Gemm(f, v) y = Softmax(g)"
)


def get_error(cli, tmp_path, *arguments):
    message = cli.run_failing("import", "m.onnx", "--out", "net.yaml", *arguments)
    assert not list(tmp_path.glob("net.*"))
    return message


def test_files_are_replaced_only_until_they_are_edited(cli, tmp_path):
    save_graph("m.onnx", *DENSE, w=(4, 3))
    for _ in range(2):
        cli.run("import", "m.onnx", "--out", "net.yaml")
    assert load_config("net.yaml").pretrained["source"] == "net.safetensors"
    with open("net.yaml", "a") as file:
        file.write("loss: mse\n")
    assert "has changed" in cli.run_failing("import", "m.onnx", "--out", "net.yaml")


def test_unsupported_operator_is_named_and_can_be_cut_off(cli, tmp_path):
    model = make_graph(("N", 4), "h = MatMul(x, w) y = Hardmax(h)", w=(4, 3))
    model.graph.node[1].name = "decision"
    onnx.save(model, "m.onnx")
    assert "'decision' (Hardmax)" in get_error(cli, tmp_path)
    cli.run("import", "m.onnx", "--out", "net.yaml", "--output", "h")


def test_wrong_conversion_is_not_written(cli, tmp_path, monkeypatch):
    save_graph("m.onnx", *DENSE, w=(4, 3))
    cli.run("import", "m.onnx", "--out", "other.yaml")  # registers the rules
    monkeypatch.setitem(operator.RULES, "Relu", lambda node: node.inputs[0])
    assert "differs from ONNX Runtime" in get_error(cli, tmp_path)


@pytest.mark.parametrize("batch_size", ["N", 4])
def test_graph_that_mixes_samples_is_rejected(cli, tmp_path, batch_size):
    save_graph("m.onnx", (batch_size, 4), "m = ReduceMax(x, axes) y = Add(x, m)", axes=[0])
    assert "differs from ONNX Runtime" in get_error(cli, tmp_path)


def test_axis_of_any_size(cli, tmp_path):
    save_graph("m.onnx", ("N", 2, "T"), "y = Conv(x, w)", w=(3, 2, 3))
    assert "--shape" in get_error(cli, tmp_path)
    assert "2,any" in get_error(cli, tmp_path, "--shape", "3,10")
    assert "inputs are" in get_error(cli, tmp_path, "--shape", "signal=2,10")
    assert "expected 1 to" in get_error(cli, tmp_path, "--shape", "2,999999999")
    cli.run("import", "m.onnx", "--out", "net.yaml", "--shape", "x=2,10")
    assert minidl.build("net.yaml").forward(np.zeros((1, 10, 2))).shape == (1, 8, 3)


def test_damaged_file_raises_only_user_errors(tmp_path):
    contents = make_graph(
        ("N", 3, 5, 5), "n = Neg(x) " + CLASSIFIER, w=(2, 3, 1, 1), v=(2, 2)
    ).SerializeToString()
    rng = np.random.default_rng(0)
    error_count = 0
    for trial in range(150):
        damaged = bytearray(contents[: rng.integers(len(contents))] if trial % 5 == 0 else contents)
        if damaged:
            damaged[rng.integers(len(damaged))] = rng.integers(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            import_file(tmp_path / "m.onnx")
        except UserError as error:
            assert "m.onnx" in str(error)
            error_count += 1
    assert error_count > 75


def test_unsorted_nodes_and_cycles(cli, tmp_path):
    path = save_graph(tmp_path / "other.onnx", ("N", 4), "y = Relu(h) h = MatMul(x, w)", w=(4, 3))
    assert import_file(path)[1] == ["fc+relu"]
    save_graph("m.onnx", ("N", 4), "y = Relu(h) h = Add(x, y)")
    assert "cycle" in get_error(cli, tmp_path)


def test_oversized_file_and_constant(cli, tmp_path):
    save_graph("m.onnx", ("N", 4), "c = ConstantOfShape(s) y = MatMul(x, c)", s=[4, 2**40])
    assert "exceeds the limit" in get_error(cli, tmp_path)
    with open("m.onnx", "wb") as file:
        file.truncate(3 * 10**9)  # sparse
    assert "the limit is" in get_error(cli, tmp_path)


def test_functions_that_expand_exponentially(cli, tmp_path):
    model = make_graph(("N", 4), "y = local.f40(x)")
    model.opset_import.append(helper.make_opsetid("local", 1))
    for depth in range(41):
        callee = {"op_type": f"f{depth - 1}", "domain": "local"} if depth else {"op_type": "Relu"}
        nodes = [helper.make_node(inputs=[a], outputs=[b], **callee) for a, b in ("ab", "bc")]
        model.functions.append(
            helper.make_function("local", f"f{depth}", "a", "c", nodes, model.opset_import)
        )
    onnx.save(model, "m.onnx")
    assert "nodes, but the limit is" in get_error(cli, tmp_path)


def test_external_data_is_read_only_beside_the_file(tmp_path):
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(
        make_graph(*DENSE, w=(4, 3)), path, save_as_external_data=True, location="w.bin", size_threshold=0
    )
    assert_same_function(import_file(path)[0], path, (2, 4))
    outside = (path.parent / "w.bin").rename(tmp_path / "w.bin")
    (path.parent / "link.bin").symlink_to(outside)
    (path.parent / "short.bin").write_bytes(b"1234")
    causes = {"../w.bin": "own directory", str(outside): "own directory", "link.bin": "own directory"}
    for location, cause in (causes | {"w.bin": "missing", "short.bin": "truncated"}).items():
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(UserError, match=cause):
            import_file(path)


def test_names_stay_text(cli, tmp_path):
    name = "a\npretrained: evil/model\n\x1b[31m{0}: !!python/object $x"
    model = make_graph(("N", 3, 5, 5), "y = Conv(x, w)", w=(2, 3, 1, 1))
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = name
    graph.initializer[0].name = graph.node[0].input[1] = f"{name}.weight"
    onnx.save(model, "m.onnx")
    result = cli.run("import", "m.onnx", "--out", "net.yaml")
    assert "\x1b" not in result.output + (tmp_path / "net.yaml").read_text()
    config = load_config("net.yaml")
    assert config.pretrained["source"] == "net.safetensors"
    assert [layer["name"].isidentifier() for layer in config.layers] == [True, True]


@pytest.mark.parametrize(
    ("normalization", "constant", "std"),
    [("n = Identity(x)", 0.0, 58.395), ("n = Div(x, k)", 255.0, 1), ("n = Sub(x, k)", 0.5, 255)],
)
def test_imported_network_is_a_backbone(cli, tmp_path, normalization, constant, std):
    save_graph(
        "m.onnx", (1, 3, 12, 12), f"{normalization} {CLASSIFIER}", w=(8, 3, 3, 3), v=(8, 10), k=constant
    )
    rng = np.random.default_rng(0)
    for index in range(40):
        directory = tmp_path / "photos" / "rg"[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(100, size=(20, 20, 3)) + 150 * np.eye(3)[index % 2]
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    cli.run("import", "m.onnx", "--out", "net.yaml")
    result = cli.run("init", "photos", "--pretrained", "net.yaml", "--out", "tune.yaml")
    assert "backbone-normalization" in result.codes
    config = load_config("tune.yaml")
    assert config.data["std"][0] == std
    assert [layer["type"] for layer in config.layers][-4:] == ["global_pool", "batch_norm", "dropout", "fc"]
    if std == 255:
        cli.run("train", "tune.yaml", "--out", "run")
        assert list(minidl.load("run").predict(["photos/r/0.png", "photos/g/1.png"]).predictions) == [
            "r",
            "g",
        ]
