"""Kernels and code that go round torch's operators, in a call with sharded tensors."""

import copy
import ctypes
import threading

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

import hookparallel as hp
from tests.hooks.parallel.test_sharded import SPLITS, Layer, attention, each_split, inputs, run
from tests.support import layers, models
from tests.support.models import Toy
from tests.support.rig import A, B, assert_same, reference, to, vgpu

pytestmark = pytest.mark.usefixtures("no_gradients")

SEEN = []  # the device and the number of queries or tokens, for each call of a kernel


@pytest.fixture(autouse=True)
def nothing_seen():
    SEEN.clear()


def was_entered_for_each_part():
    return {device for device, count in SEEN if count < 60} == {A, B}


@torch.library.custom_op("tests::turn", mutates_args=())
def turn(x: Tensor, table: Tensor) -> Tensor:
    SEEN.append((str(x.device), x.shape[1]))
    return x * table.cos() + x.flip(-1) * table.sin()


@torch.library.custom_op("tests::turn_", mutates_args=("x",))
def turn_(x: Tensor, table: Tensor) -> None:
    x.copy_(turn(x, table))


@torch.library.custom_op("tests::running_sum", mutates_args=())
def running_sum(x: Tensor) -> Tensor:
    return x.cumsum(1) / 60


hp.register_split_rule(turn, {"x": 1, "table": 1})
hp.register_split_rule(torch.ops.tests.turn_, {"x": 1, "table": 1})


class Turning(Layer):
    def forward(self, x, table):
        x = turn(super().forward(x, table), table)
        turn_(x, table)
        return x


def test_an_operator_with_a_registered_rule_runs_on_each_card(events):
    run(Toy(Turning, count=2), SPLITS["both"](), events)
    assert was_entered_for_each_part() and not events.named("gathered")


@each_split
def test_an_operator_with_no_rule_is_gathered(split, events):
    run(Toy(lambda: Layer(lambda _, x: running_sum(x)), count=2), SPLITS[split](), events)
    assert [event["operation"] for event in events.named("gathered")] == ["tests::running_sum"]


@pytest.mark.parametrize(
    ("operator", "axes", "message"),
    [
        (print, {"x": 1}, "made with torch.library"),
        (torch.ops.aten.cumsum, {"self": 1}, "made with torch.library"),
        (turn, {"y": 1}, "x, table"),
        (turn, {"x": -1}, "x, table"),
        (turn, {}, "x, table"),
        (turn, ["x"], "x, table"),
    ],
)
def test_a_bad_rule_is_refused(operator, axes, message):
    with pytest.raises(hp.HookParallelError, match=message):
        hp.register_split_rule(operator, axes)


def foreign(query, key, value, attn_mask=None, causal=False, tensor_layout="HND"):
    """Like a compiled kernel, it needs its tensors' addresses."""
    assert query.data_ptr() and key.data_ptr()
    if tensor_layout == "NHD":
        return foreign(*(each.transpose(1, 2) for each in (query, key, value)), attn_mask, causal).transpose(1, 2)
    SEEN.append((str(query.device), query.shape[2]))
    return attention(query, key, value, attn_mask, is_causal=causal)


def by_tokens(kernel, **options):
    return lambda *given: kernel(*(each.transpose(1, 2) for each in given), **options).transpose(1, 2)


def band(like):
    at = torch.arange(like.shape[2], device=like.device)
    return (at[:, None] - at).abs() < 9


WRAPPED = {
    "heads first": hp.split_attention(foreign),
    "a layout by name": by_tokens(hp.split_attention(foreign), tensor_layout="NHD"),
    "tokens first": by_tokens(
        hp.split_attention(lambda *given: foreign(*given, None, False, "NHD"), tokens_first=True)
    ),
    "a mask": lambda q, k, v: hp.split_attention(foreign)(q, k, v, band(q)),
    "a mask by name": lambda q, k, v: hp.split_attention(foreign)(q, k, v, attn_mask=band(q)),
}


@pytest.mark.parametrize("split", ["cards", "both"])
@pytest.mark.parametrize("case", WRAPPED)
def test_a_wrapped_attention_kernel_is_entered_for_each_part(case, split, events):
    run(Toy(lambda: Layer(kernel=WRAPPED[case]), count=2), SPLITS[split](), events)
    assert was_entered_for_each_part() and not events.named("gathered")


@pytest.mark.parametrize("kernel", [foreign, lambda *given: hp.split_attention(foreign)(*given, causal=True)])
@each_split
def test_a_kernel_that_is_not_wrapped_or_goes_by_place_gets_whole_tensors(kernel, split, events):
    run(Toy(lambda: Layer(kernel=kernel), count=2), SPLITS[split](), events)
    assert events.named("gathered")


def test_flash_attentions_operator_runs_on_each_card(events):
    def forward(q, k, v, *_):
        return foreign(q, k, v, tensor_layout="NHD").clone(), q.new_zeros(len(q), 4, q.shape[1]), q[:0] * 1, q[:0] * 1

    def kernel(q, k, v):
        return torch.ops.flash_attn._flash_attn_forward(q, k, v, 0.0, 1.0, False, -1, -1, 0.0, None, False)[0]

    if hasattr(torch.ops.flash_attn, "_flash_attn_forward"):
        pytest.skip("the real one is installed, and the doctor tries that")
    library = torch.library.Library("flash_attn", "FRAGMENT")
    library.define(
        "_flash_attn_forward(Tensor q, Tensor k, Tensor v, float dropout_p, float softmax_scale, bool causal, "
        "SymInt window_size_left, SymInt window_size_right, float softcap, Tensor? alibi_slopes, bool return_softmax) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    )
    library.impl("_flash_attn_forward", forward, "CompositeExplicitAutograd")
    run(Toy(lambda: Layer(kernel=by_tokens(kernel)), count=2), SPLITS["both"](), events)
    assert was_entered_for_each_part() and not events.named("gathered")


def test_a_diffusers_backend_is_entered_for_each_part(monkeypatch, events):
    from diffusers.models import attention_dispatch

    def sage(query, key, value, attn_mask=None):
        return foreign(query, key, value, attn_mask, tensor_layout="NHD")

    name, registry = attention_dispatch.AttentionBackendName.SAGE, attention_dispatch._AttentionBackendRegistry
    monkeypatch.setitem(registry._backends, name, sage)
    monkeypatch.setitem(registry._supported_arg_names, name, {"query", "key", "value", "attn_mask"})
    model, given = models.flux(tokens=53)
    for processor in model.attn_processors.values():
        processor._attention_backend = name
    expected = reference(model, **to(A, given))
    hp.install(model, SPLITS["cards"](), on_event=events)
    assert_same(model(**to(A, given)), expected, exact=False)
    assert was_entered_for_each_part() and not events.named("gathered")
    assert {processor._attention_backend for processor in model.attn_processors.values()} == {name}


def address_of(tensor):
    """An extension takes it where no mode sees that."""
    with torch._C.DisableTorchFunction():
        return tensor.data_ptr()


def compiled(x, weight, bias):
    assert address_of(x)
    SEEN.append((str(x.device), x.shape[1]))
    return functional.linear(x, weight, bias)


@pytest.mark.parametrize("split", ["cards", "both"])
def test_a_quantized_weight_that_calls_a_compiled_kernel_runs_on_each_part(split, monkeypatch, events):
    from comfy_kitchen.tensor import convrot_w4a4

    def kernel(x, qweight, scales, bias=None, **_):
        return compiled(x, qweight.repeat(1, 2) * scales.view(-1, 1) / 50, bias)

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, layers.WIDTH), layers.build("kitchen w4a4"))

    monkeypatch.setattr(convrot_w4a4, "convrot_w4a4_linear", kernel)
    model, x = build(), torch.randn(1, 60, 8).to(A)
    hp.install(model, SPLITS[split](), on_event=events)
    assert_same([model(x), model(x)], [build().to(A)(x)] * 2, exact=False, tolerance=1e-4)
    assert was_entered_for_each_part() and not events.named("gathered")


@pytest.mark.virtual
def test_any_other_compiled_kernel_raises_once_under_auto():
    vgpu.configure(*[vgpu.Card(flops=1e7)] * 2)
    model, given = Toy(lambda: Layer(lambda _, x: 0 * address_of(x))), inputs()
    expected = reference(model, *given)
    hp.install(model, hp.Auto({A: "*", B: "*"}))
    with pytest.raises(RuntimeError, match="split_attention"):
        model(*given), model(*given)
    assert_same([model(*given), model(*given)], [expected] * 2)


def rotary(x):
    return torch.arange(x.shape[2] * 16.0, device=x.device).sin().view(1, 1, -1, 4, 2, 2)


KITCHEN = {
    "apply_rope": lambda ops, q, k: ops.apply_rope(q, k, rotary(q)),
    "apply_rope1": lambda ops, q, k: (ops.apply_rope1(q, rotary(q)), k),
    "apply_rope_split_half": lambda ops, q, k: ops.apply_rope_split_half(q, k, rotary(q)),
    "in place": lambda ops, q, k: ops.apply_rope_(*(pair := (q * 2, k * 2)), rotary(q)) or pair,
    "adaln": lambda ops, q, k: (ops.adaln(q, k, k, 1e-6), k),
}


@each_split
@pytest.mark.parametrize("case", KITCHEN)
def test_comfy_kitchens_fused_operators_run_on_each_part(case, split, events):
    pytest.importorskip("comfy_kitchen")

    def kernel(q, k, v):
        return attention(*KITCHEN[case](torch.ops.comfy_kitchen, q, k), v)

    run(Toy(lambda: Layer(kernel=kernel), count=2), SPLITS[split](), events)
    assert not [event for event in events.named("gathered") if "comfy_kitchen" in event["operation"]]


# Writes that torch's dispatcher does not see


def through_its_address(tensor):
    torch.accelerator.synchronize(tensor.device)
    values = (ctypes.c_float * 8).from_address(tensor.data_ptr())
    values[:] = [value + 1 for value in values]


def on_another_thread(tensor):
    def write():
        tensor.view(-1)[:8] += 1

    thread = threading.Thread(target=write)
    thread.start(), thread.join()


class Edited(Layer):
    """``edit`` writes to a table that each card has a copy of, or to the tokens."""

    def __init__(self, edit, target):
        super().__init__()
        self.edit, self.target = edit, target

    def forward(self, x, table):
        x = super().forward(x, table) * table
        self.edit(x if self.target == "tokens" else table)
        return x * table


@pytest.mark.virtual  # where a card's memory can be addressed
@pytest.mark.parametrize("target", ["tokens", "table"])
@pytest.mark.parametrize("edit", [through_its_address, on_another_thread])
@each_split
def test_an_unseen_write_is_seen_by_every_part_or_raises(edit, target, split, events):
    model = Toy(lambda: Edited(edit, target), count=2)
    if (edit, target) == (on_another_thread, "table") and split != "cards":
        with pytest.raises(hp.HookParallelError, match="later slices"):
            run(model, SPLITS[split](), events)
    else:
        run(model, SPLITS[split](), events)


@pytest.mark.parametrize("inference", [False, True])
def test_a_weight_that_is_edited_between_calls_is_edited_on_every_card(inference):
    model, given = Toy(Layer, count=2), inputs()
    plain = copy.deepcopy(model).to(A)
    hp.install(model, SPLITS["cards"]())
    model(*given)
    with torch.inference_mode(inference):
        for each in (model, plain):
            each.blocks[1].out.weight.data[3, 5] += 9
    assert_same(model(*given), plain(*given), exact=False)


def test_a_backward_through_a_split_raises():
    model, (x, table) = Toy(Layer, count=2), inputs()
    hp.install(model, SPLITS["slices"]())
    with torch.enable_grad(), pytest.raises(hp.HookParallelError, match="to train"):
        functional.mse_loss(model(x, table), x).backward()
