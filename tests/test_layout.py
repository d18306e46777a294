"""Rules about where code lives. import-linter checks the others."""

import ast
import re
from collections import Counter
from pathlib import Path

import hookparallel as hp


def test_private_torch_calls_stand_in_one_file():
    private = re.compile(r"\b(torch|Tensor|nn)(\.\w+)*\._(?!_)\w+")
    root = Path(hp.__file__).parent
    users = [path.name for path in root.rglob("*.py") if private.search(path.read_text(encoding="utf-8"))]
    assert users == ["torch_compat.py"]


def nodes_of(kind):
    for path in Path(hp.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        yield from ((path.name, node) for node in ast.walk(tree) if isinstance(node, kind))


def test_no_class_name_is_defined_twice():
    names = Counter(node.name.lstrip("_") for _, node in nodes_of(ast.ClassDef))
    assert names and [name for name, count in names.items() if count > 1] == []


def test_a_line_assigns_one_thing():
    tuples = [(name, node) for name, node in nodes_of(ast.Assign) if isinstance(node.value, ast.Tuple)]
    assert [(name, node.lineno) for name, node in tuples if isinstance(node.targets[0], ast.Tuple)] == []
