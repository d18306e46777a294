"""Starting a real ComfyUI from ``COMFYUI_DIR`` without a GPU. Run as a module, it is ComfyUI's own server."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types

import pytest
import torch

FOLDER = os.environ.get("COMFYUI_DIR")
needs_comfyui = pytest.mark.skipif(not FOLDER, reason="COMFYUI_DIR does not name a ComfyUI 0.33 checkout")


class _AnyMember(type):
    """Enum members appear in default arguments."""

    def __getattr__(cls, name):
        return object.__getattribute__(cls, name) if name.startswith("__") else name


class _Placeholder(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _AnyMember(name, (), {"__init__": None})


class _Placeholders(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, roots):
        self.roots = roots

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in self.roots:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _Placeholder(spec.name)

    def exec_module(self, module):
        pass


@contextlib.contextmanager
def importable():
    """ComfyUI imports torchvision and torchaudio, which these tests never call and CPU builds of torch lack."""
    from transformers import CLIPTokenizer  # noqa: F401 - transformers must first learn that they are absent

    finder = _Placeholders([name for name in ("torchvision", "torchaudio") if not importlib.util.find_spec(name)])
    sys.meta_path.append(finder)
    sys.path.insert(0, FOLDER)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name, module in sys.modules.items() if isinstance(module, _Placeholder)]:
            del sys.modules[name]


@functools.cache
def boot():
    with importable():
        import comfy.cli_args

        comfy.cli_args.args.cpu = True  # before model_management, which probes CUDA at import
        comfy.cli_args.args.use_pytorch_cross_attention = True
        import comfy.controlnet
        import comfy.sample
        import comfy.sd
    from tests.support.rig import CARDS

    management = comfy.model_management
    in_ram, all_ram = management.get_free_memory, management.get_total_memory

    def free_memory(device=None, torch_free_too=False):
        """ComfyUI's own asks CUDA about any card."""
        if device is None or device.type == "cpu":
            return in_ram(device, torch_free_too)
        free = torch.accelerator.get_memory_info(device)[0]
        return (free, 0) if torch_free_too else free

    def total_memory(device=None, torch_total_too=False):
        if device is None or device.type == "cpu":
            return all_ram(device, torch_total_too)
        total = torch.accelerator.get_memory_info(device)[1]
        return (total, 0) if torch_total_too else total

    management.get_free_memory, management.get_total_memory = free_memory, total_memory
    management.get_torch_device_name = str
    management.get_all_torch_devices = lambda **_: [*map(torch.device, [*CARDS, "cpu"])]
    return comfy


if __name__ == "__main__":
    import tests.support.rig  # noqa: F401 - the virtual GPUs

    # As for a user who has only cloned the pack: an editable install is hidden.
    sys.meta_path[:] = [finder for finder in sys.meta_path if "hookparallel" not in str(finder)]
    with importable():
        sys.argv[0] = os.path.join(FOLDER, "main.py")
        runpy.run_path(sys.argv[0], run_name="__main__")
