import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from support.cli_runner import CliRunner

from minidl import kernels
from minidl.diagnostics import collect_diagnostics

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before any test imports ONNX Runtime

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

BUILDS = [(isa, np.float32) for isa in kernels.list_available_isas()] + [(None, np.float64)]
VARIANTS = {
    f"{isa or 'float64'}-{threads}": (isa, dtype, threads) for isa, dtype in BUILDS for threads in (1, 2)
}


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.kernels) for name in VARIANTS])
def variant(request):
    """Runs a test on every build that this machine has, with one and two threads. Its value is the dtype."""
    isa, dtype, threads = VARIANTS[request.param]
    with kernels.override_settings(isa, threads):
        yield np.dtype(dtype)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps decoded images and downloads out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIDL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def tmp_path(tmp_path):
    """A subdirectory, since a table's image files are also searched for in its sibling directories."""
    subdirectory = tmp_path / "t"
    subdirectory.mkdir()
    return subdirectory


@pytest.fixture
def diagnostics():
    """The diagnostics that the Python API reports during the test."""
    with collect_diagnostics() as collected:
        yield collected


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """A `CliRunner` whose working directory is `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    return CliRunner(capsys)


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs POSIX files or processes")


def pytest_configure(config):
    """Outside tests/parity there is no hub and no downloaded model, so that `init` is the same everywhere."""
    if not any("parity" in argument for argument in config.args):
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(config.rootpath / "tests" / "no models")}
