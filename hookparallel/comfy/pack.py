"""The nodes that the pack registers with ComfyUI."""

from __future__ import annotations

from . import nodes, old_nodes


def mappings() -> tuple[dict[str, type], dict[str, str]]:
    """Return the classes and the display names. A name of an older pack is left to that pack if it is there.

    One that was loaded earlier has the name already, and one that is loaded later takes it over.
    """
    import nodes as registry

    old = {
        name: node
        for name, node in old_nodes.classes(registry.NODE_CLASS_MAPPINGS).items()
        if name not in registry.NODE_CLASS_MAPPINGS
    }
    return {**nodes.NODE_CLASS_MAPPINGS, **old}, dict(nodes.NODE_DISPLAY_NAME_MAPPINGS)
