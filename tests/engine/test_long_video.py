"""Calls whose activations alone do not fit the card."""

import copy
import functools

import pytest
import torch
from diffusers import AutoencoderKL, WanTransformer3DModel

import hookparallel as hp
from tests.support.rig import A, B, allocated, assert_same, vgpu, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]

EVERYTHING = {A: "*", B: "*", "cpu": "*"}
HIDDEN = 2048 * 32 * 4  # the bytes of one hidden state


def wan(layers=2, ffn=256, heads=2):
    torch.manual_seed(0)
    shape = {
        "num_attention_heads": heads,
        "attention_head_dim": 16,
        "text_dim": 8,
        "freq_dim": 8,
        "rope_max_seq_len": 32,
    }
    return WanTransformer3DModel(in_channels=1, out_channels=1, ffn_dim=ffn, num_layers=layers, **shape).eval()


def call(model, frames=8):
    torch.manual_seed(1)
    video, text = torch.randn(1, 1, frames, 32, 32).to(A), torch.randn(1, 6, 8).to(A)
    return model(video, torch.tensor([500], device=A), text).sample.cpu()


@functools.cache
def plain(layers=2, frames=8):
    """The result, the peak of the activations, and the operations."""
    vgpu.configure()
    before, model = allocated(collect=True)[0], wan(layers).to(A)
    with vgpu.measure() as reading:
        result = call(model, frames)
    return result, reading.peak[0] - before - weight_bytes(model), reading.flops[A]


def cards(*parts, layers=2, speeds=(1, 1)):
    """Each holds a part of what the plain call's activations take. That call takes a second."""
    _, peak, flops = plain(layers)
    sizes = [taken + part * peak for taken, part in zip(allocated(collect=True), parts)]
    vgpu.configure(*(vgpu.Card(size, flops * speed, 100 * HIDDEN) for size, speed in zip(sizes, speeds)))


def test_auto_slices_only_the_calls_that_would_not_fit(events):
    short, long = plain(frames=1)[0], plain()[0]
    cards(0.45)
    model = wan()
    hp.install(model, hp.Auto({A: "*", "cpu": "*"}), on_event=events)
    assert_same(call(model, frames=1), short)
    assert not events.named("tokens_sliced")
    assert_same([call(model), call(model)], [long] * 2, exact=False)
    assert events.named("tokens_sliced")
    assert_same(call(model, frames=1), short)


@pytest.mark.parametrize("parts", [(1,), (1, 1)])
def test_keys_and_values_that_do_not_fit_are_taken_by_groups_of_heads(parts, events):
    """They alone, with the block's input and output, are more than the card."""
    vgpu.configure()
    model, before = wan(heads=8, ffn=64), allocated(collect=True)[0]
    on_card = copy.deepcopy(model).to(A)
    with vgpu.measure() as reading:
        expected = call(on_card)
    del on_card
    hidden = 4 * HIDDEN
    assert reading.peak[0] - before > 9 * hidden
    vgpu.configure(*(vgpu.Card(taken + 3.5 * hidden) for taken, _ in zip(allocated(collect=True), parts)))
    shares = dict(zip((A, B), parts))
    hp.install(
        model,
        hp.SequenceParallel(shares, slices="auto", budgets={**dict.fromkeys(shares, "*"), "cpu": "*"}),
        on_event=events,
    )
    assert_same([call(model), call(model)], [expected] * 2, exact=False)
    assert events.named("activations_in_ram")


@pytest.mark.parametrize(("parts", "speeds"), [((0.45, 0.35), (1, 1)), ((0.45, 0.4), (1, 2))])
def test_a_smaller_second_card_takes_a_share(parts, speeds):
    cards(*parts, speeds=speeds)
    model = wan()
    hp.install(model, hp.Auto(EVERYTHING))
    assert_same(call(model), plain()[0], exact=False)
    with vgpu.measure() as reading:
        assert_same(call(model), plain()[0], exact=False)
    assert min(reading.flops[A], reading.flops[B]) > 0.2 * plain()[2]


def test_a_second_card_with_no_room_costs_no_call(events):
    cards(0.45, 0.1)
    model = wan()
    hp.install(model, hp.SequenceParallel({A: 1, B: 1}, slices="auto"), on_event=events)
    assert_same([call(model), call(model)], [plain()[0]] * 2, exact=False)
    assert "another card" in events.named("tokens_not_split")[0]["reason"]


@pytest.mark.parametrize("is_a_job", [False, True])
def test_weights_give_way_to_the_slices(is_a_job, events):
    cards(0.4, layers=6)
    model = wan(6)
    assert weight_bytes(model) > 0.1 * plain(6)[1]
    subject = {"denoiser": model, "encoder": torch.nn.Linear(64, 64)} if is_a_job else model
    hp.install(subject, hp.Auto({A: "*", "cpu": "*"}), on_event=events)
    assert_same([call(model) for _ in range(3)], [plain(6)[0]] * 3, exact=False)
    assert events.named("tokens_sliced")


@pytest.mark.parametrize(
    ("part", "placement", "message", "work"),
    [
        (0.06, hp.Auto({A: "*", "cpu": "*"}), "Use a smaller input", 0.5),
        (0.45, hp.SequenceParallel({A: 1}, slices=2), "slices='auto'", 0.5),
    ],
)
def test_a_call_that_cannot_fit_fails_in_its_first_block_or_before(part, placement, message, work):
    short = plain(frames=1)[0]
    cards(part)
    model = wan()
    hp.install(model, placement)
    with vgpu.measure() as reading, pytest.raises(torch.OutOfMemoryError, match=message):
        call(model)
    assert reading.flops.get(A, 0) <= work * plain()[2]
    assert_same(call(model, frames=1), short, exact=False)


def test_a_call_that_is_far_too_large_is_refused_before_its_work():
    model = wan(heads=32, layers=1)
    vgpu.configure(vgpu.Card(allocated(collect=True)[0] + 8 * weight_bytes(model) // 10))
    hp.install(model, hp.Auto({A: "*", "cpu": "*"}))
    with vgpu.measure() as reading, pytest.raises(torch.OutOfMemoryError, match=r"needs at least .* even in slices"):
        model(torch.zeros(1, 1, 32, 64, 64).to(A), torch.tensor([500], device=A), torch.randn(1, 6, 8).to(A))
    assert not reading.flops.get(A)


def test_a_vae_that_cannot_fit_names_its_tiling_and_then_runs():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae = AutoencoderKL(block_out_channels=(8, 8, 8), norm_num_groups=2, sample_size=32, **blocks).eval()
    vgpu.configure(vgpu.Card(allocated(collect=True)[0] + 1e6))
    latent = torch.randn(1, 4, 32, 32).to(A)
    hp.install({"vae": vae}, hp.Offload(A, {A: "*", "cpu": "*"}))  # which promises the same bits, so it has no bands
    with vgpu.measure() as reading, pytest.raises(hp.HookParallelError, match=r"needs at least .* enable_tiling\(\)"):
        vae.decode(latent)
    assert reading.flops.get(A, 0) < 1e6 and not vae.use_tiling
    vae.enable_tiling()
    assert vae.decode(latent).sample.shape == (1, 3, 128, 128)


def test_auto_gives_a_denoiser_with_no_written_plan_the_token_split():
    from diffusers import ChronoEditTransformer3DModel

    cards(4, 4)
    model = ChronoEditTransformer3DModel.from_config(wan().config).eval()
    installation = hp.install(model, hp.Auto(EVERYTHING))
    expected = call(model)
    assert_same([call(model), call(model)], [expected] * 2, exact=False)
    assert installation.placement.mode == "token split" and installation.report()["devices"][B]["share"] == 1024


def test_a_vae_that_was_refused_as_a_whole_runs_once_tiling_is_on():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae = AutoencoderKL(block_out_channels=(8, 8, 8), norm_num_groups=2, sample_size=32, **blocks).eval()
    x = torch.randn(1, 3, 128, 128).to(A)
    vgpu.configure(vgpu.Card(allocated(collect=True)[0] + 1.3e6))
    hp.install(vae, hp.Offload(A, {A: "*", "cpu": "*"}))
    with pytest.raises(hp.OutOfMemory, match="enable_tiling"):
        vae(x)
    vae.enable_tiling()
    assert vae(x).sample.shape == x.shape


def test_a_size_that_once_fitted_is_sliced_when_the_card_has_less_room(events):
    cards(2)
    model = wan()
    hp.install(model, hp.Auto({A: "*", "cpu": "*"}), on_event=events)
    assert_same([call(model) for _ in range(3)], [plain()[0]] * 3)
    others = torch.empty(int(1.5 * plain()[1]), dtype=torch.uint8, device=A)
    assert_same(call(model), plain()[0], exact=False)
    assert events.named("tokens_sliced") and len(others)


def test_an_offload_that_runs_out_of_memory_names_slices():
    cards(0.45)
    model = wan()
    hp.install(model, hp.Offload(A, {A: "*", "cpu": "*"}))
    with pytest.raises(torch.OutOfMemoryError, match="Use Auto or SequenceParallel with slices="):
        call(model)
    assert_same(call(model, frames=1), plain(frames=1)[0])


@pytest.mark.parametrize("placement", [hp.Auto({A: "*", "cpu": "*"}), hp.Offload(A, {A: "*", "cpu": "*"}), A])
@pytest.mark.parametrize("kind", ["convolutions", "a library's class with a user's part"])
def test_looking_ahead_never_runs_a_users_code(kind, placement):
    runs = []

    class Counting(torch.nn.Tanh):
        def forward(self, x):
            runs.append(x.device)
            return super().forward(x)

    cards(1.5)
    if kind == "convolutions":
        model = torch.nn.Sequential(Counting(), *(torch.nn.Conv2d(8, 8, 3, padding=1) for _ in range(4)))
        hp.install(model, placement)
        model(torch.randn(1, 8, 16, 16).to(A))
    else:
        model = wan()
        model.proj_out = torch.nn.Sequential(model.proj_out, Counting())
        hp.install(model, placement)
        call(model)
    assert runs == [torch.device(A)]
