"""Finding a model's blocks by its structure, not by names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import nn

from ..placement.outline import Outline

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def is_container(module: nn.Module) -> bool:
    """Whether it may never be called. UNets walk the children of their Sequentials themselves."""
    return isinstance(module, _LISTS) or (type(module).forward is nn.Module.forward and "forward" not in vars(module))


def find_blocks(outline: Outline, modules: Mapping[str, nn.Module]) -> list[str]:
    sizes = outline.subtree_bytes

    def weighted(path: str) -> list[str]:
        return [child for child in outline.children[path] if child in sizes]

    def is_stack(path: str) -> bool:
        """A list of layers that each have layers, as opposed to the Sequential of an MLP."""
        members = weighted(path)
        return len(members) > 1 and all(map(weighted, members))

    def lists_below(path: str) -> Iterator[str]:
        if isinstance(modules[path], _LISTS):
            yield path
        else:
            for child in weighted(path):
                yield from lists_below(child)

    def members(path: str) -> Iterator[str]:
        for child in weighted(path):
            if child in outline.containers:
                yield from members(child)
            elif 2 * sum(sizes[inner] for inner in lists_below(child) if is_stack(inner)) > sizes[child]:
                yield from (block for inner in lists_below(child) for block in members(inner))  # a stage of blocks
            else:
                yield child

    def without_lists(path: str) -> Iterator[str]:
        for child in (found for below in weighted(path) for found in outline.called(below)):
            dominant = 2 * sizes[child] > outline.nbytes and child not in outline.units
            yield from without_lists(child) if dominant else [child]

    lists = list(lists_below("")) if sizes else []
    heaviest = max((sizes[path] for path in lists), default=0)
    blocks = [block for path in lists if is_stack(path) or 4 * sizes[path] >= heaviest for block in members(path)]
    if 4 * sum(sizes[path] for path in blocks) < outline.nbytes and not any(map(is_stack, lists)):
        blocks = list(without_lists("")) or [""]
    return [path for path in blocks if path not in outline.aliases]
