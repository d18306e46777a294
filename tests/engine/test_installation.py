import copy
import gc
import json
import os
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import hookparallel as hp
from tests.support.models import MODES, Block, Toy, place, placement, sample
from tests.support.rig import A, B, allocated, assert_same, places, reference, snapshot, vgpu, weight_bytes


def take_workspaces(mode, folder):
    """A real card's libraries keep memory for each thread and stream that has computed, which is no leak."""
    model, own = Toy(), folder / "first"
    own.mkdir()
    with place(mode, model, own), torch.no_grad():
        model(sample())


@pytest.mark.parametrize("origin", ["cpu", A])
@pytest.mark.parametrize("mode", MODES)
def test_exact_undo(mode, origin, tmp_path):
    take_workspaces(mode, tmp_path)
    model, x = Toy().to("cpu" if mode == "disk" else origin), sample()
    before, memory, threads = snapshot(model), allocated(collect=True), threading.active_count()
    with place(mode, model, tmp_path), torch.no_grad():
        model(x)
        assert all("forward" not in vars(module) for module in model.modules())
    assert snapshot(model) == before
    assert threading.active_count() <= threads
    assert allocated() == memory


def test_uninstall_gathers_on_request_and_is_harmless_twice():
    model = Toy().to(A)
    place("pipeline", model)
    hp.uninstall(model, to="cpu")
    hp.uninstall(model)
    assert places(model) == {"cpu"}


@pytest.mark.virtual
def test_a_second_install_moves_only_what_differs():
    model, x = Toy(), sample()
    expected, before = reference(model, x), snapshot(model)
    first = hp.install(model, {"": A, "blocks.3-4": B, "blocks.5": {"store": "cpu"}})
    with vgpu.measure() as reading:
        hp.install(model, {"": A, "blocks.2-4": B, "blocks.5": {"store": "cpu"}})
    assert reading.bytes == {f"{A}>{B}": weight_bytes(model.blocks[2])}
    with first:
        pass  # the replaced installation must not remove its successor
    assert_same(model(x).detach(), expected)
    hp.uninstall(model)
    assert snapshot(model) == before


@pytest.mark.virtual
def test_two_full_cards_can_swap_their_halves():
    model = Toy(count=12)
    base = allocated(collect=True)
    vgpu.configure(*(vgpu.Card(memory=used + 0.6 * weight_bytes(model)) for used in base[:2]))
    hp.install(model, hp.Pipeline({A: 1, B: 1}))
    hp.install(model, hp.Pipeline({B: 1, A: 1}))
    assert places(model.blocks[0]) == {B}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: {"": "cuda:17"}, "no device cuda:17"),
        (lambda: {"": "gpu zero"}, "not a device"),
        (lambda: {"": A, "block.1": B}, "matches nothing.*blocks"),
        (lambda: {"": A, "blocks.7-9": B}, "matches nothing"),
        (lambda: {"blocks.0": A}, "No rule says where blocks.1"),
        (lambda: {"": A, "blocks.0-2": A, "blocks.2-4": B}, "disagree about blocks.2"),
        (lambda: {"": {"compute": A, "store": "disk"}}, "weights="),
        (lambda: hp.Pipeline({A: -1, B: 2}), "zero or more"),
        (lambda: hp.Pipeline({A: 0, B: 0}), "sum to zero"),
        (lambda: hp.Pipeline({A: float("nan")}), "zero or more"),
        (lambda: hp.Offload(A, {A: "14"}), "not a valid"),
        (lambda: hp.Offload(A, {A: 100, "cpu": "*"}), "needs at least"),
        (lambda: hp.Offload(A, {A: 60_000}), "add a budget"),
        (lambda: hp.Offload(A, {A: 60_000, "cpu": 1000}), "leave no place"),
        (lambda: hp.SequenceParallel({A: 1, B: 1}, plan=hp.TokenPlan(())), "names no blocks"),
        (lambda: 3, "not a placement"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(bad, message):
    model = Toy()
    before = snapshot(model)
    with pytest.raises(hp.HookParallelError, match=message):
        hp.install(model, bad())
    assert snapshot(model) == before


@pytest.mark.virtual
def test_a_plan_that_cannot_fit_moves_nothing():
    vgpu.configure(vgpu.Card(), vgpu.Card(memory=allocated(collect=True)[1] + 1000))
    with vgpu.measure() as reading, pytest.raises(hp.HookParallelError, match=f"on {B}, which has"):
        place("pipeline", Toy())
    assert not reading.bytes


def test_plan_works_on_meta_and_is_what_install_uses():
    with torch.device("meta"):
        empty = Toy()
    model = Toy()
    for mode in ("pipeline", "batch"):
        assert hp.plan(empty, placement(mode, model)) == place(mode, model).placement
    with pytest.raises(hp.HookParallelError, match=r"on meta.*weights="):
        hp.install(empty, {"": A})


def test_a_placed_model_refuses_to_be_copied_and_nested():
    model = Toy()
    place("ram", model)
    for attempt in (copy.deepcopy, pickle.dumps):
        with pytest.raises(hp.HookParallelError, match="uninstall"):
            attempt(model)
    with pytest.raises(hp.HookParallelError, match="part of a placed model"):
        hp.install(model.blocks[0], {"": A})
    with pytest.raises(hp.HookParallelError, match="already has a placement"):
        hp.install(nn.Sequential(model), {"": A})


@pytest.mark.parametrize("mode", MODES)
def test_a_dropped_model_is_collected(mode, tmp_path):
    take_workspaces(mode, tmp_path)
    memory, model = allocated(collect=True), Toy()
    place(mode, model, tmp_path)
    model(sample())
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert allocated(collect=True) == memory


def test_two_instances_know_nothing_of_each_other():
    models, x = [Toy() for _ in range(4)], sample()
    expected = [reference(model, x) for model in models]
    for mode, model in zip(("pipeline", "ram", "batch"), models):
        place(mode, model)
    with torch.no_grad():
        assert_same([model(x) for model in [*models[:3], models[3].to(A)] * 2], expected * 2, exact=False)
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("mode", ["pipeline", "ram", "batch"])
def test_extras_reach_the_users_hooks(mode):
    model, seen = Toy(), set()
    model.blocks[4].register_forward_pre_hook(lambda block, _: seen.add(hp.installation_of(block).extras["toggle"]))
    place(mode, model, extras={"toggle": 7})
    model(sample())
    assert seen == {7}


def test_the_report_reads_live_tensors_and_counters():
    model = Toy()
    installation = place("pipeline", model)
    model(sample())
    report = installation.report()
    assert json.loads(json.dumps(report)) == report
    assert [(row["weight_bytes"], row["block_calls"]) for row in report["devices"].values()] == [
        (weight_bytes(model) // 2, 3)
    ] * 2
    assert report["moved_last_call"] == {f"{A}>{B}": 256, f"{B}>{A}": 256}
    assert len(str(report).splitlines()) == 5
    model.to(A)
    assert installation.report()["devices"][B]["weight_bytes"] == 0


@pytest.mark.virtual
def test_the_report_shows_time_spent_waiting():
    vgpu.configure(vgpu.Card(link=1e6))
    model = Toy()
    installation = place("all streamed", model)
    with vgpu.measure() as reading:
        model(sample())
    assert installation.report()["devices"][A]["wait_seconds"] == pytest.approx(reading.seconds, rel=0.01)


@pytest.mark.parametrize("mode", ["pipeline", "donor", "ram"])
def test_weights_that_something_else_moved_are_put_back(mode, events):
    model, x = Toy(), sample()
    expected = reference(model, x)
    installation = place(mode, model, on_event=events)
    held = installation.report()["devices"]
    model.to(A)
    assert_same(model(x).detach(), expected)
    assert events.warnings == ["weights_moved"]
    assert [row["weight_bytes"] for row in installation.report()["devices"].values()] == [
        row["weight_bytes"] for row in held.values()
    ]


def test_hooks_that_never_fire_are_reported_once(events):
    model = Toy(body=lambda self, x: self.blocks[1].forward(self.blocks[0](x)))
    place("pipeline", model, on_event=events)
    model(sample())
    model(sample())
    assert [(event["count"], event["block"]) for event in events.named("hook_never_fired")] == [(5, "blocks.1")]


@pytest.mark.cards(2)
def test_strict_turns_an_idle_donor_into_an_error():
    model = Toy()
    with pytest.raises(hp.HookParallelError, match=f"{B} was named as donor and holds nothing"):
        hp.install(model, hp.Offload(A, {A: "*", B: "*"}), strict=True)
    assert places(model) == {"cpu"}


def test_other_offloaders_are_refused_by_name():
    import accelerate
    from diffusers.hooks import apply_group_offloading

    first, second, third = Toy(), Toy(), Toy()
    accelerate.cpu_offload(first, torch.device(A))
    apply_group_offloading(second, torch.device(A), num_blocks_per_group=1)
    for model, owner in ((first, "accelerate"), (second, "diffusers")):
        with pytest.raises(hp.HookParallelError, match=owner):
            hp.install(model, {"": A})
    place("pipeline", third)
    apply_group_offloading(third, torch.device(A), num_blocks_per_group=1)
    with pytest.raises(hp.HookParallelError, match="diffusers"):
        third(sample())


@pytest.mark.virtual
def test_a_call_that_nearly_fills_a_card_warns(events):
    class Quadratic(Block):
        def forward(self, x):
            x.sum().item()  # a call that reads values cannot be traced, and so is not refused beforehand
            return (x @ x.t()) @ super().forward(x)

    model = Toy(Quadratic)
    vgpu.configure(vgpu.Card(memory=allocated(collect=True)[0] + 2e6))
    place("ram", model, on_event=events)
    torch.get_device_module(A).reset_peak_memory_stats(0)
    with torch.no_grad():
        model(sample(64))
        assert not events.warnings
        with pytest.raises(torch.OutOfMemoryError):
            model(sample(4096))
    assert events.warnings == ["low_headroom"]


def test_importing_is_quiet_and_warnings_reach_stderr():
    script = """
import logging, sys, structlog, torch, hookparallel as hp
assert not {"comfy", "diffusers", "transformers"} & set(sys.modules) and not torch.cuda.is_initialized()
model = torch.nn.ModuleDict({"a": torch.nn.Linear(2, 2)})
hp.plan(model, "cpu,*;cuda:0,1gb*", machine={"cuda:0": {"memory": "1GB"}, "cpu": {"memory": "1GB"}})
assert not logging.getLogger().handlers and not structlog.is_configured()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ, check=True)
    assert "allocation_suspect" in result.stderr
    assert "planned" not in result.stderr
    assert not result.stdout


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript compiler")
def test_torchscript_is_refused_by_name():
    scripted = torch.jit.script(torch.nn.Linear(2, 2))
    for subject in (scripted, torch.nn.Sequential(scripted)):
        with pytest.raises(hp.HookParallelError, match="TorchScript"):
            hp.install(subject, A)


def test_what_hooks_cannot_serve_is_refused_by_name():
    model = Toy()
    with pytest.raises(hp.HookParallelError, match="Pass weights="):
        hp.install(model, hp.Offload(A, {A: weight_bytes(model) // 2, "disk": "*"}))
    with pytest.raises(hp.HookParallelError, match="on_event"):
        hp.install(model, A, on_event=[])
    with hp.install(model, hp.Pipeline({A: 1, B: 1})):
        with pytest.raises(hp.HookParallelError, match="vmap"):
            torch.vmap(model)(sample())
        assert model(sample()).shape == sample().shape


def test_blocks_that_ran_before_a_new_plan_count_as_fired(events):
    model = Toy(body=lambda m, x: m.blocks[2](m.blocks[1](x)), count=3)
    hp.install(model, hp.Auto({A: weight_bytes(model) * 2, "cpu": "*"}), on_event=events)
    model.blocks[0](sample())  # as generate() calls an encoder
    model.blocks[0].up.weight = torch.nn.Parameter(model.blocks[0].up.weight.clone())
    model(sample())
    assert events.named("weights_changed") and not events.warnings


@pytest.mark.virtual
def test_a_plan_that_took_several_tries_does_not_keep_old_weights_alive():
    model = Toy(count=12).to(B)
    size, before = weight_bytes(model), allocated(collect=True)[1]
    with vgpu.measure() as reading:
        hp.install(model, hp.Offload(A, {A: size // 7, B: "*"}))
    assert reading.peak[1] - before < size / 3
