"""Models of tens of megabytes, which is the least at which torch's allocator behaves as it does at real size."""

import contextlib
import gc

import torch
from torch import nn

from tests import fakecuda

A, MB, WIDTH = "cuda:0", 10**6, 64
FREE = {A: "*", "cpu": "*"}
DENOISER = [34] * 5 + [14] * 12  # megabytes: Flux's two sizes of block, divided by 20


class Block(nn.Module):
    """Its activations peak at ten times its input. Only the ends of its weights are read, so that it is quick."""

    def __init__(self, megabytes):
        super().__init__()
        self.pieces = 1
        rows = [int(part * megabytes * MB) // 4 // WIDTH for part in (0.4, 0.1, 0.3, 0.2)]
        self.first, self.second, self.third, self.fourth = (nn.Parameter(torch.empty(n, WIDTH)) for n in rows)
        for weight in self.parameters():
            weight.data[[0, -1]] = torch.randn(2, WIDTH)

    def forward(self, x):
        gain, scale = (sum(weight[row] for weight in self.parameters()) / 2 for row in (0, -1))
        parts = [(part * gain).repeat(1, 4).relu()[:, -WIDTH:] * scale / 10 for part in x.chunk(self.pieces)]
        return x + torch.cat(parts)


def stack(sizes):
    return nn.Sequential(*map(Block, sizes))


def card_of(megabytes):
    """Give the first card so much, beside what is there."""
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(A)
    fakecuda.set_memory(0, total - free + megabytes * MB)


def checker(model, megabytes):
    """A function that calls the model on an input of that size, and compares with what it gives now, on the CPU."""
    row = torch.randn(1, WIDTH)
    expected, rows = model(row), int(megabytes * MB / 4 / WIDTH)

    def call():
        result = model(row.expand(rows, -1).contiguous().to(A))
        torch.testing.assert_close(result[-1:].cpu(), expected, rtol=1e-4, atol=1e-4)

    return call


@contextlib.contextmanager
def no_refusals():
    before = fakecuda.counters().get("refused", 0)
    yield
    assert fakecuda.counters().get("refused", 0) == before
