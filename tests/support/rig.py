"""The devices that the tests run on, and what most tests need."""

import copy
import dataclasses
import gc
import math
import os
from collections.abc import Mapping

import torch

_KIND = os.environ.get("TEST_DEVICES", "virtual")
vgpu = None
if _KIND != "real":
    from tests import vgpu  # noqa: F401

SIMULATED = _KIND == "virtual"
_accelerator = torch.accelerator.current_accelerator(check_available=True)
CARDS = [f"{_accelerator.type}:{index}" for index in range(torch.accelerator.device_count())] if _accelerator else []
CARDS = CARDS[:1] if _KIND == "one-virtual" else CARDS
A, B, C, D = [*CARDS, "cpu", "cpu", "cpu", "cpu"][:4]
# Other kinds of device round differently.
_name_of = getattr(torch.get_device_module(A), "get_device_name", lambda card: "unnamed")
LIKE = len(CARDS) > 1 and len(set(map(_name_of, CARDS))) == 1
torch.backends.cudnn.allow_tf32 = False


class Log(list):
    """An on_event callback."""

    __call__ = list.append

    def named(self, name):
        return [event for event in self if event["event"] == name]

    @property
    def warnings(self):
        return [event["event"] for event in self if event["level"] != "info"]


def to(device, value):
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, dict):
        return {key: to(device, child) for key, child in value.items()}
    return type(value)(to(device, child) for child in value) if type(value) in (list, tuple) else value


def reference(model, *args, **kwargs):
    """What an untouched copy gives on the first card."""
    with torch.no_grad():
        return copy.deepcopy(model).to(A)(*args, **kwargs)


def leaves(value, path="result"):
    """Every value inside a result, by path. It shares no code with the library, whose blind spots would hide here."""
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, (list, tuple)):
        children = enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, (torch.Tensor, torch.nn.Module)) or callable(value):
        return {path: value}
    elif hasattr(value, "__dict__"):
        children = vars(value).items()
    elif hasattr(value, "__slots__"):
        children = [(name, getattr(value, name, None)) for name in value.__slots__]
    else:
        return {path: value}
    return {inner: leaf for key, child in children for inner, leaf in leaves(child, f"{path}.{key}").items()}


def assert_same(actual, expected, exact=LIKE, tolerance=1e-5):
    found, wanted = leaves(actual), leaves(expected)
    assert found.keys() == wanted.keys()
    assert any(isinstance(want, torch.Tensor) for want in wanted.values())
    for path, want in wanted.items():
        got, allowed = found[path], 0 if exact else tolerance
        if isinstance(want, torch.Tensor):
            if not exact and not SIMULATED:
                allowed = max(1e-3, 8 * torch.finfo(got.dtype).eps if got.is_floating_point() else 0)
            assert got.device == want.device, path
            torch.testing.assert_close(got.cpu(), want.cpu(), rtol=allowed, atol=allowed)
        elif isinstance(want, float):
            assert math.isclose(got, want, rel_tol=allowed), path
        elif not isinstance(want, torch.device):  # a cache notes its own block's
            assert got == want, path


def places(module):
    return {str(tensor.device) for tensor in [*module.parameters(), *module.buffers()]}


def weight_bytes(module):
    return sum(tensor.nbytes for tensor in [*module.parameters(), *module.buffers()])


def allocated(collect=False):
    if collect:
        gc.collect()
    for card in CARDS:
        torch.accelerator.synchronize(card)
    return [torch.get_device_module(card).memory_allocated(card) for card in CARDS]


def snapshot(model):
    """All that an exact undo must leave as it was."""
    return [
        (
            path,
            type(module),
            sorted(vars(module)),
            [len(v) for k, v in vars(module).items() if k.endswith("hooks") and v],
        )
        for path, module in model.named_modules()
    ], [
        (
            name,
            id(tensor),
            type(tensor),
            str(tensor.device),
            tensor.requires_grad,
            tensor.detach().float().cpu().tolist(),
        )
        for name, tensor in model.state_dict(keep_vars=True).items()
    ]


def pretend_total(monkeypatch, total):
    """What other tests have left on a card must not count as its size."""
    owner = torch.accelerator if hasattr(torch.accelerator, "get_memory_info") else torch.vgpu
    name = "mem_get_info" if owner is torch.vgpu else "get_memory_info"
    monkeypatch.setattr(owner, name, lambda device: (torch.ops.vgpu.memory_info(device.index)[0], int(total)))
