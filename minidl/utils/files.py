"""Atomic file writes, file locks, and the rule for replacing an existing file.

Without `overwrite`, a command replaces only a file that it wrote at that path and that is unchanged since.
The evidence is a SHA-256 digest of the contents, stored in the cache directory.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from minidl.errors import UserError
from minidl.utils import system

type PathLike = str | os.PathLike[str]

_PARTIAL_FILE_NAME = re.compile(r"\.minidl-[0-9a-f]{16}\.partial")
# Some network file systems return these from fsync or flock.
_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_MAX_SYMLINK_DEPTH = 40


def get_cache_directory() -> Path:
    """Return $MINIDL_CACHE, or else `minidl` under $XDG_CACHE_HOME or ~/.cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "minidl"
    return Path(os.environ.get("MINIDL_CACHE") or default)


@contextlib.contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Turn an OSError inside the block into a UserError that names `path`."""
    try:
        yield
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        raise
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def write_atomically(path: PathLike, command: str = "", overwrite: bool = False) -> Iterator[BinaryIO]:
    """Yield a seekable binary file that becomes `path` if the block succeeds. Creates parent directories.

    `command` is the writing command, which may replace this output later. Without it, only `overwrite` can.
    """
    require_replaceable(path, command, overwrite)
    with translate_write_errors(path):
        writer = _write_to_stream(path) if is_stream(path) else _write_to_file(path, command)
        with writer as file:
            yield file


def require_replaceable(path: PathLike, command: str = "", overwrite: bool = False) -> None:
    """Raise the UserError that `write_atomically` would, so that a command can fail before long work."""
    with translate_write_errors(path):
        if is_stream(path) or not os.path.exists(path):
            return
        if os.path.isdir(path):
            raise UserError(f"cannot write {path}: it is a directory")
        if not os.access(path, os.W_OK):  # renaming over it would succeed
            raise UserError(f"cannot write {path}: it is read-only")
        if overwrite or not os.path.getsize(path):
            return
        reason = "exists"
        if command:
            reason = f"exists, and is no earlier output of {command}"
            with contextlib.suppress(OSError):
                if _get_digest_path(path, command).read_bytes() == _hash_file(path):
                    return
                reason = f"has changed since {command} wrote it"
    raise UserError(f"{path} {reason}; choose another name, or pass --overwrite (in Python, overwrite=True)")


def is_stream(path: PathLike) -> bool:
    """Return whether `path` is a pipe, a device or an open descriptor, which is never replaced."""
    is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special or _find_descriptor(path) is not None


def sync_descriptor(descriptor: int) -> None:
    """Flush an open file or directory to the disk, where the file system supports that."""
    with _ignore_unsupported_operation():
        os.fsync(descriptor)


@contextlib.contextmanager
def lock_file(path: Path, busy_message: str = "") -> Iterator[None]:
    """Hold an exclusive lock on `path` for the block. The lock ends with the process.

    If another process holds it, wait, or raise a UserError with the message `busy_message` if one is given.
    """
    with contextlib.ExitStack() as stack:
        with translate_write_errors(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("ab"))
            try:
                with _ignore_unsupported_operation():
                    system.lock_descriptor(file.fileno(), blocking=not busy_message)
                    # Closing is not enough, since a forked child may keep the file open.
                    stack.callback(system.unlock_descriptor, file.fileno())
            except BlockingIOError:
                raise UserError(busy_message) from None
        yield


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that killed processes left in `directory`, which the caller has locked."""
    for path in directory.iterdir():
        if _PARTIAL_FILE_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _ignore_unsupported_operation() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise


@contextlib.contextmanager
def _write_to_file(path: PathLike, command: str) -> Iterator[BinaryIO]:
    """Yield a temporary file beside `path`, then rename it to `path` and record its digest for `command`."""
    target = Path(os.path.realpath(path))  # a symlink stays a symlink
    target.parent.mkdir(parents=True, exist_ok=True)
    partial_path = target.with_name(f".minidl-{os.urandom(8).hex()}.partial")
    try:
        with partial_path.open("x+b") as file:
            with contextlib.suppress(OSError):  # a new file, or a file system without modes
                shutil.copymode(target, partial_path)
            yield file
            file.flush()
            sync_descriptor(file.fileno())
        system.replace_file(partial_path, target)
    finally:
        partial_path.unlink(missing_ok=True)
    _sync_directory(target.parent)
    if command:
        with contextlib.suppress(OSError):  # without a digest the next write is rejected, which is safe
            digest_path = _get_digest_path(target, command)
            digest_path.parent.mkdir(parents=True, exist_ok=True)
            digest_path.write_bytes(_hash_file(target))


def _sync_directory(directory: Path) -> None:
    """Make a rename in `directory` durable, unless the directory is not readable."""
    with contextlib.suppress(PermissionError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _write_to_stream(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a seekable temporary file, then copy it to the stream `path`."""
    with tempfile.NamedTemporaryFile() as file:
        yield cast(BinaryIO, file.file)
        file.seek(0)
        descriptor = _find_descriptor(path)  # reopening it would truncate a file that the shell appends to
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            shutil.copyfileobj(file, stream)


def _find_descriptor(path: PathLike) -> int | None:
    """Return the file descriptor that a path such as /dev/stdout or /dev/fd/3 refers to, or None."""
    link = Path(path)
    for _ in range(_MAX_SYMLINK_DEPTH):
        if link.name.isdecimal() and os.path.realpath(link.parent) == os.path.realpath("/dev/fd"):
            return int(link.name)
        if not link.is_symlink():
            return None
        link = link.parent / link.readlink()
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


def _get_digest_path(path: PathLike, command: str) -> Path:
    """Return the cache file that holds the digest of what `command` last wrote to `path`."""
    name = hashlib.sha256(os.fsencode(f"{command} {os.path.realpath(path)}")).hexdigest()
    return get_cache_directory() / "receipts" / name


def _hash_file(path: PathLike) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
