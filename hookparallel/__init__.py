"""Run a torch model across the GPUs, RAM and disk that you have, with forward hooks only."""

from .errors import HookParallelError
from .installation import Installation, install, installation_of, plan, uninstall
from .placement.auto import Auto
from .placement.requests import Offload, Pipeline, Replicate, SequenceParallel
from .placement.rules import from_device_map
from .placement.table import Placement
from .placement.token_plans import TokenBlocks, TokenPlan
from .weights.formats import register_format

__version__ = "0.1.0"
__all__ = [
    "Auto",
    "HookParallelError",
    "Installation",
    "Offload",
    "Pipeline",
    "Placement",
    "Replicate",
    "SequenceParallel",
    "TokenBlocks",
    "TokenPlan",
    "from_device_map",
    "install",
    "installation_of",
    "plan",
    "register_format",
    "uninstall",
]
