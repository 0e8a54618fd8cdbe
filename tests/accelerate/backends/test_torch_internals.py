"""Only `marl.accelerate.backends` uses private torch APIs."""

import ast
import re
from pathlib import Path

import pytest

import marl

PACKAGE_DIRECTORY = Path(marl.__file__).parent
PRIVATE_PATH = re.compile(r"(torch|aten)(\.\w+)*\._(?!_)\w+")
PRIVATE_ATTRIBUTES = {"_cdata", "_opoverload", "_schema", "_version"}
"""Private attributes of tensors and operators."""


def find_private_torch_uses(source):
    """Return the line numbers at which `source` imports or accesses a private part of torch."""
    line_numbers = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            is_private = any(PRIVATE_PATH.match(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            is_private = any(PRIVATE_PATH.match(f"{node.module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            is_own_attribute = isinstance(node.value, ast.Name) and node.value.id == "self"
            is_private_attribute = node.attr in PRIVATE_ATTRIBUTES and not is_own_attribute
            is_private = is_private_attribute or PRIVATE_PATH.match(ast.unparse(node))
        else:
            continue
        if is_private:
            line_numbers.add(node.lineno)
    return sorted(line_numbers)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch._dynamo", [1]),
        ("from torch._inductor import config", [1]),
        ("from torch.utils import _pytree as pytree", [1]),
        ("torch._C.DisableTorchFunction()", [1]),
        ("aten._unsafe_view.default", [1]),
        ("tensor._version", [1]),
        ("from torch import nn\ntorch.__version__\nself._version", []),
    ],
)
def test_private_torch_use_is_detected(source, expected):
    assert find_private_torch_uses(source) == expected


@pytest.mark.medium
def test_private_torch_apis_are_confined_to_backends():
    uses = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}:{line_number}"
        for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
        if not path.is_relative_to(PACKAGE_DIRECTORY / "accelerate/backends")
        for line_number in find_private_torch_uses(path.read_text(encoding="utf-8"))
    ]
    assert not uses, "Import these from marl.accelerate.backends.torch_internals."
