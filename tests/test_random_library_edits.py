"""The libraries' own ways of editing weights, in random order, under Auto on two small cards, against a plain copy."""

import random

import peft
import pytest
import torch
from diffusers.training_utils import EMAModel

import hookparallel as hp
from tests.support import pipelines
from tests.support.pipelines import built, run
from tests.support.rig import A, B, assert_same, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.timeout(0), pytest.mark.usefixtures("no_gradients")]


def lora_for(pipe, seed):
    generator, state = torch.Generator().manual_seed(seed), {}
    for path, layer in pipe.transformer.named_modules():
        if path.endswith(("attn.to_q", "attn.to_v")):
            for name, shape in (("lora_A", (2, layer.in_features)), ("lora_B", (layer.out_features, 2))):
                state[f"transformer.{path}.{name}.weight"] = torch.randn(shape, generator=generator) / 3
    return state


def swap_a_lora(pipe, seed):
    is_loaded = bool(getattr(pipe.transformer, "peft_config", None))
    pipe.load_lora_weights(lora_for(pipe, seed), adapter_name="style", hotswap=is_loaded)


def fuse_a_lora_with_no_call_between(pipe, seed):
    swap_a_lora(pipe, seed)
    pipe.fuse_lora()
    pipe.unload_lora_weights()


def merge_and_unload(pipe, seed):
    pipe.unload_lora_weights()
    tuner = peft.LoraModel(pipe.transformer, peft.LoraConfig(r=2, target_modules=["to_k"]), "merged")
    generator = torch.Generator().manual_seed(seed)
    for path, weight in tuner.named_parameters():
        if "lora_" in path:
            weight.data.copy_(torch.randn(weight.shape, generator=generator) / 3)
    tuner.merge_and_unload()


def copy_an_average(pipe, seed):
    weights = list(pipe.transformer.parameters())
    EMAModel([weight.detach().cpu() * 0.97 for weight in weights]).copy_to(weights)


def write_one_value(pipe, seed):
    pipe.transformer.x_embedder.weight.data[seed % 8, 3] += 1
    pipe.text_encoder_2.shared.weight.data[2, seed % 8] += 1


EDITS = [swap_a_lora, swap_a_lora, fuse_a_lora_with_no_call_between, merge_and_unload, copy_an_average, write_one_value]


def test_every_edit_reaches_both_cards(cards, pytestconfig):
    for seed in range(max(1, pytestconfig.getoption("--cases") // 100)):
        rng, (pipe, plain) = random.Random(seed), (built(pipelines.flux, double=2, single=2) for _ in range(2))
        steps = [(edit, rng.getrandbits(16)) for edit in rng.sample(EDITS, len(EDITS))]
        steps += [(swap_a_lora, 1), (swap_a_lora, 2)]
        cards(1e9, 1e9)
        expected = [run(plain.to(A))]
        for edit, number in steps:
            edit(plain, number)
            expected.append(run(plain))
        cards(*[1.3 * weight_bytes(pipe.transformer)] * 2, flops=1e7)
        hp.install(pipe, hp.Auto({A: "*", B: "*", "cpu": "*"}))
        run(pipe, steps=6)
        for (edit, number), before, after in zip(steps, expected, expected[1:]):
            edit(pipe, number)
            assert not torch.allclose(before, after, atol=1e-3), edit
            assert_same(run(pipe), after, exact=False, tolerance=2e-4)
            assert hp.installation_of(pipe.transformer).report()["devices"][B]["share"], (seed, edit)
        hp.uninstall(pipe)
