"""Selects the compiled variant of the kernels and the number of threads."""

import contextlib
import functools
import importlib
import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import DTypeLike

from minidl.errors import UserError
from minidl.kernels.machine import get_default_thread_count
from minidl.utils import system

if TYPE_CHECKING:
    from minidl.kernels import compiled_modules as stubs

ISAS = ("baseline", "avx2", "avx512")  # slowest first


class KernelSettings(NamedTuple):
    """The instruction set and the thread count that kernels currently use."""

    isa: str
    threads: int


def _create_load_error(error: ImportError) -> UserError:
    """Return the error for a compiled module that is missing or was built for another Python."""
    return UserError(
        f"minidl's compiled kernels cannot be loaded ({error}). "
        "Build them with `make build` in a checkout, or reinstall with `pip install .`"
    )


try:
    import minidl.kernels.runtime as runtime
except ImportError as error:
    raise _create_load_error(error) from error

_current_isa: str | None = None
_create_settings = functools.cache(KernelSettings)  # cached, because every step calls get_settings


def list_available_isas() -> list[str]:
    """Return the instruction sets that were built and that this CPU supports, slowest first."""
    return [isa for isa in ISAS if runtime.cpu_supports[isa] and Path(__file__).with_name(isa).is_dir()]


def _validate_isa(isa: str) -> str:
    """Return `isa`, or raise UserError if it is not available."""
    available = list_available_isas()
    if isa not in available:
        raise UserError(f"MINIDL_ISA is {isa!r}, but this machine can run only: {', '.join(available)}")
    return isa


def _select_default_isa() -> str:
    """Return the instruction set that MINIDL_ISA names, or else the fastest available one."""
    requested = os.environ.get("MINIDL_ISA")
    if requested:
        return _validate_isa(requested.lower())
    available = list_available_isas()
    return available[-1] if available else "baseline"


def get_settings() -> KernelSettings:
    """Return the current instruction set and thread count."""
    global _current_isa
    if _current_isa is None:
        _current_isa = _select_default_isa()
    return _create_settings(_current_isa, runtime.get_threads())


def set_threads(count: int) -> None:
    """Set the number of threads that kernels use, for the whole process."""
    runtime.set_threads(count)


@contextlib.contextmanager
def override_settings(isa: str | None = None, threads: int | None = None) -> Generator[None]:
    """Change the instruction set or the thread count for the whole process, until the block ends."""
    global _current_isa
    previous = get_settings()
    _current_isa = _validate_isa(isa) if isa else previous.isa
    set_threads(threads or previous.threads)
    try:
        yield
    finally:
        _current_isa = previous.isa
        set_threads(previous.threads)


@functools.cache
def _import_variant(isa: str, name: str, dtype: DTypeLike) -> object:
    """Import module `name` for `isa`. Float64 has one variant, which runs on every CPU."""
    variant = "float64" if np.dtype(dtype) == np.float64 else isa
    try:
        return importlib.import_module(f"minidl.kernels.{variant}.{name}")
    except ImportError as error:
        raise _create_load_error(error) from error


@overload
def load_kernel_module(name: Literal["attention"], dtype: np.dtype | type) -> stubs.AttentionModule: ...
@overload
def load_kernel_module(name: Literal["bilinear"], dtype: np.dtype | type) -> stubs.BilinearModule: ...
@overload
def load_kernel_module(name: Literal["elementwise"], dtype: np.dtype | type) -> stubs.ElementwiseModule: ...
@overload
def load_kernel_module(name: Literal["encoding"], dtype: np.dtype | type) -> stubs.EncodingModule: ...
@overload
def load_kernel_module(name: Literal["histogram"], dtype: np.dtype | type) -> stubs.HistogramModule: ...
@overload
def load_kernel_module(name: Literal["im2col"], dtype: np.dtype | type) -> stubs.Im2ColModule: ...
@overload
def load_kernel_module(name: Literal["interpreter"], dtype: np.dtype | type) -> stubs.InterpreterModule: ...
@overload
def load_kernel_module(name: Literal["lrn"], dtype: np.dtype | type) -> stubs.LrnModule: ...
@overload
def load_kernel_module(name: Literal["operators"], dtype: np.dtype | type) -> stubs.OperatorsModule: ...
@overload
def load_kernel_module(
    name: Literal["random_filters"], dtype: np.dtype | type
) -> stubs.RandomFiltersModule: ...
@overload
def load_kernel_module(name: Literal["recurrent"], dtype: np.dtype | type) -> stubs.RecurrentModule: ...
@overload
def load_kernel_module(name: Literal["training"], dtype: np.dtype | type) -> stubs.TrainingModule: ...
@overload
def load_kernel_module(name: Literal["warp"], dtype: np.dtype | type) -> stubs.WarpModule: ...
def load_kernel_module(name: str, dtype: Any) -> object:
    """Return the module compiled from pyx/*/NAME.pyx for `dtype` and the current instruction set.

    Every kernel call goes through this function. compiled_modules.pyi describes the modules.
    """
    return _import_variant(_current_isa or get_settings().isa, name, dtype)


def _reset_after_fork() -> None:
    """Give a forked child an empty thread pool and one thread, since there is usually a child per core."""
    runtime.reset_thread_pool()
    set_threads(1)


set_threads(get_default_thread_count())
system.register_fork_handlers(after_in_child=_reset_after_fork)
