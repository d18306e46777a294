"""How a placement is found from its model, and how a branch without it ends it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .patches import Backup

_NAME = "hookparallel_claim"
_KEY = f"{_NAME}.placement"


class Claim:
    """Stands on a model while it is placed, and first in the backups that all its patchers share.

    Note [Plain branches]
    A plain clone shares the module, and loading it calls nothing of ours that a reload would not call too. But it
    compares the id of the patches in the model with its own, and restores every backup if they differ. So a placed
    model carries an id that no patcher has, and restoring the first backup ends the placement.
    """

    def __init__(self, placed: Any) -> None:
        self._placed = lambda: placed  # which nothing that searches or copies the model looks into
        setattr(placed.model, _NAME, self)
        placed.backup[_KEY] = Backup(torch.empty(0))

    @property
    def placement(self) -> Any:
        return self._placed()

    @placement.setter
    def placement(self, _: object) -> None:
        placed = self._placed()
        listed = dict(placed.backup)
        placed.unload()
        placed.backup.update(listed)  # ComfyUI is going through these keys


def release(placed: Any) -> None:
    vars(placed.model).pop(_NAME, None)
    placed.backup.pop(_KEY, None)


def loaded_placement(model: nn.Module) -> Any:
    """The ``PlacedModel`` that holds the model now, or None."""
    placed = getattr(vars(model).get(_NAME), "placement", None)
    return placed if placed and placed.model is model else None  # a copy of the model has the attribute too
