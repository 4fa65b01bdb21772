"""Writes reference.md from the registries: python docs/write_reference.py"""

import inspect
import json
from collections.abc import Collection
from pathlib import Path

from minidl.config import Options, Registry, describe, to_plain_data
from minidl.data import SOURCES, Source
from minidl.layers import LAYERS, Layer
from minidl.training.losses import LOSSES
from minidl.training.optimizers import OPTIMIZERS, Optimizer

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
<!-- Written by docs/write_reference.py. Change the classes' docstrings, then run it. -->
# Reference: layers, losses, optimizers and data sources

`minidl layers TYPE` prints a layer's options in the terminal, and [extending.md](extending.md) shows how to
add your own. One sample is an image (height, width, channels), a signal (length, channels) or a flat row.
A size given as a pair is `[height, width]`.
"""


def table(cls: type[Options], left_out: Collection[str] = ()) -> str:
    docs, rows = cls.field_docs(), []
    for name, field in cls.fields().items():
        if name not in left_out:
            default = "required" if field.required else f"`{json.dumps(to_plain_data(field.default))}`"
            default = "" if default == "`null`" else default.replace('"', "")
            takes = describe(field.annotation).removesuffix(" or null")
            cells = [f"`{name}`", default, takes, docs.get(name, "")]
            rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n")
    return "\n| option | default | takes | meaning |\n|---|---|---|---|\n" + "".join(rows) if rows else ""


def own_types(registry: Registry) -> list[str]:
    return [name for name in registry.names() if registry[name].__module__.startswith("minidl.")]


def entries(registry: Registry, common: Collection[str] = ()) -> str:
    return "".join(
        f"\n### {name}\n\n{inspect.cleandoc(registry[name].__doc__)}\n{table(registry[name], common)}"
        for name in own_types(registry)
    )


def page() -> str:
    index = ", ".join(f"[{name}](#{name})" for name in own_types(LAYERS))
    activations = ", ".join(f"`{name}`" for name in own_types(LAYERS) if LAYERS[name].activation)
    return (
        f"{INTRODUCTION}\n## Layers\n\n{index}\n\n"
        f"Every layer takes these options. `act` can name {activations}.\n"
        f"{table(Layer)}{entries(LAYERS, Layer.fields())}"
        f"\n## Losses\n\nEach is a mean over the batch, and over pixels.\n{entries(LOSSES)}"
        "\n## Optimizers\n\nFormulas and defaults are PyTorch's. Every optimizer can clip the gradient.\n"
        f"{table(Optimizer, ['lr'])}{entries(OPTIMIZERS, Optimizer.fields().keys() - {'lr'})}"
        "\n## Data sources\n\n[data.md](data.md) is the guide. Every source takes these options.\n"
        f"{table(Source)}{entries(SOURCES, Source.fields())}"
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
