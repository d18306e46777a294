"""Fully qualified names: a module's dotted path from the root, which is the empty string."""

from __future__ import annotations

from collections.abc import Iterator


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def ancestors(path: str) -> Iterator[str]:
    """Yield the path, then each ancestor up to the root."""
    while path:
        yield path
        path = parent(path)
    yield ""


def display_name(path: str) -> str:
    return path or "the model"
