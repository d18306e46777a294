import copy

import pytest
import torch
from torch import nn

import hookparallel as hp
from tests.support import models
from tests.support.models import Block, Toy
from tests.support.rig import A, B, assert_same, places, reference


def holding(**children):
    module = Toy(count=0)
    del module.blocks
    for name, child in children.items():
        module.add_module(name, child)
    return module


def blocks(count):
    return nn.ModuleList(Block() for _ in range(count))


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))


class Walked(nn.Sequential):
    def forward(self, x):
        raise AssertionError("the parent walks the children")


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: holding(embed=mlp(), a=blocks(3), b=blocks(2)), "a.0 a.1 a.2 b.0 b.1"),
        (lambda: holding(grid=nn.ModuleList([blocks(2), blocks(1)])), "grid.0.0 grid.0.1 grid.1.0"),
        (
            lambda: holding(stages=nn.ModuleList([Toy(count=2), Toy(count=2)])),
            "stages.0.blocks.0 stages.0.blocks.1 stages.1.blocks.0 stages.1.blocks.1",
        ),
        (
            lambda: holding(down=nn.ModuleList([Walked(Block(), Block())]), middle=Walked(Block())),
            "down.0.0 down.0.1 middle.0",
        ),
        (lambda: holding(layers=nn.ModuleList([holding(mlp=mlp()), holding(mlp=mlp())])), "layers.0 layers.1"),
        (lambda: holding(first=Block(), second=Block(), third=Block()), "first second third"),
        (
            lambda: holding(inner=holding(first=Block(), second=Block()), head=nn.Linear(2, 2)),
            "inner.first inner.second head",
        ),
        (mlp, "0 2"),
        (lambda: nn.Linear(2, 2), ""),
    ],
)
def test_blocks_are_found_by_structure(build, expected):
    assert " ".join(row.module for row in hp.plan(build(), {"": A}).rows if row.block) == expected


@pytest.mark.parametrize("mode", ["pipeline", "all streamed"])
def test_containers_that_are_never_called(mode):
    def walk(self, x):
        for layer in (layer for container in self.blocks for layer in container):
            x = layer(x)
        return x

    model, x = Toy(lambda: Walked(Block(), nn.Tanh(), Block()), body=walk), models.sample()
    expected = reference(model, x)
    report = models.place(mode, model).report
    assert_same(model(x).detach(), expected)
    assert sum(row["block_calls"] for row in report()["devices"].values()) == 12


def test_parameters_on_parents_are_planned_once():
    model = Toy(count=4)
    for module in (model, *model.blocks):
        module.table = nn.Parameter(models.sample(6, "cpu"))
    installation = hp.install(model, hp.Pipeline({A: 1, B: 1}))
    assert sum(row.nbytes for row in installation.placement.rows) == models.weight_bytes(model)
    assert (str(model.table.device), places(model.blocks[3])) == (A, {B})


@pytest.mark.parametrize("declaration", ["_no_split_modules", "_repeated_blocks"])
def test_the_blocks_that_a_model_declares_come_before_any_guess(declaration):
    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(models.Block() for _ in range(3))

        def forward(self, x):
            return x

    def blocks(model):
        return [row.module for row in hp.plan(model, A).rows if row.block]

    model = models.Toy(Stage, count=2)
    assert len(blocks(model)) == 6
    setattr(model, declaration, ["Stage"])
    assert blocks(model) == ["blocks.0", "blocks.1"]


@pytest.mark.parametrize("declaration", ["_skip_keys", "_skip_keys_device_placement"])
def test_an_argument_that_a_model_declares_as_a_cache_stays_with_its_blocks(declaration):
    class Remembering(models.Block):
        def forward(self, x, memory):
            memory[id(self)] = x + memory.get(id(self), 0)
            return super().forward(memory[id(self)])

    model, x = models.Toy(Remembering), models.sample()
    setattr(model, declaration, ["memory"])
    plain, memory, plain_memory = copy.deepcopy(model).to(A), {}, {}
    installation = models.place("pipeline", model)
    with torch.no_grad():
        for _ in range(2):
            assert_same(model(x, memory=memory), plain(x, memory=plain_memory))
    assert [str(entry.device) for entry in memory.values()] == [A] * 3 + [B] * 3
    assert sum(installation.report()["moved_last_call"].values()) <= 2 * x.nbytes
