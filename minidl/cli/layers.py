"""`minidl layers`."""

import inspect

from minidl.config import describe_annotation, format_value, to_plain_data
from minidl.layers import LAYERS, Layer
from minidl.utils.terminal import print_info, print_table


def run(name: str | None) -> None:
    if name is None:
        _print_layer_types()
    else:
        _print_layer_options(name)


def _print_layer_types() -> None:
    """Print each layer type with the first line of its docstring."""
    rows = []
    for type_name in LAYERS.list_names():
        first_line = inspect.cleandoc(LAYERS[type_name].__doc__ or "").partition("\n")[0]
        rows.append([type_name, first_line])
    print_table(["type", "description"], rows, text_columns=2)
    print_info(
        f"\nEvery layer takes {', '.join(Layer.get_fields())}. `minidl layers TYPE` lists the other options."
    )


def _print_layer_options(type_name: str) -> None:
    """Print the type's description and options, with those that every layer takes last."""
    layer_class = LAYERS[type_name]
    common_options = Layer.get_fields()
    descriptions = layer_class.get_field_descriptions()
    rows = []
    for option, field in sorted(layer_class.get_fields().items(), key=lambda item: item[0] in common_options):
        default = "required" if field.required else format_value(to_plain_data(field.default))
        rows.append([option, default, describe_annotation(field.annotation), descriptions.get(option, "")])
    print_info(f"{type_name}: {inspect.cleandoc(layer_class.__doc__ or '')}\n")
    print_table(["option", "default", "type", "description"], rows, text_columns=4)
