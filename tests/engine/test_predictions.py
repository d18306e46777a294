"""Auto's predictions, on full cards with slow links."""

import pytest
import torch

import hookparallel as hp
from benchmarks import common
from tests.support.rig import CARDS, A, vgpu, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]


# For each card: its part of the model's size, the seconds of a sample, and the models that its link moves in a second.
@pytest.mark.parametrize(
    ("batch", "machine"),
    [
        (4, [(0.5, 2.5, 0.12), (0.65, 0.9, 1)]),
        (3, [(1, 2.6, 0.5), (0.5, 1.1, 0.12)]),
        # The first card is so small that it may be dealt none of the first blocks.
        (3, [(0.327, 0.98, 0.49), (0.327, 2.4, 0.98), (0.654, 1.63, 0.98), (0.654, 1.22, 0.1225)]),
    ],
)
def test_an_interleaved_pipeline_that_streams_takes_the_predicted_time(batch, machine, events):
    model = common.flux(double=10, single=20)
    with vgpu.measure() as alone:
        model.to(A)(**common.flux_inputs(A))
    size, flops = weight_bytes(model.cpu()), alone.flops[A]
    vgpu.configure(*(vgpu.Card(part * size, flops / seconds, link * size) for part, seconds, link in machine))
    budgets = dict.fromkeys([*CARDS[: len(machine)], "cpu"], "*")
    installation = hp.install(model, hp.Auto(budgets), on_event=events)
    for turn in range(3):
        inputs = common.flux_inputs(installation.placement.where("")[0], batch)
        with vgpu.measure() as reading, torch.inference_mode():
            model(**inputs).sample.cpu()
        assert turn or not events.named("split_checked"), "a call that fits once weights give way needs no tracing"
    assert "interleaved" in installation.placement.prediction.choice
    assert installation.placement.prediction.seconds == pytest.approx(reading.seconds, rel=0.1)
