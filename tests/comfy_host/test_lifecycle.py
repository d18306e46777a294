"""A placed patcher in a real ComfyUI's cycle of loading, cloning and unloading."""

import gc

import pytest
import torch

import hookparallel as hp
from hookparallel.comfy import place, report
from tests.comfy_host.boot import needs_comfyui
from tests.comfy_host.families import build, sample, with_lora
from tests.comfy_host.placements import MODES, assert_really_placed, placed
from tests.support import rig
from tests.support.rig import A, B, allocated, assert_same, places

pytestmark = [needs_comfyui, pytest.mark.usefixtures("comfy")]


@pytest.mark.parametrize("mode", MODES)
def test_five_runs_give_the_same_bits_from_one_install(comfy, mode, events):
    before = allocated(collect=True)
    patcher = with_lora(placed(build("flux"), mode, on_event=events))
    first = sample(patcher)
    for _ in range(4):
        patcher.clone()  # and collected at once
        assert torch.equal(sample(patcher), first)
    assert len(events.named("installed")) == 1
    comfy.model_management.unload_all_models()
    assert allocated(collect=True) == before and places(patcher.model) == {"cpu"}
    assert report(patcher)["calls"] == 10
    assert torch.equal(sample(patcher), first)
    assert_really_placed(patcher, mode)


def test_a_branch_that_changes_no_weight_keeps_the_placement(comfy, events):
    def shifted(patcher):
        class Sampling(comfy.model_sampling.ModelSamplingFlux, comfy.model_sampling.CONST):
            pass

        branch, sampling = patcher.clone(), Sampling(patcher.model.model_config)
        sampling.set_parameters(shift=3.0)
        branch.add_object_patch("model_sampling", sampling)
        return branch

    stock = build("flux")
    plain, expected = sample(stock), sample(shifted(stock))
    patcher = placed(stock, "donor", on_event=events)
    branch = shifted(patcher)
    for model, wanted in [(patcher, plain), (branch, expected), (patcher, plain)]:
        assert_same(sample(model), wanted, exact=True)
    assert len(events.named("installed")) == 1 and not torch.equal(plain, expected)


def test_siblings_take_turns_and_behave_as_stock():
    stock = build("flux")
    first, second = with_lora(stock, 1), with_lora(stock, 2)
    expected = {patcher: sample(patcher) for patcher in (stock, first, second)}
    pipeline = placed(stock, "pipeline")
    turns = [(pipeline, stock), (stock, stock), (with_lora(pipeline, 1), first), (placed(second, "ram"), second)]
    for patcher, like in [*turns, (first, first), *turns[::-1]]:
        assert_same(sample(patcher), expected[like])
        network = stock.model.diffusion_model
        assert (hp.installation_of(network) is None) == (places(network) == {A}) == (patcher in expected)


def test_a_placed_patcher_that_is_dropped_frees_its_cards():
    stock, before = build("flux"), allocated(collect=True)
    expected = sample(placed(stock, "pipeline"))
    assert allocated(collect=True) == before
    assert_same(sample(stock), expected)


def test_a_placed_patcher_that_dies_in_a_cycle_takes_its_lora_away():
    stock = build("flux")
    expected = sample(stock)
    patcher = with_lora(placed(stock, "pipeline"))
    patcher.cycle = patcher
    sample(patcher)
    del patcher
    gc.collect()
    assert hp.installation_of(stock.model.diffusion_model) is None
    assert_same(sample(stock), expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_plain_branch_ends_the_placement_and_leaves_its_report(comfy, mode):
    stock = with_lora(build("flux"))
    keys = list(stock.model.state_dict())
    expected = sample(stock)
    patcher = placed(stock, mode)  # with the same patches
    sample(patcher)
    held = {name: row["weight_bytes"] for name, row in report(patcher)["devices"].items()}
    patcher.model_patches_models()  # as the server asks of every cached output
    assert_same(sample(stock), expected, exact=True)
    assert hp.installation_of(stock.model.diffusion_model) is None and places(stock.model) == {A}
    assert {name: row["weight_bytes"] for name, row in report(patcher)["devices"].items()} == held
    assert list(stock.model.state_dict()) == keys and stock.backup.keys() <= {*keys}


@pytest.mark.virtual
def test_the_model_never_visits_one_card_whole_and_is_counted_truly():
    stock = with_lora(build("qwen"))
    size = stock.model_size()
    patcher = place(stock, hp.Offload(A, {A: size // 3, B: size // 3, "cpu": "*"}))
    assert 0.25 * size < patcher.model_size() <= size // 3 and patcher.loaded_size() == 0
    before = allocated(collect=True)
    with rig.vgpu.measure() as reading:
        sample(patcher, "qwen")
    assert max(peak - held for peak, held in zip(reading.peak, before)) < 0.45 * size
    assert patcher.loaded_size() == pytest.approx(allocated(collect=True)[0] - before[0], rel=0.05)
    assert patcher.clone().size == stock.model_size() == size


@pytest.mark.virtual
def test_a_donor_is_freed_before_it_is_filled():
    other, stock = build("flux", B), build("flux")
    sample(other)
    rig.vgpu.configure(rig.vgpu.Card(), rig.vgpu.Card(memory=allocated(collect=True)[1] + stock.model_size() // 8))
    patcher = placed(stock, "donor")
    sample(patcher)
    assert places(other.model) == {"cpu"}
    assert_really_placed(patcher, "donor")


@pytest.mark.parametrize("failure", ["cancel", "out of memory"])
@pytest.mark.parametrize("mode", [*MODES, "tokens"])
def test_cancel_and_out_of_memory_need_no_restart(comfy, mode, failure):
    stock, management = build("flux"), comfy.model_management
    patcher = place(stock, hp.SequenceParallel({A: 1, B: 1})) if mode == "tokens" else placed(stock, mode)
    expected = sample(patcher)

    def fail(*_):
        if failure != "cancel":
            raise torch.OutOfMemoryError("in a block")
        management.interrupt_current_processing()

    handle = stock.model.diffusion_model.single_blocks[1].linear1.register_forward_pre_hook(fail)
    with pytest.raises(management.InterruptProcessingException if failure == "cancel" else torch.OutOfMemoryError):
        sample(patcher)
    handle.remove()
    management.interrupt_current_processing(False)
    assert torch.accelerator.current_device_index() == 0 and not torch._C._len_torch_function_stack()
    if failure != "cancel":
        management.unload_all_models()  # as the server does
    assert_same(sample(patcher), expected, exact=True)


@pytest.mark.virtual
def test_a_load_that_does_not_fit_leaves_the_model_usable():
    stock = with_lora(build("flux"))
    expected, patcher = sample(stock), placed(stock, "pipeline")
    rig.vgpu.configure(rig.vgpu.Card(), rig.vgpu.Card(memory=allocated(collect=True)[1] + 100_000))
    with pytest.raises(hp.HookParallelError, match=B):
        sample(patcher)
    assert_same(sample(stock), expected)


def test_comfyuis_own_copies_are_refused():
    stock = build("flux")
    with pytest.raises(hp.HookParallelError, match="MultiGPU CFG Split"):
        placed(stock, "pipeline").deepclone_multigpu()
    stock.set_additional_models("multigpu", [stock.clone()])
    with pytest.raises(hp.HookParallelError, match="MultiGPU CFG Split"):
        placed(stock, "pipeline")
