"""Sharded tensors give the model's own result whatever its code does, and the work is really split."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import hookparallel as hp
from tests.support import layers
from tests.support.models import Toy
from tests.support.rig import A, B, C, assert_same, reference, vgpu, weight_bytes

pytestmark = pytest.mark.usefixtures("no_gradients")

SPLITS = {
    "cards": lambda: hp.SequenceParallel({A: 1, B: 1}),
    "slices": lambda: hp.SequenceParallel({A: 1}, slices=3),
    "both": lambda: hp.SequenceParallel({A: 2, B: 1}, slices=2),
}
each_split = pytest.mark.parametrize("split", SPLITS)
attention = functional.scaled_dot_product_attention


class Layer(nn.Module):
    """``extra(self, x)`` is added to its result, and ``kernel(q, k, v)`` is its attention."""

    def __init__(self, extra=None, kernel=attention):
        super().__init__()
        self.qkv, self.out, self.conv = nn.Linear(32, 96), nn.Linear(32, 32), nn.Conv1d(32, 32, 3, padding=1)
        self.extra, self.kernel = extra, kernel

    def attend(self, x, table):
        q, k, v = self.qkv(x * table).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        return self.out(self.kernel(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x, table):
        x = x + self.attend(x, table)
        return x + self.extra(self, x) if self.extra else x


def inputs(tokens=60, rows=2):
    return torch.randn(rows, tokens, 32).to(A), torch.randn(tokens, 32).to(A)


def run(model, placement, events, *given):
    """Two calls, each on inputs of its own, against a plain copy. Returns the report, and that copy."""
    plain = copy.deepcopy(model).to(A)
    installation = hp.install(model, placement, on_event=events)
    for _ in range(2):
        ours = [tensor.clone() for tensor in given or inputs()]
        theirs = [tensor.clone() for tensor in ours]
        results = [(torch.manual_seed(1) and each(*args), args) for each, args in ((model, ours), (plain, theirs))]
        assert_same(*results, exact=False, tolerance=1e-4)
    return installation.report(), plain


def places(like, axis=1):
    return torch.arange(like.shape[axis], device=like.device)


def special_range(layer, x):
    bonus = torch.zeros_like(x)
    bonus[:, 31:33] = 1
    return bonus


MIXING = {
    "a convolution": lambda layer, x: layer.conv(x.mT).mT,
    "a mean": lambda layer, x: x.mean(1, keepdim=True),
    "a norm over all tokens": lambda layer, x: functional.group_norm(x.mT, 4).mT,
    "the first token": lambda layer, x: x[:, :1],
    "a running sum": lambda layer, x: x.cumsum(1) / 60,
    "a shift by two": lambda layer, x: x.roll(2, 1),
    "windows": lambda layer, x: torch.cat([each - each.mean(1, keepdim=True) for each in x.split(20, 1)], 1),
    "its place": lambda layer, x: (places(x) % 41 == 40)[:, None],
    "their number": lambda layer, x: x / x.shape[1] * 60,
    "a range in the middle": special_range,
    "only when long": lambda layer, x: x.flip(1) if x.shape[1] > 40 else 0,
    "indexes": lambda layer, x: x.index_select(1, torch.full((x.shape[1],), 59, device=x.device)),
    "noise": lambda layer, x: torch.randn_like(x),
    "a count of calls": lambda layer, x: vars(layer).update(calls=vars(layer).get("calls", 0) + 1) or layer.calls,
    "a branch on values": lambda layer, x: x if x[:, -1].sum() > 0 else -x,
    "a branch on the class": lambda layer, x: x if type(x) is torch.Tensor else 0,
}
KERNELS = {
    "causal": lambda q, k, v: attention(q, k, v, is_causal=True),
    "a scale by length": lambda q, k, v: attention(q, k, v, scale=k.shape[2] / 100),
    "a band": lambda q, k, v: attention(q, k, v, (places(q, 2)[:, None] - places(q, 2)).abs() < 9),
    "fewer keys": lambda q, k, v: attention(q, k[:, :, ::2], v[:, :, ::2]),
    "the first keys": lambda q, k, v: attention(q, k[:, :, :41], v[:, :, :41]),
    "windows": lambda q, k, v: torch.cat(list(map(attention, *(each.split(25, 2) for each in (q, k, v)))), 2),
    "written out": lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
}


@each_split
@pytest.mark.parametrize("case", MIXING)
def test_a_block_that_mixes_tokens_is_split_all_the_same(case, split, events):
    report, _ = run(Toy(lambda: Layer(MIXING[case]), count=2), SPLITS[split](), events)
    assert report["split_share"] > 0.7 and not events.warnings


@each_split
@pytest.mark.parametrize("case", KERNELS)
def test_attention_that_goes_by_place_or_length_is_split(case, split, events):
    report, _ = run(Toy(lambda: Layer(kernel=KERNELS[case]), count=2), SPLITS[split](), events)
    assert report["split_share"] > 0.6 and not events.warnings


@each_split
def test_values_that_were_neutral_in_the_first_call_count_in_the_next(split):
    def body(self, x, table, sizes):
        for block in self.blocks:
            mask = None if (sizes == 60).all() else (places(x) < sizes)[:, None, None]
            block.kernel = lambda q, k, v, mask=mask: attention(q, k, v, mask)
            x = block(x, 1) + table[: x.shape[1]]
        return x

    model, (x, table) = Toy(Layer, count=2, body=body), inputs()
    plain = copy.deepcopy(model).to(A)
    hp.install(model, SPLITS[split](), strict=True)
    for given in ((table * 0, torch.tensor([[60], [60]]).to(A)), (table, torch.tensor([[60], [17]]).to(A))):
        assert_same(model(x, *given), plain(x, *given), exact=False, tolerance=1e-4)


@each_split
def test_outputs_that_transformers_collects_with_hooks_are_whole(split):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 3}
    model, mask = BertModel(BertConfig(vocab_size=64, **sizes)).eval(), torch.arange(45) < torch.tensor([[45], [28]])
    given = {"input_ids": torch.randint(60, (2, 45)).to(A), "attention_mask": mask.to(A), "output_hidden_states": True}
    expected = reference(model, **given)
    installation = hp.install(model, SPLITS[split](), strict=True)
    assert_same(model(**given), expected, exact=False, tolerance=1e-4)
    assert installation.report()["split_share"] > 0.9


def test_a_gather_is_one_event_with_its_bytes_and_is_in_the_report(events):
    report, _ = run(Toy(lambda: Layer(MIXING["a running sum"]), count=3), SPLITS["cards"](), events)
    found = [(each["operation"], each["count"], each["nbytes"]) for each in events.named("gathered")]
    assert found == [("cumsum", 3, 3 * inputs()[0].nbytes)]
    assert "cumsum" in report["gathered"] and "cumsum" in str(report)


def test_a_model_that_gathers_for_most_of_its_work_gets_a_warning(events):
    def convolves(layer, x):
        return sum(torch.conv_transpose1d(x.mT, layer.conv.weight, padding=1) for _ in range(8)).mT

    report, _ = run(Toy(lambda: Layer(convolves), count=2), SPLITS["cards"](), events)
    assert report["split_share"] < 0.5 and "convolution" in events.named("tokens_not_split")[0]["reason"]


def mixes_between(self, x, table):
    kept = []
    for block in self.blocks:
        x = block(x.roll(1, 1) - x.mean(1, keepdim=True), table)
        kept.append(x)
    self.last = x
    return x, kept


@each_split
def test_what_the_model_keeps_or_returns_is_an_ordinary_tensor_afterwards(split, events):
    model = Toy(Layer, count=3, body=mixes_between)
    _, plain = run(model, SPLITS[split](), events)
    assert_same(model.last, plain.last, exact=False, tolerance=1e-4)
    assert model.last.data_ptr() and not vars(model.last)


class InPlace(Layer):
    """Like LTX-2's: it edits both its streams, and a second attention takes its keys from the edited tokens."""

    def forward(self, x, table, sound):
        x += self.attend(x, table)
        heads = [tensor.unflatten(-1, (4, 8)).transpose(1, 2) for tensor in (sound, x, x)]
        sound += attention(*heads).transpose(1, 2).flatten(2)
        return x.mul_(0.5)


def through_views(self, x, table, sound):
    x = self.blocks[0].out(x)
    for block in self.blocks:
        block(x[:], table, sound)
        sound = sound + x.mean()
    return x, sound


@each_split
@pytest.mark.parametrize("body", [None, through_views])
def test_edits_of_arguments_and_views_are_made_once(body, split, events):
    run(Toy(InPlace, count=2, body=body), SPLITS[split](), events, *inputs(), torch.randn(2, 9, 32).to(A))
    assert not events.warnings


@each_split
@pytest.mark.parametrize(("tokens", "rows"), [(32, 2), (8, 8), (96, 1)])
def test_tokens_that_happen_to_number_as_another_axis_does(tokens, rows, split, events):
    run(Toy(Layer, count=2), SPLITS[split](), events, *inputs(tokens, rows))
    assert not events.warnings


@each_split
def test_hooks_see_whole_tensors_and_run_once(split, events):
    model, seen = Toy(Layer, count=2), []
    plain = copy.deepcopy(model).to(A)
    hp.install(model, SPLITS[split](), on_event=events)
    for each in (model, plain):
        each.blocks[1].register_forward_pre_hook(lambda _, args: (args[0].flip(1), args[1]))
        each.blocks[1].register_forward_hook(lambda _, args, out: out - args[0].mean(1, keepdim=True))
        each.blocks[0].out.register_forward_hook(lambda _, args, out: seen.append(out.shape[1]) or out.cumsum(1) / 60)
    given = inputs()
    assert_same(model(*given), plain(*given), exact=False)
    assert seen == [60, 60] and not events.warnings


@each_split
@pytest.mark.parametrize("fault", [ValueError, KeyboardInterrupt])
def test_a_fault_at_any_layer_costs_one_call(fault, split):
    def misbehave(layer, args):
        if next(countdown) == 0:
            raise fault

    model, given, countdown = Toy(Layer, count=2), inputs(), itertools.count(1)
    expected = reference(model, *given)
    for block in model.blocks:
        block.qkv.register_forward_pre_hook(misbehave), block.out.register_forward_pre_hook(misbehave)
    hp.install(model, SPLITS[split]())
    for point in range(4):
        countdown = itertools.count(point, -1)
        with pytest.raises(fault):
            model(*given)
        countdown = itertools.count(1)
        assert_same(model(*given), expected, exact=False)


@pytest.mark.cards(3)
def test_three_cards_with_streamed_weights(events):
    model = Toy(Layer)
    budgets = dict.fromkeys((A, B, C), weight_bytes(model) * 2 // 3)
    report, _ = run(model, hp.SequenceParallel({A: 3, B: 2, C: 1}, budgets=budgets, slices=2), events)
    assert [row["share"] for row in report["devices"].values()][:3] == [30, 20, 10]


@pytest.mark.virtual
def test_weights_are_uploaded_once_for_all_slices():
    uploaded = []
    for slices in (2, 8):
        model, given = Toy(Layer), inputs()
        hp.install(model, hp.SequenceParallel({A: 1}, budgets={A: weight_bytes(model) // 2}, slices=slices))
        model(*given)
        with vgpu.measure() as reading:
            model(*given)
        uploaded.append(reading.bytes[f"cpu>{A}"])
    assert uploaded[0] == uploaded[1] <= weight_bytes(model)


def with_a_lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(layers.WIDTH, layers.WIDTH)))


class MergesALora(nn.Linear):
    """As ComfyUI does for a weight that it casts."""

    def __init__(self):
        super().__init__(layers.WIDTH, layers.WIDTH, dtype=torch.float16)
        self.up, self.down = (nn.Parameter(torch.randn(size) / 30) for size in ((layers.WIDTH, 2), (2, layers.WIDTH)))

    def forward(self, x):
        weight = torch.empty_like(self.weight, dtype=x.dtype).copy_(self.weight)
        weight += self.up @ self.down
        return functional.linear(x, weight)


@pytest.mark.virtual
@pytest.mark.parametrize("streams", [False, True], ids=["resident", "streamed"])
@pytest.mark.parametrize("name", [*layers.LAYERS, "peft", "merged"])
@torch.compiler.set_stance("force_eager")
def test_each_card_unpacks_its_own_weights_and_none_crosses_between_them(name, streams):
    def build():
        torch.manual_seed(0)
        layer = {**layers.LAYERS, "peft": with_a_lora, "merged": MergesALora}[name]
        return Toy(layer, count=6).requires_grad_(False)

    model, x = build(), torch.randn(1, 8, layers.WIDTH).to(A)
    expected = layers.on_the_first_card(build(), name)(x)
    size = hp.install(model, A).report()["devices"][A]["weight_bytes"]
    hp.uninstall(model)
    hp.install(
        model, hp.SequenceParallel({A: 1, B: 1}, budgets=dict.fromkeys((A, B), size * 2 // 3) if streams else None)
    )
    model(x)
    with vgpu.measure() as reading:
        result = model(x)
    assert torch.linalg.norm((result - expected).cpu()) < 0.1 * torch.linalg.norm(expected.cpu())
    assert reading.flops.get(B, 0) > 0.4 * reading.flops[A]
    rotation = 4 * layers.WIDTH**2 * name.startswith("kitchen w4")  # one table, which is not the model's
    assert reading.bytes.get(f"{A}>{B}", 0) < size / 6 + rotation
    assert bool(reading.bytes.get(f"cpu>{B}", 0) > size / 4) == streams


@each_split
@pytest.mark.parametrize("name", ["kitchen fp8", "torchao int8"])
def test_plain_and_quantized_layers_of_one_shape_are_told_apart(name, split):
    def build():
        torch.manual_seed(0)
        kinds = itertools.cycle([lambda: nn.Linear(layers.WIDTH, layers.WIDTH), layers.LAYERS[name]])
        return Toy(lambda: next(kinds)())

    model, x = build(), torch.randn(1, 24, layers.WIDTH).to(A)
    hp.install(model, SPLITS[split](), strict=True)
    assert_same([model(x), model(x)], [build().to(A)(x)] * 2, exact=False, tolerance=1e-4)


@pytest.mark.virtual
def test_the_first_card_finishes_a_call_for_which_the_second_has_no_room(events):
    def fills_the_second_card(layer, x):
        if not hoard:
            hoard.append(torch.empty(torch.ops.vgpu.memory_info(1)[0] - 1024, dtype=torch.uint8, device=B))
        return 0

    vgpu.configure(vgpu.Card(), vgpu.Card(torch.vgpu.memory_allocated(B) + 1e6))
    model, given, hoard = Toy(lambda: Layer(fills_the_second_card), count=3), inputs(), [None]
    expected = reference(model, *given)
    hp.install(model, SPLITS["cards"](), on_event=events)
    hoard.clear()
    assert_same(model(*given), expected, exact=False)
    assert [event["device"] for event in events.named("split_abandoned")] == [B]


class Branching(Layer):
    """Like Flux's single blocks, it has a branch beside the attention, and then edits what that has read."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))

    def forward(self, x, table):
        x = x * 0.5
        beside = self.branch(x)
        return x.add_(self.attend(x, table)) + beside


@pytest.mark.virtual
@pytest.mark.parametrize("streams", [False, True])
def test_a_branch_beside_the_attention_is_computed_while_keys_and_values_travel(streams):
    model, given = Toy(Branching), inputs()
    with vgpu.measure() as alone:
        expected = reference(model, *given)
    vgpu.configure(*[vgpu.Card(flops=alone.flops[A], link=5e5)] * 2)  # a call's exchanges take 0.18 s
    budgets = dict.fromkeys((A, B), weight_bytes(model) * 3 // 4) if streams else None
    hp.install(model, hp.SequenceParallel({A: 1, B: 1}, budgets=budgets))
    assert_same([model(*given), model(*given)], [expected] * 2, exact=False)
    with vgpu.measure() as reading:
        model(*given)
    assert streams or reading.seconds < 0.6


def test_slices_survive_a_placement_file(events):
    model = Toy(Layer, count=2)
    saved = hp.plan(model, SPLITS["both"]()).to_json()
    report, _ = run(model, hp.Placement.from_json(saved), events)
    assert report["mode"] == "token split + token slices" and events.named("tokens_sliced")


@pytest.mark.parametrize("slices", [0, -1, 2.5, True, "many", 10**6])
def test_a_wrong_number_of_slices_is_refused(slices):
    with pytest.raises(hp.HookParallelError, match="slices is"):
        hp.SequenceParallel({A: 1}, slices=slices)


def test_tokens_that_are_too_few_to_slice_are_a_warning(events):
    run(Toy(Layer, count=2), SPLITS["slices"](), events, *inputs(tokens=3, rows=1))
    assert set(events.warnings) == {"tokens_not_split"} and not events.named("tokens_sliced")


@each_split
@pytest.mark.parametrize("operation", ["select", "copy"])
def test_an_index_that_can_be_split_in_one_call_may_not_be_in_the_next(split, operation):
    def extra(layer, x):
        return x.index_select(1, index) if operation == "select" else x.index_copy(1, index, 2 * x)

    model, given = Toy(lambda: Layer(extra), count=2), inputs(tokens=1200)
    plain = copy.deepcopy(model).to(A)
    hp.install(model, SPLITS[split]())
    for index in (torch.arange(1200), torch.arange(1200), torch.arange(1200).view(2, 600).T.flatten()):
        index = index.to(A)
        assert_same(model(*given), plain(*given), exact=False, tolerance=1e-4)
