"""Random models under random placements, through random sequences of install, call, edit, cancel and uninstall."""

import contextlib
import copy
import operator
import random

import pytest
import torch
from torch import nn

import hookparallel as hp
from hookparallel.errors import DoesNotFit
from tests.support import rig
from tests.support.models import save
from tests.support.rig import A, B, C, allocated, assert_same, snapshot, weight_bytes

WIDTH = 32
CASES_PER_TEST = 25
_cancelling = set()  # the numbers of the blocks that raise


class Cancel(BaseException):
    pass


class Scaled(nn.Module):
    """int8 with its scale beside it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-99, 99, (WIDTH, WIDTH), dtype=torch.int8), requires_grad=False)
        self.register_buffer("weight_scale", torch.rand(WIDTH, 1) / 300)

    def forward(self, x):
        return x @ (self.weight * self.weight_scale).T


class Node(nn.Module):
    def __init__(self, rng, depth, linears):
        super().__init__()
        self.number, self.glue = rng.getrandbits(32), rng.choice(["plain", "add", "in place", "slice", "skip"])
        if depth and (depth == 2 or rng.random() < 0.3):
            self.blocks = nn.ModuleList(Node(rng, depth - 1, linears) for _ in range(rng.randint(2, 2 + 2 * depth)))
        else:
            self.layers = nn.Sequential(*(self._layer(rng, linears) for _ in range(rng.randint(1, 3))))
        self.table = torch.randn(WIDTH) if rng.random() < 0.2 else 0.0
        self.gain = nn.Parameter(torch.rand(WIDTH)) if rng.random() < 0.3 else 1.0

    @staticmethod
    def _layer(rng, linears):
        if rng.random() < 0.25:
            return Scaled()
        layer = nn.Linear(WIDTH, WIDTH)
        if linears and rng.random() < 0.1:
            layer.weight = rng.choice(linears).weight
        linears.append(layer)
        return layer

    def forward(self, x, side, route=0):
        if self.number in _cancelling:
            raise Cancel
        if hasattr(self, "layers"):
            y = (self.layers(x) * self.gain + side["bias"] + self.table).tanh()
            return x.add_(y) if self.glue == "in place" else x + y
        order, x, first = list(range(len(self.blocks))), x + self.table, x
        if route:
            order = random.Random(route + self.number).choices(order, k=len(order))
        for index in order:
            x = self.blocks[index](x, side=side, route=route)
            if self.glue == "add":
                x = x + side["residual"] * self.gain
            elif self.glue == "in place":
                x += side["residual"]
            elif self.glue == "slice":
                x[:, :4] = side["residual"][:, :4]
            elif self.glue == "skip":
                x = torch.cat([x[:, :16], first[:, 16:]], 1)
        return x


def random_placement(rng, model, on_disk):
    """A request, and the budgets that it must keep."""
    size, cards = weight_bytes(model), rng.sample([A, B, C], rng.randint(2, 3))
    shares = {card: rng.randint(1, 3) for card in cards}
    budgets = {card: int(size * rng.uniform(0.4, 1.2)) for card in cards}
    stores = {"cpu": size // 2, "disk": "*"} if on_disk and rng.random() < 0.6 else {"cpu": "*"}
    rules = {"": cards[0]}
    for path in rng.sample([path for path, _ in model.named_modules() if path], 4):
        rules[path] = {"compute": rng.choice(cards), "store": rng.choice([*cards, *stores])}
    return rng.choice(
        [
            (rules, {}),
            (hp.Pipeline(shares), {}),
            (hp.Pipeline(shares, budgets=budgets | stores), budgets),
            (hp.Offload(cards[0], budgets | stores), budgets),
            (hp.Replicate(shares), {}),
            (hp.Replicate(shares, budgets=budgets | stores), budgets),
        ]
    )


class Life:
    def __init__(self, seed, folder):
        torch.manual_seed(seed)
        self.rng = random.Random(seed)
        self.model = Node(self.rng, 2, []).eval()
        self.twin = copy.deepcopy(self.model)  # never placed, and edited alike
        self.file = save(self.model, folder / f"{seed}.safetensors") if self.rng.random() < 0.3 else None
        self.installation, self.budgets, self.calls = None, {}, 0
        self.floor = allocated()
        self.objects = dict(self.model.named_parameters(remove_duplicate=False))

    def install(self):
        fresh = self.file and not self.installation
        request, budgets = random_placement(self.rng, self.model, self.file)
        with contextlib.suppress(DoesNotFit):
            self.installation = hp.install(self.model, request, weights=self.file if fresh else None)
            self.budgets = budgets
            if fresh:
                self.twin.load_state_dict(self.model.state_dict())

    def inputs(self):
        rows = self.rng.randint(1, 5)
        side = {"bias": torch.randn(WIDTH), "residual": torch.randn(rows, WIDTH)}
        return torch.randn(rows, WIDTH), side, self.rng.choice([0, 0, 1, 2])

    def call(self):
        if not self.installation:
            return
        x, side, route = self.inputs()
        with self.rng.choice([torch.no_grad, torch.inference_mode])():
            output = self.model(*rig.to(A, (x, side)), route).cpu()
        with torch.no_grad():
            expected = self.twin(x, side, route)
        assert_same(output, expected, exact="split" not in self.installation.placement.mode, tolerance=1e-4)
        self.calls += 1
        limits = [floor + self.budgets.get(card, float("inf")) for card, floor in zip(rig.CARDS, self.floor)]
        # A Cancel's traceback holds activations until it is collected.
        assert any(all(map(operator.le, allocated(collect), limits)) for collect in (False, True))

    @torch.no_grad()
    def edit(self):
        path = self.rng.choice([path for path, _ in self.model.named_parameters()])
        how = self.rng.choice(["in place", "data", "replace"])
        for model in (self.model, self.twin):
            weight, (owner, _, name) = model.get_parameter(path), path.rpartition(".")
            if how == "replace":
                setattr(model.get_submodule(owner), name, nn.Parameter(-weight, weight.requires_grad))
            else:
                (weight.data if how == "data" else weight).neg_()
        if how == "replace":
            self.objects[path] = self.model.get_parameter(path)
        if how == "data" and self.installation:
            self.installation.refresh()

    def cancel(self):
        if not self.installation:
            return
        _cancelling.add(self.rng.choice([node.number for node in self.model.modules() if isinstance(node, Node)]))
        x, side, _ = self.inputs()
        try:
            with pytest.raises(Cancel), torch.no_grad():
                self.model(*rig.to(A, (x, side)))
        finally:
            _cancelling.clear()
        if self.rng.random() < 0.5:
            self.installation.recover()

    def uninstall(self):
        hp.uninstall(self.model)
        self.installation = None
        assert all(self.model.get_parameter(path) is weight for path, weight in self.objects.items())
        (modules, weights), (wanted_modules, wanted) = snapshot(self.model), snapshot(self.twin)
        assert modules == wanted_modules and [w[2:] for w in weights] == [w[2:] for w in wanted]
        assert allocated() == self.floor or allocated(collect=True) == self.floor


def pytest_generate_tests(metafunc):
    metafunc.parametrize("first", range(0, metafunc.config.getoption("--cases"), CASES_PER_TEST))


@pytest.mark.virtual
def test_a_placed_model_stays_the_unplaced_one(first, tmp_path):
    allocated(collect=True)
    calls = 0
    for seed in range(first, first + CASES_PER_TEST):
        life = Life(seed, tmp_path)
        steps = life.rng.choices(["install", "call", "edit", "cancel", "uninstall"], [3, 6, 3, 2, 1], k=10)
        for done, step in enumerate(["install", *steps, "call", "uninstall"]):
            try:
                getattr(life, step)()
                assert rig.vgpu.take_races() == []
            except BaseException as error:
                raise AssertionError(f"seed {seed}, step {done} ({step}) of install, {steps}: {error!r}") from error
        calls += life.calls
    assert calls > 2 * CASES_PER_TEST
