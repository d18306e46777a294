"""Python runs this at start-up. It waits until the program imports torch, and then replaces torch's CUDA kernels.

It does not import torch itself, since some programs, like ComfyUI, first choose the allocator. Nor does it import
``tests.fakecuda``, since a program may have a ``tests`` package of its own.
"""

import importlib.machinery
import os
import sys
import warnings


def replace_kernels(torch):
    torch.ops.load_library(os.environ["FAKECUDA_KERNELS"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are overridden
        torch.ops.fakecuda.replace_kernels()
    torch.backends.cudnn.enabled = False  # its batch norm and RNN have no CPU kernel


def keep_to_eager(comfy_kitchen):
    for backend in ("cuda", "triton"):  # these launch real kernels
        comfy_kitchen.registry.disable(backend)


AFTER_IMPORT = {"torch": replace_kernels, "comfy_kitchen": keep_to_eager}


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in AFTER_IMPORT else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module):
            execute(module)
            AFTER_IMPORT[name](module)

        spec.loader.exec_module = execute_and_adapt
        return spec


sys.meta_path.insert(0, Finder)
