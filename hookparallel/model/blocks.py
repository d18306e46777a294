"""Finding a model's blocks: the modules that are placed, streamed and timed as one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import nn

from ..placement.model_spec import ModelSpec
from ..utils.fqn import ancestors
from . import traits

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def is_container(module: nn.Module) -> bool:
    """Whether it may never be called. UNets walk the children of their Sequentials themselves."""
    return isinstance(module, _LISTS) or (type(module).forward is nn.Module.forward and "forward" not in vars(module))


def find_blocks(spec: ModelSpec, modules: Mapping[str, nn.Module]) -> list[str]:
    """Those that the model declares, and those that its structure suggests wherever it declares none."""
    declared = {path for path in traits.declared_blocks(modules) if path in spec.subtree_bytes}
    declared -= spec.containers
    above = {ancestor for path in declared for ancestor in ancestors(path)}
    guessed = {path for path in _guess(spec, modules) if path not in above and declared.isdisjoint(ancestors(path))}
    return [path for path in spec.children if (path in declared or path in guessed) and path not in spec.aliases]


def _guess(spec: ModelSpec, modules: Mapping[str, nn.Module]) -> list[str]:
    sizes, tree = spec.subtree_bytes, _Tree(spec, modules)
    lists = list(tree.lists_below("")) if sizes else []
    heaviest = max((sizes[path] for path in lists), default=0)
    main = [path for path in lists if tree.is_stack(path) or 4 * sizes[path] >= heaviest]
    blocks = [block for path in main for block in tree.members(path)]
    if 4 * sum(sizes[path] for path in blocks) < spec.nbytes and not any(map(tree.is_stack, lists)):
        blocks = list(tree.without_lists("")) or [""]
    return blocks


class _Tree:
    """The modules that have weights in or below them."""

    def __init__(self, spec: ModelSpec, modules: Mapping[str, nn.Module]) -> None:
        self._spec, self._modules, self._sizes = spec, modules, spec.subtree_bytes

    def children(self, path: str) -> list[str]:
        return [child for child in self._spec.children[path] if child in self._sizes]

    def is_stack(self, path: str) -> bool:
        """A list of layers that each have layers, as opposed to the Sequential of an MLP."""
        members = self.children(path)
        return len(members) > 1 and all(map(self.children, members))

    def lists_below(self, path: str) -> Iterator[str]:
        if isinstance(self._modules[path], _LISTS):
            yield path
        else:
            for child in self.children(path):
                yield from self.lists_below(child)

    def members(self, path: str) -> Iterator[str]:
        for child in self.children(path):
            if child in self._spec.containers:
                yield from self.members(child)
                continue
            lists = list(self.lists_below(child))
            if 2 * sum(self._sizes[inner] for inner in lists if self.is_stack(inner)) > self._sizes[child]:
                yield from (block for inner in lists for block in self.members(inner))  # a stage of blocks
            else:
                yield child

    def without_lists(self, path: str) -> Iterator[str]:
        spec = self._spec
        for child in (found for below in self.children(path) for found in spec.called(below)):
            dominant = 2 * self._sizes[child] > spec.nbytes and child not in spec.units
            yield from self.without_lists(child) if dominant else [child]
