import errno
import os
import re
import shutil
from pathlib import Path

import pytest
from support.cli_runner import run_subprocess
from support.small_runs import (
    call_during_step,
    create_small_config,
    read_log,
    read_run_files,
    resume_run,
    train_small_run,
)

import minidl
from minidl.config import dump_yaml
from minidl.errors import UserError
from minidl.utils import system


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("original")
    train_small_run(run_directory)
    return run_directory


@pytest.fixture
def run(original_run, tmp_path):
    return Path(shutil.copytree(original_run, tmp_path / "run"))


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_run_is_replaced_only_on_request(run, original_run):
    (run / "notes.txt").write_text("the user's")
    with pytest.raises(UserError, match=re.escape(f"{run} already holds a run")):
        train_small_run(run)
    with pytest.raises(UserError):
        minidl.train(create_small_config(data={"type": "idx", "path": "nowhere"}), run, overwrite=True)
    assert read_run_files(run) == read_run_files(original_run)

    minidl.train(create_small_config(monitor=None), run, ["train.epochs=1"], overwrite=True)
    assert len(read_log(run)) == 1
    assert (run / "notes.txt").exists()
    assert not (run / "histograms.jsonl").exists()


@pytest.mark.parametrize("deleted_files", [["last.safetensors"], ["last.safetensors", "summary.json"]])
def test_run_without_its_checkpoint_is_not_restarted(run, deleted_files):
    for filename in deleted_files:
        (run / filename).unlink()
    original_files = read_all_files(run)
    with pytest.raises(UserError, match="resume"):
        resume_run(run, "train.epochs=1")
    assert read_all_files(run) == original_files


def test_directory_with_the_users_files_is_not_a_run(cli):
    Path("config.yaml").write_text("# the user's\n" + dump_yaml(create_small_config()))
    for filename in ("splits.csv", "report.html", "summary.json"):
        Path(filename).write_text('{"status": "other"}')
    original_files = read_all_files(".")
    for command_line in ("train config.yaml --out .", "train --resume .", "report ."):
        assert "--resume" not in cli.run_failing(*command_line.split())
        assert read_all_files(".") == original_files


def test_second_process_cannot_use_a_locked_directory(tmp_path, monkeypatch, original_run):
    results = []
    call_during_step(
        monkeypatch, 20, lambda trainer: results.append(run_subprocess("train", "--resume", tmp_path))
    )
    train_small_run(tmp_path)
    assert results[0].returncode == 2
    assert results[0].stderr == f"error: {tmp_path} is in use by another run\n"
    assert read_run_files(tmp_path) == read_run_files(original_run)


def test_unwritable_directory_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=re.escape(f"cannot write {tmp_path / 'file/run'}")):
        train_small_run(tmp_path / "file/run")


def make_failing_function(error_number):
    def raise_error(*arguments, **options):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


# Windows syncs no directories, so a run there makes fewer calls.
@pytest.mark.parametrize("successful_sync_count", range(0, 16 if os.name == "posix" else 10, 2))
def test_full_disk_leaves_earlier_results_intact(run, monkeypatch, successful_sync_count):
    sync_functions = iter([os.fsync] * successful_sync_count)

    def fsync_until_full(descriptor):
        next(sync_functions, make_failing_function(errno.ENOSPC))(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_full)
        with pytest.raises(UserError, match=f"cannot write {re.escape(str(run))}.*No space left"):
            resume_run(run, "train.epochs=4")
    assert not any(run.glob(".*.partial"))
    minidl.load(run)
    resume_run(run, "train.epochs=4")
    assert [record["epoch"] for record in read_log(run)] == [1, 2, 3, 4]


def test_file_system_without_locks_or_fsync(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "lock_descriptor", make_failing_function(errno.ENOLCK))
    monkeypatch.setattr(os, "fsync", make_failing_function(errno.EINVAL))
    train_small_run(tmp_path)
    assert len(read_log(tmp_path)) == 3


@pytest.mark.parametrize("override", ["layers.scores.size=2000000000", "layers.conv.padding=100000"])
def test_network_too_large_for_memory_writes_nothing(tmp_path, override):
    with pytest.raises(UserError, match=r"needs about .*'(scores|conv|norm)"):
        train_small_run(tmp_path, override, "layers.conv.num_filters=600")
    assert not any(tmp_path.glob("[!.]*"))
