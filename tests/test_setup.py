"""The build's choice of variants, and its rewriting of Cython's output."""

import re
import shutil

import pytest

from minidl.kernels import runtime

setup = pytest.importorskip("setup")

CYTHON_SOURCE = """
cdef inline double inline_helper(double x) noexcept nogil:
    return 2 * x

cdef double nogil_function(double x) noexcept nogil:
    return inline_helper(x)

def glue_function(array):
    return array.shape[0]

def function_with_c_loop(int count):
    cdef int index, total = 0
    for index in range(count):
        total += index
    return total

def function_with_nogil_block(double x):
    with nogil:
        x = inline_helper(x) + nogil_function(x)
    return x
"""


def test_only_glue_is_unoptimized_and_only_kernel_code_is_force_inlined(tmp_path):
    (tmp_path / "sample.pyx").write_text(CYTHON_SOURCE)
    setup.cythonize(str(tmp_path / "sample.pyx"), compiler_directives=setup.CYTHON_DIRECTIVES, quiet=True)
    c_code = setup.disable_glue_optimization((tmp_path / "sample.c").read_text("utf-8"))
    unoptimized_functions = re.findall(r"(?m)^UNOPTIMIZED .*?__pyx_p?f_6sample_\d*(\w+)\(", c_code)
    assert unoptimized_functions == ["glue_function"]
    inlined_functions = re.findall(r"(?m)^static CYTHON_INLINE .*?(\w+)\(", c_code)
    assert set(inlined_functions) == {"__pyx_f_6sample_inline_helper"}


@pytest.mark.skipif(not shutil.which(setup.COMPILER[0]), reason="needs a C compiler")
def test_fastest_variant_is_the_one_that_the_runtime_selects(monkeypatch):
    monkeypatch.setenv("MINIDL_VARIANTS", "fastest")
    supported_isas = [isa for isa, is_supported in runtime.cpu_supports.items() if is_supported]
    assert setup.list_requested_variants() == [supported_isas[-1], "float64"]


@pytest.mark.skipif(not shutil.which(setup.COMPILER[0]), reason="needs a C compiler")
def test_default_variants_are_those_that_the_cpu_supports(monkeypatch):
    monkeypatch.delenv("MINIDL_VARIANTS", raising=False)
    supported_isas = [isa for isa, is_supported in runtime.cpu_supports.items() if is_supported]
    assert setup.list_requested_variants() == ["float64", *supported_isas]
