"""Planning time by model size, and the time of Auto's probes on the virtual GPUs. Both are on the wall clock."""

import sys
import timeit

import torch
from torch import nn

import hookparallel as hp
from benchmarks import common
from tests import vgpu

LAYERS = 1_000, 10_000, 40_000


def requests(nbytes):
    third = nbytes // 3
    return {
        "Pipeline": hp.Pipeline({"cuda:0": 1, "cuda:1": 1}),
        "Offload": hp.Offload("cuda:0", {"cuda:0": third, "cuda:1": third, "cpu": "*"}),
        "Auto": hp.Auto({"cuda:0": third, "cuda:1": third, "cpu": "*"}, batch=2),
    }


def model_of(layers, device="meta", width=1024):
    with torch.device(device):
        return nn.Sequential(*(Block(width) for _ in range(layers // 10)))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        for index in range(10):
            self.add_module(f"layer{index}", nn.Linear(width, width))

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


def best(work):
    return min(timeit.repeat(work, "import gc; gc.enable()", number=1, repeat=3))


def planning_seconds(layers):
    model = model_of(layers)
    nbytes = common.weight_bytes(model)
    machine = {name: {"memory": 2 * nbytes} for name in ("cuda:0", "cuda:1", "cpu")}
    return {
        name: best(lambda request=request: hp.plan(model, request, machine=machine))
        for name, request in requests(nbytes).items()
    }


def main():
    times = {layers: planning_seconds(layers) for layers in LAYERS}
    rows = [(f"{layers:,}", *(f"{seconds:.2f}" for seconds in found.values())) for layers, found in times.items()]
    common.print_table(("Layers", *(f"{name} (s)" for name in requests(3))), rows)
    vgpu.configure(*[vgpu.Card(16e9)] * vgpu.COUNT)
    small = model_of(100)
    probing = best(lambda: hp.plan(small, "auto"))
    print(f"\nMeasuring {vgpu.COUNT} virtual cards and their links: {probing:.2f} s")
    return int(max(times[10_000].values()) >= 1 or probing >= 2)


if __name__ == "__main__":
    sys.exit(main())
