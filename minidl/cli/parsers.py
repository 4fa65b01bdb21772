"""The arguments of every command. This imports no part of the framework, so that `--help` is instant."""

from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from collections.abc import Callable
from math import inf
from pathlib import Path
from typing import NamedTuple

_MAX_PORT = 65535

type _AddArguments = Callable[[ArgumentParser], None]


class Command(NamedTuple):
    module: str
    """The module in this package whose function `run` takes the parsed arguments by name."""
    description: str
    add_arguments: _AddArguments


COMMANDS: dict[str, Command] = {}


def create_main_parser() -> ArgumentParser:
    """Return the parser of the first argument, which is a command's name."""
    listing = "\n".join(f"  {name:<10} {command.description}" for name, command in COMMANDS.items())
    parser = ArgumentParser(
        prog="minidl",
        usage="minidl COMMAND [ARGUMENT ...]",
        description=f"Train neural networks from a YAML file, on the CPU.\n\ncommands:\n{listing}",
        formatter_class=RawDescriptionHelpFormatter,
        suggest_on_error=True,
    )
    parser.add_argument(
        "name", choices=COMMANDS, metavar="COMMAND", help="`minidl COMMAND --help` lists its arguments."
    )
    return parser


def create_command_parser(name: str) -> ArgumentParser:
    """Return the parser of the arguments that follow the command `name`."""
    parser = ArgumentParser(prog=f"minidl {name}", description=COMMANDS[name].description, allow_abbrev=False)
    COMMANDS[name].add_arguments(parser)
    return parser


def _register_command(
    name: str, description: str, module: str | None = None
) -> Callable[[_AddArguments], _AddArguments]:
    """Return a decorator for the function that adds the arguments of the command `name`."""

    def register_function(add_arguments: _AddArguments) -> _AddArguments:
        COMMANDS[name] = Command(module or name, description, add_arguments)
        return add_arguments

    return register_function


def _create_range_parser(number_type: type, minimum: float, maximum: float = inf) -> Callable[[str], float]:
    """Return an argument type for an int or float from `minimum` to `maximum`."""

    def parse_number(text: str) -> float:
        value = number_type(text)
        if not minimum <= value <= maximum:
            expected = f"at least {minimum}" if maximum == inf else f"{minimum} to {maximum}"
            raise ArgumentTypeError(f"the value is {text}; expected {expected}")
        return value

    parse_number.__name__ = number_type.__name__  # argparse names the type in its error message
    return parse_number


def _add_config(parser: ArgumentParser, nargs: str | None = None) -> None:
    description = "A YAML file, or a shipped config's name, such as digits."
    parser.add_argument("config", nargs=nargs, metavar="CONFIG", help=description)


def _add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Such as train.epochs=3.")


def _add_run_path(parser: ArgumentParser) -> None:
    parser.add_argument("run_path", type=Path, metavar="RUN", help="A run directory or one model file.")


def _add_overwrite(parser: ArgumentParser) -> None:
    description = "Replace --out even if minidl did not write it."
    parser.add_argument("--overwrite", action="store_true", help=description)


def _add_plugins(parser: ArgumentParser) -> None:
    """Add --plugin. `main` loads the files, and does not pass them to the command."""
    description = "A Python file that registers layers or other types (repeatable)."
    parser.add_argument("--plugin", action="append", type=Path, default=[], metavar="FILE", help=description)


@_register_command("init", "Profile some data, and write a config with a network that suits it.")
def _add_init_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="A table, a text file, NumPy arrays, or a directory.")
    add("overrides", nargs="*", metavar="data.KEY=VALUE", help="Such as data.encoding=cp1252.")
    add("--out", type=Path, required=True, metavar="CONFIG", help="The config to write.")
    add(
        "--target",
        action="append",
        metavar="COLUMN",
        help="A column or array to predict (repeatable), or a directory of target images.",
    )
    add("--task", metavar="TYPE", help="Such as classification or regression. By default, inferred.")
    add("--horizon", type=int, metavar="STEPS", help="Forecast this many steps of a table's series.")
    add("--masks", type=Path, metavar="DIR", help="Segmentation masks, named like the images.")
    add("--pretrained", metavar="NAME", help="The pretrained backbone, or none.")
    _add_overwrite(parser)
    _add_plugins(parser)


@_register_command("check", "Show a network's layers and costs, audit its data, and estimate the time.")
def _add_config_arguments(parser: ArgumentParser) -> None:
    _add_config(parser)
    _add_overrides(parser)
    _add_plugins(parser)


@_register_command("train", "Train a network, or resume a run.")
def _add_train_arguments(parser: ArgumentParser) -> None:
    _add_config(parser, nargs="?")
    _add_overrides(parser)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="The run directory (default: a new one under runs/).")
    add("--resume", type=Path, metavar="DIR", help="Resume the run in this directory.")
    add("--overwrite", action="store_true", help="Replace an existing run in --out.")
    _add_plugins(parser)


@_register_command("sweep", "Search for the best settings of a config, and rank the trials.")
def _add_sweep_arguments(parser: ArgumentParser) -> None:
    _add_config(parser)
    add = parser.add_argument
    add(
        "settings",
        nargs="+",
        metavar="KEY=VALUE",
        help="A VALUE is uniform(LOW,HIGH), loguniform(LOW,HIGH), int(LOW,HIGH), logint(LOW,HIGH) "
        "or choice(A,B,...), in quotes. Any other is the same in all trials.",
    )
    add("--trials", type=int, default=20, metavar="N", help="The total number (default: %(default)s).")
    add("--out", type=Path, metavar="DIR", help="The directory to create or resume (default: under runs/).")
    _add_plugins(parser)


@_register_command("eval", "Evaluate a trained model on held-out data, beside a baseline.")
def _add_eval_arguments(parser: ArgumentParser) -> None:
    _add_run_path(parser)
    add = parser.add_argument
    add(
        "arguments",
        nargs="*",
        metavar="DATA",
        help="By default the test split, else the validation split; also data.KEY=VALUE and precision=int8.",
    )
    add("--masks", "--target", type=Path, metavar="DIR", help="The masks or the target images of DATA.")
    add("--json", dest="as_json", action="store_true", help="Print one JSON object.")
    _add_plugins(parser)


@_register_command("predict", "Predict for new inputs: one CSV row, or one mask, for each.")
def _add_predict_arguments(parser: ArgumentParser) -> None:
    _add_run_path(parser)
    add = parser.add_argument
    add(
        "arguments",
        nargs="+",
        metavar="INPUT",
        help="Files or directories, as in training; also data.KEY=VALUE and precision=int8.",
    )
    add(
        "--out",
        dest="output_path",
        type=Path,
        metavar="PATH",
        help="A CSV file (default: standard output), a workbook (.xlsx) or an .npy file; "
        "for masks or images, a directory (default: predictions).",
    )
    add(
        "--keep",
        action="append",
        metavar="COLUMN",
        help="Copy this column of a table, as its id columns are.",
    )
    add(
        "--threshold",
        type=float,
        metavar="P",
        help="Predict the second of two classes, or a label, from this probability up.",
    )
    add(
        "--interval",
        type=float,
        metavar="LEVEL",
        help="Add lower and upper bounds with this coverage, such as 0.9.",
    )
    add("--layer", metavar="NAME", help="Write this layer's output, in place of predictions.")
    add("--overlays", type=Path, metavar="DIR", help="Also write each image here, with its mask or boxes.")
    add(
        "--probabilities",
        type=Path,
        metavar="DIR",
        help="Also write each mask's probabilities here, as .npy.",
    )
    add("--force", action="store_true", help="Predict for input that is far outside the training data.")
    _add_overwrite(parser)
    _add_plugins(parser)


@_register_command("serve", "Serve predictions over HTTP: POST /predict, GET /health, GET /openapi.json.")
def _add_serve_arguments(parser: ArgumentParser) -> None:
    _add_run_path(parser)
    add = parser.add_argument
    add(
        "overrides",
        nargs="*",
        metavar="data.KEY=VALUE",
        help="How to read requests' data; also precision=int8.",
    )
    add("--host", default="127.0.0.1", help="The address to listen on (default: %(default)s).")
    add(
        "--port",
        type=_create_range_parser(int, 0, _MAX_PORT),
        default=8000,
        help="The port; 0 selects a free one (default: %(default)s).",
    )
    add(
        "--max-request-mb",
        type=_create_range_parser(int, 1),
        default=32,
        metavar="N",
        help="The limit on a request's size, before and after decompression (default: %(default)s).",
    )
    _add_plugins(parser)


@_register_command("sample", "Generate text with a model that was trained on a text file.")
def _add_sample_arguments(parser: ArgumentParser) -> None:
    _add_run_path(parser)
    add = parser.add_argument
    add("--prompt", default="", metavar="TEXT", help="The text to continue.")
    add("--length", type=int, default=500, metavar="N", help="Characters to generate (default: %(default)s).")
    add(
        "--temperature",
        type=float,
        default=0.8,
        metavar="T",
        help="Divides the logits: 0 is greedy decoding, above 1 is more random (default: %(default)s).",
    )
    add("--seed", type=int, metavar="N", help="The same seed gives the same text (default: random).")
    _add_plugins(parser)


@_register_command("time", "Profile a training step layer by layer, on random input.")
def _add_time_arguments(parser: ArgumentParser) -> None:
    _add_config_arguments(parser)
    parser.add_argument("--unfused", action="store_true", help="Disable fusion, to time each layer.")
    parser.add_argument(
        "--seconds",
        type=_create_range_parser(float, 0),
        default=1.0,
        help="The duration of the measurement (default: %(default)s).",
    )


@_register_command("gradcheck", "Check gradients by finite differences, in float64. A mismatch exits with 1.")
def _add_gradcheck_arguments(parser: ArgumentParser) -> None:
    _add_config_arguments(parser)


@_register_command("export", "Write a model and its preprocessing as ONNX, checked against ONNX Runtime.")
def _add_export_arguments(parser: ArgumentParser) -> None:
    _add_run_path(parser)
    add = parser.add_argument
    add(
        "--out", dest="output_path", type=Path, required=True, metavar="MODEL.onnx", help="The file to write."
    )
    add(
        "--int8", action="store_true", help="Quantize, calibrating on training samples, and print the metric."
    )
    _add_overwrite(parser)
    _add_plugins(parser)


@_register_command(
    "import", "Turn an ONNX file into a config and weights, checked against ONNX Runtime.", "import_onnx"
)
def _add_import_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="MODEL.onnx", help="An ONNX file.")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="CONFIG",
        help="The config to write. The weights go beside it.",
    )
    add(
        "--shape",
        action="append",
        metavar="[INPUT=]SIZES",
        help="One sample's shape as the graph has it, such as 3,224,224, where it is not fixed.",
    )
    add(
        "--output",
        action="append",
        metavar="TENSOR",
        help="A tensor to compute in place of the graph's outputs.",
    )
    _add_overwrite(parser)


@_register_command("report", "Regenerate a run's report.html, during or after the run.")
def _add_report_arguments(parser: ArgumentParser) -> None:
    _add_run_path(parser)


@_register_command("compare", "Rank runs by their primary metric, with the settings in which they differ.")
def _add_compare_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="Run directories, finished or not.")
    _add_plugins(parser)


@_register_command("layers", "List the layer types, or one type's options.")
def _add_layers_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="TYPE", help="The layer type to describe.")
    _add_plugins(parser)


@_register_command("schema", "Print a JSON Schema of configs, for an editor to complete and check them.")
def _add_schema_arguments(parser: ArgumentParser) -> None:
    _add_plugins(parser)


@_register_command("info", "Show the version, the instruction set, the thread count and the shipped configs.")
def _add_info_arguments(parser: ArgumentParser) -> None:
    """It takes none."""
