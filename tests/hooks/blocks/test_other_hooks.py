"""Models that carry other libraries' hooks."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import hookparallel as hp
from tests.support import models
from tests.support.models import MODES, Block, Toy, place, sample
from tests.support.rig import A, B, allocated, assert_same, to, vgpu, weight_bytes

pytestmark = pytest.mark.usefixtures("no_gradients")


def flux_pair(batch):
    torch.manual_seed(0)
    model, given = models.flux(batch, control=False)
    return model, copy.deepcopy(model).to(A), to(A, given)


def request(mode, model):
    budgets = dict.fromkeys([A, B], weight_bytes(model) * 3 // 4)
    if "tokens" in mode:
        return hp.SequenceParallel({A: 1, B: 1}, budgets=budgets if "streamed" in mode else None)
    return models.placement(mode, model)


@pytest.mark.virtual
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("after_install", [False, True])
@pytest.mark.parametrize("mode", [*(mode for mode in MODES if mode != "disk"), "tokens", "streamed tokens"])
def test_layerwise_casting_needs_uploads_only(mode, after_install, context, events):
    model, plain, given = flux_pair(2)
    steps = [
        lambda: [each.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32) for each in (model, plain)],
        lambda: hp.install(model, request(mode, model), on_event=events, strict=True),
    ]
    for step in reversed(steps) if after_install else steps:
        step()
    with context():
        expected = plain(**given)
        model(**given)
        events.clear()
        before = allocated(collect=True)
        with vgpu.measure() as reading:
            assert_same(model(**given), expected, exact=mode in models.EXACT_MODES, tolerance=1e-4)
    result = 2 * expected[0].nbytes  # which the comparison downloads
    assert reading.bytes.get(f"{A}>cpu", 0) == result and f"{B}>cpu" not in reading.bytes
    assert reading.bytes.get(f"{A}>{B}", 0) < 2000 or mode == "pipeline" or "tokens" in mode or "micro" in mode
    assert max(peak - held for peak, held in zip(reading.peak, before)) < weight_bytes(model) / 2
    assert not events.named("weights_changed") and allocated(collect=True) == before
    assert (hp.installation_of(model).report()["devices"].get(B, {}).get("share", 0) > 0) == (
        "batch" in mode or "tokens" in mode
    )


@pytest.mark.virtual
@pytest.mark.parametrize("mode", ["offload", "job", "tokens"])
def test_a_step_that_is_skipped_uploads_few_blocks_and_the_next_is_prefetched(mode):
    from diffusers import FirstBlockCacheConfig, FluxTransformer2DModel

    tiny, _, given = flux_pair(1)
    model = FluxTransformer2DModel.from_config(tiny.config, num_layers=4, num_single_layers=40).eval()
    plain, budget = copy.deepcopy(model).to(A), weight_bytes(model) // 4
    placement = hp.Offload(A, {A: budget, "cpu": "*"})
    if mode == "tokens":
        placement = hp.SequenceParallel({A: 1, B: 1}, budgets={A: budget, B: budget, "cpu": "*"})
    hp.install({"model": model} if mode == "job" else model, placement)
    for each in (model, plain):
        each.enable_cache(FirstBlockCacheConfig(threshold=0.1))
    steps = []
    for is_new in (True, True, True, True, False, True):
        given["hidden_states"] = 5 * torch.randn_like(given["hidden_states"]) if is_new else given["hidden_states"]
        with model.cache_context("cond"), plain.cache_context("cond"):
            expected = plain(**given)
            with vgpu.measure() as reading:
                found = model(**given)
        assert_same(found, expected, exact=False, tolerance=1e-4)
        steps.append(reading)
    uploaded = [sum(size for way, size in step.bytes.items() if way.startswith("cpu>")) for step in steps]
    assert uploaded[4] < 0.3 * uploaded[3] and steps[5].seconds < 1.1 * steps[3].seconds


@pytest.mark.parametrize("mode", ["tokens", "batch"])
def test_a_step_cache_skips_and_splits(mode, events):
    from diffusers import FirstBlockCacheConfig

    model, plain, given = flux_pair(2)
    installation = hp.install(model, request(mode, model), on_event=events)
    for each in (model, plain):
        each.enable_cache(FirstBlockCacheConfig(threshold=0.5))
    ran = []
    model.single_transformer_blocks[0].proj_out.register_forward_hook(lambda *_: ran.append(None))
    for step in range(3):
        given["hidden_states"] = given["hidden_states"] + 0.01 * step
        with model.cache_context("cond"), plain.cache_context("cond"):
            assert_same(model(**given), plain(**given), exact=False)
        assert installation.report()["split_share"] > 0.8
    assert not events.warnings and len(ran) == 1
    model.disable_cache(), plain.disable_cache()
    assert_same(model(**given), plain(**given), exact=False)
    assert installation.report()["devices"][B]["share"] > 0


@pytest.mark.parametrize("origin", ["cpu", A])
@pytest.mark.parametrize("mode", ["pipeline", "donor", "ram", "all streamed", "streamed batch"])
@pytest.mark.parametrize(
    "derive", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda m: prune.l1_unstructured(m, "weight", 0.3)]
)
def test_weights_that_a_hook_derives_stream_and_leave_nothing_on_the_card(derive, mode, origin):
    def build(device):
        torch.manual_seed(1)
        model = Toy(Block, count=12).to(device)
        for block in model.blocks:
            derive(block.up), derive(block.down)
        model.train()(sample(device=device))  # spectral_norm finds its estimate
        return model.eval()

    plain, x = build(A), sample()
    plain(x)
    floor, model = allocated(collect=True)[0], build(origin)
    plain.load_state_dict(model.state_dict())
    with place(mode, model) as installation:
        for _ in range(2):
            assert_same(model(x), plain(x), exact=False)
            for each in (model, plain):
                list(each.blocks[11].up.parameters())[-1][0].mul_(3)
        held = installation.report()["devices"][A]
        assert allocated(collect=True)[0] - floor <= held["weight_bytes"] + held["buffer_bytes"] + held["copy_bytes"]
        assert held["weight_bytes"] <= weight_bytes(model) * 2 / 3
        assert_same(model.blocks[11].up.weight.cpu(), plain.blocks[11].up.weight.cpu(), exact=False)
    assert_same(model(x.to(origin)), plain(x).to(origin), exact=False)


def test_an_audio_autoencoder_with_weight_norm_streams():
    from diffusers import AutoencoderOobleck

    def build():
        torch.manual_seed(0)
        return AutoencoderOobleck(8, [2, 2, 2], [1, 2, 2], 8, 4).eval()

    model, x = build(), torch.randn(1, 2, 64).to(A)
    budget = weight_bytes(model) * 2 // 3
    held = hp.install(model, hp.Offload(A, {A: budget, "cpu": "*"})).report()["devices"][A]
    assert_same(model(x).sample, build().to(A)(x).sample)
    assert held["weight_bytes"] + held["buffer_bytes"] <= budget
