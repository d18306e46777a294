"""A generated checkpoint, run on the CPU from disk under a RAM budget, beside accelerate's disk offload."""

import argparse
import contextlib
import io
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import accelerate
import psutil
import safetensors.torch
import torch
from torch import nn

import hookparallel as hp
from benchmarks import common

SIZES = {"full": (64, 2048, 512_000_000), "tenth": (26, 1024, 51_200_000)}  # blocks, width, budget
TOKENS, STEPS, LOADS = 32, 7, 7
READS = None, "pread", "mmap"
START_METHOD = "spawn" if os.name == "nt" else "forkserver"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh() / 8
        return x


def build(size, device="meta"):
    blocks, width, _ = SIZES[size]
    with torch.device(device):
        return nn.Sequential(*(Block(width) for _ in range(blocks))).requires_grad_(False)


def inputs(size):
    return torch.rand(TOKENS, SIZES[size][1], generator=torch.Generator().manual_seed(0))


def generate(size, path):
    model = build(size, "cpu")
    safetensors.torch.save_file(model.state_dict(), path)
    return model(inputs(size)).tolist()


def evict(folder):
    """As for a file that is larger than RAM. Where the system has no such call, every step is a cached one."""
    for path in folder.rglob("*.*") if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Growth(threading.Thread):
    """The peak growth of this process's memory that is not file cache."""

    def __init__(self):
        super().__init__(daemon=True)
        self._process = psutil.Process()
        self._floor, self.peak = self._read(), 0
        self.start()

    def _read(self):
        memory = self._process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def run(self):
        while True:
            self.peak = max(self.peak, self._read() - self._floor)
            time.sleep(0.005)


def request(size):
    return hp.Offload("cpu", {"cpu": SIZES[size][2], "disk": "*"})


def ours(model, size, path):
    hp.install(model, request(size), weights=path)


def theirs(model, size, path):
    memory, folder = {"cpu": SIZES[size][2]}, path.parent / "offload"
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        accelerate.load_checkpoint_and_dispatch(model, str(path), "auto", memory, ["Block"], folder)


def seconds(work, *args):
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def footprint(load, size, path, expected):
    model, x = build(size), inputs(size)
    growth, loading = Growth(), seconds(load, model, size, path)
    for _ in range(2):
        assert torch.equal(model(x), torch.tensor(expected))
    return growth.peak, loading


@torch.inference_mode()
def steps(size, path):
    """For each tool, the median step with the file cached, and evicted. They take turns, to share any noise."""
    models, x = {load: build(size) for load in (ours, theirs)}, inputs(size)
    times = {load: ([], []) for load in models}
    for load, model in models.items():
        load(model, size, path)
    for _ in range(STEPS):
        for load, model in models.items():
            evict(path.parent)
            times[load][1].append(seconds(model, x))
            times[load][0].append(seconds(model, x))
    return [list(map(statistics.median, found)) for found in times.values()]


def load_once(backend, size, path, cold):
    """``install``, or with a backend safetensors on the resident tensors. Its mapping has read nothing until copied."""
    model = build(size)
    table = hp.plan(build(size), request(size))
    resident = [key for key in model.state_dict() if table.where(key.rpartition(".")[0])[1] == "cpu"]

    def read():
        with safetensors.safe_open(path, "pt", backend=backend) as file:
            return [file.get_tensor(key).clone() if backend == "mmap" else file.get_tensor(key) for key in resident]

    if cold:
        evict(path.parent)
    else:
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
    return seconds(read) if backend else seconds(ours, model, size, path)


def alone(work, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context(START_METHOD)) as pool:
        return pool.submit(work, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", help=", ".join(SIZES))
    parser.add_argument("--folder", help="on the drive to measure, with 9 GB free")
    multiprocessing.set_forkserver_preload(["accelerate", "hookparallel"])
    options, rows, loads, met = parser.parse_args(), [], [], []
    for size in options.sizes or SIZES:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            path, budget = Path(folder, "model.safetensors"), SIZES[size][2]
            expected = alone(generate, size, path)
            title = f"{path.stat().st_size / 1e9:.2f} GB under {budget / 1e6:.0f} MB"
            for cold in (False, True):
                times = [[alone(load_once, how, size, path, cold) for how in READS] for _ in range(LOADS)]
                loading, *reading = map(statistics.median, zip(*times))
                cells = (f"{figure:.2f} ({loading / figure:.2f}x)" for figure in reading)
                loads.append((title, "evicted" if cold else "cached", f"{loading:.2f}", *cells))
                met += [size != "full" or loading <= 1.2 * min(reading)]
            times = zip((ours, theirs), alone(steps, size, path))
            found = {load: (*alone(footprint, load, size, path, expected), *step) for load, step in times}
        for name, (peak, *times) in zip(("hookparallel", "accelerate"), found.values()):
            rows.append((title, name, f"{peak / 1e6:.0f}", *(f"{figure:.2f}" for figure in times)))
        faster = all(own < other for own, other in zip(found[ours][2:], found[theirs][2:]))
        met += [size != "full" or (found[ours][0] <= 1.1 * budget and faster)]
    common.print_table(
        ("Checkpoint", "", "Memory growth (MB)", "Load (s)", "Cached step (s)", "Evicted step (s)"), rows
    )
    common.print_table(("Checkpoint", "File", "install (s)", "Plain read (s)", "Map and copy (s)"), loads)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
