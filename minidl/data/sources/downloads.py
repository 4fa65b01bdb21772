"""Well-known data sets by name. Each is downloaded once and verified against its checksums."""

import contextlib
from pathlib import Path
from typing import ClassVar

from minidl.config import FilePath
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import Source, register_data_source
from minidl.data.sources.cifar import read_cifar
from minidl.data.sources.idx import read_idx_directory
from minidl.errors import UserError
from minidl.utils.files import get_cache_directory, lock_file
from minidl.utils.terminal import show_progress

RETRY_COUNT = 3
_TIMEOUT_SECONDS = 30


class DownloadSource(Source):
    base_url: ClassVar[str]
    md5_sums: ClassVar[dict[str, str]]

    path: FilePath | None = None
    """A directory that has the files already; nothing is then downloaded."""
    mirror: str | None = None
    """The URL of a directory to download from, in place of the official one."""

    @property
    def cache_directory(self) -> Path:
        return get_cache_directory() / "downloads" / self.type

    def has_data(self) -> bool:
        return True

    def requires_download(self) -> bool:
        return not self.path and not all((self.cache_directory / name).exists() for name in self.md5_sums)

    def download_files(self) -> Path:
        """Return the directory that holds the files. Pooch announces each download and each retry."""
        if self.path:
            return Path(self.path)
        import pooch

        directory = self.cache_directory
        url = (self.mirror or self.base_url).rstrip("/") + "/"
        checksums = {name: f"md5:{md5}" for name, md5 in self.md5_sums.items()}
        registry = pooch.Pooch(directory, url, checksums, retry_if_failed=RETRY_COUNT)
        for name in checksums:
            try:
                with lock_file(directory.with_suffix(".lock")), contextlib.closing(_ProgressBar(name)) as bar:
                    registry.fetch(
                        name, downloader=pooch.HTTPDownloader(progressbar=bar, timeout=_TIMEOUT_SECONDS)
                    )
            except (OSError, ValueError) as error:
                raise UserError(
                    f"cannot download {url}{name} to {directory}: {error}\n"
                    "Set data.mirror to another URL, or data.path to a directory that has the files"
                ) from None
        return directory


class _ProgressBar:
    """Adapts `show_progress` to the part of tqdm's interface that Pooch calls."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._exit_stack = contextlib.ExitStack()

    def _set_total(self, byte_count: int) -> None:
        self.close()
        self._byte_count = 0
        self._update_progress = self._exit_stack.enter_context(
            show_progress(self._title, byte_count // 1000, "kB")
        )

    total = property(fset=_set_total)  # Pooch sets it at the start of each attempt

    def update(self, byte_count: int) -> None:
        self._byte_count += byte_count
        self._update_progress(self._byte_count // 1000)

    def reset(self) -> None:
        self._byte_count = 0

    def close(self) -> None:
        self._exit_stack.close()


@register_data_source("mnist")
class MnistSource(DownloadSource):
    """70,000 handwritten digits of 28x28 pixels (LeCun, Cortes and Burges); 10,000 are the test split."""

    base_url = "https://ossci-datasets.s3.amazonaws.com/mnist"
    md5_sums = {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    }

    def read(self, pipeline: Pipeline) -> dict[str, Samples]:
        return read_idx_directory(self.download_files())


@register_data_source("fashion_mnist")
class FashionMnistSource(MnistSource):
    """70,000 images of clothes, 28x28 (Xiao, Rasul and Vollgraf, Zalando); 10,000 are the test split."""

    base_url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets"
    md5_sums = {
        "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    }


@register_data_source("cifar10")
class Cifar10Source(DownloadSource):
    """60,000 color images of 32x32 pixels in ten classes (Krizhevsky); 10,000 are the test split."""

    base_url = "https://www.cs.toronto.edu/~kriz"
    md5_sums = {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}

    def read(self, pipeline: Pipeline) -> dict[str, Samples]:
        return read_cifar(self.download_files())
