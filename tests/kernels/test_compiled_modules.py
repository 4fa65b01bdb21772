"""The type stubs must match the Cython sources, or mypy would check kernel calls against wrong signatures."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

from minidl import kernels
from minidl.kernels import runtime

PACKAGE_DIRECTORY = Path(kernels.__file__).parent
SOURCES = sorted((Path(__file__).parents[2] / "pyx").glob("*/*.pyx"))
MODULE_SOURCES = [path for path in SOURCES if path.stem != "runtime"]
CLASS_HEADER = re.compile(r"cdef class (\w+)")
PYTHON_FUNCTION = re.compile(r"( *)(?:def|cpdef \w+) (\w+)\(([^)]*)\)")


def read_with_includes(path):
    """Return the text of a Cython file, with the files that it includes inserted."""
    return re.sub(
        r'(?m)^include "(.*)"', lambda match: read_with_includes(path.parent / match[1]), path.read_text()
    )


def parse_cython_signatures(path):
    """Return the parameters of each Python-visible function, by "Class.method" or "function"."""
    signatures = {}
    for block in re.split(r"(?m)^(?=\S)(?!\))", read_with_includes(path)):
        header = CLASS_HEADER.match(block)
        for indent, name, parameters in PYTHON_FUNCTION.findall(block):
            if name in ("__cinit__", "__dealloc__"):
                continue
            declarations = [text.removesuffix(" not None") for text in parameters.split(",") if text.strip()]
            key = f"{header[1]}.{name}" if indent else name
            signatures[key] = [text.split()[-1] for text in declarations if text.strip() != "self"]
    return signatures


def list_stub_parameters(function):
    """Return a stub function's parameters as Cython spells them without types, such as "name=default"."""
    for argument in [*function.args.args, *function.args.kwonlyargs]:
        argument.annotation = None
    return [text for text in ast.unparse(function.args).split(", ") if text not in ("self", "")]


def parse_stub_signatures(body):
    """Return the same mapping for the functions and classes among the statements `body`."""
    signatures = {}
    for node in body:
        if isinstance(node, ast.FunctionDef):
            signatures[node.name] = list_stub_parameters(node)
        elif isinstance(node, ast.ClassDef):
            for name, parameters in parse_stub_signatures(node.body).items():
                signatures[f"{node.name}.{name}"] = parameters
    return signatures


def find_stub_class(module_name):
    """Return the class of compiled_modules.pyi that describes the module `module_name`."""
    tree = ast.parse((PACKAGE_DIRECTORY / "compiled_modules.pyi").read_text())
    classes = {node.name.lower(): node for node in tree.body if isinstance(node, ast.ClassDef)}
    return classes[module_name.replace("_", "") + "module"]


def test_runtime_stub_matches_source():
    stub = ast.parse((PACKAGE_DIRECTORY / "runtime.pyi").read_text())
    (source,) = set(SOURCES) - set(MODULE_SOURCES)
    assert parse_stub_signatures(stub.body) == parse_cython_signatures(source)
    for name in ("thread_count", "flops", "byte_count", "arrays"):
        assert hasattr(runtime.Kernel, name)


@pytest.mark.parametrize("source", MODULE_SOURCES, ids=lambda path: path.stem)
def test_module_stub_matches_source(source):
    expected = parse_cython_signatures(source)
    if source.stem == "training":  # the stubs describe these once, through the base class LossKernel
        del expected["LabelWeightSum.__init__"], expected["LossKernel.get_weight"]
    assert parse_stub_signatures(find_stub_class(source.stem).body) == expected


@pytest.mark.parametrize("source", MODULE_SOURCES, ids=lambda path: path.stem)
def test_compiled_module_has_every_stubbed_name(source):
    module = kernels.load_kernel_module(source.stem, np.float32)
    for node in find_stub_class(source.stem).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            assert callable(getattr(module, node.name))
        elif isinstance(node, ast.AnnAssign):
            assert hasattr(module, node.target.id)
