"""A small model in each mode, for the tests that sweep faults over it."""

import torch
from torch import nn
from torch.nn import functional

import hookparallel as hp
from tests.support import models
from tests.support.models import WIDTH, Toy
from tests.support.rig import LIKE, A, B, assert_same, reference, snapshot, vgpu, weight_bytes

MODES = [*models.MODES, "tokens", "slices", "replicas"]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        heads = self.first(x).unflatten(-1, (2, -1)).transpose(1, 2)
        return self.second(functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2))


class Subject:
    def __init__(self, mode, folder, start="cpu"):
        self.mode, self.x = mode, torch.randn(2, 8 if mode == "slices" else 4, WIDTH).to(A)
        count = {"batch": 2, "tokens": 1, "slices": 1, "streamed micro-batches": 6}.get(mode, 4)
        self.model = Toy(Attending, count=count).to(start)
        if mode == "streamed micro-batches" and vgpu:
            vgpu.configure(broken_links=((0, 1),))
        self.expected, self.before = reference(self.model, self.x), snapshot(self.model)
        self.options = {"weights": models.save(self.model, folder / "model.safetensors")} if mode == "disk" else {}
        # Planning these measures the cards, which is slow. The sweep of "auto" covers faults in that.
        self.planned = hp.plan(self.model, models.placement(mode, self.model)) if "micro" in mode else None

    def install(self, **options):
        plan = hp.TokenPlan((hp.TokenBlocks("blocks", "", ("x",)),))
        special = {
            "tokens": hp.SequenceParallel({A: 1, B: 1}, plan=plan, timeout=10),
            "slices": hp.SequenceParallel({A: 1, B: 1}, slices=2, timeout=10),
            "auto": hp.Auto({A: weight_bytes(self.model) * 2 // 3, "cpu": "*"}),
        }
        request = special.get(self.mode) or self.planned or models.placement(self.mode, self.model)
        return hp.install(self.model, request, **self.options, **options)

    @torch.no_grad()
    def call(self):
        return self.model(self.x)

    def check(self):
        assert_same(self.call(), self.expected, exact=self.mode in models.EXACT_MODES and LIKE)

    def uninstall(self):
        hp.uninstall(self.model)
        assert snapshot(self.model) == self.before
