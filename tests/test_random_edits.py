"""Random edits of a model and of its calls, between calls of changing shape, in every mode, against a plain copy."""

import collections
import contextvars
import enum
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import hookparallel as hp
from tests.support import models, rig
from tests.support.rig import A, B, assert_same, weight_bytes

WIDTH = 16
PLAN = hp.TokenPlan((hp.TokenBlocks("blocks", "", ("x",)),))
SPLITS = ["batch", "streamed batch", "tokens", "streamed tokens", "auto", "micro-batches"]
MODES = [*models.EXACT_MODES, *SPLITS]
GAIN = contextvars.ContextVar("gain", default=1.0)


class Style(enum.Enum):
    PLAIN, CENTRED = range(2)


class Layer(nn.Module):
    gain, writes = 1.0, None

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("table", torch.rand(2, WIDTH))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        self.steps.data.add_(0.01)
        y = (x + self.out(attended) * self.gain * GAIN.get() + self.table[0] + self.row + self.steps).tanh()
        if self.writes == "weight":
            self.out.weight.data.copy_(self.out.weight.roll(1, 0))
        elif self.writes == "buffer":
            self.table.mul_(0.9)
        return y


class Network(nn.Module):
    def __init__(self, seed, device):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Layer() for _ in range(6))
        self.register_buffer("positions", torch.zeros(1, 1), persistent=False)
        self.must_rescale = False
        self.to(device).requires_grad_(False)
        for block in self.blocks:
            block.row = block.out.weight[3]

    def forward(self, x, keep, options, generator):
        if x.shape[1] > len(self.positions):  # a table that grows, and then differs, as dynamic RoPE's does
            self.register_buffer("positions", torch.linspace(0, 1, x.shape[1]).to(x)[:, None], persistent=False)
        if self.must_rescale:
            self.must_rescale = False
            for block in self.blocks:
                block.qkv.weight.div_(2)
        x = options["function"](x + self.positions[: x.shape[1]])
        if options["style"] is Style.CENTRED or options["nested"]["how"] == "centred":
            x = x - x.mean(0)
        if options["noise"]:
            x = x + torch.randn(x.shape, generator=generator).to(x) + torch.randn_like(x)
        for block in self.blocks:
            x = block(x)
        return {"rows": x, "kept": x[keep], "loss": x.square().mean(), "size": len(x)}[options["result"]], x


def request(mode, model):
    shares, budgets = {A: 1, B: 1}, dict.fromkeys([A, B], weight_bytes(model) * 9 // 10)
    if "tokens" in mode:
        return hp.SequenceParallel(shares, plan=PLAN, budgets=budgets if "streamed" in mode else None)
    if mode in ("donor", "ram"):
        return hp.Offload(A, {A: budgets[A], B if mode == "donor" else "cpu": "*"})
    special = {"auto": hp.Auto({A: "*", B: "*", "cpu": "*"}), "streamed batch": hp.Replicate(shares, budgets=budgets)}
    return special.get(mode) or models.placement(mode, model)


class Life:
    """Each edit is made to both models. One that keeps a call from being split is taken back after a few calls."""

    def __init__(self, seed, mode, folder):
        self.rng, self.undo, self.counts = random.Random(seed), [], collections.Counter()
        self.mode = mode
        self.both = self.model, self.plain = Network(seed, self.rng.choice(["cpu", A])), Network(seed, A)
        weights = models.save(self.model, folder / f"{seed}.safetensors") if mode == "disk" else None
        self.installation = hp.install(self.model, request(mode, self.model), weights=weights)
        self.options = {"function": torch.tanh, "style": Style.PLAIN, "nested": {"how": "plain"}, "noise": False}
        self.options["result"] = "rows"

    def call(self):
        rows, tokens = self.rng.choice([1, 2, 2, 4, 5]), self.rng.choice([1, 4, 4, 7, 12])
        x, seed = torch.randn(rows, tokens, WIDTH).to(A), self.rng.getrandbits(16)
        keep = (torch.rand(rows) < self.rng.choice([0, 0.5, 1])).to(A)
        results = []
        for model in self.both:
            torch.manual_seed(seed)
            results.append((model(x, keep, self.options, torch.Generator().manual_seed(seed)), torch.rand(1, device=A)))
        assert_same(*results, exact=False, tolerance=2e-4)
        self.counts["calls"] += 1
        self.counts["split"] += self.installation.report()["devices"].get(B, {}).get("share", 0) > 0
        while self.undo and self.rng.random() < 0.6:
            self.undo.pop()()
        if self.mode == "auto" and self.installation.report()["warnings"]:  # it never retries a split that was refused
            self.installation = hp.install(self.model, request(self.mode, self.model))

    def blocks(self):
        index = self.rng.randrange(6)
        return [model.blocks[index] for model in self.both]

    def set_an_attribute(self):
        gain = self.rng.uniform(0.5, 2)
        for block in self.blocks():
            block.gain = gain

    def delete_an_attribute(self):
        for model in self.both:
            for block in model.blocks:
                vars(block).pop("gain", None)

    def set_a_context_variable(self):
        GAIN.set(self.rng.uniform(0.5, 2))

    def edit_a_weight(self):
        through_view = self.rng.random() < 0.5
        for block in self.blocks():
            (block.row if through_view else block.out.weight).mul_(-0.9)

    def edit_a_weight_through_data(self):
        row = self.rng.randrange(WIDTH)
        for block in self.blocks():
            block.qkv.weight.data[row, 3] += 1

    def rescale_in_the_next_call(self):
        for model in self.both:
            model.must_rescale = True

    def write_in_a_block(self):
        writes = self.rng.choice(["weight", "buffer"])
        blocks = self.blocks()
        for block in blocks:
            block.writes = writes
        self.undo.append(lambda: [setattr(block, "writes", None) for block in blocks])

    def add_a_root_hook(self):
        for model, block in zip(self.both, self.blocks()):
            model.register_forward_pre_hook(lambda _, args, block=block: setattr(block, "gain", args[0].std()))

    def add_a_block_hook(self):
        hook = self.rng.choice([lambda *hooked: hooked[2] * 0.5, lambda *hooked: hooked[2].flip(0)])
        handles = [block.out.register_forward_hook(hook) for block in self.blocks()]
        self.undo.append(lambda: [handle.remove() for handle in handles])

    def keep_a_weight(self):
        kept, (block, _) = [], self.blocks()
        handle = block.qkv.register_forward_hook(lambda layer, *_: kept.append((layer.bias.detach(), layer.bias + 0)))

        def check():
            handle.remove()
            assert all(torch.equal(view.cpu(), copy.cpu()) for view, copy in kept)

        self.undo.append(check)

    def change_an_option(self):
        name, value = self.rng.choice(
            [
                *[("function", lambda x: x.flip(0)), ("style", Style.CENTRED), ("nested", {"how": "centred"})],
                *[("noise", True), ("result", "kept"), ("result", "loss"), ("result", "size")],
            ]
        )
        before, self.options[name] = self.options[name], value
        self.undo.append(lambda: self.options.update({name: before}))

    def end(self):
        hp.uninstall(self.model)
        assert_same(rig.to(A, dict(self.model.state_dict())), self.plain.state_dict(), exact=False)
        assert all(block.row.data_ptr() == block.out.weight[3].data_ptr() for block in self.model.blocks)


EDITS = [
    Life.set_an_attribute,
    Life.delete_an_attribute,
    Life.set_a_context_variable,
    Life.edit_a_weight,
    Life.edit_a_weight_through_data,
    Life.rescale_in_the_next_call,
    Life.write_in_a_block,
    Life.add_a_root_hook,
    Life.add_a_block_hook,
    Life.keep_a_weight,
    Life.change_an_option,
    Life.change_an_option,
]


@torch.no_grad()
def live(seed, mode, folder):
    life, done = Life(seed, mode, folder), []
    for step in [*life.rng.choices([Life.call, *EDITS], [1.5 * len(EDITS), *[1] * len(EDITS)], k=24), Life.end]:
        done.append(step.__name__)
        try:
            step(life)
            assert rig.vgpu.take_races() == []
        except Exception as error:
            raise AssertionError(f"seed {seed}, after {done}: {error!r}") from error
    return life.counts


@pytest.mark.virtual
@pytest.mark.timeout(0)
@pytest.mark.parametrize("mode", MODES)
def test_a_placed_model_answers_as_a_plain_copy(mode, tmp_path, pytestconfig):
    rig.vgpu.configure(*[rig.vgpu.Card(flops=1e6)] * 2)  # so slow that Auto splits whenever it can
    counts = collections.Counter()
    for seed in range(pytestconfig.getoption("--cases") // 10):
        counts += contextvars.copy_context().run(live, seed * len(MODES) + MODES.index(mode), mode, tmp_path)
    # Refusing every call would give right answers too.
    assert counts["split"] >= counts["calls"] / 5 if mode in SPLITS else counts["calls"] > 0
