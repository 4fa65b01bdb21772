"""Loads recipes: the config templates in configs/recipes, which `init` fills in."""

from pathlib import Path
from typing import Any

from minidl.config.loading import list_shipped_configs
from minidl.config.options import to_plain_data
from minidl.config.section import Origin
from minidl.config.yaml_text import parse_yaml


def _read_yaml(path: Path) -> dict[str, Any]:
    return to_plain_data(parse_yaml(path.read_bytes(), Origin(str(path)))[0])


def fill_recipe(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe in which each `$KEY` has its value in `arguments`, or else in the recipe's `defaults`.

    `name` is that of a shipped recipe, or the absolute path of a plugin's, without its suffix. A list entry
    whose `when` is false is removed.
    """
    recipe = _read_yaml(list_shipped_configs()["digits"].parent / "recipes" / f"{name}.yaml")
    values = recipe.pop("defaults", {}) | arguments
    return _substitute_placeholders(recipe, {f"${key}": value for key, value in values.items()})


def _substitute_placeholders(node: Any, values: dict[str, Any]) -> Any:
    """Return nested dicts and lists with each string that is a key of `values` replaced by its value."""
    if isinstance(node, dict):
        mapping = {key: _substitute_placeholders(child, values) for key, child in node.items()}
        if mapping.get("when") is True:
            del mapping["when"]
        return mapping
    if isinstance(node, list):
        entries = [_substitute_placeholders(child, values) for child in node]
        return [entry for entry in entries if not (isinstance(entry, dict) and entry.get("when") is False)]
    if isinstance(node, str):
        return values.get(node, node)
    return node


def load_shipped_backbone(name: str) -> dict[str, Any]:
    """Return the `blocks` and `layers` of the shipped config `name`, without its first and last layers."""
    config = _read_yaml(list_shipped_configs()[name])
    return {"blocks": config.get("blocks", {}), "layers": config["layers"][1:-1]}
