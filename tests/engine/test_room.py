"""Weights give way to activations, so that a call that can run does, the first one included."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import hookparallel as hp
from hookparallel.utils import torch_compat
from tests.support import models
from tests.support.layers import LAYERS, WIDTH
from tests.support.models import Block, Toy, sample
from tests.support.rig import A, B, allocated, assert_same, places, reference, snapshot, to, vgpu, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]
ONE_CARD, TWO_CARDS = hp.Auto({A: "*", "cpu": "*"}), hp.Auto({A: "*", B: "*", "cpu": "*"})


def make_hungry(module, nbytes):
    """For each row, it then takes so much room."""
    module.register_forward_hook(lambda _, args, y: y + y.new_zeros(len(y) * int(nbytes) // 4)[0])


REQUESTS = {
    "auto": (1, ONE_CARD),
    "offload": (1, hp.Offload(A, {A: "*", "cpu": "*"})),
    "pipeline": (2, hp.Pipeline({A: 1, B: 1}, budgets={"cpu": "*"})),
    "auto on two": (2, TWO_CARDS),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("size", [0.8, 1.3])
@pytest.mark.parametrize("where", ["", "blocks.0.up", "blocks.13.up", "blocks.23"])
@pytest.mark.parametrize("name", REQUESTS)
def test_neither_the_first_call_nor_a_larger_one_runs_out_of_memory(name, where, size, inference, cards, events):
    (count, request), model, inputs = REQUESTS[name], Toy(count=24), [sample(1), sample(2)]
    memory = size * weight_bytes(model) / count
    make_hungry(model.get_submodule(where), 0.3 * memory)
    expected, before = [reference(model, x) for x in inputs], snapshot(model)
    # On a fast link, so small a model would stream sooner than cross to a second card.
    cards(*[memory] * count, **({"link": 1e8} if name == "auto on two" else {}))
    hp.install(model, request, on_event=events)
    with torch.inference_mode(inference), torch.no_grad(), vgpu.measure() as reading:
        for x, y in zip(inputs, expected):
            for _ in range(3):
                events[:] = [event for event in events if event["level"] != "info"]
                assert_same(model(x), y, exact=name != "auto on two")
            assert not events and not reading.races and not torch_compat.dispatch_modes()
    held = hp.installation_of(model).report()["devices"]
    assert held[A]["weight_bytes"] + held[A]["buffer_bytes"] > 0.15 * memory and (B in held) == (count == 2)
    hp.uninstall(model)
    assert snapshot(model) == before


def test_a_few_bytes_do_not_move_a_model_between_like_cards(cards):
    model = Toy(count=24)
    memory = 0.6 * weight_bytes(model)
    cards(memory, memory + 256)
    installation = hp.install(model, TWO_CARDS)
    for rows in (1, 1, 2, 2):
        model(sample(rows))
        assert installation.placement.devices == [A, "cpu"]


@pytest.mark.parametrize("layer", LAYERS)
def test_quantized_weights_give_way_with_their_scales(layer, cards, events):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(LAYERS[layer](), nn.Tanh()) for _ in range(16)))
        return model.eval()

    x, floor = torch.randn(1, WIDTH).to(A), allocated(collect=True)[0]
    plain = build()
    hp.install(plain, A)
    memory = 2 * (allocated(collect=True)[0] - floor)
    expected, model = plain(x), build()
    del plain
    make_hungry(model[8], 0.65 * memory)
    cards(memory)
    hp.install(model, ONE_CARD, on_event=events)
    for _ in range(2):
        assert_same(model(x), expected)
    assert events.named("weights_gave_way") and not events.warnings


def test_a_parent_can_use_the_weights_that_gave_way(cards):
    def body(m, x):
        x = x + x.new_zeros(int(0.7 * memory) // 4)[0]
        return sum(block.norm.weight * block(x) + m.blocks[-1].norm.bias for block in m.blocks)

    model, x = Toy(count=12, body=body), sample(1)
    memory = 1.3 * weight_bytes(model)
    expected = reference(model, x)
    cards(memory)
    hp.install(model, ONE_CARD)
    assert_same(model(x), expected)


def test_a_budget_in_bytes_stays_fixed_and_a_call_that_cannot_run_costs_only_itself(cards):
    model, x = Toy(count=12), sample(1)
    memory = 1.3 * weight_bytes(model)
    make_hungry(model.blocks[3], 0.6 * memory)
    expected = reference(model, x)
    cards(memory)
    hp.install(model, hp.Offload(A, {A: weight_bytes(model), "cpu": "*"}))
    with pytest.raises(torch.OutOfMemoryError):
        model(x)
    assert places(model) == {A}
    for request in (hp.Offload(A, {A: "*", "cpu": "*"}), ONE_CARD):
        hp.install(model, request)
        with pytest.raises(torch.OutOfMemoryError):
            model(sample(2))
        assert_same(model(x), expected)


def test_an_interrupt_after_weights_gave_way_costs_one_call(cards):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = Toy(count=12), sample(1)
    make_hungry(model.blocks[3], 0.7 * weight_bytes(model))
    expected, before = reference(model, x), snapshot(model)
    cards(1.3 * weight_bytes(model))
    for afterwards in (lambda: assert_same(model(x), expected), lambda: None):
        hp.install(model, ONE_CARD)
        with model.blocks[5].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(x)
        with FlopCounterMode(display=False) as counter:
            afterwards()
            x @ x.mT
        hp.uninstall(model)
        assert counter.get_total_flops() and not torch_compat.dispatch_modes() and snapshot(model) == before


@pytest.mark.parametrize("request_of_other", [ONE_CARD, hp.Offload(A, {A: "*", "cpu": "*"}), TWO_CARDS])
def test_an_idle_model_gives_way_to_another_and_then_leaves_the_room(request_of_other, cards, events):
    idle, decoder, x = Toy(count=12), Toy(count=1), sample(2)
    memory = 2.2 * weight_bytes(idle)
    make_hungry(decoder.blocks[0], 0.35 * memory)
    expected = reference(decoder, reference(idle, x))
    cards(memory, memory, flops=1e6)
    hp.install(decoder, A)
    hp.install(idle, request_of_other, on_event=events)
    for job in range(4):
        assert bool(events.named("weights_gave_way")) == (job == 1)
        events.clear()
        assert_same(decoder(idle(x)), expected, exact=False)
        assert not events.warnings


def test_auto_measures_a_new_size_unsplit_and_then_splits(cards, events):
    model, inputs = models.flux(batch=2)
    inputs = to(A, inputs)
    expected = reference(model, **inputs)
    cards(*[3 * weight_bytes(model)] * 2, flops=1e6)
    installation = hp.install(model, hp.Auto({A: "*", B: "*", "cpu": "*"}, batch=2), on_event=events)
    for dealt in (False, True, True):
        assert_same(model(**inputs), expected, exact=False)
        assert bool(installation.report()["devices"][B]["block_calls"]) == dealt
    assert not events.warnings


def test_a_function_that_is_compiled_inside_a_block_is_still_compiled(cards):
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)

    class Calling(Block):
        def forward(self, x):
            return super().forward(double(x))

    model = Toy(Calling)
    cards(2 * weight_bytes(model))
    hp.install(model, ONE_CARD)
    model(sample(1))
    assert graphs


@pytest.mark.parametrize("in_a_job", [False, True])
def test_a_kv_cache_can_grow_into_the_room_of_the_weights(in_a_job, cards, events):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).eval()
    options = {"inputs": torch.arange(4)[None].to(A), "max_new_tokens": 90, "min_new_tokens": 90, "do_sample": False}
    expected = copy.deepcopy(model).to(A).generate(**options)
    cards(1.25 * weight_bytes(model))  # and the cache grows to 0.55 of the weights
    hp.install({"model": model} if in_a_job else model, ONE_CARD, on_event=events)
    assert_same(model.generate(**options), expected)
    assert len(events.named("replanned")) < 10 and not events.warnings


def test_a_call_in_inference_mode_after_an_interrupted_one_leaves_torch_working(cards):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = Toy(count=24), sample()
    expected = reference(model, x)
    cards(1.3 * weight_bytes(model))
    hp.install(model, ONE_CARD)
    with model.blocks[3].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(x)
    assert torch_compat.dispatch_modes()
    with torch.inference_mode():
        result = model(x)
    assert_same(result + 0, expected)
    hp.uninstall(model)
    assert not torch_compat.dispatch_modes()
