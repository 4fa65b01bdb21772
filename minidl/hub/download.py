"""Locates a model's files on disk or on the Hugging Face hub. The hub is queried only for uncached files."""

import functools
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

from minidl.errors import UserError
from minidl.utils.terminal import print_note

WEIGHTS_FILENAME = "model.safetensors"
METADATA_TIMEOUT_SECONDS = 10.0  # for one request; the hub client's own default
MAX_ATTEMPTS = 4
FIRST_BACKOFF_SECONDS = 0.5  # doubled after each attempt
MAX_BACKOFF_SECONDS = 10.0  # caps a server's Retry-After
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
MAX_CLIENT_TIMEOUT_SECONDS = 2_000_000  # the client cannot connect with a timeout of 2**31 ms or more
MAX_CAUSE_LENGTH = 300  # characters of a client error that are quoted in a message

_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
_HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class HubUnavailableError(UserError):
    """A request to the hub failed, after any retries. The message gives the cause."""


@dataclass(frozen=True)
class Repository:
    """A model's files: a local file or directory, or a repository on the hub."""

    source: str
    """An absolute path, or OWNER/NAME."""
    revision: str | None = None

    @classmethod
    def from_source(cls, source: str, revision: str | None = None, path: str | None = None) -> Repository:
        """Resolve `source` as a path if that exists, and otherwise as OWNER/NAME on the hub.

        `path` is the absolute form of `source`; by default it is resolved from the working directory.
        """
        path = path or os.path.abspath(source)
        if os.path.exists(path):
            if revision:
                raise UserError(f"revision {revision!r} needs a model on the hub, but {path} is a local path")
            return cls(path)
        if source.endswith(_WEIGHTS_SUFFIXES) or not _HUB_NAME_PATTERN.fullmatch(source):
            raise UserError(
                f"pretrained weights: {path} does not exist (a model on the hub is named OWNER/NAME)"
            )
        return cls(source, revision)

    def find_file(self, filename: str) -> Path | None:
        """Return the local path of `filename`, downloading it if necessary, or None if the model lacks it."""
        local_path = self._find_local_file(filename)
        if local_path is None:
            return self._download_file(filename)
        return local_path or None

    def require_file(self, filename: str) -> Path:
        """Like `find_file`, but raise UserError if the model lacks the file."""
        path = self.find_file(filename)
        if path is not None:
            return path
        message = f"{self.source} has no {filename}"
        if filename == WEIGHTS_FILENAME and os.path.isabs(self.source):
            message += "; name the safetensors file itself"
        raise UserError(message)

    def get_download_size(self, filenames: list[str]) -> int:
        """Return the total bytes of those `filenames` that are not cached, or raise HubUnavailableError."""
        missing_filenames = [name for name in filenames if self._find_local_file(name) is None]
        return sum(map(self._fetch_file_size, missing_filenames))

    def _find_local_file(self, filename: str) -> Path | Literal[False] | None:
        """Return the file's path, False if it is known not to exist, or None if only the hub can tell."""
        path = Path(self.source)
        if not path.is_absolute():
            cached = _import_client().try_to_load_from_cache(self.source, filename, revision=self.revision)
            if cached is None:
                return None
            return Path(cached) if isinstance(cached, str) else False
        if path.is_dir():
            path /= filename
        elif filename != WEIGHTS_FILENAME:
            path = path.with_name(filename)
        return path if path.exists() else False

    def _fetch_file_size(self, filename: str) -> int:
        """Return the size of `filename` on the hub in bytes, or raise HubUnavailableError."""
        client = _import_client()

        def request_metadata() -> Any:
            url = client.hf_hub_url(self.source, filename, revision=self.revision)
            return client.get_hf_file_metadata(url, timeout=2 * METADATA_TIMEOUT_SECONDS)

        try:
            metadata = _call_with_retries(functools.partial(_call_with_timeout, request_metadata))
        except Exception as error:  # the client's errors and its HTTP library's share no base class
            raise HubUnavailableError(_format_cause(error)) from None
        return metadata.size or 1  # 0 would mean that the file is cached

    def _download_file(self, filename: str) -> Path | None:
        """Return the cached path of `filename`, or None if the model lacks it. Raise if the hub fails."""
        client = _import_client()
        print_note(f"Downloading {filename} of {self.source} from the Hugging Face hub")
        download = functools.partial(client.hf_hub_download, self.source, filename, revision=self.revision)
        try:
            return Path(_call_with_retries(download))
        except Exception as error:  # the client's errors and its HTTP library's share no base class
            is_not_found = isinstance(error, client.errors.EntryNotFoundError)
            if is_not_found and not isinstance(error, client.errors.LocalEntryNotFoundError):
                return None
            raise HubUnavailableError(
                f"{self.source} is not a local path, and its {filename} cannot be downloaded: "
                f"{_format_cause(error)}"
            ) from None


def _import_client() -> Any:
    """Import `huggingface_hub`, which is slow, with telemetry off unless the user has configured it."""
    import huggingface_hub.constants

    constants = huggingface_hub.constants
    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        # The client reads the variable only at its first import, which may have been the user's.
        constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_CLIENT_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_CLIENT_TIMEOUT_SECONDS)
    return huggingface_hub


def _call_with_timeout[Result](request: Callable[[], Result]) -> Result:
    """Run `request` in a daemon thread, because the client's own timeout does not cover DNS resolution."""
    future: Future[Result] = Future()

    def run_request() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run_request, daemon=True)
    thread.start()
    thread.join(METADATA_TIMEOUT_SECONDS)
    if not future.done():
        raise TimeoutError(f"no response within {METADATA_TIMEOUT_SECONDS:g} seconds")
    return future.result()


def _call_with_retries[Result](request: Callable[[], Result]) -> Result:
    """Call `request` up to MAX_ATTEMPTS times, for as long as its errors are transient."""
    for attempt_index in range(MAX_ATTEMPTS - 1):
        try:
            return request()
        except Exception as error:
            delay = _get_retry_delay(error, attempt_index)
            if delay is None:
                raise
        time.sleep(delay)
    return request()


def _get_retry_delay(error: Exception, attempt_index: int) -> float | None:
    """Return the seconds to wait before retrying after `error`, or None if a retry cannot help."""
    response = getattr(error, "response", None)
    if response is None:
        # A timeout has already waited, and the client has already retried before it reports a missing local
        # file. A dropped connection is retried at once, so that a machine with no network fails quickly.
        return None if isinstance(error, TimeoutError | FileNotFoundError) else 0.0
    if response.status_code not in TRANSIENT_STATUSES:
        return None
    retry_after = response.headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return min(float(retry_after), MAX_BACKOFF_SECONDS)
    return FIRST_BACKOFF_SECONDS * 2.0**attempt_index


def _format_cause(error: Exception) -> str:
    """Return a one-line description of a failed request."""
    response = getattr(error, "response", None)
    if response is not None and response.status_code in TRANSIENT_STATUSES:
        return f"HTTP {response.status_code} {HTTPStatus(response.status_code).phrase}"
    return " ".join(str(error).split())[:MAX_CAUSE_LENGTH] or type(error).__name__
