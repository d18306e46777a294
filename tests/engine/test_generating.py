"""Auto plans a language model for its tokens, with its KV cache beside its layers."""

import copy

import pytest
import torch
import transformers

import hookparallel as hp
from hookparallel.memory.store import WeightStore
from tests.support.rig import A, B, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]
BOTH = {A: "*", B: "*", "cpu": "*"}


def llama(layers=12, width=128):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": width, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, eos_token_id=None, pad_token_id=0)
    return transformers.LlamaForCausalLM(config).eval()


def generate(model, prompt, new, **options):
    ids = (torch.arange(prompt) % 7 + 1)[None].to(model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options).tolist()


def streamed(model):
    return hp.installation_of(model).report()["moved_last_call"].get(f"cpu>{A}", 0)


def test_two_cards_that_hold_it_stream_nothing_and_weights_come_back_after_a_long_prompt(cards, events):
    model = llama(width=1024)
    size, twin = weight_bytes(model), copy.deepcopy(model).to(A)
    expected = [generate(twin, 8, 16), generate(twin, 150, 2)]
    cards(size * 3 // 4, size // 2, link=1e8)
    installation = hp.install(model, hp.Auto(BOTH), on_event=events)
    assert generate(model, 8, 16) == expected[0]
    assert installation.placement.mode == "pipeline"
    assert generate(model, 150, 2) == expected[1]
    assert "offload" in installation.placement.mode
    assert generate(model, 8, 16) == expected[0]
    assert installation.placement.mode == "pipeline" and streamed(model) < 1000
    events.clear()
    assert generate(model, 8, 16) == expected[0]
    assert not events.named("replanned")


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 16}])
def test_a_cache_that_fits_only_two_cards_together_is_shared_out(options, cards):
    model, tokens = llama(layers=48, width=32), 128
    expected = generate(copy.deepcopy(model).to(A), tokens, 4, **options)
    cache = 48 * 2 * 64 * 4 * tokens
    cards(cache, cache)
    hp.install(model, hp.Auto(BOTH))
    assert generate(model, tokens, 4, **options) == expected


def test_a_cache_that_grows_gets_its_room_beforehand(cards, events):
    model = llama(layers=8)
    expected = generate(copy.deepcopy(model).to(A), 4, 120)
    cards(weight_bytes(model) * 5 // 4)
    hp.install(model, hp.Auto({A: "*", "cpu": "*"}), on_event=events)
    assert generate(model, 4, 120) == expected
    assert 0 < len(events.named("replanned")) < 6 and not events.named("weights_gave_way")


@pytest.mark.parametrize("method", ["assistant_model", "prompt_lookup_num_tokens"])
@pytest.mark.parametrize("sizes", [(0.75, 0.5), (0.5, 0.75), (0.4, 2)])
def test_the_models_device_never_changes_while_it_generates(method, sizes, cards):
    model = llama(width=1024)
    options = {method: llama(layers=1).to(A) if method == "assistant_model" else 3}
    expected = generate(copy.deepcopy(model).to(A), 20, 12, **options)
    cards(*(int(part * weight_bytes(model)) for part in sizes), link=1e8)
    hp.install(model, hp.Auto(BOTH))
    devices = {model.device}
    model.register_forward_hook(lambda *_: devices.add(model.device))
    if method == "assistant_model":
        options[method].to(model.device)
    assert generate(model, 20, 12, **options) == expected
    assert len(devices) == 1


@pytest.mark.parametrize("sizes", [(0.6, 0.5), (0.5, 0.6), (0.7, 0.7)])
def test_of_like_cards_the_first_takes_the_prompt(sizes, cards):
    model = llama(width=1024)
    cards(*(int(part * weight_bytes(model)) for part in sizes), link=1e8)
    hp.install(model, hp.Auto(BOTH))
    assert str(model.device) == A


def test_a_change_of_plan_that_fails_leaves_a_working_one(cards, events, monkeypatch):
    model = llama(width=1024)
    expected = generate(copy.deepcopy(model).to(A), 8, 4)
    cards(weight_bytes(model) * 3 // 4, weight_bytes(model) // 2, link=1e8)
    installation = hp.install(model, hp.Auto(BOTH), on_event=events)
    materialize, failures = WeightStore.materialize, iter([True] * 3)  # both new plans, and then the old one

    def fails_at_the_end(*args):
        materialize(*args)
        if next(failures, False):
            assert installation.report()["mode"] != "not installed"
            raise torch.OutOfMemoryError("another program took the memory")

    monkeypatch.setattr(WeightStore, "materialize", fails_at_the_end)
    assert generate(model, 8, 4) == expected
    assert any("no longer fits" in event["reason"] for event in events.named("replanned"))
