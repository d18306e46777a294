"""The devices that the tests run on, and what most tests need."""

import copy
import gc
import os

import torch

from hookparallel import devices, trees

_KIND = os.environ.get("TEST_DEVICES", "virtual")
vgpu = None
if _KIND != "real":
    from tests import vgpu  # noqa: F401

SIMULATED = _KIND == "virtual"
CARDS = devices.accelerators()[: 1 if _KIND == "one-virtual" else None]
A, B, C, D = [*CARDS, "cpu", "cpu", "cpu", "cpu"][:4]
# Other kinds of device round differently.
LIKE = len(CARDS) > 1 and len({devices.label(torch.device(name)) for name in CARDS}) == 1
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
    return trees.map_tensors(value, lambda tensor: tensor.to(device))


def reference(model, *args, **kwargs):
    """What an untouched copy gives on the first card."""
    with torch.no_grad():
        return copy.deepcopy(model).to(A)(*args, **kwargs)


def assert_same(actual, expected, exact=LIKE, tolerance=1e-5):
    found, wanted = (
        [t for part in (v if type(v) is list else [v]) for t in trees.tensors(part)] for v in (actual, expected)
    )
    assert len(found) == len(wanted) > 0
    for got, want in zip(found, wanted):
        assert got.device == want.device
        allowed = (
            0
            if exact
            else tolerance
            if SIMULATED
            else max(1e-3, 8 * torch.finfo(got.dtype).eps if got.is_floating_point() else 0)
        )
        torch.testing.assert_close(got.cpu(), want.cpu(), rtol=allowed, atol=allowed)


def places(module):
    return {str(tensor.device) for tensor in [*module.parameters(), *module.buffers()]}


def weight_bytes(module):
    return sum(tensor.nbytes for tensor in [*module.parameters(), *module.buffers()])


def allocated(collect=False):
    if collect:
        gc.collect()
    for card in CARDS:
        torch.accelerator.synchronize(card)
    return [torch.accelerator.memory_allocated(card) for card in CARDS]


def snapshot(model):
    """All that an exact undo must leave as it was."""
    return [
        (path, type(module), sorted(vars(module)), [len(v) for k, v in vars(module).items() if "hook" in k and v])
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
