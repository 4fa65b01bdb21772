"""Outputs whose loss takes no targets."""

import numpy as np
import pytest
from support.small_runs import read_log, read_run_files, resume_run, run_until_interrupted

import minidl
from minidl.config import dump_yaml
from minidl.errors import UserError

KL_WEIGHT = 0.05


def create_vae_config(**train):
    return {
        "layers": [
            {"name": "image", "type": "data", "image_conf": {"channels": 1, "img_size": 8}},
            {"name": "encoder", "type": "fc", "size": 32, "act": "relu"},
            {"name": "mean", "type": "fc", "size": 4},
            {"name": "spread", "type": "fc", "size": 4, "inputs": ["encoder"]},
            {
                "name": "kl",
                "type": "expression",
                "inputs": ["mean", "spread"],
                "formula": "0.5 * (x1 ** 2 + exp(x2) - 1 - x2)",
            },
            {"name": "code", "type": "gaussian_sample", "inputs": ["mean", "spread"]},
            {"name": "decoder", "type": "fc", "size": 16, "act": "tanh"},
            {"name": "drawing", "type": "fc", "size": 64},
        ],
        "outputs": {"kl": {"loss": "mean", "weight": KL_WEIGHT}, "drawing": {"loss": "mse"}},
        "optimizer": {"type": "adam", "lr": 0.01},
        "train": {"batch_size": 100, "epochs": 2, **train},
        "data": {"type": "digits", "reconstruct": True},
    }


def test_loss_without_targets_adds_its_mean_and_its_gradient():
    layers = [{"type": "data", "size": 3}, {"name": "a", "type": "fc", "size": 2, "bias": False}]
    model = minidl.build({"layers": layers, "loss": "mean", "optimizer": {"type": "sgd", "lr": 1}})
    x = np.random.default_rng(0).standard_normal((5, 3))
    weight = model.state_dict()["a.weight"]
    assert model.train_batch(x) == pytest.approx((x @ weight.T).mean(), abs=1e-6)
    np.testing.assert_allclose(model.state_dict()["a.weight"], weight - x.mean(0) / 2, atol=1e-6)


def test_targets_are_needed_only_for_the_other_outputs():
    x = np.random.default_rng(0).standard_normal((5, 8, 8, 1))
    y = x.reshape(5, 64)
    forms = [y, {"drawing": y}, {"drawing": y, "kl": None}]
    assert len({minidl.build(create_vae_config()).train_batch(x, targets) for targets in forms}) == 1
    with pytest.raises(UserError, match="mse needs targets"):
        minidl.build(create_vae_config()).train_batch(x)


@pytest.mark.parametrize("folds", [1, 2])
def test_vae_trains_evaluates_and_predicts(cli, tmp_path, folds):
    (tmp_path / "net.yaml").write_text(dump_yaml(create_vae_config(folds=folds) | {"monitor": {}}))
    cli.run("check", "net.yaml")
    cli.run("train", "net.yaml", "--out", "run")
    assert read_log("run")[-1]["val_kl.loss"] > 0
    result = cli.evaluate()
    assert result["rmse"] < result["baseline"]["rmse"]
    assert result["loss"] > KL_WEIGHT * result["kl.loss"] > 0
    model = minidl.load("run")
    assert list(model.pipeline.tasks) == ["drawing"]
    assert model.predict(np.zeros((3, 8, 8, 1))).predictions.shape == (3, 64)


def test_validation_loss_is_the_weighted_sum(tmp_path):
    x = np.random.default_rng(0).standard_normal((60, 8, 8, 1)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x_train=x[:40], x_val=x[40:])
    data = {"type": "arrays", "path": str(tmp_path / "data.npz"), "reconstruct": True}
    with pytest.warns(UserWarning):
        model = minidl.train(create_vae_config(epochs=1) | {"data": data}, tmp_path / "run", quiet=True)
    outputs = model.forward(model.pipeline.encoders["image"].encode(x[40:]))
    task = model.pipeline.tasks["drawing"]
    error = np.square(outputs["drawing"] - task.for_loss(task.reshape_targets(x[40:]))).mean()
    (record,) = read_log(tmp_path / "run")
    assert record["val_kl.loss"] == pytest.approx(outputs["kl"].mean(), rel=1e-5)
    assert record["val_loss"] == pytest.approx(error + KL_WEIGHT * outputs["kl"].mean(), rel=1e-5)


def test_vae_resumes_exactly(tmp_path):
    config = create_vae_config()
    minidl.train(config, tmp_path / "uninterrupted", quiet=True)
    run_until_interrupted(20, lambda: minidl.train(config, tmp_path / "resumed", quiet=True))
    resume_run(tmp_path / "resumed")
    names = ["last.safetensors", "best.safetensors", "metrics.jsonl"]
    assert read_run_files(tmp_path / "resumed", names) == read_run_files(tmp_path / "uninterrupted", names)


def test_network_with_no_targets_at_all_trains_on_unlabeled_data(cli, tmp_path):
    np.save("x.npy", np.random.default_rng(0).standard_normal((200, 3)))
    layers = [
        {"name": "x", "type": "data", "size": 3},
        {"name": "copy", "type": "fc", "size": 3},
        {"name": "error", "type": "expression", "inputs": ["x", "copy"], "formula": "(x1 - x2) ** 2"},
    ]
    config = {"layers": layers, "loss": "mean", "data": {"type": "arrays", "path": "x.npy"}}
    (tmp_path / "net.yaml").write_text(dump_yaml(config))
    cli.run("check", "net.yaml")
    result = cli.run("train", "net.yaml", "optimizer={type: adam, lr: 0.05}", "--out", "run")
    assert not [code for code in result.codes if code.startswith("baseline")]
    evaluation = cli.evaluate()
    assert evaluation["mean_output"] == pytest.approx(evaluation["loss"], rel=1e-4)
    assert evaluation["loss"] < 0.05
    cli.run("eval", "run")
    assert len(cli.predict("x.npy")) == 200


def test_forward_starts_from_an_inner_layer():
    model = minidl.build(create_vae_config())
    x = np.random.default_rng(0).standard_normal((700, 8, 8, 1))
    expected = model.forward(x)
    for name in ("code", "decoder", "drawing"):
        np.testing.assert_allclose(
            model.forward({name: model.forward(x, name)}), expected["drawing"], atol=1e-6
        )
    from_encoder = model.forward({"encoder": model.forward(x, "encoder")})
    np.testing.assert_allclose(from_encoder["kl"], expected["kl"], atol=1e-6)
    edited = model.forward({"image": x, "mean": np.ones((700, 4))}, "code")
    np.testing.assert_array_equal(edited, 1)


@pytest.mark.parametrize(
    ("shapes", "layer", "message"),
    [
        ({"code": (2, 5)}, None, r"shape \(N, 4\)"),
        ({"kode": (2, 4)}, None, "no layer 'kode'"),
        ({"mean": (2, 4)}, None, "give 'image' too"),
        ({"code": (2, 4)}, "kl", "would not use"),
        ({"code": (2, 4), "decoder": (2, 16)}, None, "would not use the given 'code'"),
        ({"mean": (2, 4), "spread": (3, 4)}, None, "3 samples, not 2"),
    ],
)
def test_invalid_inner_inputs_are_rejected(shapes, layer, message):
    with pytest.raises(UserError, match=message):
        minidl.build(create_vae_config()).forward(
            {name: np.zeros(shape) for name, shape in shapes.items()}, layer
        )
