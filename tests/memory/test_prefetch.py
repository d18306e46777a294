import copy
import io
import weakref

import pytest
import torch
from torch import nn

import hookparallel as hp
from hookparallel.devices import backend
from tests.support.models import EXACT_MODES, WIDTH, Block, Toy, place, sample, save
from tests.support.rig import A, B, C, allocated, assert_same, reference, vgpu, weight_bytes

STREAMING = EXACT_MODES[1:]


@pytest.mark.virtual
@pytest.mark.parametrize("mode", STREAMING)
@pytest.mark.parametrize(("flops", "link"), [(1e5, 1e10), (1e12, 1e4)], ids=["slow compute", "slow copies"])
def test_no_buffer_is_read_early_or_reused_early(mode, flops, link, tmp_path):
    model, x = Toy(count=8), sample()
    expected = reference(model, x)
    vgpu.configure(vgpu.Card(flops=flops, link=link), vgpu.Card(link=link))
    place(mode, model, tmp_path)
    with torch.no_grad():
        outputs = [model(x) for _ in range(20)]
    assert_same(outputs, [expected] * 20)


@pytest.mark.virtual
@pytest.mark.parametrize("store", ["cpu", B])
def test_one_flat_copy_a_block_hidden_behind_compute_within_the_budget(store):
    model, x = Toy(count=24), sample(8)
    budget, base = weight_bytes(model) // 2, allocated(collect=True)[0]
    vgpu.configure(vgpu.Card(flops=1e6, link=1e6), vgpu.Card(link=1e6))
    hp.install(model, hp.Offload(A, {A: budget, store: "*"}))
    assert allocated()[0] - base <= budget
    with torch.no_grad(), vgpu.measure() as reading:
        model(x)
    assert reading.copies[f"{store}>{A}"] <= 24
    assert f"{A}>{store}" not in reading.bytes
    assert reading.blocking_copies == 0
    assert reading.seconds < 1.02 * reading.flops[A] / 1e6
    assert reading.peak[0] - base < budget + 10 * x.nbytes


@pytest.mark.virtual
def test_a_new_order_is_learned(events):
    model, x = Toy(body=lambda self, x, order: [x := self.blocks[index](x) for index in order][-1]), sample()
    place("all streamed", model, on_event=events)
    with torch.no_grad():
        for order in ([5, 3, 1], [0, 0, 2, 4]):
            model(x, order)
            with vgpu.measure() as reading:
                model(x, order)
            assert reading.copies == {f"cpu>{A}": 3}
    assert events.named("order_learned")


@pytest.mark.virtual
def test_budgets_fill_in_order():
    model = Toy(count=24)
    third = weight_bytes(model) // 3
    held = hp.install(model, hp.Offload(A, {A: third, B: third, "cpu": "*", C: "*"})).report()
    assert 0.9 * third < held["devices"][B]["weight_bytes"] <= third
    assert held["devices"]["cpu"]["weight_bytes"] > third
    assert [(warning["event"], warning["device"]) for warning in held["warnings"]] == [("donor_idle", C)]


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("memory", torch.zeros(2, WIDTH))
        self.register_buffer("previous", torch.zeros(2, WIDTH))

    def forward(self, x):
        self.calls = self.calls + 1
        self.memory.add_(x)
        self.previous, x = x.clone(), x + self.previous
        return self.batch_norm(super().forward(x)) + self.memory * self.calls


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mode", EXACT_MODES)
def test_buffers_that_a_block_updates_are_kept(mode, context, tmp_path):
    model, x = Toy(Stateful).train(), sample()
    plain = copy.deepcopy(model).to(A)
    with place(mode, model, tmp_path), context():
        for _ in range(3):
            assert_same(model(x), plain(x))
    assert_same(model.state_dict(), plain.cpu().state_dict())
    assert model.blocks[5].batch_norm.running_mean.any()


class Leaking(Block):
    def forward(self, x, found):
        if "transposed" not in vars(self):
            self.transposed = self.up.weight.t()
        found.append(self.norm.bias[:4])
        return (x @ self.transposed)[:, :WIDTH], self.down.bias[None]


@pytest.mark.parametrize("mode", STREAMING)
def test_views_of_streamed_weights_outlive_their_buffer(mode, tmp_path):
    model, x = Toy(Leaking, body=lambda self, x, found: ([block(x, found) for block in self.blocks], found)), sample()
    for block in model.blocks:
        nn.init.normal_(block.norm.bias)
    expected = reference(model, x, [])
    place(mode, model, tmp_path)
    with torch.no_grad():
        for _ in range(2):
            assert_same(model(x, []), expected)


@pytest.mark.parametrize("mode", STREAMING)
def test_a_parent_edits_weights_that_are_already_prefetched(mode, tmp_path):
    def body(self, x):
        x = self.blocks[0](x)
        self.blocks[1].up.weight = nn.Parameter(self.blocks[1].up.weight * 2)
        self.blocks[5].up.weight.mul_(0.5)
        return self.blocks[5](self.blocks[1](x))

    model, x = Toy(body=body), sample()
    plain = copy.deepcopy(model).to(A)
    place(mode, model, tmp_path)
    with torch.no_grad():
        for _ in range(3):
            assert_same(model(x), plain(x))


@pytest.mark.parametrize("mode", EXACT_MODES)
def test_ties_stay_tied(mode, tmp_path):
    model, x = Toy(count=12), sample()
    model.blocks[10].up.weight = model.blocks[0].up.weight
    model.blocks[9].down.weight.data = model.blocks[1].down.weight.data
    model.blocks[8] = model.blocks[2]
    expected = reference(model, x)

    def assert_tied():
        assert model.blocks[10].up.weight is model.blocks[0].up.weight
        assert model.blocks[9].down.weight.data_ptr() == model.blocks[1].down.weight.data_ptr()

    with place(mode, model, tmp_path), torch.no_grad():
        assert_same(model(x), expected)
        assert_tied()
    assert_tied()


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("pin", "capacity", "warnings"), [(False, 1e12, []), (20_000, 1e12, []), (True, 40_000, ["pinning_failed"])]
)
def test_pinning_is_optional_capped_and_allowed_to_fail(pin, capacity, warnings, events):
    model, x = Toy(count=16), sample()
    expected = reference(model, x)
    allocated(collect=True)
    with vgpu.measure() as idle:
        pass
    vgpu.configure(pinned=idle.pinned_peak + capacity)
    with vgpu.measure() as reading, torch.no_grad():
        place("all streamed", model, pin=pin, on_event=events)
        assert_same(model(x), expected)
    assert reading.pinned_peak - idle.pinned_peak <= (capacity if pin is True else pin)
    assert events.warnings == warnings and events.named("pinned")[0]["pageable"] > 0


def test_pinned_slabs_waste_little_and_are_released():
    model = Toy(lambda: nn.Linear(33, 256, bias=False), count=16)
    with place("all streamed", model) as installation:
        assert weight_bytes(model) <= installation.report()["pinned_bytes"] <= 1.12 * weight_bytes(model)
    assert installation.report()["pinned_bytes"] == 0


@pytest.mark.parametrize("mode", STREAMING)
def test_stand_ins_are_aligned_and_keep_their_strides(mode, tmp_path):
    def check(module, args):
        assert module.weight.data_ptr() % 512 == module.bias.data_ptr() % 512 == 0
        strides.append(module.weight.stride())

    model, strides = Toy(lambda: nn.Conv2d(15, 15, 3, padding=1)).to(memory_format=torch.channels_last), []
    place(mode, model, tmp_path)
    for block in model.blocks:
        block.register_forward_pre_hook(check)
    model(torch.randn(1, 15, 4, 4).to(A))
    assert strides == [(135, 1, 45, 15) if mode != "disk" else (135, 9, 3, 1)] * 6


@pytest.mark.virtual
def test_autocast_keeps_no_copy_of_streamed_weights():
    model, x = Toy(count=32), sample()
    with torch.autocast("vgpu", torch.bfloat16):
        expected = reference(model, x)
    place("all streamed", model)
    base = allocated(collect=True)[0]
    with torch.no_grad(), torch.autocast("vgpu", torch.bfloat16), vgpu.measure() as reading:
        assert_same(model(x), expected)
    assert reading.peak[0] - base < weight_bytes(model) / 8


@pytest.mark.parametrize("mode", [*STREAMING, "batch"])
def test_forward_with_gradients_works_and_backward_raises(mode, tmp_path):
    model, x = Toy(), sample()
    expected = reference(model, x)
    place(mode, model, tmp_path)
    output = model(x)
    assert_same(output.detach(), expected, exact=False)
    with pytest.raises(hp.HookParallelError, match="Backward"):
        output.sum().backward()


def test_a_budget_below_two_blocks_streams_by_layer(events):
    model, x = Toy(), sample()
    expected = reference(model, x)
    layer = weight_bytes(model.blocks[0].up) + 512
    for budget, overlaps in ((2 * layer + 4000, True), (layer + 4000, False)):
        events.clear()
        held = hp.install(model, hp.Offload(A, {A: budget, "cpu": "*"}), on_event=events).report()["devices"][A]
        assert held["weight_bytes"] + held["buffer_bytes"] <= budget
        assert bool(events.named("no_overlap")) != overlaps
        assert_same(model(x).detach(), expected)


@pytest.mark.virtual
def test_a_device_without_streams_gets_the_plain_path(monkeypatch, events):
    model, x = Toy(), sample()
    expected = reference(model, x)
    monkeypatch.setattr(backend, "has_streams", lambda device: False)
    monkeypatch.setattr(backend, "side_stream", backend.side_stream.__wrapped__)  # past its cache
    place("ram", model, on_event=events)
    assert_same(model(x).detach(), expected)
    assert "no streams" in events.named("no_overlap")[0]["reason"]


@pytest.mark.parametrize("mode", STREAMING)
def test_state_dict_has_true_values_that_can_be_saved(mode, tmp_path):
    model = Toy()
    for block in model.blocks:
        block.down.half()
    expected, file = copy.deepcopy(model.state_dict()), io.BytesIO()
    held = weakref.ref(model.blocks[3].up.weight)
    place(mode, model, tmp_path)
    torch.save(model.state_dict(), file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"), expected, exact=True)
    assert file.tell() < 2 * weight_bytes(model)
    assert save(model, tmp_path / "again.safetensors").exists()
    assert held() is not None


@pytest.mark.cards(3)
def test_no_thread_visits_a_card_that_was_not_named(monkeypatch):
    visited, select = set(), torch.accelerator.set_device_index
    with torch.accelerator.device_index(1), torch.no_grad():
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: visited.add(index) or select(index))
        model, x = Toy(), sample(device=B)
        budgets = dict.fromkeys([B, C], weight_bytes(model) * 2 // 3)
        with hp.install(model, hp.Replicate({B: 1, C: 1}, budgets=budgets), pin=False):
            model(x)
    assert visited == {1, 2}


@pytest.mark.cards(2)
def test_a_card_streams_a_tied_weight_that_rests_on_itself():
    model, x = Toy(count=2), sample()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    expected = reference(model, x)
    hp.install(model, {"": A, "blocks.0": {"compute": B, "store": A}, "blocks.1": {"store": "cpu"}})
    assert_same(model(x).detach(), expected)


@pytest.mark.virtual
def test_buffers_for_a_staged_donor_count_against_the_budget_of_ram():
    vgpu.configure(broken_links=((1, 0),))
    model, x = Toy(count=24), sample()
    expected, block = reference(model, x), weight_bytes(model.blocks[0]) + 2048
    budgets = {A: 4 * block, B: 4 * block}
    with pytest.raises(hp.HookParallelError, match="budget"):
        hp.install(model, hp.Offload(A, {**budgets, "cpu": 18 * block}))
    with pytest.raises(hp.HookParallelError, match="buffers in RAM"):
        hp.install(model, hp.Offload(A, {A: 4 * block, B: "*", "cpu": 1000}))
    held = hp.install(model, hp.Offload(A, {**budgets, "cpu": 21 * block})).report()["devices"]["cpu"]
    assert held["buffer_bytes"] and held["weight_bytes"] + held["buffer_bytes"] <= 21 * block
    assert_same(model(x).detach(), expected)
