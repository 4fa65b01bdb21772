"""Selects the pretrained backbone that a generated config starts from."""

from typing import Any

from minidl import hub
from minidl.autoconfig.imported import load_config_backbone
from minidl.diagnostics import report_info, report_warning
from minidl.errors import UserError


def select_backbone(requested_source: str | None, default_source: str | None) -> hub.Backbone | None:
    """Return the backbone that the user requested, or else the default one. None means training from scratch.

    The source "none" disables pretraining. If the hub is unavailable, a requested source is an error, and
    the default one is dropped with a warning.
    """
    source = requested_source or default_source
    if source is None or source == "none":
        return None
    if source.endswith(".onnx"):
        raise UserError(
            f"--pretrained takes the config of an ONNX file: minidl import {source} --out net.yaml"
        )
    if source.endswith((".yaml", ".yml")):
        report_info("pretrained-backbone", f"The network starts from {source}.")
        return load_config_backbone(source)
    try:
        download_size = hub.get_download_size(source)
    except hub.HubUnavailableError as error:
        if not requested_source:
            report_warning(
                "hub-unreachable",
                f"The network is trained from scratch, which is usually less accurate, because {source} "
                f"cannot be downloaded from the Hugging Face hub: {error}",
            )
            return None
        download_size = 0  # loading the backbone reports the cause
    message = f"The network starts from {source}"
    if download_size:
        message += f", a download of {download_size / 1e6:.0f} MB"
    report_info("pretrained-backbone", f"{message}; --pretrained none trains from scratch.")
    return hub.load_backbone(source)


def make_pretrained_prefix(
    backbone: hub.Backbone, layers: list[dict[str, Any]], trainable_layer_count: int = 0, int8: bool = False
) -> dict[str, Any]:
    """Return the `blocks`, `layers` and `pretrained` sections that start a config with a backbone's `layers`.

    All but the last `trainable_layer_count` layers are frozen. With `int8`, their repeated blocks, which
    do nearly all of a transformer's multiplications, have that precision.
    """
    frozen_count = len(layers) - trainable_layer_count
    frozen_layers = [layer | {"frozen": True} for layer in layers[:frozen_count]]
    for layer in frozen_layers:
        if int8 and "repeat" in layer:
            layer["precision"] = "int8"
    return {
        "blocks": backbone.blocks,
        "layers": frozen_layers + layers[frozen_count:],
        "pretrained": backbone.pretrained,
    }
