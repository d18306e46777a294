"""What other node packs do to a placed model. Each technique is rebuilt here in a few lines.

The machine is two unlike cards, too small for the model, whose direct copies do not work. The oracle is stock ComfyUI.
"""

import contextlib
import gc
import types
from collections import Counter
from unittest import mock

import pytest
import torch

from hookparallel.comfy import nodes, place
from tests.comfy_host import families, to_scale
from tests.comfy_host.boot import boot, importable, needs_comfyui
from tests.comfy_host.to_scale import GB
from tests.support.rig import A, B, vgpu

pytestmark = [needs_comfyui, pytest.mark.virtual]
CHAIN = [{"device": A, "percentage": 60}, {"device": B, "percentage": 40}]
CHANGES = {
    "flux": {"depth": 3, "depth_single_blocks": 6},
    "wan": {"dim": 64, "ffn_dim": 192, "num_layers": 12},
    "qwen": {"num_layers": 6},
    "sdxl": {},
}
LATENTS = {"flux": (16, 12, 12), "wan": (16, 3, 8, 8), "qwen": (16, 1, 12, 12), "sdxl": (4, 8, 8)}


@pytest.fixture(autouse=True)
def as_the_server_runs_nodes(comfy):
    with torch.inference_mode():
        yield


def unload():
    gc.collect()
    boot().model_management.unload_all_models()


@contextlib.contextmanager
def two_cards(first, second):
    gc.collect()
    taken = [torch.vgpu.memory_allocated(card) for card in (A, B)]
    with to_scale.machine(first, second):
        sizes = zip(taken, (first, second), (1e7, 0.7e7))
        cards = [vgpu.Card(before + size * GB, flops, to_scale.LINK) for before, size, flops in sizes]
        vgpu.configure(*cards, broken_links=((0, 1), (1, 0)))
        try:
            yield
        finally:
            gc.collect()


def too_small_for(patcher):
    size = patcher.model_size() / GB
    return two_cards(0.75 * size + 2, 0.5 * size + 2)


def build(name, dtype=torch.float32, **changes):
    comfy = boot()
    kind, config = families.FAMILIES[name][:2]
    config = getattr(comfy.supported_models, kind)({**config, **CHANGES[name], **changes})
    config.set_inference_dtype(dtype, None)
    model = config.get_model({}, "")
    families.filled(model.diffusion_model)
    patcher = comfy.model_patcher.ModelPatcher(model, torch.device(A), torch.device("cpu"))
    to_scale.announce(patcher, 0.2)
    return patcher


def sample(patcher, name, cfg, steps=2, **extra):
    comfy, latent = boot(), torch.zeros(1, *LATENTS[name])
    noise, conds = comfy.sample.prepare_noise(latent, 0), [families.conditioning(name, s, **extra) for s in (2, 3)]
    return comfy.sample.sample(patcher, noise, steps, cfg, "euler", "simple", *conds, latent, disable_pbar=True, seed=0)


def stock(*args, **kwargs):
    result = sample(*args, **kwargs)
    unload()
    return result


def by_node(patcher, mode):
    return nodes.Place().run(mode, CHAIN, model=patcher)[0]


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def part_of_the_second_card(reading):
    return reading.flops.get(B, 0) / sum(reading.flops.values())


@pytest.mark.parametrize("mode", ["automatic", "batch split", "interleaved", "token split"])
def test_comfyuis_own_nag_node_keeps_its_effect_in_bf16(mode):
    with importable():
        from comfy_extras.nodes_nag import NAGuidance

    def guided(patcher):
        return NAGuidance.execute(patcher, 5.0, 0.5, 1.5).result[0]

    without = stock(build("flux", torch.bfloat16), "flux", 1.0)
    expected = stock(guided(build("flux", torch.bfloat16)), "flux", 1.0)
    model = build("flux", torch.bfloat16)
    with too_small_for(model):
        patcher = guided(by_node(model, mode))
        found = [sample(patcher, "flux", 1.0) for _ in range(2)][-1]
    # A right split that only rounds otherwise is a third of the effect away.
    assert distance(found, expected) < 0.45 * distance(without, expected)


CACHE = {}


def with_a_global_block_cache(patcher):
    """As WaveSpeed's first block cache: the state is in a global, and the forward is swapped in for each call."""
    network = patcher.model.diffusion_model

    def cached_forward(self, x, *args, **kwargs):
        last = CACHE.get("input")
        is_close = last is not None and last.shape == x.shape and (last.to(x) - x).abs().mean() < 1.5
        if not is_close:
            CACHE["input"], CACHE["output"] = x.clone(), type(self)._forward(self, x, *args, **kwargs)
        return CACHE["output"].to(x).clone()

    def around(apply_model, call):
        if call["timestep"][0] >= call["c"]["transformer_options"]["sample_sigmas"][0]:
            CACHE.clear()
        with mock.patch.object(network, "_forward", types.MethodType(cached_forward, network)):
            return apply_model(call["input"], call["timestep"], **call["c"])

    patcher = patcher.clone()
    patcher.set_model_unet_function_wrapper(around)
    return patcher


@pytest.mark.parametrize("mode", ["automatic", "batch split"])
def test_a_step_cache_in_a_global_gives_the_stock_image(mode):
    expected = stock(with_a_global_block_cache(build("sdxl")), "sdxl", 2.0, steps=6)
    assert distance(stock(build("sdxl"), "sdxl", 2.0, steps=6), expected) > 1e-2
    model = build("sdxl")
    with too_small_for(model):
        patcher = with_a_global_block_cache(by_node(model, mode))
        for _ in range(2):
            assert distance(sample(patcher, "sdxl", 2.0, steps=6), expected) < 1e-3


@pytest.mark.parametrize("what", ["blocks", "whole model"])
def test_automatic_runs_under_comfyuis_compile_wrapper(what):
    with importable():
        from comfy_api.torch_helpers import set_torch_compile_wrapper

    changes = {"ffn_dim": 1024, "num_layers": 4}
    expected, model = stock(build("wan", **changes), "wan", 1.0), build("wan", **changes)
    keys = [f"diffusion_model.blocks.{index}" for index in range(4)] if what == "blocks" else ["diffusion_model"]
    torch._dynamo.reset()
    with too_small_for(model):
        patcher = by_node(model, "automatic")
        set_torch_compile_wrapper(patcher, backend="eager", keys=keys)
        assert distance(sample(patcher, "wan", 1.0), expected) < 1e-3


def with_an_older_forward(patcher):
    """As TeaCache and WaveSpeed: their copy of Flux's forward_orig gives the blocks no transformer_options."""
    network = patcher.model.diffusion_model

    def forward_orig(self, *args, transformer_options, **kwargs):
        return type(self).forward_orig(self, *args, **kwargs)

    def around(apply_model, call):
        with mock.patch.object(network, "forward_orig", types.MethodType(forward_orig, network)):
            return apply_model(call["input"], call["timestep"], **call["c"])

    patcher = patcher.clone()
    patcher.set_model_unet_function_wrapper(around)
    return patcher


def with_state_on_the_model(patcher):
    """As TeaCache, which also keeps the last input in an attribute."""
    patcher, network = with_an_older_forward(patcher), patcher.model.diffusion_model

    def forward_orig(self, img, *args, transformer_options, **kwargs):
        self.previous_input = img.clone()
        return type(self).forward_orig(self, img, *args, **kwargs)

    def around(apply_model, call):
        with mock.patch.object(network, "forward_orig", types.MethodType(forward_orig, network)):
            return apply_model(call["input"], call["timestep"], **call["c"])

    patcher.set_model_unet_function_wrapper(around)
    return patcher


@pytest.mark.parametrize("mode", ["automatic", "token split"])
@pytest.mark.parametrize("patch", [with_an_older_forward, with_state_on_the_model])
def test_a_forward_that_passes_no_options_to_its_blocks_runs(patch, mode):
    expected, model = stock(patch(build("flux")), "flux", 1.0), build("flux")
    with too_small_for(model):
        patcher = patch(by_node(model, mode))
        for _ in range(2):
            assert distance(sample(patcher, "flux", 1.0), expected) < 1e-3


def with_a_prompt_in_a_closure(patcher):
    """As KJNodes' WanVideoNAG: each cross-attention's forward is replaced by one that holds a tensor on a card."""
    patcher, negative = patcher.clone(), torch.randn(1, 4, 64, generator=torch.Generator().manual_seed(0)).to(A)

    def forward(self, x, context, *args, **kwargs):
        self.negative = negative
        own, against = type(self).forward, self.negative.expand(len(x), -1, -1)
        return 2 * own(self, x, context, *args, **kwargs) - own(self, x, against, *args, **kwargs)

    for index, block in enumerate(patcher.model.diffusion_model.blocks):
        key = f"diffusion_model.blocks.{index}.cross_attn.forward"
        patcher.add_object_patch(key, types.MethodType(forward, block.cross_attn))
    return patcher


@pytest.mark.parametrize(("mode", "cfg"), [("automatic", 2.0), ("pipeline", 1.0), ("token split", 1.0)])
def test_a_patched_forward_may_hold_a_tensor(mode, cfg):
    expected, model = stock(with_a_prompt_in_a_closure(build("wan")), "wan", cfg), build("wan")
    with too_small_for(model):
        patcher = with_a_prompt_in_a_closure(by_node(model, mode))
        for _ in range(2):
            assert distance(sample(patcher, "wan", cfg), expected) < 1e-3


def passing_through(patcher):
    patcher = patcher.clone()
    patcher.set_model_patch_replace(lambda block, extra: extra["original_block"](block), "dit", "double_block", 1)
    return patcher


def test_a_block_replacement_lets_the_tokens_be_split():
    model = build("flux")
    with too_small_for(model):
        patcher = passing_through(by_node(model, "automatic"))
        for _ in range(2):
            with vgpu.measure() as reading:
                sample(patcher, "flux", 1.0)
    assert part_of_the_second_card(reading) > 0.25


def test_an_attention_replacement_without_state_lets_a_pair_be_split():

    def adapted(patcher):
        patcher, image = patcher.clone(), torch.randn(2, 4, 128, generator=torch.Generator().manual_seed(0))

        def attend(query, key, value, options):
            attention, heads = boot().ldm.modules.attention.optimized_attention, options["n_heads"]
            tokens = image[options["cond_or_uncond"]].to(query)
            return attention(query, key, value, heads) + attention(query, tokens, tokens, heads)

        patcher.set_model_attn2_replace(attend, "middle", 0, 0)
        return patcher

    expected, model = stock(adapted(build("sdxl")), "sdxl", 2.0), build("sdxl")
    with too_small_for(model):
        patcher = adapted(by_node(model, "batch split"))
        for _ in range(2):
            with vgpu.measure() as reading:
                assert distance(sample(patcher, "sdxl", 2.0), expected) < 1e-3
    assert part_of_the_second_card(reading) > 0.4


@pytest.mark.parametrize("mode", ["automatic", "token split"])
def test_qwen_image_edit_2511_uses_both_cards(mode):
    extra = {"reference_latents": [torch.randn(1, 16, 1, 8, 8)], "reference_latents_method": "index_timestep_zero"}
    expected, model = stock(build("qwen"), "qwen", 1.0, **extra), build("qwen")
    with too_small_for(model):
        patcher = by_node(model, mode)
        for _ in range(2):
            with vgpu.measure() as reading:
                assert distance(sample(patcher, "qwen", 1.0, **extra), expected) < 1e-3
    assert part_of_the_second_card(reading) > 0.25


def test_wan_22_computes_on_both_cards():
    models = [build("wan"), build("wan")]
    size = models[0].model_size() / GB
    with two_cards(size + 2.5, size + 2.5):
        for model in models:
            to_scale.announce(model, 1.5)
        models = [by_node(model, "automatic") for model in models]
        clip = nodes.PlaceClip().run("automatic", CHAIN, clip=to_scale.text_encoder(2.5))[0]
        for _ in range(2):
            to_scale.encode(clip)
            with vgpu.measure() as reading:
                for model in models:
                    sample(model, "wan", 1.0)
    assert part_of_the_second_card(reading) > 0.3


def test_wan_22_does_not_merge_its_unchanged_loras_on_the_cpu_in_every_run(comfy):
    merged, real = Counter(), comfy.lora.calculate_weight

    def counting(patches, weight, *args, **kwargs):
        merged[weight.device.type] += weight.nbytes
        return real(patches, weight, *args, **kwargs)

    models = [build("wan"), build("wan")]
    size = models[0].model_size()
    with too_small_for(models[0]), mock.patch.object(comfy.lora, "calculate_weight", counting):
        models = [families.with_lora(nodes.Place().run("automatic", CHAIN[:1], model=model)[0]) for model in models]
        for _ in range(3):
            merged.clear()
            for model in models:
                sample(model, "wan", 1.0, steps=1)
    assert merged["cpu"] < 0.1 * size


@pytest.mark.parametrize("is_split", [False, True])
def test_only_a_split_call_overrides_attention(is_split):
    """An override switches off the kernel that a checkpoint names."""
    expected, model, seen = stock(build("flux"), "flux", 1.0), build("flux"), []

    def watch(block, extra):
        seen.append("optimized_attention_override" in block["transformer_options"])
        return extra["original_block"](block)

    with too_small_for(model):
        patcher = nodes.Place().run("automatic", CHAIN[: 1 + is_split], model=model)[0]
        patcher.set_model_patch_replace(watch, "dit", "double_block", 1)
        found = [sample(patcher, "flux", 1.0) for _ in range(2)][-1]
    assert seen[-1] == is_split and (is_split or torch.equal(found, expected))


@pytest.mark.parametrize("fails", [False, True])
def test_a_newer_comfyui_records_no_allocations_of_a_placed_call(comfy, fails, monkeypatch):
    """From 0.35, some forwards are recorded and replayed unless this setting says otherwise."""
    settings, seen = comfy.cli_args.args, []
    monkeypatch.setattr(settings, "disable_comfy_compiler", False, raising=False)

    def watch(block, extra):
        seen.append(settings.disable_comfy_compiler)
        return 1 / 0 if fails else extra["original_block"](block)

    for patcher in (by_node(build("flux"), "pipeline"), build("flux")):
        patcher.set_model_patch_replace(watch, "dit", "double_block", 1)
        with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
            sample(patcher, "flux", 1.0, steps=1)
    assert seen == [True, False]


def test_a_quantized_model_that_is_loaded_again_keeps_its_merged_lora(comfy, tmp_path):
    model = families.loaded(families.flux_file(tmp_path / "flux.safetensors", convrot=True))
    patcher = families.with_lora(place(model, {"": {"compute": A, "store": "cpu"}}, pin=False))
    expected = families.sample(patcher)
    unload()
    with mock.patch.object(comfy.lora, "calculate_weight", wraps=comfy.lora.calculate_weight) as merges:
        assert torch.equal(families.sample(patcher), expected)
    assert merges.call_count < 0.2 * len(patcher.patches)
