"""The thread pool and its default size."""

import concurrent.futures
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from minidl import kernels, ops
from minidl.kernels import runtime

IMAGES = np.random.default_rng(0).normal(size=(8, 40, 40, 16)).astype(np.float32)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")


def get_subprocess_thread_count(setup_code="pass", **variables):
    code = f"import os; {setup_code}; from minidl import kernels; print(kernels.get_settings().threads)"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    return int(subprocess.check_output([sys.executable, "-c", code], env=inherited | variables))


@linux_only
def test_thread_count_follows_affinity():
    assert get_subprocess_thread_count("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == 1


@pytest.mark.parametrize("variable", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "cores"}])
def test_openmp_binding_variables_do_not_change_thread_count(variable):
    assert get_subprocess_thread_count(**variable) == get_subprocess_thread_count()


def test_first_entry_of_omp_num_threads_is_used(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1,4")
    assert kernels.get_default_thread_count() == 1


def test_runtime_does_not_link_openmp():
    with kernels.override_settings(threads=3), open(runtime.__file__, "rb") as library:
        assert kernels.get_settings().threads == 3 and b"omp_get_thread_num" not in library.read()


def test_the_pool_grows_shrinks_sleeps_and_is_shared():
    def resize_images(delay=0):
        time.sleep(delay)
        return ops.bilinear(IMAGES, (57, 33))

    with kernels.override_settings(threads=1):
        expected = resize_images()
    for threads in (2, 7, 3):
        with kernels.override_settings(threads=threads), concurrent.futures.ThreadPoolExecutor(3) as callers:
            for actual in callers.map(resize_images, [0, 0, 0.0003, 0.002] * 10):
                np.testing.assert_array_equal(actual, expected)
