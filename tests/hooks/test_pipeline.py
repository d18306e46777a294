import collections
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional

import hookparallel as hp
from tests.support.models import EXACT_MODES, WIDTH, Block, Toy, place, sample
from tests.support.rig import A, B, assert_same, places, reference, to, vgpu

ALTERNATING = {"": A, "blocks.1": B, "blocks.2": B, "blocks.4": B}
contexts = pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])


def residuals(self, x, side):
    for block in self.blocks:
        x = block(x) + side
    return x


def slice_assignment(self, x, side):
    for block in self.blocks:
        x = block(x)
        x[:, :4] += side[:, :4]
        side[:, 4:8] = x[:, 4:8]
    return x, side


def long_skips(self, x, side):
    skips = [x := block(x) for block in self.blocks]
    return torch.cat([side, *skips], 1), torch.stack(tensors=skips).sum(0)


def side_input_edited_between_blocks(self, x, side):
    for block in self.blocks:
        x = x + block(side)
        side[0].mul_(0.5)
    return x, side


def weight_read_directly(self, x, side):
    x = functional.linear(self.blocks[0](x), self.blocks[4].up.weight)
    return (
        functional.conv1d(x[:, :, None].transpose(1, 2), self.blocks[1].down.weight[:, None])
        + self.blocks[2].norm.bias[0]
    )


def forward_called_directly(self, x, side):
    for index, block in enumerate(self.blocks):
        x = block.forward(x) if index % 2 else block(x)
    return x


def skipped_repeated_and_reordered(self, x, side):
    for index in (4, 4, 0, 5, 1, 4, 2):
        x = self.blocks[index](x)
    return x


def device_taken_from_a_weight(self, x, side):
    return self.blocks[3](self.blocks[1](x.to(next(self.blocks[1].parameters()).device)))


def output_argument(self, x, side):
    return torch.add(self.blocks[1](x), 1, out=side), side


GLUE = [
    residuals,
    slice_assignment,
    long_skips,
    side_input_edited_between_blocks,
    weight_read_directly,
    forward_called_directly,
    skipped_repeated_and_reordered,
    device_taken_from_a_weight,
    output_argument,
]


@contexts
@pytest.mark.parametrize("mode", ["alternating", *EXACT_MODES])
@pytest.mark.parametrize("body", GLUE)
def test_parent_code_between_blocks(body, mode, context, tmp_path):
    model, x, side = Toy(body=body), sample(), sample()
    expected = reference(model, x, side.clone())
    hp.install(model, ALTERNATING) if mode == "alternating" else place(mode, model, tmp_path)
    with context():
        for _ in range(2):
            assert_same(model(x, side.clone()), expected)


class Editing(Block):
    def forward(self, x, side):
        side.add_(1)
        x += super().forward(side)
        return x


def keeps_the_input(self, x, side):
    first = x
    for block in self.blocks:
        x = block(x, side[:, :])
        first.mul_(0.9)
        x = x.sub_(0.1)
    return first, x, side


@contexts
@pytest.mark.parametrize("body", [None, keeps_the_input])
def test_edits_in_place_are_seen_on_both_sides(body, context):
    model, given = Toy(Editing, body=body), (sample(), sample())
    theirs = [tensor.clone() for tensor in given]
    expected = reference(model, *theirs)
    hp.install(model, ALTERNATING)
    with context():
        ours = [tensor.clone() for tensor in given]
        assert_same((model(*ours), ours), (expected, theirs))


Pair = collections.namedtuple("Pair", "shift flag")


@dataclasses.dataclass(frozen=True)
class Frozen:
    pair: Pair


class Slotted:
    __slots__ = ("data", "unset")

    def __init__(self, data):
        self.data = data


class Structured(Block):
    def forward(self, x, *, frozen, slotted, notes):
        x = super().forward(x) + frozen.pair.shift + slotted.data[0] + notes["given"]
        notes["features"].append(x)
        notes["last"] = x + notes.get("last", 0)
        return x


def test_arguments_of_any_shape_migrate_and_keep_what_blocks_write():
    def arguments():
        return {
            "frozen": Frozen(Pair(shift, True)),
            "slotted": Slotted((shift,)),
            "notes": {"given": shift, "features": []},
        }

    model, x, shift = Toy(Structured), sample(), sample()
    theirs, ours = arguments(), arguments()
    expected = reference(model, x, **theirs)
    hp.install(model, ALTERNATING)
    with torch.no_grad():
        assert_same((model(x, **ours), ours), (expected, theirs))
    assert ours["frozen"].pair.shift is ours["slotted"].data[0] is ours["notes"]["given"] is shift


class OwnCache:
    def __init__(self):
        self.entries = {}


class Caching(Block):
    def forward(self, x, cache):
        cache.entries[self.index] = cache.entries.get(self.index, 0) + super().forward(x)
        return cache.entries[self.index] + cache.entries[0]


def test_a_cache_of_any_class_stays_with_its_blocks():
    model, x = Toy(Caching), sample()
    for index, block in enumerate(model.blocks):
        block.index = index
    plain, theirs, ours = copy.deepcopy(model).to(A), OwnCache(), OwnCache()
    hp.install(model, ALTERNATING)
    with torch.no_grad():
        for _ in range(2):
            assert_same(model(x, ours), plain(x, theirs))
    assert [{str(entry.device)} for entry in ours.entries.values()] == [places(block) for block in model.blocks]


@pytest.mark.virtual
@contexts
def test_a_side_input_crosses_once(context):
    class Conditioned(Block):
        def forward(self, x, table):
            return super().forward(x) + table[0]

    model = Toy(Conditioned)
    hp.install(model, hp.Pipeline({A: 1, B: 1}))
    with context():
        x, table = sample(), sample(100)
        with vgpu.measure() as reading:
            model(x, table)
    assert reading.bytes == {f"{A}>{B}": x.nbytes + table.nbytes, f"{B}>{A}": x.nbytes}


@pytest.mark.cards(2)
def test_the_current_device_follows_the_block_and_survives_an_error():
    class Checking(Block):
        def forward(self, x, fail):
            seen.append(torch.accelerator.current_device_index())
            if fail and x.device.index:
                raise ValueError("in a block")
            return x

    model, seen = Toy(Checking), []
    hp.install(model, ALTERNATING)
    with pytest.raises(ValueError, match="in a block"):
        model(sample(), True)
    assert torch.accelerator.current_device_index() == 0
    model(sample(), False)
    assert seen == [0, 1, 0, 1, 1, 0, 1, 0]


@pytest.mark.parametrize("home", [A, B, "cpu"])
def test_results_return_to_where_the_inputs_came_from(home):
    model, x = Toy(), sample()
    expected = reference(model, x)
    hp.install(model, {"": A, "blocks.2": "cpu", "blocks.4-5": B})
    with torch.no_grad():
        assert_same(model(x.to(home)), expected.to(home), exact=False)


class Tabled(Block):
    def __init__(self):
        super().__init__()
        self.table, self.pair, self.cached = torch.randn(WIDTH), (torch.randn(WIDTH), [torch.randn(1)]), None

    def forward(self, x):
        if self.cached is None:
            self.cached = torch.arange(WIDTH).to(x)
        return super().forward(x) + self.table + self.pair[0] * self.pair[1][0] + self.cached


@pytest.mark.parametrize("mode", ["pipeline", "ram", "batch"])
def test_plain_attributes_follow_their_block_and_return(mode):
    model, x = Toy(Tabled), sample(device="cpu")
    table, expected = model.blocks[5].table, model(x).detach()
    for block in model.blocks[::2]:
        block.cached = None
    with place(mode, model), torch.no_grad():
        assert_same(model(x), expected, exact=False)
        model.blocks[4].table = model.blocks[4].table.cpu() + 1
        changed = model(x)
    assert model.blocks[5].table is table
    assert {block.cached.device.type for block in model.blocks} == {"cpu"}
    assert_same(changed, model(x).detach(), exact=False)


class TwoEntries(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Toy()

    def encode(self, x):
        for block in self.encoder.blocks:
            x = x + block(x)
        return x


@pytest.mark.parametrize("mode", EXACT_MODES)
def test_other_entry_points(mode, tmp_path):
    model, x = TwoEntries(), sample()
    plain = copy.deepcopy(model).to(A)
    place(mode, model, tmp_path)
    with torch.no_grad():
        assert_same(
            (model.encode(x), model.encoder(x), model.encoder.forward(x)),
            (plain.encode(x), plain.encoder(x), plain.encoder(x)),
        )


@pytest.mark.parametrize(
    "rules", [{"": A, "out_proj": B}, {"": A, "out_proj": {"store": "cpu"}}, {"": {"compute": A, "store": "cpu"}}]
)
def test_a_child_that_is_read_but_never_called(rules):
    model, x = nn.MultiheadAttention(8, 2), torch.randn(3, 1, 8).to(A)
    expected = reference(model, x, x, x)
    hp.install(model, rules)
    with torch.no_grad():
        assert_same(model(x, x, x), expected, exact=False)


def test_a_rule_inside_a_block():
    model, x = Toy(), sample()
    expected = reference(model, x)
    hp.install(model, {"": A, "blocks.*.up": B, "blocks.1-2.down": {"store": "cpu"}})
    with torch.no_grad():
        assert_same(model(x), expected)
    assert [places(layer) for layer in model.blocks[1].children()] == [{A}, {B}, {"cpu"}]


def test_lengths_stay_on_the_cpu():
    class Packing(Block):
        def forward(self, x, lengths):
            assert lengths.is_cpu
            return super().forward(x)

    model, x, lengths = Toy(Packing), sample(), torch.tensor([2, 1])
    expected = reference(model, x, lengths)
    place("ram", model)
    assert_same(model(x, lengths).detach(), expected)


def test_backward_through_a_pipeline_is_right():
    model, x = Toy(body=residuals), sample()
    plain = copy.deepcopy(model).to(A)
    hp.install(model, ALTERNATING)
    for each in (model, plain):
        each(x, x).sum().backward()
    assert_same(to(A, [p.grad for p in model.parameters()]), [p.grad for p in plain.parameters()], exact=False)


@pytest.mark.virtual
@pytest.mark.parametrize("broken", [(0, 1), (1, 0)])
@pytest.mark.parametrize("mode", ["pipeline", "donor", "batch"])
def test_a_link_that_delivers_zeros_is_avoided(mode, broken, events):
    model, x = Toy(body=lambda self, x: residuals(self, x, x).to(x.device).type_as(x) + x), sample()
    expected = reference(model, x)
    vgpu.configure(broken_links=(broken,))
    with place(mode, model.to(A), on_event=events), torch.no_grad():
        assert_same(model(x), expected, exact=mode != "batch")
    assert events.warnings == ["link_staged"]
    assert_same(model(x).detach(), expected)


@pytest.mark.virtual
def test_a_probe_that_raises_means_staging(monkeypatch, events):
    def refuse(*_):
        raise OSError("no such library")

    monkeypatch.setattr("hookparallel.devices.links.arrives", refuse)
    model = Toy()
    place("pipeline", model, on_event=events)
    with vgpu.measure() as reading:
        model(sample())
    assert "no such library" in events.named("link_staged")[0]["reason"]
    assert f"{A}>{B}" not in reading.bytes


@pytest.mark.cards(2)
def test_send_home_returns_every_output():
    seen = []
    model = Toy(body=lambda self, x: seen.extend(str(block(x).device) for block in self.blocks) or x)
    hp.install(model, ALTERNATING, send_home=True)
    model(sample())
    assert seen == [A] * 6


def test_arguments_nested_past_the_limit_are_refused():
    model, deep = Toy(body=lambda self, x, deep: x), []
    for _ in range(5000):
        deep = [deep]
    hp.install(model, ALTERNATING)
    with pytest.raises(hp.HookParallelError, match="nested more than 64"):
        model(sample(), deep)
    cycle = {}
    cycle["self"] = cycle
    assert model(sample(), cycle).shape == (2, WIDTH)


@pytest.mark.cards(2)
@pytest.mark.parametrize("mode", ["pipeline", "donor", "ram", "batch"])
def test_what_the_model_puts_on_the_cpu_stays_there(mode):
    def body(model, x):
        for block in model.blocks:
            x = block(x)
        return x, x.argmax(1).cpu(), x.to("cpu")

    model, x = Toy(body=body), sample()
    expected = reference(model, x)
    place(mode, model)
    with torch.no_grad():
        assert_same(model(x), expected, exact=False)


def test_a_replaced_forward_may_hand_tensors_from_block_to_block():
    model, x, shared = Toy(), sample(), {}
    for block in model.blocks:
        block.forward = lambda x, block=block: type(block).forward(block, x) + shared.setdefault("first", x)
    with torch.no_grad():
        expected = model.to(A)(x)
        shared.clear()
        place("pipeline", model)
        assert_same(model(x), expected)


@pytest.mark.cards(2)
def test_a_block_whose_layers_all_compute_elsewhere():
    model, x = Toy(), sample()
    expected = reference(model, x)
    hp.install(model, {"": A, "blocks.2": B, "blocks.2.*": A})
    assert_same(model(x).detach(), expected)


@pytest.mark.parametrize("name", ["features", "qkv_features", "pasted", "cached_features"])
def test_only_the_whole_name_of_a_cache_makes_an_argument_one(name):
    def body(model, x, **lists):
        lists[name].extend(x := block(x) for block in model.blocks)
        return x

    model, found = Toy(body=body), []
    hp.install(model, ALTERNATING)
    model(sample(), **{name: found})
    assert {str(tensor.device) for tensor in found} == {A}


class WithHelper:
    def __init__(self, helper, shifts):
        self.helper, self.shifts = helper, shifts


@pytest.mark.parametrize("mode", ["pipeline", "batch"])
def test_an_argument_that_holds_a_module_brings_its_tensors(mode):
    class Helped(Block):
        def forward(self, x, side):
            return side.helper(super().forward(x)) + side.shifts["rows"]

    model, x, side = Toy(Helped), sample(), WithHelper(nn.Tanh(), {"rows": sample()})
    expected = reference(model, x, side)
    with place(mode, model, strict=True), torch.no_grad():
        assert_same(model(x, side), expected, exact=False)


def test_a_block_mask_follows_its_block():
    from torch.nn.attention.flex_attention import BlockMask

    class Masked(Block):
        def forward(self, x, mask):
            return super().forward(x) * mask.kv_num_blocks.sum(-1)[0]

    counts, indexes = torch.ones(1, 1, 2, dtype=torch.int32), torch.zeros(1, 1, 2, 2, dtype=torch.int32)
    model, x, mask = Toy(Masked), sample(), BlockMask.from_kv_blocks(counts, indexes).to(A)
    expected = reference(model, x, mask)
    hp.install(model, ALTERNATING)
    assert_same(model(x, mask).detach(), expected)
    assert str(mask.kv_num_blocks.device) == A


@pytest.mark.parametrize("mode", ["pipeline", "donor", "all streamed", "batch"])
def test_a_model_on_a_card_keeps_its_cpu_attributes(mode):
    class Scheduled(Block):
        def forward(self, x):
            return super().forward(x) * float(self.sigmas.numpy()[1])

    model, x = Toy(Scheduled).to(A), sample()
    for block in model.blocks:
        block.sigmas = torch.rand(3)
    plain = copy.deepcopy(model)
    for _ in range(2):
        place(mode, model, strict=True)
        model.blocks[4].sigmas = plain.blocks[4].sigmas = torch.rand(3)
        assert_same(model(x).detach(), plain(x).detach(), exact=False)


@pytest.mark.virtual
def test_a_link_whose_test_ran_out_of_memory_is_tested_again(events):
    model, x = Toy(), sample()
    expected = reference(model, x)
    with vgpu.failing(1):
        place("pipeline", model, on_event=events)
    with vgpu.measure() as reading:
        assert_same(model(x).detach(), expected)
    assert events.warnings == ["probe_failed"] and events.named("link_verified") and f"{A}>{B}" in reading.bytes
