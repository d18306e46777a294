"""Compiles fakecuda's two libraries against the installed torch, without importing it."""

import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMPILE = ("g++", "-O1", "-std=c++20", "-shared", "-fPIC")
# Each folder that the runtime includes from, with a header that it needs there. NVIDIA's wheel lacks crt/.
CUDA_HEADERS = {"nvidia/cu13/include": "cuda_runtime_api.h", "triton/backends/nvidia/include": "crt/host_defines.h"}


def why_unavailable() -> str | None:
    """Why fakecuda cannot run here, as a sentence, or None if it can."""
    if sys.platform != "linux":
        return "fakecuda needs Linux."
    if not shutil.which("g++"):
        return "fakecuda needs g++."
    if importlib.util.find_spec("torch") is None:
        return "fakecuda needs a CUDA 13 wheel of torch, and torch is not installed."
    version = _torch_version()
    if not (version.get("cuda") or "").startswith("13."):
        return f"fakecuda needs a CUDA 13 wheel of torch, and {version['__version__']} is not one."
    for header in CUDA_HEADERS.values():
        if not any((_site() / folder / header).exists() for folder in CUDA_HEADERS):
            return f"fakecuda needs {header}, from the NVIDIA and Triton wheels that come with torch."
    return None


def runtime() -> Path:
    """The library to preload. It has the driver's name, so that whoever opens the driver gets it."""
    return _built("runtime", [*(f"-I{_site() / folder}" for folder in CUDA_HEADERS), "-Wl,-soname,libcuda.so.1"])


def kernels() -> Path:
    """The library that startup/sitecustomize.py loads into torch."""
    torch = _site() / "torch"
    return _built("kernels", [f"-I{torch / 'include'}", f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"])


def _site() -> Path:
    """The folder in which torch is installed."""
    return Path(importlib.util.find_spec("torch").origin).resolve().parents[1]


def _torch_version() -> dict:
    return runpy.run_path(str(_site() / "torch/version.py"))


def _built(name: str, options: list[str]) -> Path:
    """The library from the sources in the folder ``name``, compiled unless the cache has it."""
    import fcntl  # not on Windows, where this module must still import

    sources = sorted((HERE / name).glob("*.cpp"))
    headers = [HERE / "control.h", *sorted((HERE / name).glob("*.h"))]
    # The options name the site folder. The version is for a torch that was upgraded in it.
    digest = hashlib.sha256(repr((COMPILE, options, _torch_version()["__version__"])).encode())
    for path in sources + headers:
        digest.update(path.read_bytes())
    cache = Path(tempfile.gettempdir(), f"fakecuda-{os.getuid()}")
    library = cache / f"{name}-{digest.hexdigest()[:12]}.so"
    if library.exists():
        return library
    cache.mkdir(mode=0o700, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():  # unless the process that held the lock has built it
            partial = library.with_suffix(f".{os.getpid()}.partial")
            subprocess.run([*COMPILE, *sources, *options, "-o", partial], check=True)
            partial.replace(library)  # so that nobody finds half a file
    return library
