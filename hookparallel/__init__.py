"""Run a torch model across the GPUs, RAM and disk that you have."""

from .api import from_pretrained, install, installation_of, plan, uninstall
from .devices.backend import OutOfMemory
from .errors import DoesNotFit, HookParallelError
from .installation import Installation
from .model.formats import register_format
from .placement.plan import Placement
from .placement.strategies.auto import Auto
from .placement.strategies.pipeline import Offload, Pipeline
from .placement.strategies.replicate import Replicate, SequenceParallel
from .placement.strategies.rules import from_device_map
from .placement.token_plans import TokenBlocks, TokenPlan
from .sharding.entry import split_attention
from .sharding.rules.kernels import register_split_rule

__version__ = "0.2.0"

__all__ = [
    "Auto",
    "DoesNotFit",
    "HookParallelError",
    "Installation",
    "Offload",
    "OutOfMemory",
    "Pipeline",
    "Placement",
    "Replicate",
    "SequenceParallel",
    "TokenBlocks",
    "TokenPlan",
    "from_device_map",
    "from_pretrained",
    "install",
    "installation_of",
    "plan",
    "register_format",
    "register_split_rule",
    "split_attention",
    "uninstall",
]
