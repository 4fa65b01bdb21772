import importlib
import pkgutil
import subprocess
import sys

import minidl.layers
from minidl.layers import Layer
from minidl.layers.registry import BUILTIN_LAYER_TYPES


def test_table_lists_exactly_the_types_that_each_module_registers():
    registered = {}
    for module_info in pkgutil.iter_modules(minidl.layers.__path__):
        module = importlib.import_module(f"minidl.layers.{module_info.name}")
        for cls in vars(module).values():
            is_defined_here = isinstance(cls, type) and cls.__module__ == module.__name__
            if is_defined_here and issubclass(cls, Layer) and "type" in vars(cls):
                registered.setdefault(module_info.name, set()).add(cls.type)
    del registered["adapters"]  # internal layers, which are not registered
    assert registered == {name: set(types) for name, types in BUILTIN_LAYER_TYPES.items()}


def test_only_the_modules_of_used_types_are_imported():
    code = "import sys; from minidl.layers import LAYERS; LAYERS['fc']; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "minidl.layers.fc" in modules
    assert "minidl.layers.attention" not in modules
