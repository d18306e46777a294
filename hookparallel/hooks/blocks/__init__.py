"""The techniques that run around a block. ``hooks/interface.py`` says how to write one."""

from ..interface import BlockHook
from .experts import ChooseExperts
from .inputs import CurrentDevice, MoveInputs
from .old_cards import SafeAttention, Upcast
from .onload import Onload, Reload
from .sharded import BeginStage, LendWeights
from .timing import Timing
from .transients import Derived, Recast
from .unit_check import UnitCheck

# Outermost first.
TECHNIQUES: tuple[type[BlockHook], ...] = (
    MoveInputs,
    BeginStage,
    CurrentDevice,
    Reload,
    UnitCheck,
    ChooseExperts,
    Onload,
    Timing,
    LendWeights,
    Recast,
    Derived,
    Upcast,
    SafeAttention,
)
