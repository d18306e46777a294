import threading

import pytest
import torch

import hookparallel as hp
from hookparallel.model.index import TensorIndex
from hookparallel.placement.solver import cost_model
from tests.placement.machines import MACHINE, planned, resting
from tests.support import models
from tests.support.models import Block, Toy, sample
from tests.support.rig import (
    A,
    B,
    C,
    D,
    allocated,
    assert_same,
    places,
    pretend_total,
    reference,
    to,
    vgpu,
    weight_bytes,
)


def machine(**changes):
    return {name: {**figures, **changes.get(name.replace(":", ""), {})} for name, figures in MACHINE.items()}


@pytest.mark.parametrize(
    ("described", "hints", "choice"),
    [
        (machine(), {}, "cuda:1 alone"),
        (machine(cuda1={"memory": "16GiB"}), {"tokens": 16}, "a pipeline over"),
        (machine(cuda1={"flops": 1e12}), {}, "cuda:0 alone, streaming from cpu"),
        (machine(cuda1={"flops": 1e10}, cpu={"memory": "2GiB"}), {}, "cuda:0 alone, streaming from cuda:1"),
        (
            machine(cuda0={"flops": 1e15}, cuda1={"peers": {"cuda:0": "50GB"}}),
            {},
            "cuda:0 alone, streaming from cuda:1",
        ),
        (machine(), {"batch": 2}, "a batch split over cuda:0 and cuda:1, streaming from cpu"),
        (machine(), {"example": (torch.empty(2, 4096, 64, device="meta"),)}, "a batch split"),
        ({"cuda:0": {"memory": "8GiB"}, "cpu": {"memory": "4GiB"}}, {}, "cuda:0 alone, streaming from disk"),
        ({"cpu": {"memory": "64GiB"}}, {}, "cpu alone"),
    ],
)
def test_the_choice_follows_the_machine(described, hints, choice):
    assert planned(hp.Auto(**hints), machine=described).prediction.choice.startswith(choice)


def test_a_plan_explains_itself(events):
    text = str(planned("auto", machine=machine(cuda1={"flops": 1e12}), on_event=events))
    assert "s a step predicted, limited by computing on cuda:0" in text
    assert "Not a batch split: the batch is 1." in text and "Not cuda:1 alone" in text
    assert events.named("auto_chose") and len(events.named("auto_rejected")) == text.count("  Not ")


def test_more_tokens_get_more_room():
    small, large = (resting(planned(hp.Auto({"cuda:0": "*", "cpu": "*"}, tokens=n))) for n in (1000, 40_000))
    assert large["cuda:0"] < 0.7 * small["cuda:0"]


def test_a_machine_that_is_too_small_says_so():
    with pytest.raises(hp.HookParallelError, match=r"No placement holds 21\.47 GB.*'disk'"):
        planned(hp.Auto({"cuda:0": "4GB", "cpu": "4GB"}))


def test_auto_runs_on_this_machine_and_settles(events):
    model, inputs = models.flux(batch=2)
    inputs = to(A, inputs)
    expected = reference(model, **inputs)
    hp.install(model, "auto", on_event=events)
    with torch.no_grad():
        for step in range(5):
            if step == 2:
                events.clear()
            assert_same(model(**inputs), expected, exact=False)
    assert not events.named("replanned") and not events.named("auto_chose")


@pytest.mark.virtual
def test_only_the_named_devices_are_touched():
    before = allocated(collect=True)
    with vgpu.measure() as reading:
        hp.install(Toy(), hp.Auto({B: "*", C: "*", "cpu": "*"}))
    assert (reading.peak[0], reading.peak[3]) == (before[0], before[3])
    assert not [link for link in reading.bytes if A in link or D in link]


@pytest.mark.virtual
def test_a_probe_that_fails_is_a_warning(events, monkeypatch):
    def broken(*args):
        raise RuntimeError("driver fault")

    monkeypatch.setattr(torch, "mm", broken)
    model, x = Toy(), sample(1)
    expected = reference(model, x)
    hp.install(model, hp.Auto({A: "*", B: "*"}), on_event=events)
    assert_same(model(x), expected)
    assert set(events.warnings) == {"probe_failed"}


@pytest.mark.virtual
@pytest.mark.parametrize("hunger", [0.25, 0.5, 0.8])
def test_where_ram_has_a_fixed_budget_the_call_after_running_out_of_memory_succeeds(hunger, events, monkeypatch):
    class Hungry(Block):
        def forward(self, x):
            return super().forward(x) + x.new_zeros(int(hunger * memory) // 4)[0]

    model, x = Toy(Hungry, count=24), sample(1)
    memory = weight_bytes(model) * 0.8
    expected = reference(model, x)
    vgpu.configure(vgpu.Card(allocated(collect=True)[0] + memory))
    pretend_total(monkeypatch, memory)
    hp.install(model, hp.Auto({A: "*", "cpu": "1GB"}), on_event=events)
    with torch.no_grad():
        with pytest.raises(torch.OutOfMemoryError):
            model(x)
        for _ in range(3):
            assert_same(model(x), expected)
    assert events.warnings == ["room_made"] and places(model) == {A, "cpu"}
    assert hp.installation_of(model).report()["devices"][A]["weight_bytes"] >= (0.8 - 1.2 * hunger) * memory


@pytest.mark.virtual
def test_a_split_that_gathers_for_its_work_is_given_up(events):
    def along_the_batch(self, x):
        for block in self.blocks:
            x = torch.conv1d(x.T, (block.down.weight @ block.up.weight)[..., None]).T
        return x

    model, x = Toy(body=along_the_batch), sample(4)
    expected = reference(model, x)
    installation = hp.install(model, hp.Auto({A: "*", B: "*"}, batch=4), on_event=events)
    assert installation.placement.split
    with torch.no_grad():
        for _ in range(3):
            assert_same(model(x), expected, exact=False)
    assert installation.placement.mode == "resident"


@pytest.mark.virtual
@pytest.mark.parametrize(("launch", "is_split"), [(1e-9, True), (1e-5, False)])
def test_a_step_that_is_too_short_for_the_host_is_not_split(launch, is_split):
    vgpu.configure(*[vgpu.Card(flops=1e12, link=1e12, launch=launch)] * 2)
    placement = hp.plan(Toy(), hp.Auto({A: "*", B: "*"}, batch=2))
    assert bool(placement.split) == is_split
    assert is_split or any("the host" in reason for _, reason in placement.prediction.alternatives)


@pytest.mark.virtual
@pytest.mark.parametrize("roomy", [True, False])
def test_batches_that_take_turns_are_planned_for_again_only_when_that_repays_the_move(roomy, events):
    model, inputs = Toy(count=12), [sample(1), sample(16)]
    budget, expected = int(weight_bytes(model) * (2 if roomy else 0.7)), [reference(model, x) for x in inputs]
    vgpu.configure(*[vgpu.Card(flops=1e6, link=2e5)] * 2)
    installation = hp.install(model, hp.Auto({A: budget, B: budget, "cpu": "*"}), on_event=events)
    modes = []
    with torch.no_grad():
        for step in range(12):
            assert not events.warnings
            if step == 4:
                events.clear()
            assert_same(model(inputs[step % 2]), expected[step % 2], exact=False)
        assert not events
        for _ in range(30):
            model(inputs[0])
            modes.append(installation.placement.mode)
    assert modes[1].startswith("batch split") and modes[-1] == ("batch split" if roomy else "pipeline")


@pytest.mark.virtual
def test_generating_on_two_cards_that_hold_the_model_together_is_as_fast_as_a_pipeline(events):
    from transformers import LlamaConfig, LlamaForCausalLM

    def generate(request):
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=12, **sizes)).eval()
        taken, nbytes = allocated(collect=True), weight_bytes(model)
        vgpu.configure(*(vgpu.Card(before + 0.7 * nbytes, flops=nbytes * 1e3, link=nbytes) for before in taken[:2]))
        with hp.install(model, request, on_event=events):
            options = {"inputs": torch.arange(8)[None].to(model.device), "max_new_tokens": 24, "min_new_tokens": 24}
            model.generate(**options, do_sample=False)
            events.clear()
            with vgpu.measure() as reading:
                tokens = model.generate(**options, do_sample=False).tolist()
            assert not events
        return tokens, reading.seconds

    tokens, seconds = generate(hp.Pipeline({A: 1, B: 1}))
    auto_tokens, auto_seconds = generate(hp.Auto({A: "*", B: "*", "cpu": "*"}))
    assert auto_tokens == tokens and auto_seconds <= 1.1 * seconds


def test_decoding_is_priced_by_memory_bandwidth():
    def seconds(**figures):
        described = {"cuda:0": {"memory": "64GiB", "flops": 1e14, **figures}, "cpu": {"memory": "64GiB"}}
        return planned(hp.Auto(tokens=1), machine=described).prediction.seconds

    assert seconds(bandwidth="1000GB") == pytest.approx(21.47 / 1000, rel=0.01)
    assert seconds(bandwidth="500GB") == pytest.approx(2 * seconds(bandwidth="1000GB")) and seconds() > 0.01


@pytest.mark.virtual
@pytest.mark.parametrize("is_stock", [True, False])
def test_a_short_step_is_split_by_replicas_if_the_table_vouches_for_the_model(is_stock):
    model, given = models.flux(batch=2, control=False)
    given, others = to(A, given), set(threading.enumerate())
    if not is_stock:
        model.transformer_blocks[0].register_forward_hook(lambda *_: None)
    with vgpu.measure() as alone:
        expected = reference(model, **given)
    operations = cost_model.guess_operations(TensorIndex(model).spec(lambda region: False))
    vgpu.configure(*[vgpu.Card(flops=alone.flops[A], launch=0.13 / operations)] * 2)  # sharded, the host takes 1.3 s
    installation = hp.install(model, hp.Auto({A: "*", B: "*"}))
    for _ in range(4):
        with torch.no_grad():
            assert_same(model(**given), expected, exact=False)
    threads = {thread.name for thread in set(threading.enumerate()) - others if B in thread.name}
    assert bool(threads) == is_stock == (installation.placement.mode == "batch split")
