"""The `minidl` command: thin functions over the Python API."""

import atexit
import gc
import importlib
import os
import sys
from types import ModuleType

from minidl.cli.parsers import COMMANDS, create_command_parser, create_main_parser
from minidl.diagnostics import redirect_diagnostics
from minidl.errors import UserError
from minidl.plugins import load_plugins
from minidl.utils.terminal import print_diagnostic, print_error

USER_ERROR_EXIT_CODE = 2
INTERRUPT_EXIT_CODE = 130  # the shell's convention for SIGINT
# OpenBLAS's idle threads spin for 2**this cycles. Its default of 28 costs 0.1 CPU seconds a core at launch.
_BLAS_SPIN_EXPONENT = "20"


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: sys.argv), and exit. A user error has the exit code 2."""
    arguments = sys.argv[1:] if arguments is None else arguments
    main_parser = create_main_parser()
    if not arguments:
        main_parser.exit(USER_ERROR_EXIT_CODE, main_parser.format_help())
    name = main_parser.parse_args(arguments[:1]).name
    options = vars(create_command_parser(name).parse_intermixed_args(arguments[1:]))
    atexit.register(gc.freeze)  # skips a slow garbage collection at exit
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _BLAS_SPIN_EXPONENT)
    try:
        module = _import_command(name)
        with redirect_diagnostics(print_diagnostic):
            load_plugins(options.pop("plugin", []))
            module.run(**options)
    except KeyboardInterrupt:
        sys.exit(INTERRUPT_EXIT_CODE)
    except BrokenPipeError:  # as after `| head`; without the null device, the flush at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (UserError, OSError) as error:
        print_error(error)
        sys.exit(USER_ERROR_EXIT_CODE)
    except MemoryError:
        print_error("out of memory; try a smaller train.batch_size or a smaller network")
        sys.exit(USER_ERROR_EXIT_CODE)
    sys.exit(0)


def _import_command(name: str) -> ModuleType:
    """Import the module of the command `name`, and exempt what its imports create from garbage collection."""
    module_name = f"minidl.cli.{COMMANDS[name].module}"
    if module_name in sys.modules:
        return sys.modules[module_name]
    gc.disable()
    try:
        return importlib.import_module(module_name)
    finally:
        gc.freeze()
        gc.enable()
