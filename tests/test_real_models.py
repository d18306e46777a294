import copy

import pytest
import torch

import hookparallel as hp
from tests.support import models
from tests.support.models import EXACT_MODES, place
from tests.support.rig import A, B, assert_same, places, reference, snapshot, to, vgpu

REAL = "distilbert/distilgpt2"


@pytest.mark.parametrize("mode", EXACT_MODES)
@pytest.mark.parametrize("family", [models.flux, models.wan, models.unet, models.llama])
def test_same_bits_as_on_one_device(family, mode, tmp_path, events):
    model, inputs = family(2)
    inputs = to(A, inputs)
    expected, before = reference(model, **inputs)[0], snapshot(model)
    with place(mode, model, tmp_path, on_event=events) as installation:
        for context in (torch.no_grad, torch.inference_mode, torch.no_grad):
            with context():
                assert_same(model(**inputs)[0], expected)
        assert installation.report()["devices"][{"pipeline": B, "donor": B, "disk": "disk"}.get(mode, "cpu")][
            "weight_bytes"
        ]
    assert snapshot(model) == before
    assert not events.warnings
    assert not events.named("weights_changed")


@pytest.mark.parametrize("mode", EXACT_MODES)
def test_generation_with_a_kv_cache(mode, tmp_path):
    model, inputs = models.llama(2)
    options = {
        **to(A, inputs),
        "max_new_tokens": 6,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    expected = copy.deepcopy(model).to(A).generate(**options)
    place(mode, model, tmp_path)
    assert_same(model.generate(**options).logits, expected.logits)


@pytest.mark.virtual
def test_a_kv_cache_stays_with_its_blocks():
    model, _ = models.llama()
    hp.install(model, hp.Pipeline({A: 1, B: 1}))
    with torch.no_grad():
        cache = model(torch.randint(64, (1, 200)).to(A)).past_key_values
        with vgpu.measure() as reading:
            model(torch.tensor([[1]]).to(A), past_key_values=cache)
    assert [{str(layer.keys.device)} for layer in cache.layers] == [places(layer) for layer in model.model.layers]
    assert sum(reading.bytes.values()) < cache.layers[0].keys.nbytes


@pytest.fixture(scope="module")
def downloaded():
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    folder = snapshot_download(
        REAL, allow_patterns=["*.json", "model.safetensors", "merges.txt"], ignore_patterns="*/*"
    )
    return folder, AutoTokenizer.from_pretrained(folder)("The capital of France is", return_tensors="pt")


@pytest.mark.parametrize(
    ("device", "placement", "holder"),
    [
        pytest.param(A, hp.Pipeline({A: 1, B: 1} if A != B else {A: 1}), B, marks=pytest.mark.cards(2)),
        (A, hp.Offload(A, {A: "250MB", B: "*"}), B),
        ("cpu", hp.Offload("cpu", {"cpu": "250MB", "disk": "*"}), "disk"),
    ],
)
def test_a_real_checkpoint_generates_the_same_tokens(downloaded, device, placement, holder):
    from transformers import AutoModelForCausalLM

    from examples.generate import empty_model

    folder, prompt = downloaded
    options = {**to(device, dict(prompt)), "max_new_tokens": 4, "do_sample": False}
    expected = AutoModelForCausalLM.from_pretrained(folder).to(device).generate(**options)
    model = empty_model(folder)
    with hp.install(model, placement, weights=folder, strict=True) as installation:
        assert model.generate(**options).tolist() == expected.tolist()
        held = installation.report()["devices"]
    assert held[holder]["weight_bytes"] > 70e6
    assert device != "cpu" or held["cpu"]["weight_bytes"] + held["cpu"]["buffer_bytes"] <= 250e6
    assert model.lm_head.weight is model.transformer.wte.weight


def test_a_preallocated_cache_follows_its_blocks():
    from transformers import StaticCache

    model, inputs = models.llama(2)
    config, inputs = model.config, to(A, inputs)

    def cache():
        made = StaticCache(config, max_cache_len=32)
        made.early_initialization(2, config.num_key_value_heads, config.head_dim, torch.float32, torch.device(A))
        return made

    expected = reference(model, inputs["input_ids"], past_key_values=cache()).logits
    place("pipeline", model)
    with torch.no_grad():
        assert_same(model(inputs["input_ids"], past_key_values=cache()).logits, expected)
