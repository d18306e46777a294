"""Copies between cards that have no P2P."""

import pytest
import torch

import hookparallel as hp
from hookparallel.devices.transfer import TransferEngine
from hookparallel.events import Events
from tests.support.models import Toy, place, sample
from tests.support.rig import A, B, assert_same, reference, vgpu, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]
CARDS = torch.device(A), torch.device(B)


@pytest.fixture
def transfers():
    vgpu.configure(*[vgpu.Card(link=1e6)] * 2, broken_links=((0, 1),))
    engine = TransferEngine(Events(), {})
    engine.verify(CARDS, 1 << 20)
    engine.choose_routes(CARDS, 1 << 20, lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, pin_memory=True))
    return engine


def test_download_and_upload_overlap_and_the_host_does_not_wait(transfers):
    x = torch.randn(25_000).to(A)
    with vgpu.measure() as reading:
        moved = transfers.move(x, CARDS[1])
    assert reading.seconds < 1.05 * x.nbytes / 1e6 and not reading.blocking_copies
    assert torch.equal(moved.cpu(), x.cpu())


VIEWS = {
    "transposed": lambda x: x.t(),
    "sliced": lambda x: x[3:, 5:],
    "expanded": lambda x: x[0].expand(9, -1),
    "scalar": lambda x: x[1, 1],
    "empty": lambda x: x[:0],
    "bool": lambda x: x > 0,
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_tensor_arrives_with_its_strides(view, transfers):
    x = VIEWS[view](torch.randn(37, 91).to(A))
    moved = transfers.move(x, CARDS[1])
    assert torch.equal(moved.cpu(), x.cpu()) and (moved.stride() == x.stride() or view == "empty")


@pytest.mark.parametrize(("peer", "pin", "is_rerouted"), [(3e6, True, True), (9e6, True, False), (3e6, False, False)])
def test_a_link_that_works_takes_the_faster_route(peer, pin, is_rerouted, events):
    model, x = Toy(count=12), sample(64)
    expected = reference(model, x)
    vgpu.configure(*[vgpu.Card(link=1e7, peer=peer)] * 2)
    place("pipeline", model, on_event=events, pin=pin)
    with vgpu.measure() as reading:
        output = model(x)
    assert_same(output, expected)
    assert (f"{A}>{B}" not in reading.bytes) == is_rerouted == bool(events.named("link_rerouted"))
    assert not events.warnings


@pytest.mark.parametrize("mode", ["micro-batches", "pipeline"])
def test_without_pinned_ram_copies_are_slower_and_right(mode, events):
    model, x = Toy(), sample()
    expected = reference(model, x)
    vgpu.configure(broken_links=((0, 1),))
    assert not place(mode, model, pin=False, on_event=events).report()["pinned_bytes"]
    assert_same(model(x), expected, exact=False)
    assert "pinned" in events.named("no_overlap")[0]["reason"]


@pytest.mark.parametrize("part", [None, 0.7])
def test_a_token_split_hides_its_exchanges_and_puts_them_before_weights(part):
    from benchmarks import common

    model, given = common.flux(double=4, single=8), common.flux_inputs(A)
    with vgpu.measure() as alone:
        expected = reference(model, **given)
    seconds, budgets = 12 * 0.026, part and dict.fromkeys([A, B], int(part * weight_bytes(model)))
    vgpu.configure(*[vgpu.Card(flops=alone.flops[A] / seconds, link=8.6e6)] * 2, broken_links=((0, 1),))
    hp.install(model, hp.SequenceParallel({A: 1, B: 1}, budgets=budgets))
    model(**given)
    with vgpu.measure() as reading:
        output = model(**given)
    assert_same(output, expected, exact=False, tolerance=1e-4)
    assert reading.seconds < 1.25 * max(seconds / 2, reading.bytes[f"cpu>{B}"] / 8.6e6)
    assert sum(reading.copies.values()) < 12 * 20 and not reading.blocking_copies


def test_keys_and_values_that_several_queries_heads_share():
    from tests.hooks.parallel.test_sequence import Layer, inputs, split

    def grouped(query, key, value):
        mask = (torch.arange(key.shape[2]) >= 0).to(key.device).expand(1, 4, 1, -1)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key[:, ::2], value[:, 1::2, :, :].flip(-1), mask, enable_gqa=True)

    model, given = Toy(Layer, 2), inputs()
    for block in model.blocks:
        block.attention.kernel = grouped
    expected = reference(model, *given)
    vgpu.configure(*[vgpu.Card(link=1e5)] * 2)
    split(model)
    assert_same([model(*given), model(*given)], [expected] * 2, exact=False)
