"""Data-parallel training, on a real MPI."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.cli_runner import run_subprocess
from support.multi_output import MULTI_OUTPUT_CONFIG, make_multi_output_data
from support.small_runs import create_small_config, read_log, read_run_files

import minidl
from minidl import kernels
from minidl.config import dump_yaml

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
# Open MPI by default refuses root, and more ranks than cores, and gives each rank one core.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}

PLUGIN = """
import os, signal
import minidl

@minidl.register_layer("fault_injector")
class FaultInjector(minidl.Layer):
    def forward(self, x):
        if self.training and self.counters[1] == 20 and self.counters[2] > 0:  # on any rank but the root
            exec(os.environ.get("FAULT_CODE", ""))
        return x

    def backward(self, dy, x):
        return dy
"""


def launch_training(rank_count, directory, *arguments, **environment):
    assert MPIEXEC, "these tests need MPI: pip install mpi4py mpich"
    return run_subprocess(
        "train",
        *arguments,
        launcher=[MPIEXEC, "-n", str(rank_count)],
        cwd=directory,
        **OPEN_MPI,
        **environment,
    )


@pytest.fixture
def launch_with_fault(tmp_path):
    config = create_small_config()
    config["layers"].insert(4, {"type": "fault_injector"})
    (tmp_path / "net.yaml").write_text(dump_yaml(config))
    (tmp_path / "plugin.py").write_text(PLUGIN)
    return lambda *arguments, **environment: launch_training(
        2, tmp_path, "--plugin=plugin.py", *arguments, **environment
    )


@pytest.mark.parametrize("rank_count", [2, 3])
def test_ranks_give_the_weights_of_one_process(tmp_path, rank_count):
    config = create_small_config(
        optimizer={"type": "sgd", "lr": 0.05, "momentum": 0.9}, monitor={"every": 10}
    )
    config["layers"][2] = {"type": "tanh"}
    sample_count = count_training_samples(config, tmp_path)
    # The last batch has one sample, so some ranks have none.
    config["train"]["batch_size"] = next(
        size for size in range(50, sample_count) if sample_count % size == 1 and size % rank_count
    )
    (tmp_path / "net.yaml").write_text(dump_yaml(config))
    minidl.train(config, tmp_path / "single", quiet=True)
    result = launch_training(rank_count, tmp_path, "net.yaml")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("epoch 3/3") == 1
    assert f"{rank_count} ranks" in result.stdout
    assert "\x1b" not in result.stdout
    (directory,) = (tmp_path / "runs").iterdir()
    expected = minidl.load(tmp_path / "single/last.safetensors").state_dict()
    parallel = minidl.load(directory / "last.safetensors").state_dict()
    for name in expected:
        np.testing.assert_allclose(parallel[name], expected[name], atol=1e-5)
    assert read_log(directory) == [pytest.approx(line, rel=1e-4) for line in read_log(tmp_path / "single")]


def test_ranks_share_the_frozen_prefix_computation(tmp_path):
    config = create_small_config(optimizer={"type": "sgd", "lr": 0.05}, data={"type": "digits"}, monitor=None)
    config["layers"][1:4] = [{"type": "fc", "size": 40, "act": "relu", "frozen": True}]
    (tmp_path / "net.yaml").write_text(dump_yaml(config))
    minidl.train(config, tmp_path / "single", quiet=True)
    result = launch_training(3, tmp_path, "net.yaml", "--out=parallel")
    assert result.returncode == 0, result.stderr
    expected = read_log(tmp_path / "single")
    assert read_log(tmp_path / "parallel") == [pytest.approx(line, rel=1e-4) for line in expected]


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.accumulate=3", "train.batch_size=31", "train.max_steps=40"],
        ["data.augment.mixup=0.4", "data.augment.cutmix=1"],
        ["train.schedule={type: plateau, wait_epochs: 1}", "train.best=accuracy", "train.epochs=12"],
    ],
)
def test_training_options_give_the_logs_of_one_process(tmp_path, overrides):
    config = create_small_config(optimizer={"type": "sgd", "lr": 0.1, "momentum": 0.9})
    config["layers"][2] = {"name": "norm", "type": "tanh"}
    config["outputs"] = {"scores": None, "pool": {"loss": "mean", "weight": 0.1}}
    (tmp_path / "net.yaml").write_text(dump_yaml(config))
    minidl.train(config, tmp_path / "single", overrides, quiet=True)
    result = launch_training(2, tmp_path, "net.yaml", *overrides, "--out=parallel")
    assert result.returncode == 0, result.stderr
    expected = read_log(tmp_path / "single")
    assert read_log(tmp_path / "parallel") == [pytest.approx(line, rel=1e-3) for line in expected]


def test_ranks_end_together_at_max_seconds(tmp_path):
    (tmp_path / "net.yaml").write_text(dump_yaml(create_small_config()))
    result = launch_training(2, tmp_path, "net.yaml", "train.epochs=100000", "train.max_seconds=0.5")
    assert result.returncode == 0, result.stderr
    assert "reached train.max_seconds" in result.stdout


def count_training_samples(config, tmp_path):
    minidl.train(config, tmp_path / "count", ["train.epochs=1"], quiet=True)
    return (tmp_path / "count/splits.csv").read_text().count(",train")


def test_signal_to_one_rank_stops_all_and_resuming_is_exact(launch_with_fault, tmp_path):
    assert launch_with_fault("net.yaml", "--out=uninterrupted").returncode == 0
    stopped = launch_with_fault("net.yaml", "--out=resumed", FAULT_CODE="signal.raise_signal(signal.SIGTERM)")
    assert "after step 21" in stopped.stdout
    assert stopped.returncode != 0
    assert f"mpiexec -n 2 minidl train --resume resumed --plugin {tmp_path}/plugin.py" in stopped.stdout
    assert launch_with_fault("--resume=resumed").returncode == 0
    assert read_run_files(tmp_path / "resumed") == read_run_files(tmp_path / "uninterrupted")
    assert "has finished" in launch_with_fault("--resume=resumed").stdout


@pytest.mark.parametrize(
    ("fault_code", "message"),
    [("1 / 0", "ZeroDivisionError"), ("raise minidl.UserError('no good')", "no good"), ("os._exit(1)", "")],
)
def test_failure_on_one_rank_ends_the_job(launch_with_fault, fault_code, message):
    result = launch_with_fault("net.yaml", FAULT_CODE=fault_code)
    assert result.returncode != 0
    assert message in result.stderr


def test_config_error_is_printed_once(tmp_path):
    result = launch_training(2, tmp_path, "digits", "train.epoch=1")
    assert result.returncode == 2
    assert result.stderr.count("did you mean 'epochs'?") == 1


def test_launcher_of_another_mpi_is_detected(tmp_path):
    result = run_subprocess("train", "digits", cwd=tmp_path, SLURM_STEP_NUM_TASKS="2", PMI_RANK="0")
    assert result.returncode == 2
    assert "2 processes were launched, but MPI sees 1" in result.stderr


@pytest.mark.skipif(kernels.get_default_thread_count() < 2, reason="needs two cores")
def test_job_inside_slurm_has_threads_for_each_rank(tmp_path):
    inherited = {"PMI_SIZE": "1", "SLURM_STEP_NUM_TASKS": "1", "SLURM_PTY_PORT": "1"}
    result = launch_training(2, tmp_path, "digits", "train.epochs=1", OMP_NUM_THREADS="2", **inherited)
    assert "2 ranks of 2 threads" in result.stdout
    assert len(list((tmp_path / "runs").iterdir())) == 1


@pytest.mark.parametrize("inherited", [{}, {"PMI_SIZE": "4", "PMI_RANK": "0", "SLURM_PTY_PORT": "1"}])
def test_plain_command_in_a_slurm_shell_is_one_process(tmp_path, inherited):
    result = run_subprocess(
        "train", "digits", "train.epochs=1", cwd=tmp_path, SLURM_STEP_NUM_TASKS="4", **inherited
    )
    assert result.returncode == 0
    assert "rank_count" not in result.stdout


def test_sigusr1_to_the_launcher_stops_and_saves(tmp_path):
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "minidl", "train", "digits", "train.epochs=2000"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=tmp_path, env=os.environ | OPEN_MPI
    ) as job:
        next(line for line in job.stdout if line.startswith("epoch"))
        job.send_signal(signal.SIGUSR1)
        assert "Stopped and saved" in job.communicate(timeout=60)[0]
    assert '"status": "stopped"' in (tmp_path / "runs/digits-1/summary.json").read_text()


@pytest.mark.parametrize("folds", [1, 3])
def test_several_outputs_and_folds_give_the_weights_of_one_process(tmp_path, folds):
    """The last batch has one sample, so one rank's partition is empty. Class weights make them unequal."""
    x, y = make_multi_output_data(65)
    np.savez(tmp_path / "set.npz", **x, **y)
    (tmp_path / "net.yaml").write_text(dump_yaml(MULTI_OUTPUT_CONFIG))
    overrides = [
        f"train.folds={folds}",
        "train.epochs=2",
        "optimizer={type: sgd, lr: 0.1}",
        "train.best=loss",
    ]
    overrides += ["outputs.category.loss.class_weights=[1, 2, 5]", "data.validation=0"]
    assert launch_training(2, tmp_path, "net.yaml", *overrides, "--out", "two").returncode == 0
    expected = minidl.train(tmp_path / "net.yaml", tmp_path / "one", overrides, quiet=True).state_dict()
    for name, array in minidl.load(tmp_path / "two").state_dict().items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5)


def test_refit_gives_the_weights_of_one_process_and_diagnostics_print_once(tmp_path):
    inputs = np.random.default_rng(0).normal(size=100)
    rows = "".join(f"{value},{2 * value}\n" for value in inputs)
    (tmp_path / "data.csv").write_text(f"x,y\n{rows}0.5,\n")  # the last row is dropped with a warning
    config = {
        "layers": [{"type": "data", "size": 1}, {"type": "fc", "size": 1}],
        "loss": "mse",
        "optimizer": {"type": "sgd", "lr": 0.01},
        "train": {"epochs": 3},
        "data": {"type": "table", "path": "data.csv", "target": "y", "split": "time"},
    }
    (tmp_path / "net.yaml").write_text(dump_yaml(config))
    result = launch_training(2, tmp_path, "net.yaml", "--out=parallel")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("refitting") == 1
    diagnostic_lines = result.stderr.splitlines()
    assert len(diagnostic_lines) == len(set(diagnostic_lines)) > 0
    expected = minidl.train(tmp_path / "net.yaml", tmp_path / "single", quiet=True).state_dict()
    for name, array in minidl.load(tmp_path / "parallel").state_dict().items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5)
