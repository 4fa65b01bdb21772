import json
import os
import random
import signal

import numpy as np
import pytest
from support.small_runs import (
    call_during_step,
    create_small_config,
    read_log,
    read_run_files,
    resume_run,
    run_until_interrupted,
    train_small_run,
)

import minidl
from minidl.errors import UserError
from minidl.serialization.model_file import read_model_file
from minidl.training import checkpoints
from minidl.training.checkpoints import Checkpointer
from minidl.training.trainer import Trainer


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("uninterrupted")
    train_small_run(run_directory)
    return run_directory


@pytest.mark.parametrize(
    ("step", "signal_number"), [(7, signal.SIGINT), (16, signal.SIGTERM), (48, signal.SIGINT)]
)
def test_signal_saves_and_the_resumed_run_is_identical(
    uninterrupted_run, tmp_path, monkeypatch, capsys, step, signal_number
):
    run_directory = tmp_path / "my run"
    handler = signal.getsignal(signal_number)
    call_during_step(monkeypatch, step, lambda trainer: signal.raise_signal(signal_number))
    with pytest.raises(KeyboardInterrupt):
        minidl.train(create_small_config(), run_directory)
    assert f"minidl train --resume '{run_directory}'" in capsys.readouterr().out
    assert read_model_file(run_directory / "last.safetensors").description["progress"]["step"] == step
    assert signal.getsignal(signal_number) is handler
    assert minidl.load(run_directory).pipeline.classes == list("0123456789")
    resume_run(run_directory)
    assert read_run_files(run_directory) == read_run_files(uninterrupted_run)


def test_second_signal_exits_without_saving(uninterrupted_run, tmp_path, monkeypatch):
    def interrupt_twice(trainer):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    call_during_step(monkeypatch, 5, interrupt_twice)
    with pytest.raises(KeyboardInterrupt):
        train_small_run(tmp_path)
    assert not (tmp_path / "last.safetensors").exists()
    monkeypatch.undo()
    resume_run(tmp_path)
    assert read_run_files(tmp_path) == read_run_files(uninterrupted_run)


@pytest.mark.posix
def test_closed_terminal_stops_and_saves(tmp_path, monkeypatch):
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    call_during_step(monkeypatch, 5, lambda trainer: signal.raise_signal(signal.SIGHUP))
    with pytest.raises(KeyboardInterrupt):
        train_small_run(tmp_path)
    signal.signal(signal.SIGHUP, handler)
    assert read_model_file(tmp_path / "last.safetensors").description["progress"]["step"] == 5


def test_adding_epochs_equals_one_longer_run(tmp_path):
    train_small_run(tmp_path / "uninterrupted", "train.schedule=constant")
    train_small_run(tmp_path / "resumed", "train.schedule=constant", "train.epochs=1")
    resume_run(tmp_path / "resumed", "train.epochs=3")
    assert read_run_files(tmp_path / "resumed") == read_run_files(tmp_path / "uninterrupted")


def halve_lr(model, metrics):
    model.optimizer.lr /= 2


@pytest.mark.parametrize("step", [16, 20])
def test_learning_rate_from_a_callback_survives_an_interrupt(tmp_path, step):
    config = create_small_config(train={"batch_size": 100, "epochs": 3})
    minidl.train(config, tmp_path / "uninterrupted", callbacks=[halve_lr], quiet=True)
    run_until_interrupted(
        step, lambda: minidl.train(config, tmp_path / "run", callbacks=[halve_lr], quiet=True)
    )
    minidl.train(resume=tmp_path / "run", callbacks=[halve_lr], quiet=True)
    assert [record["lr"] for record in read_log(tmp_path / "run")] == [0.02, 0.01, 0.005]
    assert read_run_files(tmp_path / "run") == read_run_files(tmp_path / "uninterrupted")


def test_learning_rate_from_a_failing_callback_is_kept_until_overridden(tmp_path):
    def halve_lr_and_fail(model, metrics):
        halve_lr(model, metrics)
        raise RuntimeError

    config = create_small_config(train={"batch_size": 100, "epochs": 2})
    with pytest.raises(RuntimeError):
        minidl.train(config, tmp_path, callbacks=[halve_lr_and_fail], quiet=True)
    resume_run(tmp_path)
    resume_run(tmp_path, "train.epochs=3", "optimizer.lr=0.003")
    resume_run(tmp_path, "train.epochs=4")
    assert [record["lr"] for record in read_log(tmp_path)] == [0.02, 0.01, 0.003, 0.003]


def get_modification_times(run_directory):
    return {path: path.stat().st_mtime_ns for path in run_directory.glob("[!.]*")}


def test_resuming_a_finished_run_does_nothing(uninterrupted_run):
    modification_times = get_modification_times(uninterrupted_run)
    model = resume_run(uninterrupted_run)
    assert get_modification_times(uninterrupted_run) == modification_times
    np.testing.assert_equal(model.state_dict(), minidl.load(uninterrupted_run).state_dict())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("layers.conv.num_filters=8", "layers.conv.num_filters was 6, and is now 8"),
        ("data.validation=0.3", "data.validation was not given, and is now 0.3"),
        ("train.batch_size=50", "train.batch_size was 100, and is now 50"),
        ("train.epochs=2", "has reached epoch 3"),
    ],
)
def test_changed_config_is_rejected_with_the_differences(uninterrupted_run, override, message):
    filenames = ["config.yaml", "last.safetensors"]
    original_contents = read_run_files(uninterrupted_run, filenames)
    with pytest.raises(UserError, match=message):
        resume_run(uninterrupted_run, "train.epochs=4", override)
    assert read_run_files(uninterrupted_run, filenames) == original_contents


def test_omitted_data_options_are_restored_from_the_checkpoint(uninterrupted_run, tmp_path, diagnostics):
    run_until_interrupted(20, lambda: train_small_run(tmp_path))
    minidl.train(create_small_config(data={"type": "digits"}), resume=tmp_path, quiet=True)
    assert "data-option-restored" in {diagnostic.code for diagnostic in diagnostics}
    assert read_run_files(tmp_path) == read_run_files(uninterrupted_run)


def train_on_arrays(directory, **arrays):
    np.savez(directory / "data.npz", **arrays)
    layers = [{"type": "data", "size": 3}, {"type": "fc", "size": 2}]
    data = {"type": "arrays", "path": directory / "data.npz"}
    train_small_run(directory / "run", layers=layers, data=data, monitor=None)


def test_changed_data_is_rejected(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(40, 3))
    labels = np.arange(40) % 2
    train_on_arrays(tmp_path, x=inputs, y=labels)
    inputs[7, 1] += 1
    np.savez(tmp_path / "data.npz", x=inputs, y=labels)
    with pytest.raises(UserError, match="has changed"):
        resume_run(tmp_path / "run", "train.epochs=4")


def test_critical_diagnostics_of_the_split_survive_resuming(tmp_path, diagnostics):
    inputs = np.random.default_rng(0).normal(size=(40, 3))
    labels = np.arange(40) % 2
    train_on_arrays(tmp_path, x_train=inputs, y_train=labels, x_test=inputs, y_test=labels)
    leakage = next(diagnostic for diagnostic in diagnostics if diagnostic.severity == "critical")
    resume_run(tmp_path / "run", "train.epochs=4")
    summary_text = (tmp_path / "run/summary.json").read_text()
    assert json.dumps(leakage.message)[1:-1] in summary_text


def test_best_model_and_early_stopping_carry_over(tmp_path, monkeypatch):
    losses = [0.5, 0.2, 0.4, 0.3, 0.1]
    epoch_weights = []

    def run_validation(trainer):
        epoch_weights.append(trainer.model.state_dict())
        return {"loss": losses[trainer.progress.epoch]}

    monkeypatch.setattr(Trainer, "_run_validation", run_validation)
    train_small_run(tmp_path, "train.patience=2", "train.epochs=2")
    resume_run(tmp_path, "train.epochs=3")
    model = resume_run(tmp_path, "train.epochs=5")
    assert [record["val_loss"] for record in read_log(tmp_path)] == losses[:4]
    np.testing.assert_equal(minidl.load(tmp_path).state_dict(), epoch_weights[1])
    np.testing.assert_equal(model.state_dict(), epoch_weights[1])
    np.testing.assert_equal(minidl.load(tmp_path / "last.safetensors").state_dict(), epoch_weights[3])


@pytest.mark.parametrize(
    ("step_seconds", "expected_steps"),
    [(0, [16, 80]), (0.1, [16, 48, 80]), (5, [10, 16, 26, 32, 42, 48, 58, 64, 74, 80])],
)
def test_checkpoint_intervals(tmp_path, monkeypatch, step_seconds, expected_steps):
    saved_steps = []
    clock = 0.0
    train_step = Trainer._train_step
    save_checkpoint = Checkpointer.save_checkpoint

    def train_step_slowly(*arguments):
        nonlocal clock
        clock += step_seconds
        return train_step(*arguments)

    def record_checkpoint(checkpointer, trainer):
        saved_steps.append(trainer.progress.step)
        save_checkpoint(checkpointer, trainer)

    monkeypatch.setattr(checkpoints.time, "monotonic", lambda: clock)
    monkeypatch.setattr(Trainer, "_train_step", train_step_slowly)
    monkeypatch.setattr(Checkpointer, "save_checkpoint", record_checkpoint)
    train_small_run(tmp_path, "train.epochs=5")
    assert saved_steps == expected_steps


def kill_process(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def train_until_killed(run_directory, overrides, rng, kill_during_save):
    """In a child process: die at a random fsync of a checkpoint, or at a random time after a random step."""
    remaining_steps = rng.randrange(12)
    remaining_syncs = rng.randrange(14)
    train_step = Trainer._train_step
    fsync = os.fsync

    def fsync_or_die(descriptor):
        nonlocal remaining_syncs
        if remaining_syncs == 0:
            kill_process()
        remaining_syncs -= 1
        fsync(descriptor)

    def schedule_kill_and_step(*arguments):
        nonlocal remaining_steps
        if remaining_steps == 0 and kill_during_save:
            os.fsync = fsync_or_die
        elif remaining_steps == 0:
            signal.signal(signal.SIGALRM, kill_process)
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 5e-3))
        remaining_steps -= 1
        return train_step(*arguments)

    def save_every_fifth_step(checkpointer, trainer):
        if trainer.progress.step % 5 == 0:
            checkpointer.save_checkpoint(trainer)

    Trainer._train_step = schedule_kill_and_step
    Checkpointer.on_step_end = save_every_fifth_step
    Checkpointer.on_epoch_end = Checkpointer.save_checkpoint
    if (run_directory / "config.yaml").exists():
        resume_run(run_directory)
    else:
        train_small_run(run_directory, *overrides)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.posix
def test_run_survives_fifty_kills(tmp_path):
    overrides = ["train.epochs=60", "train.threads=1"]
    run_directory = tmp_path / "killed"
    torn_write_count = 0
    train_small_run(tmp_path / "uninterrupted", *overrides)
    for seed in range(50):
        child_id = os.fork()
        if child_id == 0:
            try:
                train_until_killed(run_directory, overrides, random.Random(seed), seed % 2 == 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1]) == -signal.SIGKILL
        torn_write_count += any(run_directory.glob(".*.partial"))
        for path in run_directory.glob("*.safetensors"):
            read_model_file(path)
    assert torn_write_count >= 5
    assert len(read_log(run_directory)) > 5
    resume_run(run_directory)
    assert read_run_files(run_directory) == read_run_files(tmp_path / "uninterrupted")
    assert not any(run_directory.glob(".*.partial"))


def test_in_memory_run_of_format_2_asks_for_its_data_again(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(40, 3))
    config = {"layers": [{"type": "data", "size": 3}, {"type": "fc", "size": 2}], "train": {"epochs": 1}}
    minidl.train(config, tmp_path, data=(inputs, np.arange(40) % 2), quiet=True)
    with pytest.raises(UserError, match="give `data` again"):
        resume_run(tmp_path, "train.epochs=2", "data.path=/home/(in memory)")
