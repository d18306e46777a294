"""Sampling in a real ComfyUI. Its layers hide a misplaced weight, so the tests also look at where things are."""

import pytest
import torch

import hookparallel as hp
from hookparallel.comfy import nodes, place, report
from tests.comfy_host import families
from tests.comfy_host.boot import importable, needs_comfyui
from tests.comfy_host.families import build, sample, with_lora
from tests.comfy_host.placements import MODES, assert_really_placed, placed
from tests.support.rig import LIKE, A, B, C, assert_same, places

pytestmark = [needs_comfyui, pytest.mark.usefixtures("comfy")]
CHAIN = [{"device": card, "percentage": 50} for card in (A, B)]
ONE_SAMPLE = {"h3"}  # ComfyUI never gives these a batch


@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_samples_with_a_lora_in_each_mode(name):
    stock = build(name)
    plain, expected = sample(stock, name), sample(with_lora(stock), name)
    assert not torch.equal(plain[0], expected[0])
    for mode in [mode for mode in MODES if mode != "batch" or name not in ONE_SAMPLE]:
        patcher = placed(with_lora(stock), mode)
        assert_same(sample(patcher, name), expected, exact=LIKE and mode != "batch", tolerance=1e-3)
        assert_really_placed(patcher, mode)
    assert_same(sample(stock, name), plain, exact=True)


@pytest.mark.cards(2)
@pytest.mark.parametrize("name", [name for name in families.FAMILIES if name not in ONE_SAMPLE])
def test_each_family_samples_in_an_interleaved_pipeline(name):
    stock = with_lora(build(name))
    extra = {"control": families.controlnet(name)} if name in ("flux", "sdxl") else {}
    expected = sample(stock, name, **extra)
    (patcher,) = nodes.Place().run("interleaved", model=stock, device_chain=CHAIN)
    assert_same(sample(patcher, name, **extra), expected, exact=False, tolerance=1e-3)
    found = report(patcher)
    assert [found["devices"][card]["share"] for card in (A, B)] == [2, 2] and not found["warnings"]


@pytest.mark.parametrize("mode", MODES)
def test_a_load_device_that_is_not_in_the_placement(mode):
    patcher = placed(build("wan", "cpu"), mode)
    assert_same(sample(patcher, "wan"), sample(build("wan"), "wan"), exact=False, tolerance=1e-3)
    assert_really_placed(patcher, mode)


@pytest.mark.parametrize("name", ["flux", "sdxl"])
def test_controlnet(name, caplog):
    stock, control = build(name), families.controlnet(name)
    expected = sample(stock, name, control=control)
    assert (expected - sample(stock, name)).abs().max() > 1e-2
    for mode in MODES:
        patcher = placed(stock, mode)
        assert_same(sample(patcher, name, control=control), expected, exact=LIKE and mode != "batch", tolerance=1e-3)
        assert_really_placed(patcher, mode)
    assert "control could not be applied" not in caplog.text


@pytest.mark.virtual
def test_an_int8_convrot_file_stays_quantized(comfy, tmp_path):
    stock = families.loaded(families.flux_file(tmp_path / "int8.safetensors", convrot=True))
    stock.load_device = families.CPU  # requantizing a LoRA needs a random generator, which virtual GPUs lack
    for mode in MODES:
        if mode == "batch":  # int8 activations magnify rounding, so the reference runs one cond at a time too
            stock.model.memory_required = lambda *args, **kwargs: 1e30
        expected = sample(with_lora(place(stock, A)))
        vars(stock.model).pop("memory_required", None)
        patcher = with_lora(placed(stock, mode))
        assert_same(sample(patcher), expected, exact=mode != "batch")
        assert_really_placed(patcher, mode)
        weights = [block.linear1.weight for block in patcher.model.diffusion_model.single_blocks]
        assert all(w._params.convrot and w._qdata.device == w._params.scale.device == w.device for w in weights)


@pytest.mark.cards(3)
@pytest.mark.parametrize(("batch", "cfg"), [(1, 2.0), (3, 1.0), (3, 2.0), (2, 2.0)])
def test_a_patch_that_goes_by_conds_and_sigmas_is_right_for_each_share(batch, cfg):
    def patch(block):
        options, image = block["transformer_options"], block["img"]
        conds = torch.tensor(options["cond_or_uncond"]).repeat_interleave(len(options["sigmas"]))
        assert len(options["uuids"]) == len(options["cond_or_uncond"])
        return {**block, "img": image * (1 + conds.to(image)).view(len(image), 1, 1)}

    stock = build("qwen")
    stock.set_model_double_block_patch(patch)
    expected = sample(stock, "qwen", batch, cfg)
    patcher = place(stock, hp.Replicate({A: 1, B: 1, C: 1}), strict=True)
    assert_same(sample(patcher, "qwen", batch, cfg), expected, exact=False, tolerance=1e-3)
    assert sum(row["share"] for row in report(patcher)["devices"].values()) == batch * (1 if cfg == 1 else 2)
    assert report(patcher)["split_share"] > 0.9


def test_reference_latents_are_split_with_their_rows():
    stock, references = build("flux"), [torch.randn(1, 16, 4, 4), torch.randn(1, 16, 2, 6)]
    expected = sample(stock, reference_latents=references)
    patcher = placed(stock, "batch", strict=True)
    assert_same(sample(patcher, reference_latents=references), expected, exact=False, tolerance=1e-3)
    assert_really_placed(patcher, "batch")


@pytest.mark.parametrize("cards", [2, pytest.param(3, marks=pytest.mark.cards(3))])
@pytest.mark.parametrize("name", ["flux", "flux2", "wan", "qwen", "zimage"])
def test_token_split(name, cards):
    stock = with_lora(build(name))
    extra = {"control": families.controlnet(name)} if name == "flux" else {}
    expected = sample(stock, name, cfg=1.0, **extra)
    shares = dict(zip([A, B, C][:cards], (2, 1, 1)))
    patcher = place(stock, hp.SequenceParallel(shares), strict=True)
    assert_same(sample(patcher, name, cfg=1.0, **extra), expected, exact=False)
    assert all(report(patcher)["devices"][card]["share"] for card in shares)


def test_another_nodes_attention_is_called_once_with_true_shapes_and_is_split():
    calls = []

    def sharper(function, query, *args, **kwargs):
        calls.append(query.shape)
        return function(query * (1 + torch.arange(query.shape[2]).to(query)[:, None] / 9), *args, **kwargs)

    stock = build("flux")
    stock.model_options["transformer_options"]["optimized_attention_override"] = sharper
    expected, unsplit = sample(stock), calls.copy()
    patcher = place(stock, hp.SequenceParallel({A: 1, B: 1}), strict=True)
    assert_same(sample(patcher), expected, exact=False, tolerance=1e-4)
    assert calls == 2 * unsplit and report(patcher)["split_share"] > 0.8


@pytest.mark.parametrize("split", [hp.Replicate, hp.SequenceParallel])
def test_normalized_attention_guidance_keeps_its_effect(split):
    with importable():
        from comfy_extras import nodes_nag

    stock = build("flux")
    guided = nodes_nag.NAGuidance.execute(stock, 5.0, 0.5, 1.5).result[0]
    plain, expected = sample(stock), sample(guided)
    patcher = place(guided, split({A: 1, B: 1}), strict=True)
    assert (plain - expected).abs().max() > 1e-2
    assert_same(sample(patcher), expected, exact=False, tolerance=1e-3)
    assert report(patcher)["split_share"] > 0.5


@pytest.mark.cards(2)
@pytest.mark.parametrize("name", ["hunyuan", "ltx2"])
def test_a_token_split_traces_a_family_without_a_plan(name):
    stock = with_lora(build(name))
    expected = sample(stock, name, frames=5)
    (patcher,) = nodes.Place().run("token split", model=stock, device_chain=CHAIN)
    assert_same(sample(patcher, name, frames=5), expected, exact=False, tolerance=1e-3)
    found = report(patcher)
    assert min(found["devices"][card]["share"] for card in (A, B)) >= 10 and not found["warnings"]


def test_a_token_split_of_a_unet_shares_most_of_its_work(events):
    stock = build("sdxl")
    patcher = place(stock, hp.SequenceParallel({A: 1, B: 1}), on_event=events)
    found = sample(patcher, "sdxl")
    assert report(patcher)["split_share"] > 0.5 and not events.warnings
    assert_same(found, sample(stock, "sdxl"), exact=False, tolerance=1e-3)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_samples_in_slices(name, events):
    stock, frames = with_lora(build(name)), 5 if name in ("wan", "hunyuan", "ltx2") else None
    patcher = place(stock, hp.SequenceParallel({A: 1}, slices=3), on_event=events)
    assert_same(sample(patcher, name, frames=frames), sample(stock, name, frames=frames), exact=False, tolerance=1e-3)
    has_convolutions = name == "sdxl"
    assert events.named("tokens_sliced")
    assert set(events.warnings) == ({"tokens_not_split"} if has_convolutions else set())


@pytest.mark.parametrize("mode", MODES)
def test_a_step_cache_that_skips_blocks(mode):
    def cached(block, extra):
        late = block["transformer_options"]["sigmas"][0] < 0.99
        return {"img": block["img"]} if late else extra["original_block"](block)

    stock = build("wan")
    unskipped = sample(stock, "wan")
    for index in (1, 2):
        stock.set_model_patch_replace(cached, "dit", "double_block", index)
    expected = sample(stock, "wan")
    patcher = placed(stock, mode)
    assert not torch.equal(expected, unskipped)
    assert_same(sample(patcher, "wan"), expected, exact=LIKE and mode != "batch")
    assert not report(patcher)["warnings"]


@pytest.mark.parametrize("mode", MODES)
def test_a_lora_on_the_conditioning(comfy, mode):
    stock = build("flux")
    plain = sample(stock)
    with torch.inference_mode():
        hooks = comfy.hooks.create_hook_lora(families.lora_weights(stock), 1.0, 0)
    expected = sample(stock, hooks=hooks)
    patcher = placed(stock, mode)
    assert (expected - plain).abs().max() > 1e-2
    for wanted, extra in [(expected, {"hooks": hooks}), (plain, {}), (expected, {"hooks": hooks})]:
        assert_same(sample(patcher, **extra), wanted, exact=LIKE and mode != "batch", tolerance=1e-3)
    assert_really_placed(patcher, mode)


@pytest.mark.parametrize("mode", MODES)
def test_a_bypass_lora(comfy, mode, monkeypatch):
    monkeypatch.setattr(comfy.model_management, "get_torch_device", lambda: torch.device(A))
    stock = build("flux")
    plain = sample(stock)
    with torch.inference_mode():
        bypassed = comfy.sd.load_bypass_lora_for_models(stock, None, families.lora_weights(stock), 1.0, 0)[0]
    expected = sample(bypassed)
    assert (expected - plain).abs().max() > 1e-2
    patcher = placed(bypassed, mode)
    assert_same(sample(patcher), expected, exact=LIKE and mode != "batch")
    assert_really_placed(patcher, mode)


@pytest.mark.parametrize("mode", MODES)
def test_a_patch_inside_the_blocks_with_tensors_of_its_own(mode):
    style = torch.randn(1, 1, 32).to(A)
    stock = build("sdxl")
    stock.set_model_attn2_patch(lambda query, key, value, options: (query, key + style, value + style))
    found = sample(placed(stock, mode), "sdxl")
    assert_same(found, sample(stock, "sdxl"), exact=LIKE and mode != "batch", tolerance=1e-3)


@pytest.mark.parametrize("mode", MODES[:3])
def test_a_text_encoder(mode):
    clip = families.text_encoder()
    tokens = clip.tokenize("a lighthouse at dusk")
    with torch.inference_mode():
        expected = clip.encode_from_tokens(tokens, return_pooled=True)
        clip = clip.clone()
        clip.patcher = placed(clip.patcher, mode)
        assert_same(clip.encode_from_tokens(tokens, return_pooled=True), expected)
    assert places(clip.cond_stage_model) == {A, "cpu" if mode == "ram" else B}
    assert not report(clip.patcher)["warnings"]


@pytest.mark.parametrize("cache", ["EasyCacheNode", "LazyCacheNode"])
@pytest.mark.parametrize("split", [hp.Replicate, hp.SequenceParallel])
@pytest.mark.parametrize("name", ["flux", "wan", "qwen"])
def test_comfyuis_step_caches_skip_the_same_steps_under_a_split(name, split, cache, events):
    with importable():
        from comfy_extras import nodes_easycache

    def cached(patcher):
        return getattr(nodes_easycache, cache).execute(patcher, 0.6, 0.1, 0.95, False).result[0]

    stock = build(name)
    plain, expected = sample(stock, name, steps=10), sample(cached(stock), name, steps=10)
    patcher = cached(place(stock, split({A: 1, B: 1}), strict=True, on_event=events))
    assert (plain - expected).abs().max() > 1e-2
    for _ in range(2):
        assert_same(sample(patcher, name, steps=10), expected, exact=False, tolerance=1e-3)
    assert report(patcher)["devices"][B]["block_calls"]
    assert not events.warnings


def test_a_wrapper_around_a_forward_that_does_more_is_split():
    def doubled(executor, *args, **kwargs):
        return 2 * executor(*args, **kwargs)

    stock = build("flux")
    network = stock.model.diffusion_model

    class Shifted(type(network)):
        def forward(self, x, *args, **kwargs):
            return super().forward(x + 1, *args, **kwargs)

    network.__class__ = Shifted
    stock.add_wrapper("diffusion_model", doubled)
    expected, patcher = sample(stock), placed(stock, "batch")
    assert_same(sample(patcher), expected, exact=False)
    assert_really_placed(patcher, "batch")


@pytest.mark.cards(2)
def test_a_text_encoder_computes_wholly_on_its_own_card():
    clip = families.text_encoder()
    tokens, seen = clip.tokenize("a lighthouse at dusk"), set()
    for module in clip.cond_stage_model.modules():
        module.register_forward_pre_hook(lambda _, args: seen.update(str(t.device) for t in args if torch.is_tensor(t)))
    with torch.inference_mode():
        expected = clip.encode_from_tokens(tokens)
        seen.clear()
        assert_same(place(clip, hp.Offload(B, {B: "*", "cpu": "*"})).encode_from_tokens(tokens), expected)
    assert seen == {B} and str(clip.patcher.load_device) == A


@pytest.mark.virtual
@pytest.mark.parametrize("mode", ["automatic", "offload"])
def test_select_model_device_leads_before_our_node_and_says_why_not_after_it(comfy, mode, tmp_path, caplog):
    with importable():
        from comfy_extras.nodes_multigpu import SelectModelDeviceNode

    stock = families.loaded(families.flux_file(tmp_path / "flux.safetensors"))
    expected = sample(stock, cfg=1.0)
    with torch.inference_mode():
        (patcher,) = nodes.Place().run(mode, model=SelectModelDeviceNode.execute(stock, "gpu:1").result[0])
        assert_same(sample(patcher, cfg=1.0), expected, exact=False, tolerance=1e-3)
        assert next(iter(report(patcher)["devices"])) == B
        after = SelectModelDeviceNode.execute(patcher, "gpu:0").result[0]
    assert "Put a Select Device node before" in caplog.text
    assert_same(sample(after, cfg=1.0), expected, exact=False, tolerance=1e-3)
