"""A split must give what a plain copy gives, whatever has happened to the model or to the call since the last."""

import contextvars
import enum
import functools
import random
import threading

import numpy
import pytest
import torch
from torch import nn

import hookparallel as hp
from tests.support import models
from tests.support.models import WIDTH, Block, Toy, sample
from tests.support.pairs import Pair
from tests.support.rig import A, B, assert_same, to, weight_bytes

pytestmark = pytest.mark.usefixtures("no_gradients")
SPLITS = ["batch", "streamed batch", "micro-batches"]


def llama(**config):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=6, use_cache=False, **config)).eval()


def tokens(*shape):
    return torch.randint(64, shape).to(A)


@pytest.mark.parametrize("mode", [*SPLITS, hp.Replicate({A: 1, B: 1}, per_row="input_ids")])
def test_what_an_unsplit_call_changes_reaches_the_replica(mode):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
    pair = Pair(llama(max_position_embeddings=16, rope_parameters=rope, initializer_range=0.3), mode)
    shapes = [(1, 64), (4, 24), (4, 8), (4, 40), (1, 100), (4, 40)]
    assert [pair.is_split_and_right(tokens(*shape), tolerance=1e-3) for shape in shapes] == [r > 1 for r, _ in shapes]


class Scaled(Block):
    gain = 1.0

    def forward(self, x):
        return super().forward(x) * self.gain


@pytest.mark.parametrize("per_row", [None, "x"])
def test_a_deleted_attribute_is_gone_from_the_replica(per_row):
    pair = Pair(Toy(Scaled), hp.Replicate({A: 1, B: 1}, per_row=per_row))
    for edit in (lambda m: setattr(m.blocks[1], "gain", 3.0), lambda m: delattr(m.blocks[1], "gain")):
        pair.each(edit)
        assert pair.is_split_and_right(sample(4))


@pytest.mark.parametrize("per_row", [None, "x"])
@pytest.mark.parametrize("after_install", [False, True])
def test_what_a_root_pre_hook_sets_from_the_whole_batch_reaches_the_replica(after_install, per_row, events):
    def add_hook(model):
        model.register_forward_pre_hook(lambda _, args: setattr(model.blocks[1], "gain", args[0].std(0)))

    request = hp.Replicate({A: 1, B: 1}, per_row=per_row)
    pair = Pair(Toy(Scaled), request, (lambda model: None) if after_install else add_hook, on_event=events, strict=True)
    if after_install:
        pair.each(add_hook)
    is_deferred = after_install and per_row is not None
    assert [pair.is_split_and_right(sample(4)) for _ in range(3)] == [not is_deferred, True, True]
    assert bool(events.named("split_deferred")) == is_deferred


@pytest.mark.parametrize("per_row", [None, "x"])
def test_the_callers_context_variables_reach_the_replica(per_row):
    gain = contextvars.ContextVar("gain", default=1.0)
    pair = Pair(Toy(body=lambda m, x: m.blocks[0](x) * gain.get()), hp.Replicate({A: 1, B: 1}, per_row=per_row))

    def call(value):
        gain.set(value)
        return pair.is_split_and_right(sample(4))

    assert all(contextvars.copy_context().run(call, value) for value in (1.0, 2.0, 3.0))


class Counter:
    __slots__ = ("count",)


@pytest.mark.parametrize("mode", [*SPLITS, "replicas"])
def test_state_of_any_kind_advances_once_a_call(mode):
    def body(m, x):
        m.deep["a"][0]["b"][0]["c"][0]["count"] += 1
        m.slotted.count += 1
        m.array[0] += 1
        m.members.add(len(m.members))
        m.calls.data.add_(1)
        m.later = getattr(m, "later", x.new_zeros(())) + 1
        counts = m.deep["a"][0]["b"][0]["c"][0]["count"], m.slotted.count, float(m.array[0]), len(m.members)
        return m.blocks[5](m.blocks[0](x)) + sum(counts) + m.calls + m.later

    model = Toy(body=body)
    model.deep, model.slotted = {"a": [{"b": [{"c": [{"count": 0}]}]}]}, Counter()
    model.slotted.count, model.array, model.members = 0, numpy.zeros(1), set()
    model.register_buffer("calls", torch.zeros(()))
    pair = Pair(model, mode)
    assert [pair.is_split_and_right(sample(rows)) for rows in (4, 1, 4, 4, 1, 4)] == [True, False, True] * 2


def test_a_weight_edited_through_data_in_an_unsplit_call_reaches_the_replica():
    def body(m, x):
        if len(x) == 1:
            m.blocks[0].up.weight.data.mul_(2)
        return m.blocks[0](x)

    pair = Pair(Toy(body=body))
    assert [pair.is_split_and_right(sample(rows)) for rows in (4, 1, 4)] == [True, False, True]


def test_a_count_of_rows_is_the_whole_batchs():
    def body(m, x):
        m.seen += len(x)
        return m.blocks[0](x)

    pair = Pair(Toy(body=body), prepare=lambda m: setattr(m, "seen", 0))
    assert pair.is_split_and_right(sample(4)) and pair.model.seen == 4


def test_a_loss_is_the_whole_batchs(events):
    pair, same = Pair(llama(initializer_range=0.3).bfloat16(), on_event=events), tokens(1, 9).repeat(4, 1)
    for given in (same, tokens(4, 9), tokens(4, 9)):
        assert_same(pair.model(given, labels=given).loss, pair.plain(given, labels=given).loss, exact=False)
    assert not events.warnings


@pytest.mark.parametrize("first", [False, True], ids=["none kept", "all kept"])
@pytest.mark.parametrize(
    "result", [lambda y, keep: y[keep], lambda y, keep: (y, keep.sum()), lambda y, k: (y, int(k.sum()))]
)
def test_a_result_whose_rows_depend_on_values_is_whole(result, first, events):
    def body(m, x, keep):
        m.calls += 1
        return result(m.blocks[0](x) + m.calls, keep)

    pair = Pair(Toy(body=body, count=1), prepare=lambda m: setattr(m, "calls", 2), on_event=events)
    for keep in ([first] * 4, [True, False, False, True], [False, False, True, True]):
        assert pair.is_split_and_right(sample(4), torch.tensor(keep).to(A))
    assert not events.warnings


def keeps_a_mean(m, x):
    m.mean = x.mean()


def edits_a_buffer(m, x):
    m.mean.add_(x.mean())


def draws(m, x):
    torch.rand(1, device=x.device)


@pytest.mark.parametrize("effect", [keeps_a_mean, edits_a_buffer, draws])
def test_an_effect_that_starts_in_a_later_call_is_the_whole_batchs(effect, events):
    def body(m, x, time):
        if time < 0.5:
            effect(m, x)
        return m.blocks[0](x) + m.mean

    model = Toy(body=body, count=1)
    model.register_buffer("mean", torch.zeros(()))
    pair = Pair(model, on_event=events)
    assert all(pair.is_split_and_right(sample(4), time) for time in (0.9, 0.7, 0.3, 0.2)) and not events.warnings


class Mode(enum.Enum):
    ALONE, MIXED = range(2)


def mixing(on):
    return lambda x: x - x.mean(0) if on else x


SETTINGS = {
    "string in a dict": ({"how": ["alone"]}, {"how": ["mixed"]}, lambda given: mixing(given["how"] == ["mixed"])),
    "enum": (Mode.ALONE, Mode.MIXED, lambda given: mixing(given is Mode.MIXED)),
    "function": (lambda x: x, lambda x: x.flip(0), lambda given: given),
    "closure": (mixing(False), mixing(True), lambda given: given),
    "builtin": (torch.relu, torch.flipud, lambda given: given),
    "partial": (functools.partial(torch.softmax, dim=1), functools.partial(torch.softmax, dim=0), lambda given: given),
    "module": (nn.Softmax(1), nn.Softmax(0), lambda given: given),
    "numpy flag": (numpy.False_, numpy.True_, mixing),
}


@pytest.mark.parametrize("as_attribute", [False, True])
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_may_start_to_mix_rows(setting, as_attribute):
    harmless, harmful, function_of = SETTINGS[setting]
    pair = Pair(Toy(body=lambda m, x, given: m.blocks[0](function_of(m.given if as_attribute else given)(x))))
    for given in (harmless, harmful, harmless):
        if as_attribute:
            pair.each(lambda model, given=given: setattr(model, "given", given))
        assert pair.is_split_and_right(sample(4), None if as_attribute else given)


def test_a_hook_may_start_to_mix_rows():
    pair, flags = Pair(Toy()), {"mix": False}
    pair.each(lambda m: m.blocks[1].register_forward_hook(lambda *h: mixing(flags["mix"])(h[2])))
    for flags["mix"] in (False, True):
        assert pair.is_split_and_right(sample(4))


def test_a_value_in_a_thread_local_is_not_lost_on_replicas():
    pair = Pair(Toy(body=lambda m, x: m.blocks[0](x) * m.local.gain), "replicas")
    pair.each(lambda model: setattr(model, "local", threading.local()))
    pair.each(lambda model: setattr(model.local, "gain", 3.0))
    assert pair.is_split_and_right(sample(4))


def rwkv():
    from transformers import RwkvConfig, RwkvForCausalLM

    model = RwkvForCausalLM(
        RwkvConfig(vocab_size=64, hidden_size=32, num_hidden_layers=6, rescale_every=2, use_cache=False)
    ).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


@pytest.mark.parametrize("mode", SPLITS)
def test_a_model_that_rescales_its_weights_does_so_once(mode, events):
    pair = Pair(rwkv(), mode, on_event=events)
    assert [pair.is_split_and_right(tokens(4, 5), tolerance=1e-3) for _ in range(3)] == [True] * 3
    hp.uninstall(pair.model)
    assert_same(pair.model.state_dict(), pair.plain.cpu().state_dict())


def test_an_edit_of_shared_weights_in_a_declared_split_is_an_error_that_damages_nothing():
    model = rwkv()
    budgets = dict.fromkeys([A, B], weight_bytes(model) * 2 // 3)
    pair = Pair(model, hp.Replicate({A: 1, B: 1}, budgets=budgets, per_row="input_ids"))
    with pytest.raises(hp.HookParallelError, match="stream from one copy"):
        model(tokens(4, 5))
    assert pair.is_split_and_right(tokens(4, 5), tolerance=1e-3)


NOISES = {
    "a generator": lambda x, generator: torch.randn(x.shape, generator=generator).to(x.device),
    "one row from a generator": lambda x, generator: torch.randn(WIDTH, generator=generator).to(x.device),
    "the card's": lambda x, generator: torch.randn_like(x),
    "one row of the CPU's": lambda x, generator: torch.randn(WIDTH).to(x.device),
    "Python's": lambda x, generator: random.random(),
    "numpy's": lambda x, generator: numpy.random.rand(),
}


@pytest.mark.parametrize("noise", NOISES)
def test_random_numbers_are_drawn_as_they_are_unsplit(noise):
    def run(model):
        torch.manual_seed(1), random.seed(1), numpy.random.seed(1)
        generator = torch.Generator().manual_seed(1)
        return [model(x, generator) for _ in range(2)], generator.get_state(), torch.rand(2, device=B)

    pair, x = Pair(Toy(body=lambda m, x, generator: m.blocks[0](x) + NOISES[noise](x, generator))), sample(4)
    assert_same(run(pair.model), run(pair.plain), exact=False)


@pytest.mark.parametrize("per_row", [None, ["x", "generators"]])
def test_a_generator_for_each_row_is_used_once(per_row):
    def body(m, x, generators):
        return m.blocks[0](x) + torch.stack([torch.randn(WIDTH, generator=each) for each in generators]).to(x.device)

    pair, x = Pair(Toy(body=body), hp.Replicate({A: 1, B: 1}, per_row=per_row)), sample(4)
    results = [m(x, [torch.Generator().manual_seed(row) for row in range(4)]) for m in (pair.model, pair.plain)]
    assert_same(*results, exact=False)


def test_hidden_states_are_split_and_no_hooks_pile_up():
    def count_hooks(layer, args):
        counts.add(len(layer._forward_hooks))

    pair, counts = Pair(llama(), strict=True), set()
    pair.model.model.layers[0].register_forward_pre_hook(count_hooks)
    for shape in [(4, 5), (3, 7), (4, 5), (2, 3)]:
        assert pair.is_split_and_right(tokens(*shape), output_hidden_states=True)
    assert len(counts) == 1


def test_a_hook_added_later_sees_the_same_tokens_on_each_card():
    model, given = models.flux()
    pair = Pair(model, hp.SequenceParallel({A: 1, B: 1}))
    pair.each(lambda m: m.transformer_blocks[1].attn.to_k.register_forward_hook(lambda *hooked: hooked[2] * 2))
    assert pair.is_split_and_right(**to(A, given))
