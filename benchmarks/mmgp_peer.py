"""mmgp as an optional peer. Its source is unchanged; its calls to CUDA are sent to a virtual GPU.

Its licence is non-commercial, so it is in no extra. To measure it: ``pip install --no-deps mmgp==3.8.2``.
"""

import contextlib
import importlib.util
import io
import sys
import types
from unittest import mock

import torch

IS_INSTALLED = importlib.util.find_spec("mmgp") is not None


def _without_quanto():
    """mmgp imports optimum.quanto at once, and needs it only to quantize."""
    quanto = mock.MagicMock(register_qmodule=lambda *_: lambda cls: cls)
    for name in ("QModuleMixin", "QLinear", "QTensor"):
        setattr(quanto, name, type(name, (), {}))
    names = "optimum", "optimum.quanto", "optimum.quanto.tensor", "optimum.quanto.tensor.qtype"
    sys.modules.update(dict.fromkeys(names, quanto))


@contextlib.contextmanager
def _on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _cuda_is(card):
    accelerator, plain_to, default = torch.accelerator, torch.Tensor.to, torch.accelerator.current_stream(card)
    properties = types.SimpleNamespace(total_memory=accelerator.get_memory_info(card)[1])
    return [
        mock.patch.multiple(
            torch.cuda,
            get_device_properties=lambda *_: properties,
            default_stream=lambda *_: default,
            current_stream=accelerator.current_stream,
            Stream=lambda: torch.Stream(card),
            stream=_on_stream,
            synchronize=accelerator.synchronize,
            empty_cache=lambda: None,
            memory_reserved=accelerator.memory_reserved,
            memory_allocated=accelerator.memory_allocated,
        ),
        mock.patch.multiple(
            torch.Tensor,
            to=lambda self, *args, **kwargs: plain_to(self, *(card if a == "cuda" else a for a in args), **kwargs),
            cuda=lambda self, **kwargs: plain_to(self, card, **kwargs),
            is_cuda=property(lambda self: not self.is_cpu),
        ),
        mock.patch.object(torch, "set_default_device", lambda device: None),
    ]


def with_mmgp(model, card, budget, pinned):
    """Returns a context, inside which the model must be called."""
    _without_quanto()
    from mmgp import offload

    with contextlib.ExitStack() as patches, contextlib.redirect_stdout(io.StringIO()):
        for patch in _cuda_is(card):
            patches.enter_context(patch)
        loaded = offload.all(
            {"transformer": model},
            pinnedMemory=pinned,
            quantizeTransformer=False,
            convertWeightsFloatTo=None,
            budgets={"*": budget / offload.ONE_MB},
            vram_safety_coefficient=0.99,
            verboseLevel=0,
        )
        patches.callback(loaded.release)
        return patches.pop_all()
