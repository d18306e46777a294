"""Hardware and models that exist only as data."""

from collections import Counter
from pathlib import Path

import torch
from torch import nn

import hookparallel as hp

FIXTURE = Path(__file__).parents[1] / "fixtures/placement-v1.json"
GIB = 1 << 30
MACHINE = {"cuda:0": {"memory": "16GiB"}, "cuda:1": {"memory": "24GiB"}, "cpu": {"memory": "32GiB"}}


def model(blocks=40, layers=16, shape=(4096, 4096)):
    """By default 20 GiB, in 640 equal layers."""
    with torch.device("meta"):
        stack = [[nn.Linear(*shape, bias=False, dtype=torch.half) for _ in range(layers)] for _ in range(blocks)]
    kind = type("Block", (nn.Module,), {"forward": None})
    root = nn.ModuleDict({"blocks": nn.ModuleList(kind() for _ in stack)})
    for block, inner in zip(root["blocks"], stack):
        block.layers = nn.ModuleList(inner)
    return root


def planned(placement, network=None, machine=MACHINE, **options):
    return hp.plan(network or model(), placement, machine=machine, **options)


def resting(placement):
    sizes = Counter()
    for row in placement.rows:
        sizes[row.store] += row.nbytes
    return sizes
