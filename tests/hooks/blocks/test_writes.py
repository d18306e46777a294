"""Writes to streamed weights, and references to them that outlive their block."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import hookparallel as hp
from tests.support import models
from tests.support.models import EXACT_MODES, MODES, WIDTH, Block, Toy, place, sample
from tests.support.rig import LIKE, A, allocated, assert_same, places, reference, snapshot, to, weight_bytes

STREAMING = EXACT_MODES[1:]


class Writing(Block):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("table", torch.ones(2, WIDTH))

    def forward(self, x):
        x = super().forward(x) + self.table[0]
        self.write(self)
        return x


WRITES = {
    "weight through data": lambda block: block.up.weight.data.copy_(block.up.weight * 0.9),
    "buffer through data": lambda block: block.table.data.copy_(block.table * 0.5),
    "slice of data": lambda block: block.up.weight.data[0].zero_(),
    "in place": lambda block: block.up.weight.mul_(0.9),
    "new data": lambda block: setattr(block.up.weight, "data", block.up.weight * 0.9),
    "new parameter": lambda block: setattr(block.up, "weight", nn.Parameter(block.up.weight)),
}


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", WRITES)
def test_what_a_block_writes_is_used_from_then_on(write, mode, context, tmp_path):
    if context is torch.inference_mode and write.startswith("new"):
        context = torch.no_grad  # torch itself cannot use such a Parameter afterwards
    model = Toy(lambda: Writing(WRITES[write]), body=lambda m, x: [x := m.blocks[i](x) for i in (0, 4, 5, 4, 2)][-1])
    plain = copy.deepcopy(model).to(A)
    with place(mode, model, tmp_path), context():
        for rows in (2, 1, 2, 2):
            x = sample(rows)
            assert_same(model(x), plain(x), exact=LIKE and mode in EXACT_MODES)
    assert_same(model.state_dict(), plain.cpu().state_dict())
    assert {type(parameter) for parameter in model.parameters()} <= {nn.Parameter} or write == "new parameter"


@pytest.mark.parametrize("mode", STREAMING)
@pytest.mark.parametrize("through_data", [False, True])
def test_a_parent_edits_a_weight_whose_copy_is_under_way(mode, through_data, tmp_path):
    def body(model, x):
        for block in model.blocks:
            (block.up.weight.data if through_data else block.up.weight).mul_(0.9)
            x = block(x)
        return x

    model, x = Toy(body=body), sample()
    plain = copy.deepcopy(model).to(A)
    with place(mode, model, tmp_path), torch.no_grad():
        assert_same([model(x), model(x)], [plain(x), plain(x)])


def test_a_write_to_a_model_that_was_built_in_inference_mode_is_kept():
    with torch.inference_mode():
        model, x = Toy(lambda: Writing(WRITES["in place"])), sample()
        plain = copy.deepcopy(model).to(A)
        place("all streamed", model)
        assert_same([model(x), model(x)], [plain(x), plain(x)])


class Viewing(Block):
    def keep_views(self, kind):
        weight = self.up.weight.detach()
        self.up.column = weight[:WIDTH, 3]
        self.rows = weight[4 : 4 + WIDTH].t()
        if kind == "buffer":
            self.register_buffer("first", weight[0], persistent=False)
        else:
            self.first = nn.Parameter(weight[0]) if kind == "parameter" else self.up.weight[0]

    def forward(self, x):
        return super().forward(x) + x @ self.rows * self.up.column + self.first


def viewing(kind, device):
    torch.manual_seed(1)
    model = Toy(Viewing, count=8).to(device).requires_grad_(False)
    for block in model.blocks:
        block.keep_views(kind)
    return model


@pytest.mark.parametrize("origin", ["cpu", A])
@pytest.mark.parametrize("kind", ["attribute", "buffer", "parameter"])
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "disk"])
def test_views_of_a_weight_go_on_sharing_its_memory(mode, kind, origin):
    model, plain, x = viewing(kind, origin), viewing(kind, A), sample()
    rows = [block.rows for block in model.blocks]

    def edit_and_compare():
        for block in [*model.blocks, *plain.blocks]:
            block.up.weight.mul_(0.7)
            block.rows[0].add_(0.1)
        assert_same(model(x.to(origin)), plain(x).to(origin), exact=False, tolerance=1e-4)

    with place(mode, model) as installation, torch.no_grad():
        edit_and_compare()
        edit_and_compare()
        if mode == "all streamed":
            assert installation.report()["devices"][A]["weight_bytes"] == 0
    for block, view in zip(model.blocks, rows):
        assert block.rows is view and view.untyped_storage() is block.up.weight.untyped_storage()
        assert view.untyped_storage().nbytes() == block.up.weight.nbytes
    with torch.no_grad():
        edit_and_compare()


def test_views_survive_a_load_from_a_checkpoint(tmp_path):
    model, source, x = viewing("buffer", "cpu"), viewing("buffer", A), sample()
    for block in source.blocks:
        block.up.weight.mul_(2)
    hp.install(model, {"": {"compute": A, "store": "disk"}}, weights=models.save(source, tmp_path / "m.safetensors"))
    assert_same(model(x), source(x))


@pytest.mark.parametrize("mode", MODES[:4])
def test_slices_that_overlap_with_no_whole_move_as_one(mode):
    def build(device):
        torch.manual_seed(1)
        model = Toy().to(device)
        for block in model.blocks:
            both = torch.randn(WIDTH + 8).to(device)
            block.norm.weight, block.norm.bias = nn.Parameter(both[:WIDTH]), nn.Parameter(both[8:])
        return model

    model, plain, x = build("cpu"), build(A), sample()
    with place(mode, model), torch.no_grad():
        for block in [*model.blocks, *plain.blocks]:
            block.norm.bias.mul_(2)
        assert_same(model(x), plain(x))
    assert model.blocks[5].norm.bias.data_ptr() == model.blocks[5].norm.weight.data_ptr() + 8 * 4


class LateView(Block):
    def forward(self, x, always):
        if always or "transposed" not in vars(self):
            self.transposed = self.up.weight.t()
        return x + (x @ self.transposed)[:, :WIDTH]


@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_view_made_in_a_call_follows_later_edits(mode, always, tmp_path, events):
    model, x = Toy(LateView, body=lambda m, x: [x := m.blocks[i](x, always) for i in (0, 5, 4, 3, 5)][-1]), sample()
    plain = copy.deepcopy(model).to(A)
    with place(mode, model, tmp_path), torch.no_grad():
        for _ in range(3):
            assert_same(model(x), plain(x), exact=False)
            for block in [*model.blocks, *plain.blocks]:
                block.up.weight.mul_(0.5)


@pytest.mark.parametrize("mode", [*STREAMING, "streamed batch"])
@pytest.mark.parametrize("keep", [lambda w: w, lambda w: w.detach(), lambda w: w.data[1:], lambda w: w.t()])
def test_a_weight_that_a_hook_keeps_stays_true(keep, mode, tmp_path, events):
    model, kept = Toy(), []
    expected = [keep(block.up.weight).detach().clone() for block in model.blocks]
    for index, block in enumerate(model.blocks):
        block.up.register_forward_hook(lambda layer, *_, index=index: kept.append((index, keep(layer.weight))))
    with place(mode, model, tmp_path, on_event=events), torch.no_grad():
        for _ in range(2):
            model(sample())
        assert_same([weight.cpu() for _, weight in kept], [expected[index] for index, _ in kept], exact=True)
    assert bool(events.named("buffer_given_up")) != isinstance(kept[0][1], nn.Parameter)


@pytest.mark.parametrize("mode", STREAMING)
def test_state_dict_from_another_thread_in_a_call_is_true_and_loading_is_refused(mode, tmp_path):
    def look(*_):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(model.state_dict).result())
            with pytest.raises(hp.HookParallelError, match="while a call is running"):
                pool.submit(model.load_state_dict, expected).result()

    model, seen = Toy(), []
    expected = copy.deepcopy(model.state_dict())
    for block in model.blocks:
        block.up.register_forward_hook(look)
    with place(mode, model, tmp_path), torch.no_grad():
        model(sample())
        assert_same([to("cpu", dict(state)) for state in seen], [expected] * 6, exact=True)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("layer", ["blocks.5.up", "blocks.4", "blocks.5.norm"])
@pytest.mark.parametrize("mode", [*STREAMING, "streamed batch"])
def test_backward_from_a_captured_activation_raises(mode, layer, frozen, tmp_path):
    model, captured = Toy().requires_grad_(not frozen), {}
    model.get_submodule(layer).register_forward_hook(
        lambda *hooked: captured.update({threading.get_ident(): hooked[2]})
    )
    place(mode, model, tmp_path)
    model(sample().requires_grad_(frozen))
    with pytest.raises(hp.HookParallelError, match="Backward"):
        captured[threading.get_ident()].square().sum().backward()


@pytest.mark.virtual
def test_a_forward_with_gradients_keeps_no_buffer_and_spares_the_callers_graph(events):
    model, scale = Toy(count=12), torch.ones(()).to(A).requires_grad_()
    place("all streamed", model, on_event=events)
    x, base = (sample() * scale).square(), allocated(collect=True)[0]
    output = model(x)
    assert allocated()[0] - base < weight_bytes(model.blocks[0]) and output.requires_grad
    assert not events.named("buffer_given_up")
    x.sum().backward()
    assert_same(scale.grad, 2 * x.detach().sum(), exact=False)


def test_models_that_share_a_weight_cannot_be_placed_apart():
    first, second = Toy(), Toy()
    second.blocks[2].up.weight = first.blocks[4].up.weight
    before = snapshot(first), snapshot(second)
    with place("pipeline", first), pytest.raises(hp.HookParallelError, match=r"blocks.2.up.weight.*ModuleDict"):
        place("ram", second)
    x, both = sample(), nn.ModuleDict({"first": first, "second": second})
    expected = reference(first, x), reference(second, x)
    with place("pipeline", both), torch.no_grad():
        assert_same((first(x), second(x)), expected)
    assert (snapshot(first), snapshot(second)) == before and places(both) == {"cpu"}
