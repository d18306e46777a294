"""ComfyUI as it starts on an NVIDIA card, with dynamic VRAM, for a process that runs on fakecuda."""

import functools
import importlib
import json
import os
import sys
import tempfile


@functools.cache
def boot():
    """Call it before torch is imported."""
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"  # as main.py does when it is the program
    sys.path.insert(0, os.environ["COMFYUI_DIR"])
    base = tempfile.mkdtemp()
    os.mkdir(os.path.join(base, "custom_nodes"))
    own, sys.argv = sys.argv, ["main.py", "--base-directory", base, "--verbose", "ERROR", "--cuda-malloc"]
    importlib.import_module("main")
    sys.argv = own
    import comfy.memory_management

    assert comfy.memory_management.aimdo_enabled
    return comfy


def write_hollow(path, tensors, metadata=None):
    """A safetensors file in which the meta tensors are holes, which read as zeros and take no room on the disk."""
    from safetensors.torch import _TYPES

    names, header, end = {dtype: name for name, dtype in _TYPES.items()}, {"__metadata__": metadata or {}}, 0
    tensors = dict(sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[1].nbytes % 16 > 0, item[0])))
    for key, tensor in tensors.items():
        span = [end, end := end + tensor.nbytes]
        header[key] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, tensor in tensors.items():
            if not tensor.is_meta:
                file.seek(8 + len(text) + header[key]["data_offsets"][0])
                file.write(tensor.numpy().tobytes())
        file.truncate(8 + len(text) + end)
    return str(path)
