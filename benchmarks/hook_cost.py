"""What the hooks cost the host for each block, on the wall clock, beside accelerate's."""

import sys
import time

import torch
from torch import nn

import hookparallel as hp
from benchmarks import common
from tests import vgpu  # noqa: F401 - registers the devices

A, B = "vgpu:0", "vgpu:1"
BLOCKS, ROUNDS = 57, 300


class Block(nn.Module):
    """Twenty tensors of weights, and no work, so that only the hooks are timed."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(10))

    def forward(self, x, text=None, time=None, rotary=None, options=None):
        return x if text is None else (x, text)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))

    def forward(self, x, text=None, **side):
        for block in self.blocks:
            x, text = (block(x), None) if text is None else block(x=x, text=text, **side)
        return x


def set_ups():
    half = common.weight_bytes(Model()) // 2
    return {
        "no hooks": lambda model: model.to(A),
        "hookparallel, two-card pipeline": lambda model: hp.install(model, hp.Pipeline({A: 1, B: 1})),
        "accelerate, two-card pipeline": lambda model: common.with_accelerate(model, A, half, B),
        "hookparallel, every block streamed": lambda model: hp.install(model, {"": {"compute": A, "store": "cpu"}}),
        "accelerate, every block offloaded": lambda model: common.with_accelerate(model, A, half // 25, "cpu"),
    }


def microseconds(models, inputs):
    """The best round of each, taken in turns so that all see the same load on the machine."""
    best = dict.fromkeys(models, float("inf"))
    with torch.inference_mode():
        for turn in range(ROUNDS):
            for name, model in models.items():
                if turn < 20 or best[name] < 0.01:
                    start = time.perf_counter()
                    model(**inputs)
                    best[name] = min(best[name], time.perf_counter() - start)
    return {name: (seconds - best["no hooks"]) / BLOCKS * 1e6 for name, seconds in best.items()}


def main():
    models = {name: Model() for name in set_ups()}
    for name, set_up in set_ups().items():
        set_up(models[name])
    x, text, clock, cos, sin = (torch.ones(1, 4, 16).to(A) for _ in range(5))
    like_flux = {"x": x, "text": text, "time": clock, "rotary": (cos, sin), "options": {"scale": 1.0}}
    costs = [microseconds(models, inputs) for inputs in ({"x": x}, like_flux)]
    rows = [(name, *(f"{cost[name]:.0f}" for cost in costs)) for name in list(models)[1:]]
    common.print_table(("Microseconds a block", "One tensor", "Flux's arguments"), rows)
    ours, theirs = list(models)[1:3]
    return int(any(cost[ours] >= cost[theirs] for cost in costs))


if __name__ == "__main__":
    sys.exit(main())
