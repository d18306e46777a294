"""Whole workflows on cards of real proportions, run after run, under ComfyUI's own memory manager."""

import gc

import pytest
import torch

import hookparallel as hp
from hookparallel.comfy import nodes, place, report
from hookparallel.memory.manager import MANAGER
from tests.comfy_host import families
from tests.comfy_host.boot import needs_comfyui
from tests.comfy_host.families import sample
from tests.comfy_host.to_scale import GB, decode, denoiser, encode, machine, text_encoder, vae
from tests.support.rig import A, B, allocated, assert_same, places, vgpu

pytestmark = [needs_comfyui, pytest.mark.virtual, pytest.mark.usefixtures("comfy")]
RUNS = 3
CHAIN = [{"device": A, "percentage": 50}, {"device": B, "percentage": 50}]


def by_node(stock, mode, **inputs):
    if mode == "donor":
        return nodes.Donor().run(A, 9 * GB / 2**30, B, model=stock)[0]
    return nodes.Place().run(mode, CHAIN, model=stock, **inputs)[0]


def result_of(comfy, function, *args, **kwargs):
    """On roomy cards, which are then left empty."""
    result = function(*args, **kwargs)
    comfy.model_management.unload_all_models()
    return result


def alike(actual, expected):
    assert_same(actual, expected, exact=False, tolerance=1e-3)


def computing(patcher):
    return {name for name, row in report(patcher)["devices"].items() if row["block_calls"]}


@pytest.fixture
def logged(monkeypatch, events):
    """The events of every placement, those of nodes included."""
    monkeypatch.setattr(nodes, "place", lambda *args, **options: place(*args, **options, on_event=events))
    return events


@pytest.mark.parametrize("mode", ["batch split", "automatic"])
def test_both_cards_compute_a_pair_and_decoding_keeps_the_placement(comfy, mode, logged):
    stock, decoder = denoiser("flux", 24), vae()
    expected = result_of(comfy, lambda: decode(decoder, sample(stock)))
    with machine(16, 16, flops=1e7):
        patcher = by_node(stock, mode)
        for image in range(4):
            with vgpu.measure() as reading:
                alike(decode(decoder, sample(patcher)), expected)
            assert not reading.races and (image < 2 or reading.bytes.get(f"{A}>cpu", 0) < 0.6 * GB)  # the VAE's own
        assert computing(patcher) == {A, B} and reading.flops[B] > 0.4 * reading.flops[A]
        assert len(logged.named("installed")) == 1 and not logged.warnings


@pytest.mark.parametrize("first", [30, 12])
def test_small_cards_compute_once_the_call_is_measured_whatever_comfyui_guesses(comfy, first):
    stock = denoiser("flux", 13.8, room=1.0, announced=13.0)
    expected = result_of(comfy, sample, stock)
    with machine(first, 12, flops=1e6):
        patcher = by_node(stock, "automatic")
        for _ in range(RUNS):
            with vgpu.measure() as reading:
                alike(sample(patcher), expected)
        assert not reading.races and reading.flops.get(B, 0) == pytest.approx(reading.flops.get(A, 0), rel=0.5)


@pytest.mark.parametrize("mode", ["offload", "pipeline", "batch split", "donor"])
@pytest.mark.parametrize("card", [A, B])
def test_a_card_is_counted_truly_shrunk_by_what_is_asked_and_grown_back(comfy, mode, card):
    stock = denoiser("flux", 13.8)
    expected, index = result_of(comfy, sample, stock), [A, B].index(card)
    with machine(16, 16) as management:
        floor, patcher = allocated()[index], by_node(stock, mode)
        if mode == "offload":
            patcher = place(stock, hp.Offload(card, {card: "*", "cpu": "*"}))

        def held():
            records = [each for each in management.current_loaded_models if str(each.device) == card]
            counted = sum(each.model_loaded_memory() for each in records)
            assert counted == pytest.approx(allocated(collect=True)[index] - floor, abs=0.1 * GB)
            return counted

        sample(patcher)
        full = held()
        for _ in range(RUNS):
            before = held()
            management.free_memory(management.get_free_memory(torch.device(card)) + 2 * GB, torch.device(card))
            assert 2 * GB <= before - held() < 2.7 * GB
            alike(sample(patcher), expected)
            assert held() == pytest.approx(full, abs=0.7 * GB)
        management.unload_all_models()
        assert allocated(collect=True)[index] == floor


@pytest.mark.parametrize("mode", ["pipeline", "donor"])
def test_branches_of_one_model_take_over_each_others_memory(comfy, mode):
    stock, decoder = denoiser("flux", 13.8), vae()
    expected = result_of(comfy, sample, stock)
    with machine(18, 18) as management:
        first, second = by_node(stock, mode), place(stock, hp.Offload(A, {A: "*", "cpu": "*"}))
        management.load_models_gpu([decoder.patcher])
        for patcher in [first, second, stock] * 2:
            alike(sample(patcher), expected)
            assert decoder.patcher in management.loaded_models()
            assert patcher is first or patcher.loaded_size() > 0.99 * stock.model_size()


def test_a_plain_branch_is_not_credited_with_another_cards_memory(comfy):
    stock = text_encoder(7.7)
    expected = result_of(comfy, encode, stock)
    with machine(6, 12):
        placed = place(stock, hp.Offload(B, {B: "*", "cpu": "*"}))
        for clip in [placed, stock] * 2:
            alike(encode(clip), expected)


def test_two_models_take_turns_on_one_donor(comfy, logged):
    stocks = [denoiser("wan", 13.8, room=5.9) for _ in range(2)]
    expected = result_of(comfy, sample, stocks[0], "wan")
    with machine(24, 12):
        patchers = [by_node(stock, "donor") for stock in stocks]
        for patcher in patchers * RUNS:
            alike(sample(patcher, "wan"), expected)
            assert report(patcher)["devices"][B]["weight_bytes"] == pytest.approx(9 * GB, rel=0.05)
    assert not logged.warnings


@pytest.mark.parametrize("mode", ["donor", "pipeline", "batch split"])
@pytest.mark.parametrize("neighbour", ["vae", "text encoder", "controlnet"])
def test_another_model_runs_beside_a_share(comfy, mode, neighbour, logged):
    stock, control = denoiser("flux", 13.8), families.controlnet("flux")
    other = {"vae": vae(B), "text encoder": text_encoder(7.7, B), "controlnet": None}[neighbour]

    def run(patcher, control):
        if neighbour == "controlnet":
            return sample(patcher, control=control)
        return [encode(other), sample(patcher)] if neighbour == "text encoder" else decode(other, sample(patcher))

    expected = result_of(comfy, run, stock, control)
    with machine(12, 10):
        patcher, control = by_node(stock, mode), nodes.PlaceControlNet().run(B, control_net=control)[0]
        for _ in range(RUNS):
            alike(run(patcher, control), expected)
        assert neighbour != "controlnet" or (computing(control), places(control.control_model)) == ({B}, {B})
    assert not logged.warnings


@pytest.mark.parametrize("mode", ["offload", "pipeline", "batch split", "token split", "automatic", "donor"])
def test_the_room_that_comfyui_announces_is_left(comfy, mode, logged):
    stock = denoiser("wan", 13.8, room=5)
    expected = result_of(comfy, sample, stock, "wan")
    with machine(12, 12):
        patcher = by_node(stock, mode)
        for _ in range(RUNS):
            alike(sample(patcher, "wan"), expected)
    assert not logged.warnings


@pytest.mark.parametrize(("reserve", "inputs"), [(3, {}), (0.4, {"reserve_gb": 2.6 * GB / 2**30})])
def test_reserved_memory_stays_free(reserve, inputs):
    with machine(12, 12, reserve=reserve):
        floors, patcher = allocated(), by_node(denoiser("flux", 24), "pipeline", **inputs)
        with vgpu.measure() as reading:
            for _ in range(RUNS):
                sample(patcher, cfg=1.0)
        assert all(7 * GB < reading.peak[index] - floors[index] <= 9.1 * GB for index in (0, 1))


@pytest.mark.parametrize("mode", ["automatic", "offload"])
def test_activations_far_above_comfyuis_guess_fail_no_run(comfy, mode):
    stock = denoiser("flux", 13.8, room=6, announced=1)
    expected = result_of(comfy, sample, stock, cfg=1.0)
    with machine(12) as management:
        patcher = nodes.Place().run(mode, CHAIN[:1], model=stock)[0]
        for _ in range(RUNS):
            alike(sample(patcher, cfg=1.0), expected)
            management.unload_all_models()


@pytest.mark.parametrize("mode", ["automatic", "batch split"])
def test_what_running_out_of_memory_taught_outlasts_the_servers_unload(comfy, mode):
    def needs_room(layer, *_):  # as a kernel that allocates for itself does
        if torch.accelerator.get_memory_info(layer.weight.device)[0] < 4 * GB:
            raise torch.OutOfMemoryError("in a kernel")
        layer.weight.new_empty(4 * GB // 4)

    stock = denoiser("flux", 24)
    expected = result_of(comfy, sample, stock)
    stock.model.diffusion_model.single_blocks[-1].linear2.register_forward_hook(needs_room)
    with machine(12, 12) as management:
        patcher = by_node(stock, mode)
        with pytest.raises(torch.OutOfMemoryError):
            sample(patcher)
        for _ in range(RUNS):
            management.unload_all_models()
            alike(sample(patcher), expected)


@pytest.mark.parametrize("cfg", [1.0, 2.0])
def test_an_encoder_and_a_model_that_fit_together_both_stay(comfy, cfg, logged, monkeypatch):
    stock, clip = denoiser("flux", 13.8), text_encoder(7.7)
    expected = result_of(comfy, lambda: [encode(clip), sample(stock, cfg=cfg)])
    with machine(16, 16):
        clip, patcher = nodes.PlaceClip().run("automatic", CHAIN, clip=clip)[0], by_node(stock, "automatic")
        for _ in range(RUNS):
            with vgpu.measure() as reading:
                encoded = encode(clip)
            alike([encoded, sample(patcher, cfg=cfg)], expected)
            monkeypatch.setattr(torch, "mm", None)  # a second probe of a card's speed would fail, with a warning
        assert list(reading.flops) == [B] and sum(reading.bytes.values()) < 0.1 * GB
        assert places(clip.cond_stage_model) == {B} and len(logged.named("installed")) == 2 and not logged.warnings


@pytest.mark.parametrize("before_the_node", [False, True])
@pytest.mark.parametrize("mode", ["donor", "pipeline", "automatic", "offload"])
def test_a_change_of_lora_moves_no_more_than_stock(comfy, mode, before_the_node, logged):
    def sweep(patcher_for):
        results, moved, patcher = [], [], None
        for strength in (1.0, 0.9, 0.8, None):
            last, patcher = patcher if before_the_node else None, None  # else the server has dropped it by now
            patcher = patcher_for(strength)
            with torch.inference_mode(), vgpu.measure() as reading:
                comfy.model_management.load_models_gpu([patcher], memory_required=GB)
            del last
            results.append(sample(patcher, cfg=1.0))
            moved.append(sum(reading.bytes.values()))
        comfy.model_management.unload_all_models()
        return results, moved[2]

    def patched(model, strength):
        return model.clone() if strength is None else families.with_lora(model, strength=strength)

    stock = denoiser("flux", 13.8)
    with machine(16, 16):
        expected, moved_by_stock = sweep(lambda strength: patched(stock, strength))
        placed = by_node(stock, mode)
        results, moved = sweep(
            lambda strength: by_node(patched(stock, strength), mode) if before_the_node else patched(placed, strength)
        )
    alike(results, expected)
    assert moved <= 1.01 * moved_by_stock and len(logged.named("installed")) == 1 and not torch.equal(*results[:2])


@pytest.mark.parametrize("mode", ["donor", "batch split", "offload"])
def test_a_placement_after_a_stock_run_and_unload_models(mode):
    stock = denoiser("flux", 13.8)
    with machine(16, 12) as management:
        expected = sample(stock)
        patcher = by_node(stock, mode)
        for _ in range(RUNS):
            management.unload_all_models()  # the button does this outside inference mode
            alike(sample(patcher), expected)
        alike(sample(stock), expected)


@pytest.mark.parametrize(("budget", "inputs", "most"), [(0, {}, 0), (100, {"pin_memory": False}, 0), (9, {}, 7)])
def test_comfyuis_budget_for_pinned_memory_is_honoured_and_shared(budget, inputs, most, monkeypatch):
    with machine(8, 8, pinned=budget) as management:
        gc.collect()
        monkeypatch.setattr(management, "TOTAL_PINNED_MEMORY", 2 * GB)
        patchers = [
            place(
                denoiser("flux", 13.8, device=card),
                hp.Offload(card, {card: "*", "cpu": "*"}),
                pin=inputs.get("pin_memory", True),
            )
            for card in (A, B)
        ]
        with vgpu.measure() as reading:
            for patcher in patchers * RUNS:
                sample(patcher)
        assert 0.7 * most * GB <= reading.pinned_peak <= most * GB
        assert 2 * GB + MANAGER.pinned.used() == management.TOTAL_PINNED_MEMORY
        management.unload_all_models()
        assert management.TOTAL_PINNED_MEMORY == 2 * GB


def test_a_vae_on_its_own_card_leaves_the_model_alone(comfy, logged):
    stock, decoder = denoiser("flux", 24), vae()
    expected = result_of(comfy, lambda: decode(decoder, sample(stock)))
    with machine(16, 8):
        patcher, placed = place(stock, hp.Offload(A, {A: "*", "cpu": "*"})), nodes.PlaceVae().run(vae=decoder)[0]
        for _ in range(RUNS):
            latent, held = sample(patcher), patcher.loaded_size()
            alike(decode(placed, latent), expected)
            assert patcher.loaded_size() == held
        assert places(placed.first_stage_model) == {B} and report(placed)["calls"] and str(decoder.device) == A
    assert not logged.warnings


@pytest.mark.parametrize("mode", ["automatic", "chain"])
def test_a_pair_is_interleaved_when_the_model_fits_neither_card(comfy, mode, logged):
    stock = denoiser("flux", 24, room=0.3)
    expected = result_of(comfy, sample, stock)
    with machine(16, 16, flops=2e9):
        patcher = by_node(stock, mode) if mode == "automatic" else place(stock, CHAIN)
        for _ in range(RUNS):
            alike(sample(patcher), expected)
        assert "micro-batches" in report(patcher)["mode"] and computing(patcher) == {A, B}


@pytest.mark.parametrize(("name", "frames"), [("wan", 700), ("ltx2", 300)])
def test_automatic_slices_a_video_that_stock_has_no_room_for(comfy, name, frames, logged):
    stock = families.build(name)
    stock.model.memory_required = lambda shape, **_: 1e15  # so one cond runs at a time
    floor = allocated(collect=True)[0]
    with vgpu.measure() as reading:
        expected = result_of(comfy, sample, stock, name, cfg=1.0, frames=frames)
    with machine((0.9 * (reading.peak[0] - floor) - 0.6 * stock.model_size()) / GB, reserve=0):
        (patcher,) = nodes.Place().run("automatic", CHAIN[:1], model=stock)
        for _ in range(2):
            alike(sample(patcher, name, cfg=1.0, frames=frames), expected)
    assert logged.named("tokens_sliced")


@pytest.mark.parametrize(("spare", "announced"), [(0.5, 1.0), (2.0, 3.0)])
def test_a_donor_takes_what_fits_the_first_card_only_without_the_room_that_comfyui_leaves(spare, announced):
    stock = denoiser("flux", 13.8, room=0.5, announced=announced)
    with machine(stock.model_size() / GB + spare, 24):
        patcher = by_node(stock, "offload")
        sample(patcher, cfg=1.0)
        found = report(patcher)
    assert found["devices"][B]["weight_bytes"] > 0.5 * GB and not found["warnings"]
