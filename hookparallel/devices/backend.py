"""Streams, events and memory queries. CUDA, ROCm, XPU and MPS are all reached through ``torch.accelerator``."""

from __future__ import annotations

import contextlib
import functools
import platform
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from ..errors import HookParallelError
from ..utils import torch_compat

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# For versions 2 and 1: the folder, the files with the limit and the usage, and the start of the statistics' names.
_VERSIONS = [
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def ram_free_and_total() -> tuple[int, int]:
    """Return the free and total bytes of RAM. In a container the cgroup's limit counts, not the host's memory."""
    ram = psutil.virtual_memory()
    free, total = zip((ram.available, ram.total), *_cgroup_limits(ram.total))
    return max(0, min(free)), min(total)


def _cgroup_limits(physical: int) -> Iterator[tuple[int, int]]:
    """Yield the free bytes and the limit of this process's cgroup and each above it, if below the physical RAM."""
    if not MEMBERSHIP.exists():
        return
    groups = dict(line.split(":", 2)[1:] for line in MEMBERSHIP.read_text(encoding="utf-8").splitlines())
    for folder, limit_file, usage_file, prefix in _VERSIONS:
        own = Path(groups.get(folder, "").lstrip("/"))
        for group in (CGROUPS / folder / path for path in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # it is not visible, or its limit is "max"
                if (limit := int((group / limit_file).read_bytes())) < physical:
                    statistics = dict(line.split() for line in (group / "memory.stat").read_text("ascii").splitlines())
                    cache = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                    yield limit - int((group / usage_file).read_bytes()) + cache, limit


class OutOfMemory(HookParallelError, torch.OutOfMemoryError):
    """A device ran out of memory. Handlers for torch's own error catch this too."""


# What CUDA, cuBLAS, cuDNN and Triton allocate for themselves fails with other errors than torch's, as does a Mac.
_FULL_CARD = re.compile(r"error:? ?(\[CUDA\]: )?out of memory|backend out of memory|_STATUS_\w*ALLOC\w*_FAILED", re.I)


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _FULL_CARD.search(str(error)) is not None


class unless_full(contextlib.AbstractContextManager[None]):
    """Leave a ``with`` block quietly if it runs out of memory."""

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return is_out_of_memory(error)


CPU = torch.device("cpu")
# Windows, and so WSL, pages a card's memory out to RAM where Linux would fail, and does so before it is quite full.
PAGES_OUT = platform.system() == "Windows" or "microsoft" in platform.release().lower()
# The margin kept there is the lesser of these two: so many bytes, or this part of the card.
_PAGING_MARGIN = 600 << 20
_PAGING_PART = 0.08


def accelerators() -> list[str]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    return [f"{kind.type}:{index}" for index in range(torch.accelerator.device_count())] if kind else []


def current_card() -> str:
    """Return the current card's name, or "cpu" if there is no card. Asking may open a CUDA context."""
    cards = accelerators()
    return cards[torch.accelerator.current_device_index()] if cards else "cpu"


def require(name: str) -> torch.device:
    if name != "cpu" and name not in (found := accelerators()):
        raise HookParallelError(
            f"There is no device {name}; this process sees {', '.join([*found, 'cpu'])}. "
            "Name one of those, or make the card visible (CUDA_VISIBLE_DEVICES)."
        )
    return torch.device(name)


def memory(device: torch.device) -> tuple[int, int]:
    """Return the device's free and total bytes. What torch's allocator has cached counts as free."""
    if device.type == "cpu":
        return ram_free_and_total()
    if device.type == "mps":
        total = torch.mps.recommended_max_memory()
        return total - torch.mps.current_allocated_memory(), total
    untaken, total = untaken_memory(device)
    return max(0, untaken + cached(device)), total


def is_ram(card: torch.device) -> bool:
    """Whether the card's memory is the machine's RAM, as on a Mac, a DGX Spark or an APU."""
    if not has_streams(card):
        return card.type == "mps"
    return bool(getattr(torch.get_device_module(card).get_device_properties(card), "is_integrated", False))


def untaken_memory(card: torch.device) -> tuple[int, int]:
    """Return the bytes that nobody holds, which is below zero once the card is being paged out, and the total."""
    module = torch.get_device_module(card)
    # The allocator's own query, unlike its statistics, fails until the backend has been initialised.
    torch.accelerator.current_stream(card)
    try:
        free, total = (getattr(torch.accelerator, "get_memory_info", None) or module.mem_get_info)(card)
    except RuntimeError:  # Intel's integrated cards cannot say
        total = module.get_device_properties(card).total_memory
        free = total - reserved(card)
    if is_ram(card):  # the query counts the file cache as taken
        return min(ram_free_and_total()[0], total - reserved(card)), total
    if PAGES_OUT:
        # There the query leaves out other programs. The driver's own count has them, if it can be asked.
        with contextlib.suppress(Exception):
            free = min(free, total - _used_by_all_programs(card))
        free -= min(_PAGING_MARGIN, int(_PAGING_PART * total))
    return free, total


def _used_by_all_programs(card: torch.device) -> int:
    """Return the bytes that all programs use on the card, as the driver counts them, or 0 if that is in doubt.

    The driver numbers cards by slot and CUDA by speed, so torch's own query may read another card.
    """
    module = torch.get_device_module(card)
    if card.type == "cuda" and not torch.version.hip:
        return _nvml_query(str(module.get_device_properties(card).uuid))().used
    # No other driver takes a UUID. Its numbering is believed if no card shows less than torch holds there.
    for each in map(torch.device, accelerators()):
        if module.device_memory_used(each) < min(reserved(each), module.get_device_properties(each).total_memory):
            return 0
    return module.device_memory_used(card)


@functools.cache
def _nvml_query(uuid: str) -> Callable[[], Any]:
    import pynvml

    pynvml.nvmlInit()
    return functools.partial(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))


def _statistics(card: torch.device) -> Any:
    """Return the module that has the card's memory statistics. ``torch.accelerator`` has them from torch 2.9 on."""
    return torch.accelerator if hasattr(torch.accelerator, "memory_allocated") else torch.get_device_module(card)


def allocated(device: torch.device) -> int:
    return _statistics(device).memory_allocated(device) if has_streams(device) else 0


def reserved(card: torch.device) -> int:
    """Return the bytes that torch has taken from the driver, its cache included."""
    return _statistics(card).memory_reserved(card) if has_streams(card) else 0


def cached(card: torch.device) -> int:
    """Return the bytes that torch has taken from the driver, and no tensor uses."""
    return reserved(card) - allocated(card)


def retries(card: torch.device) -> int:
    """Count how often the driver has refused torch's allocator, which then empties its cache and asks again."""
    query = getattr(_statistics(card), "memory_stats", None) if has_streams(card) else None
    return query(card).get("num_alloc_retries", 0) if query else 0


def peak_memory(device: torch.device, *, restart: bool = False) -> int:
    """Return the most bytes that torch has held on a card. With ``restart``, reset that peak first."""
    if not has_streams(device):
        return 0
    if restart:
        _statistics(device).reset_peak_memory_stats(device)
    return _statistics(device).max_memory_allocated(device)


def capability(device: torch.device) -> tuple[int, int] | None:
    """Return NVIDIA's compute capability. Other makers' numbers mean something else, so their cards give None."""
    query = getattr(torch.get_device_module(device), "get_device_capability", None)
    found = query(device) if query and not torch.version.hip else None
    return found if isinstance(found, tuple) else None


def has_older_cuda(device: torch.device, major: int) -> bool:
    """Whether it is a CUDA card, and torch was built for a CUDA before this one."""
    return device.type == "cuda" and int((torch.version.cuda or str(major)).partition(".")[0]) < major


def label(device: torch.device) -> str:
    query = getattr(torch.get_device_module(device), "get_device_name", None)
    return query(device) if query else device.type


def advertises_peer_access(source: torch.device, target: torch.device) -> bool | None:
    query = getattr(torch.get_device_module(source), "can_device_access_peer", None)
    return query(source.index, target.index) if query else None


def may_round_float32(device: torch.device) -> bool:
    """Whether float32 may be computed with fewer bits. cuDNN uses TF32 by default, and picks its kernels by shape."""
    return device.type == "cuda"


def release_caches() -> None:
    """Hand freed device and pinned memory back, so that other programs and libraries can have it."""
    release_card_caches()
    release_pinned_cache()


def release_card_caches() -> None:
    if torch.accelerator.is_available():
        torch.get_device_module().empty_cache()  # torch.accelerator's own fails on a Mac before torch 2.13


def release_pinned_cache() -> None:
    """Hand freed pinned memory back. Otherwise it stays pinned, and serves only requests of its own size."""
    if torch.accelerator.is_available():
        getattr(torch.get_device_module(), "empty_host_cache", torch_compat.empty_host_cache)()


def can_pin() -> bool:
    """Whether there is a card to pin RAM for. A Mac gains nothing by it, and what torch pins there is not in RAM."""
    return any(has_streams(torch.device(card)) for card in accelerators()[:1])


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded into a CUDA graph."""
    query = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return has_streams(device) and query is not None and query()


def has_streams(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps", "meta")


def select(index: int) -> int:
    """Make a card this thread's current device, and return the one that was."""
    previous = torch.accelerator.current_device_index()
    if previous != index:
        torch.accelerator.set_device_index(index)
    return previous


def worker(device: torch.device, name: str) -> ThreadPoolExecutor:
    """Start a thread with this device current. On card 0, its default, each return there would open a CUDA context."""
    pool = ThreadPoolExecutor(1, f"hookparallel {name}")
    # Started now, since an interrupt while a pool starts its thread can leave it with two.
    pool.submit(lambda: has_streams(device) and select(device.index)).result()
    return pool


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.Stream | None:
    """Return the device's stream for this purpose, which is the same one for the life of the process.

    CUDA keeps a cuBLAS workspace and cached memory for each stream ever used.
    """
    return torch.Stream(device) if has_streams(device) else None


def current_stream(device: torch.device) -> torch.Stream | None:
    return torch.accelerator.current_stream(device.index) if has_streams(device) else None


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class _Switches(threading.local):
    """The ``using`` blocks that this thread is inside, innermost last."""

    def __init__(self) -> None:
        self.undo: list[tuple[int, list[torch.Stream]]] = []  # the device and the streams that were current


_switches = _Switches()


class using:
    """Make each stream current on its card. Setting a stream also switches the device, so that is restored too."""

    def __init__(self, *streams: torch.Stream | None) -> None:
        self._streams = [stream for stream in streams if stream is not None]

    def __enter__(self) -> None:
        self._depth = len(_switches.undo)
        if self._streams:
            before = [torch.accelerator.current_stream(stream.device_index) for stream in self._streams]
            _switches.undo.append((torch.accelerator.current_device_index(), before))
        for stream in self._streams:
            torch.accelerator.set_stream(stream)

    def __exit__(self, *error: object) -> None:
        leave_streams(self._depth)


def leave_streams(depth: int = 0) -> None:
    """Undo this thread's ``using``, even one that was interrupted inside its own entry or exit."""
    while len(_switches.undo) > depth:
        device, streams = _switches.undo[-1]
        for stream in streams:
            torch.accelerator.set_stream(stream)
        select(device)
        _switches.undo.pop()


def leave_streams_after_interrupt() -> None:
    """Undo the main thread's ``using``. The entry points that torch calls do this on an interrupt.

    Signals reach only the main thread, and workers keep their own streams.
    """
    if threading.current_thread() is threading.main_thread():
        leave_streams()


class StreamEvent:
    """A point in a stream's work. Without a stream, work is done when it is issued, and this is the wall clock."""

    __slots__ = ("_event", "_wall")

    def __init__(self, stream: torch.Stream | None, timed: bool = False) -> None:
        self._wall = time.perf_counter()
        self._event = None
        if stream is not None:
            self._event = torch.Event(stream.device, enable_timing=timed)
            self._event.record(stream)

    def make_wait(self, stream: torch.Stream | None) -> None:
        """Hold back the stream's later work until this event; without a stream, hold back the host."""
        if self._event is None:
            return
        if stream is None:
            self._event.synchronize()
        else:
            stream.wait_event(self._event)

    def seconds_since(self, earlier: StreamEvent) -> float:
        """Wait for both events, and return the seconds between them. They must be timed, and on one device."""
        if self._event is None or earlier._event is None:
            return self._wall - earlier._wall
        earlier._event.synchronize()
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


def now(device: torch.device, timed: bool = False) -> StreamEvent:
    return StreamEvent(current_stream(device), timed)
