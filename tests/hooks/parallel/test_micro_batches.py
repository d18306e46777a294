"""The interleaved pipeline. The sweeps of faults, edits and formats cover it too."""

import copy
import dataclasses
import threading

import pytest
import torch
from torch import nn

import hookparallel as hp
from tests.hooks.test_pipeline import GLUE
from tests.support import models
from tests.support.models import Block, Toy, place, sample
from tests.support.rig import A, B, C, D, assert_same, places, reference, to, vgpu, weight_bytes

pytestmark = pytest.mark.usefixtures("no_gradients")
NO_P2P = tuple((a, b) for a in range(4) for b in range(4) if a != b)


def interleaved(model, cards=(A, B), count=2, budgets=None, **options):
    return hp.install(model, hp.Pipeline(dict.fromkeys(cards, 1), micro_batches=count, budgets=budgets), **options)


def step(model, *args, **kwargs):
    """The reading of a warm call."""
    for _ in range(2):
        model(*args, **kwargs)
    with vgpu.measure() as reading:
        model(*args, **kwargs)
    return reading


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "family", [models.flux, models.wan, models.qwen_image, models.z_image, models.unet, models.llama]
)
def test_each_family_matches(family, inference):
    model, given = family(3)
    if vgpu:
        vgpu.configure(*[vgpu.Card(flops=1e7, link=1e8)] * 2, broken_links=NO_P2P if inference else ())
    with torch.inference_mode(inference), torch.no_grad():
        given = to(A, given)
    expected = reference(model, **given)[0]
    installation = interleaved(model, strict=True)
    with torch.inference_mode(inference), torch.no_grad():
        assert_same([model(**given)[0], model(**given)[0]], [expected] * 2, exact=False)
    assert all(
        row["share"] == 3 and not row["copy_bytes"] > weight_bytes(model) / 8
        for row in installation.report()["devices"].values()
    )


def test_decoding_goes_on_from_a_prefill_in_micro_batches():
    model, given = models.llama(4)
    given = to(A, given)
    expected = copy.deepcopy(model).to(A).generate(**given, max_new_tokens=4, do_sample=False)
    interleaved(model)
    prefill = model(**given)
    following = model(prefill.logits[:, -1:].argmax(-1), past_key_values=prefill.past_key_values)
    assert torch.equal(following.logits[:, -1].argmax(-1), expected[:, 6])
    assert torch.equal(model.generate(**given, max_new_tokens=4, do_sample=False), expected)


def test_one_row_runs_as_a_plain_pipeline(events):
    model, x, threads = Toy(), sample(1), set()
    expected = reference(model, x)
    model.blocks[-1].register_forward_hook(lambda *_: threads.add(threading.get_ident()))
    interleaved(model, on_event=events)
    assert_same(model(x), expected)
    assert threads == {threading.get_ident()} and not events.warnings and places(model) == {A, B}


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("cards", "count", "rows"), [((A, B), 2, 2), ((A, B), 4, 7), ((A, B, C, D), 4, 4), ((A, B, C), 3, 6)]
)
@pytest.mark.parametrize("broken", [(), NO_P2P], ids=["p2p", "no p2p"])
def test_the_cards_add_their_memory_and_their_speed(cards, count, rows, broken):
    model, x = Toy(count=48), torch.randn(rows, 64, 32).to(A)
    vgpu.configure(*[vgpu.Card(flops=1e8, link=1e7)] * 4, broken_links=broken)
    expected, alone = reference(model, x), step(copy.deepcopy(model).to(A), x).seconds
    report = interleaved(model, cards, count).report()
    reading = step(model, x)
    assert_same(model(x), expected, exact=False)
    assert reading.seconds < 1.45 * alone / len(cards) and not reading.blocking_copies
    assert max(report["devices"][card]["weight_bytes"] for card in cards) < 1.1 * weight_bytes(model) / len(cards)


@pytest.mark.virtual
def test_streamed_weights_serve_every_micro_batch_of_a_step():
    model, x = Toy(count=48), torch.randn(2, 16, 32).to(A)
    budget, expected = weight_bytes(model) // 3, reference(model, x)
    vgpu.configure(*[vgpu.Card(flops=1e8, link=1e7)] * 2)
    installation = interleaved(model, budgets={A: budget, B: budget})
    reading, rows = step(model, x), installation.report()["devices"]
    assert_same(model(x), expected, exact=False)
    assert reading.bytes[f"cpu>{A}"] + reading.bytes[f"cpu>{B}"] <= rows["cpu"]["weight_bytes"] * 1.2
    assert all(rows[card]["weight_bytes"] + rows[card]["buffer_bytes"] <= budget for card in (A, B))


class InPlace(Block):
    def forward(self, x, side):
        x += super().forward(x) * side / 8
        return x


def with_residuals(model, x, side, residuals):
    x = x * 2
    for block, residual in zip(model.blocks, residuals):
        x = block(x, side)
        x += residual
    return x


@pytest.mark.virtual
def test_edits_in_place_side_inputs_and_residuals_do_not_stall_the_cards():
    model = Toy(InPlace, 24, with_residuals)
    vgpu.configure(*[vgpu.Card(flops=1e8, link=3e7)] * 3, broken_links=NO_P2P)
    with torch.inference_mode():
        given = [torch.randn(3, 64, 32).to(A) for _ in range(26)]
    inputs = given[0], given[1], given[2:]
    expected, alone = reference(model, *inputs), step(copy.deepcopy(model).to(A), *inputs).seconds
    interleaved(model, (A, B, C), 3)
    with torch.inference_mode():
        assert step(model, *inputs).seconds < 0.5 * alone
        assert_same(model(*inputs), expected, exact=False)


@pytest.mark.parametrize("body", GLUE)
@pytest.mark.parametrize("inference", [False, True])
def test_the_parents_own_code(body, inference):
    model, given = Toy(body=body), [sample(4), sample(4)]
    expected = reference(model, *(each.clone() for each in given))
    hp.install(model, alternating(model))
    with torch.inference_mode(inference), torch.no_grad():
        assert_same([model(*(each.clone() for each in given)) for _ in range(2)], [expected] * 2, exact=False)


def alternating(model):
    rows = hp.plan(model, {"": A, **{f"blocks.{index}": B for index in range(1, len(model.blocks), 2)}}).rows
    return dataclasses.replace(hp.plan(model, models.placement("micro-batches", model)), rows=rows)


def test_an_argument_that_is_edited_between_its_uses():
    def body(model, x, side):
        for block in model.blocks:
            x = block(x) + side
            side.mul_(0.5)
        return x

    model, x, side = Toy(body=body), sample(4), sample(4)
    plain_side = side.clone()
    expected = reference(model, x, plain_side)
    hp.install(model, alternating(model), strict=True)
    assert_same([model(x, side), side], [expected, plain_side], exact=False)


def test_the_path_may_depend_on_values():
    def body(model, x):
        for block in model.blocks[:: 1 if x[0, 0] > 0 else -2]:
            x = x * 0 + block(x) - block(x) + x
        return x

    model, x = Toy(body=body), sample(2)
    x[:, 0] = torch.tensor([1.0, -1.0])
    hp.install(model, alternating(model))
    assert_same([model(x), model(x.flip(0))], [x, x.flip(0)], exact=False)


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x) + self.calls


def test_a_buffer_is_updated_once_for_each_call():
    model, x = Toy(Counting), sample(2)
    plain = copy.deepcopy(model).to(A)
    interleaved(model, strict=True)
    assert_same([model(x) for _ in range(3)], [plain(x) for _ in range(3)], exact=False)


def halving(when):
    def body(model, x):
        if when(model, x):
            model.blocks[0].up.weight.mul_(0.5)
        return model.blocks[1](model.blocks[0](x))

    return Toy(count=2, body=body)


@pytest.mark.parametrize("per_row", [None, "x"])
def test_a_model_that_edits_a_weight_does_so_once_a_call(per_row, events):
    model, x = halving(lambda model, x: True), sample(2)
    plain = copy.deepcopy(model).to(A)
    hp.install(model, hp.Pipeline({A: 1, B: 1}, micro_batches=2, per_row=per_row), on_event=events)
    assert_same([model(x), model(x)], [plain(x), plain(x)], exact=False)
    assert not events.warnings


def test_a_model_may_mix_rows(events):
    model, x = Toy(count=2, body=lambda m, x: m.blocks[1](m.blocks[0](x).flip(0) - x.mean(0))), sample(4)
    expected = reference(model, x)
    interleaved(model, on_event=events)
    assert_same(model(x), expected, exact=False)
    assert [event["operation"] for event in events.named("gathered")] == ["flip"]


@pytest.mark.cards(2)
def test_it_follows_the_callers_streams():
    model, x = Toy(), sample(2)
    expected = reference(model, x)
    place("micro-batches", model)
    torch.accelerator.synchronize(A), torch.accelerator.synchronize(B)
    with torch.Stream(B), torch.Stream(A):
        assert_same([model(x), model(x)], [expected] * 2, exact=False)
        torch.accelerator.synchronize(A), torch.accelerator.synchronize(B)


def test_it_is_saved_and_loaded(tmp_path):
    model, x = Toy(), sample(2)
    expected, planned = reference(model, x), hp.plan(model, models.placement("micro-batches", model))
    planned.save(tmp_path / "plan.json")
    assert hp.install(model, tmp_path / "plan.json", strict=True).placement == planned
    assert_same(model(x), expected, exact=False)
    assert '"version": 2' in planned.to_json() and "Micro-batches: 2" in str(planned)


@pytest.mark.parametrize("count", [0, 17, 2.0, True, "2"])
def test_a_bad_count_is_named(count):
    with pytest.raises(hp.HookParallelError, match="from 1 to 16"):
        hp.Pipeline({A: 1, B: 1}, micro_batches=count)


def test_a_model_without_blocks_to_share_says_so(events):
    model, x = nn.Linear(32, 32), sample(2)
    expected = reference(model, x)
    interleaved(model, on_event=events)
    assert_same(model(x), expected)
    assert events.warnings == ["device_unused"]
