"""Rules about where code lives. import-linter checks the others."""

import re
from pathlib import Path

import hookparallel as hp


def test_private_torch_calls_stand_in_one_file():
    private = re.compile(r"\b(torch|Tensor|nn)(\.\w+)*\._(?!_)\w+")
    root = Path(hp.__file__).parent
    users = [path.name for path in root.rglob("*.py") if private.search(path.read_text(encoding="utf-8"))]
    assert users == ["torch_compat.py"]
