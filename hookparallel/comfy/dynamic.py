"""Taking one model out of ComfyUI's dynamic VRAM, which would otherwise load it wherever it likes."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..errors import summary
from ..events import Events
from ..hooks.parallel.replicas.tree import ReplicaTree
from ..model import formats


def leave_dynamic_vram(patcher: Any, events: Events) -> Any | None:
    """A plain patcher over a module of its own, or None. Every other model stays dynamic."""
    if getattr(patcher, "cached_patcher_init", None) is None:
        events.emit("dynamic_vram_kept", reason="its loader is not one of ComfyUI's own, and cannot load it again")
        return None
    untouched = not patcher.backup and not any(hasattr(module, "_v") for module in patcher.model.modules())
    try:
        override: Any = (
            _over_the_same_memory((patcher if untouched else _loaded_again(patcher)).model),
            ({}, {}, {}, set()),
        )
        plain = patcher.clone(disable_dynamic=True, model_override=override)
    except Exception as error:
        events.emit("dynamic_vram_kept", reason=f"loading it again failed ({summary(error)})")
        return None
    events.emit("dynamic_vram_left", method="sharing its mapped weights" if untouched else "loading it again")
    return plain


def _loaded_again(patcher: Any) -> Any:
    """As a dynamic model, so that its weights are mapped and not read."""
    loader, arguments, *position = patcher.cached_patcher_init
    return loader(*arguments)[position[0]] if position else loader(*arguments)


def _over_the_same_memory(model: nn.Module) -> nn.Module:
    """Before its first load, a dynamic model's weights are plain views of the mapped file, in the file's dtype."""
    tree = ReplicaTree(model)
    twins: dict[int, Any] = {}
    for module in tree.of.values():
        for table in (module._parameters, module._buffers):
            for name, weight in table.items():
                if weight is not None and id(weight) not in twins:
                    dtype = getattr(module, f"{name}_comfy_model_dtype", None) if formats.is_plain(weight) else None
                    memory = [formats.bare(inner_tensor) for inner_tensor in formats.inner_tensors(weight)]
                    twins[id(weight)] = formats.with_memory(weight, [memory[0].to(dtype), *memory[1:]])
                table[name] = None if weight is None else twins[id(weight)]
    root = tree.of[model]
    for name in [name for name in vars(root) if name.startswith("dynamic_")]:
        delattr(root, name)
    return root
