import os
import subprocess
import sys
import threading

import pytest

from minidl.errors import UserError
from minidl.utils.files import write_atomically


def write_file(path, contents=b"new", command="", overwrite=False):
    with write_atomically(path, command, overwrite) as file:
        file.write(contents)


def test_command_replaces_only_its_own_unedited_output(tmp_path):
    path = tmp_path / "nested/out"
    write_file(path, b"first", "predict")
    write_file(path, b"again", "predict")
    for other_command in ("export", ""):
        with pytest.raises(UserError, match="--overwrite"):
            write_file(path, command=other_command)
    path.write_bytes(b"Again")
    with pytest.raises(UserError, match="has changed since predict wrote it"):
        write_file(path, command="predict")
    assert path.read_bytes() == b"Again"
    write_file(path, command="predict", overwrite=True)
    assert path.read_bytes() == b"new"


def test_failed_write_keeps_the_old_file(tmp_path):
    write_file(tmp_path / "out", b"old")
    with pytest.raises(ZeroDivisionError), write_atomically(tmp_path / "out", overwrite=True) as file:
        file.write(b"partial")
        raise ZeroDivisionError
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.posix
def test_symlink_mode_and_long_name_are_preserved(tmp_path):
    target = tmp_path / ("n" * 250)
    target.touch(0o640)
    (tmp_path / "link").symlink_to(target.name)
    write_file(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o640)


@pytest.mark.posix
def test_fifo_is_written_and_not_replaced(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    writer = threading.Thread(target=write_file, args=[fifo])
    writer.start()
    assert fifo.read_bytes() == b"new" and fifo.is_fifo()
    writer.join()


@pytest.mark.posix
def test_redirected_standard_output_is_appended_to(tmp_path):
    code = (
        "from minidl.utils.files import write_atomically\n"
        "with write_atomically('/dev/stdout') as file: file.write(b' new')"
    )
    (tmp_path / "log").write_bytes(b"old")
    with (tmp_path / "log").open("ab") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert (tmp_path / "log").read_bytes() == b"old new"
