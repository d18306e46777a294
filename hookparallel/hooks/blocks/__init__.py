"""The techniques that run around a block, one to a file. ``hooks/interface.py`` says how to write one."""

from ..interface import BlockHook
from .current_device import CurrentDevice
from .experts import ChooseExperts
from .inputs import MoveInputs
from .onload import Onload
from .reload import Reload
from .safe_attention import SafeAttention
from .sharded import Mirror, Stage
from .timing import Timing
from .transients import Derived, Recast
from .unit_check import UnitCheck
from .upcast import Upcast

# Outermost first.
TECHNIQUES: tuple[type[BlockHook], ...] = (
    MoveInputs,
    Stage,
    CurrentDevice,
    Reload,
    UnitCheck,
    ChooseExperts,
    Onload,
    Timing,
    Mirror,
    Recast,
    Derived,
    Upcast,
    SafeAttention,
)
