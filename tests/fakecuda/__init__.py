"""Torch's own CUDA build on simulated cards. See README.md.

The simulation is preloaded, so it needs a process of its own: start one with ``environment()``. Importing this package
loads nothing, and does not import torch.
"""

import ctypes
import functools
import json
import os
import sys
from pathlib import Path

from tests.fakecuda import build
from tests.fakecuda.build import why_unavailable

__all__ = ["counters", "environment", "is_active", "set_memory", "why_unavailable"]

HERE = Path(__file__).resolve().parent
SETTINGS = ("cards", "p2p", "minor", "context", "workspace", "kernel", "dry_above")


def environment(**settings: str | float | None) -> dict[str, str]:
    """A copy of ``os.environ`` in which this Python runs on simulated cards. The first call compiles them.

    ``cards="4e9,4e9"`` sets ``FAKECUDA_CARDS``, and so on. None takes out a variable that would be inherited.
    """
    if unknown := sorted(settings.keys() - SETTINGS):
        raise TypeError(f"fakecuda has no setting {', '.join(unknown)}. It has {', '.join(SETTINGS)}.")
    if reason := why_unavailable():
        raise RuntimeError(reason)
    variables = dict(os.environ)
    for name, value in settings.items():
        variable = f"FAKECUDA_{name.upper()}"
        if value is None:
            variables.pop(variable, None)
        else:
            variables[variable] = str(int(value) if isinstance(value, bool) else value)
    paths = [str(HERE / "startup"), str(HERE.parents[1]), os.environ.get("PYTHONPATH")]
    return variables | {
        "LD_PRELOAD": str(build.runtime()),
        "FAKECUDA_KERNELS": str(build.kernels()),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # or torch would ask NVML, which is not simulated
    }


def is_active() -> bool:
    """Whether this process runs on simulated cards."""
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "fakecuda_counters")


def counters() -> dict[str, float]:
    """Totals since the process began, once every card has finished. ``seconds`` is simulated."""
    return json.loads(_runtime().fakecuda_counters())


def set_memory(card: int, nbytes: float) -> None:
    """Resize a card."""
    _runtime().fakecuda_set_memory(card, ctypes.c_double(nbytes))


@functools.cache
def _runtime() -> ctypes.CDLL:
    if not is_active():
        raise RuntimeError("This process does not run on fakecuda. Start it with `python -m tests.fakecuda ARGS...`.")
    runtime = ctypes.CDLL(None)  # the process's own symbols, which include the preloaded ones
    runtime.fakecuda_counters.restype = ctypes.c_char_p
    return runtime
