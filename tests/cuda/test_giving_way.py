"""One model on a card that its weights fill, call after call."""

import contextlib
import sys
import types

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import hookparallel as hp
from tests import fakecuda
from tests.cuda.cards import DENOISER, FREE, MB, A, card_of, checker, no_refusals, stack

each_placement = pytest.mark.parametrize("placement", [hp.Auto(FREE), hp.Offload(A, FREE)], ids=["auto", "offload"])


@each_placement
@pytest.mark.parametrize("card", [280, 440])
def test_calls_of_changing_size_run_and_the_driver_refuses_nothing(placement, card, events):
    model = stack(DENOISER)
    small, large = checker(model, 2), checker(model, 7)
    card_of(card)
    with hp.install(model, placement, on_event=events) as installation, no_refusals():
        for call in (small, small, large, large, large, small, large, large):
            call()
        assert not events.warnings
        events.clear()
        large(), small()
        held = installation.report()["devices"][A]
    assert not events.named("replanned") and not events.named("weights_gave_way")
    assert held["weight_bytes"] > (card - 260) * MB and held["refused_allocations"] == 0


@each_placement
@pytest.mark.parametrize("cause", ["the call needs more", "the caller takes the room"])
def test_weights_give_way_in_a_warm_call_too(placement, cause):
    model, hunger = stack(DENOISER), [1]
    model[9].register_forward_hook(lambda _, args, y: y + y.new_zeros(hunger[0] // 4 + 1)[0])
    call = checker(model, 4)
    card_of(400)
    with hp.install(model, placement):
        for _ in range(4):
            call()
        if cause == "the call needs more":
            hunger[0] = 200 * MB
        else:
            torch.cuda.empty_cache()
            hunger.append(torch.empty(torch.cuda.mem_get_info(A)[0] - 30 * MB, dtype=torch.uint8, device=A))
        call()
        call()
        with no_refusals():
            call()


@each_placement
def test_a_call_that_cannot_fit_costs_only_itself(placement):
    model = stack(DENOISER)
    call = checker(model, 7)
    card_of(400)
    with hp.install(model, placement):
        call()
        with (
            model[9].register_forward_hook(lambda _, args, y: y.new_empty(100 * MB)),
            pytest.raises(torch.OutOfMemoryError),
        ):
            call()
        for _ in range(3):
            call()


def test_weights_give_way_to_a_kernel_that_cuda_has_yet_to_load(monkeypatch):
    def launch_a_new_kernel(block, args, y):
        if y.is_cuda:
            with monkeypatch.context() as patch:
                patch.setenv("FAKECUDA_KERNEL", "90e6")
                y[:1].erfinv()

    model = stack(DENOISER)
    model[-1].register_forward_hook(launch_a_new_kernel)
    call = checker(model, 4)
    card_of(300)
    with hp.install(model, hp.Offload(A, FREE)) as installation:
        call()
        assert installation.report()["devices"][A]["refused_allocations"]


def test_weights_are_pinned_without_padding_and_unpinned_after():
    model, before = stack([17] * 6), fakecuda.counters().get("pinned", 0)
    call = checker(model, 1)
    with hp.install(model, {"": {"compute": A, "store": "cpu"}}) as installation:
        call()
        pinned, report = fakecuda.counters()["pinned"] - before, installation.report()
        assert pinned == report["pinned_bytes"] == pytest.approx(102 * MB, rel=0.001)
        assert all(weight.is_pinned() for weight in model.parameters()) and not report["pageable_bytes"]
    assert fakecuda.counters()["pinned"] == before


def test_ram_that_cuda_refuses_to_pin_is_streamed_all_the_same(monkeypatch, events):
    model = stack([17] * 6)
    call = checker(model, 1)
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", lambda *_: 2)
    with hp.install(model, {"": {"compute": A, "store": "cpu"}}, on_event=events) as installation:
        call()
        assert installation.report()["pageable_bytes"] == pytest.approx(102 * MB, rel=0.001)
    assert events.warnings == ["pinning_failed"]


def test_on_windows_a_card_is_found_by_its_uuid_whatever_its_slot(monkeypatch):
    uuids = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(2)]
    used = {uuids[0]: 23_500 * MB, uuids[1]: 0}  # another program has filled the first
    nvml = types.SimpleNamespace(nvmlInit=lambda: None, nvmlDeviceGetHandleByUUID=lambda uuid: uuid)
    nvml.nvmlDeviceGetMemoryInfo = lambda handle: types.SimpleNamespace(used=used[handle])
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr("hookparallel.devices.backend.PAGES_OUT", True)
    model = stack(DENOISER)
    assert hp.plan(model, hp.Auto({A: "*", "cuda:1": "*"})).devices == ["cuda:1"]
    with pytest.raises(hp.DoesNotFit):
        hp.plan(model, A)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_packed_weights_stream_and_give_way(kind, tmp_path, events):
    def layers():
        return nn.Sequential(*(nn.Sequential(nn.Linear(64, 65536), nn.Linear(65536, 64)) for _ in range(24))).bfloat16()

    save_file(layers().state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = layers()
    card_of(240)  # for 200 MB of packed weights
    options = {"weights": tmp_path / "model.safetensors", "quantize": kind, "on_event": events}
    with hp.install(model, hp.Auto(FREE), **options):
        for is_warm in (False, False, True):
            with no_refusals() if is_warm else contextlib.nullcontext():
                for rows in (8, 64, 64):
                    assert model(torch.zeros(rows, 64, dtype=torch.bfloat16, device=A)).shape == (rows, 64)
    assert not events.warnings
