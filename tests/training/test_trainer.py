import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
import threadpoolctl
from support.small_runs import call_during_step, create_small_config, read_run_files, train_small_run

import minidl
from minidl import kernels
from minidl.data import Split
from minidl.errors import UserError
from minidl.serialization.model_file import read_model_file
from minidl.training.trainer import Trainer


def test_each_run_gets_a_new_directory_and_is_determined_by_its_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in (0, 0, 1):
        train_small_run(None, f"train.seed={seed}")
    first, same_seed, other_seed = (read_run_files(f"runs/run-{number}") for number in (1, 2, 3))
    assert first == same_seed
    assert all(first[name] != other_seed[name] for name in first)


def test_each_epoch_has_every_sample_once_in_a_new_order(tmp_path, monkeypatch):
    orders = defaultdict(list)
    get_batch = Split.get_batch

    def record_batch(split, indices, epoch=None):
        orders[epoch].extend(indices)
        return get_batch(split, indices, epoch)

    monkeypatch.setattr(Split, "get_batch", record_batch)
    train_small_run(tmp_path)
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(len(orders[0])))
    assert orders[0] != orders[1] != orders[2]


def get_thread_counts():
    pools = threadpoolctl.threadpool_info()
    blas_counts = {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}
    return kernels.get_settings().threads, blas_counts


def test_thread_limits_apply_only_during_the_run(tmp_path, monkeypatch):
    initial_counts = get_thread_counts()
    observed = []
    call_during_step(monkeypatch, 2, lambda trainer: observed.append(get_thread_counts()))
    train_small_run(tmp_path, "train.threads=3")
    kernel_count, blas_counts = observed[0]
    assert kernel_count == 3
    assert blas_counts <= {1}
    assert get_thread_counts() == initial_counts


@pytest.mark.parametrize(
    ("metric", "best_from", "best_epoch"),
    [("loss", 0, 2), ("accuracy", 0, 3), ("loss", 0.75, 3), ("accuracy", 1, 4)],
)
def test_configured_metric_selects_the_best_model(tmp_path, monkeypatch, metric, best_from, best_epoch):
    losses = [0.9, 0.2, 0.5, 0.6]
    accuracies = [0.1, 0.6, 0.8, 0.7]
    epoch_weights = []

    def run_validation(trainer):
        epoch_weights.append(trainer.model.state_dict())
        return {"loss": losses[trainer.progress.epoch], "accuracy": accuracies[trainer.progress.epoch]}

    monkeypatch.setattr(Trainer, "_run_validation", run_validation)
    model = train_small_run(
        tmp_path, f"train.best={metric}", f"train.best_from={best_from}", "train.epochs=4"
    )
    np.testing.assert_equal(model.state_dict(), epoch_weights[best_epoch - 1])
    np.testing.assert_equal(minidl.load(tmp_path).state_dict(), epoch_weights[best_epoch - 1])


def test_without_validation_the_last_model_is_the_best(tmp_path):
    model = train_small_run(tmp_path, "data.validation=0")
    np.testing.assert_equal(model.state_dict(), minidl.load(tmp_path / "last.safetensors").state_dict())


def test_options_that_need_an_unavailable_metric_are_rejected(tmp_path):
    with pytest.raises(UserError, match="need validation data"):
        train_small_run(tmp_path, "data.validation=0", "train.patience=1")
    with pytest.raises(UserError, match="did you mean 'accuracy'"):
        train_small_run(tmp_path, "train.best=acuracy")


def test_long_run_with_dead_units_has_no_leak_and_no_denormals(tmp_path, monkeypatch):
    traced_bytes = []

    def kill_units(trainer):
        weights = trainer.model.state_dict()
        weights["hidden.bias"][::2] = -1000
        trainer.model.load_state_dict(weights)

    def measure_memory(model, metrics):
        if metrics["epoch"] == 90:
            tracemalloc.start()
        traced_bytes.append(tracemalloc.get_traced_memory()[0])

    call_during_step(monkeypatch, 100, kill_units)
    image, *_, scores = create_small_config()["layers"]
    layers = [image, {"name": "hidden", "type": "fc", "size": 16, "act": "relu"}, scores]
    config = create_small_config(
        layers=layers, train={"batch_size": 8, "epochs": 105}, data="digits", monitor={}
    )
    try:
        minidl.train(config, tmp_path, callbacks=[measure_memory], quiet=True)
    finally:
        tracemalloc.stop()
    checkpoint = read_model_file(tmp_path / "last.safetensors")
    state = np.abs(np.concatenate([array.ravel() for array in checkpoint.optimizer.values()]))
    assert checkpoint.description["progress"]["step"] > 20_000
    assert (state == 0).mean() > 0.2
    assert not ((state > 0) & (state < np.finfo(np.float32).tiny)).any()
    assert traced_bytes[-2] - traced_bytes[93] < 100_000
